"""Reports on accuracy, as lines of text."""

from collections.abc import Iterator, Sequence

from duet_export.cli.console import Fields
from duet_export.cli.printing import table

_FIGURES = {"mse": "mse", "mae": "mae", "raw_mse": "raw_mse", "raw_mae": "raw_mae", "mase": "mase"}
_FIGURES |= {"wape %": "wape", "bias %": "bias"}
_OF_INTERVALS = {
    "coverage %": "coverage",
    "width": "width",
    "raw_width": "raw_width",
    "score": "score",
}


def _pick(scores: Fields, headings: dict[str, str]) -> Fields:
    return {heading: scores[key] for heading, key in headings.items()}


def _seen_line(seen: Fields | None) -> str:
    if seen is None:
        return "Whether the model has seen these rows is not known: it or the table lacks dates."
    if not seen["windows"]:
        return f"None is in rows that the model has seen, which end at {seen['validation_end']}."
    return (
        f"{seen['windows']:,} are in rows that the model has seen: {seen['training_windows']:,} in "
        f"its training part (to {seen['training_end']}), and the rest in its validation part (to "
        f"{seen['validation_end']})."
    )


def evaluation_lines(report: Fields, by: Sequence[str]) -> Iterator[str]:
    start, end = report["period"]
    part = "" if report["part"] == "all" else f"{report['part']} "
    yield f"{report['windows']:,} {part}windows, {start} to {end} (mse, mae: scaled)"
    yield _seen_line(report["seen"])
    contenders = {"model": report} | report["baselines"]
    yield table(
        [{"": name.replace("_", " ")} | _pick(one, _FIGURES) for name, one in contenders.items()]
    )
    if intervals := report["intervals"]:
        yield table(
            [{"interval": f"{n}%"} | _pick(one, _OF_INTERVALS) for n, one in intervals.items()]
        )

    # Each breakdown stands beside the baseline that is best overall.
    best = min(report["baselines"], key=lambda name: report["baselines"][name]["mae"])
    if "channel" in by or (not by and 1 < len(report["channels"]) <= 30):
        yield _breakdown(
            "channel",
            report["channels"],
            best,
            {n: one["channels"] for n, one in intervals.items()},
        )
    if "step" in by:
        steps = {name: _by_step(columns) for name, columns in report["steps"].items()}
        groups = {
            n: one | {"baselines": {best: steps[best][n]}} for n, one in steps["model"].items()
        }
        yield _breakdown(
            "step", groups, best, {n: _by_step(one["steps"]) for n, one in intervals.items()}
        )
    if "entity" in by:
        yield _breakdown(
            "entity", report["entities"], best, {n: one["entities"] for n, one in intervals.items()}
        )


def _by_step(columns: Fields) -> Fields:
    rows = zip(*columns.values(), strict=True)
    return {str(step): dict(zip(columns, row, strict=True)) for step, row in enumerate(rows, 1)}


def _breakdown(title: str, groups: Fields, baseline: str, coverages: Fields) -> str:
    rows = []
    for name, scores in groups.items():
        row = {title: name} | _pick(scores, _FIGURES)
        row[f"{baseline.replace('_', ' ')} raw_mae"] = scores["baselines"][baseline]["raw_mae"]
        row |= {f"% within {level}": held[name]["coverage"] for level, held in coverages.items()}
        rows.append(row | ({"windows": scores["windows"]} if "windows" in scores else {}))
    return table(rows)
