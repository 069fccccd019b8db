"""The report of compare."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from duet_export.cli.reports.layout import MOST_ROWS, Fields, pick, table

if TYPE_CHECKING:
    from duet_export.workflows.compare import Comparison


def comparison_lines(report: "Comparison") -> Iterator[str]:
    """Spell both models' scores, the change by channel and entity, and the verdict."""
    start, end = report["period"]
    windows = f"{report['windows']:,} windows of {report['horizon']} steps"
    yield f"{windows}, {start} to {end}, in OLD's scaled units"
    rows = [_model_row("OLD", report["old"]), _model_row("NEW", report["new"])]
    yield table(rows, name_columns=2)
    yield from _change_lines("channel", report["channels"], report["metric"])
    yield from _change_lines("entity", report.get("entities", {}), report["metric"])
    yield f"\n{_verdict(report)}"
    if report["passed"] is not None:
        outcome = "within" if report["passed"] else "FAILED: past"
        yield f"{outcome} the limit of {report['max_increase']:+g}%"


def _model_row(role: str, scores: Fields) -> Fields:
    row = {"": role} | pick(scores, "model", "mse", "mae", "pinball")
    for level, band in scores["intervals"].items():
        row[f"% within {level}"] = band["coverage"]
    row["ms"] = scores["latency_ms"]
    row["windows seen"] = scores["seen"]["windows"] if scores["seen"] else "not known"
    return row


def _change_lines(heading: str, changes: Fields, metric: str) -> Iterator[str]:
    """Lay out the channels or entities that got worst. A lone one would repeat the verdict."""
    if len(changes) < 2:
        return
    ranked = sorted(changes, key=lambda name: changes[name]["change"] or 0, reverse=True)
    rows = []
    for name in ranked[:MOST_ROWS]:
        change = changes[name]
        low, high = change["interval"] or (None, None)
        rows.append(
            {
                heading: name,
                f"old {metric}": change["old_error"],
                f"new {metric}": change["new_error"],
                "change %": change["change"],
                "95% from": low,
                "to": high,
            }
        )
    yield table(rows)
    if len(changes) > MOST_ROWS:
        yield f"the worst {MOST_ROWS} of {len(changes):,}; --json has all"


def _verdict(report: "Comparison") -> str:
    if report["change"] is None:
        return "OLD forecasts these rows exactly and NEW does not, so the change has no percentage"
    metric = "pinball loss" if report["metric"] == "pinball" else report["metric"].upper()
    change = f"NEW's {metric} is {report['change']:+.2f}% from OLD's"
    if report["interval"] is None:
        return f"{change}; these are too few rows to say how sure that is"
    low, high = report["interval"]
    if low > 0:
        meaning = "worse"
    elif high < 0:
        meaning = "better"
    else:
        meaning = "no clear difference"
    return f"{change} (95% interval {low:+.2f}% to {high:+.2f}%): {meaning}"
