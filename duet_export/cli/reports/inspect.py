"""The report of inspect."""

from collections.abc import Iterator
from typing import Any

from duet_export.cli.reports.layout import MOST_ROWS, Fields, table

# These parts of the report are laid out in their own ways, after the file's contents.
_SHOWN_LAST = ("reasons", "decisions", "importance")

# The pretrained head's own constants would fill a screen, and no user sets them. --json has them.
_LEFT_OUT = ("head_config",)

# A channel's row names this many of the channels that it attends to.
_MOST_ATTENDED = 3

# The words say whether the model was trained on the windows that known values are scored on.
_WORDS_FOR_LEARNED = {True: "that it learned", False: "new to it", None: "it may have learned"}


def inspection_lines(report: Fields) -> Iterator[str]:
    """Spell what a file holds, why its settings are as they are, and what the model decides."""
    for key, value in report.items():
        if key in _SHOWN_LAST or _is_empty(value):
            continue
        if isinstance(value, dict):
            yield f"{key}:"
            yield from (f"  {name}: {_spelled(inner)}" for name, inner in _filled(value))
        else:
            yield f"{key}: {_spelled(value)}"
    if report.get("reasons"):
        yield from _reason_lines(report)
    if decisions := report.get("decisions"):
        yield from _decision_lines(decisions)
    if importance := report.get("importance"):
        yield from _importance_lines(importance)


def _is_empty(value: Any) -> bool:
    return value in (None, [], ())


def _filled(fields: Fields) -> list[tuple[str, Any]]:
    """Return the fields that are worth a reader's time."""
    shown = {name: value for name, value in fields.items() if name not in _LEFT_OUT}
    return [(name, value) for name, value in shown.items() if not _is_empty(value)]


def _spelled(value: Any) -> str:
    """Spell any value of JSON for a reader, and cut a long list short."""
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, dict):
        return ", ".join(f"{name} {_spelled(inner)}" for name, inner in _filled(value))
    if not isinstance(value, list | tuple):
        return str(value)
    items = [_spelled(item) for item in value[:MOST_ROWS]]
    if value and isinstance(value[0], dict):  # Known values and ranges get a line each.
        text = "".join(f"\n    {item}" for item in items)
    else:
        text = ", ".join(items)
    if len(value) > MOST_ROWS:
        return f"{text} and {len(value) - MOST_ROWS:,} more"
    return text


def _reason_lines(report: Fields) -> Iterator[str]:
    # An exported file lacks the settings of training, so their reasons are not shown for it.
    values = dict(_filled(report["model"] | report.get("training", {})))
    rows = [
        {"setting": name, "value": _spelled(values[name]), "why": reason}
        for name, reason in report["reasons"].items()
        if name in values
    ]
    yield table(rows, name_columns=3)
    yield "Every other setting has its recipe's value."


def _decision_lines(decisions: Fields) -> Iterator[str]:
    if not decisions["expert_share"]:
        yield "\nThe seasonal head alone has no router and no attention."
        return
    yield f"\non {decisions['windows']:,} windows:"
    experts = zip(decisions["expert_share"], decisions["expert_weight"], strict=True)
    yield table(
        [
            {"expert": number, "share": share, "mean gate": gate}
            for number, (share, gate) in enumerate(experts)
        ]
    )
    names = decisions["channels"]
    rows = [
        {"channel": names[channel], "attends most to": _most_attended(channel, shares, names)}
        for channel, shares in enumerate(decisions["attention"][:MOST_ROWS])
    ]
    yield table(rows, name_columns=2)


def _most_attended(channel: int, shares: list[float], names: list[str]) -> str:
    """Name the other channels that one attends to, each with its share of the windows."""
    others = [other for other, share in enumerate(shares) if other != channel and share > 0]
    others.sort(key=lambda other: shares[other], reverse=True)
    text = ", ".join(f"{names[other]} {shares[other]:.0%}" for other in others[:_MOST_ATTENDED])
    if len(others) > _MOST_ATTENDED:
        return f"{text} and {len(others) - _MOST_ATTENDED} more"
    return text


def _importance_lines(importance: Fields) -> Iterator[str]:
    yield (
        f"\nthe MAE on {importance['windows']:,} windows "
        f"{_WORDS_FOR_LEARNED[importance['learned']]}, when a known value is another window's:"
    )
    increases = importance["mae_increase"].items()
    yield table([{"known": name, "rises by %": percent} for name, percent in increases])
