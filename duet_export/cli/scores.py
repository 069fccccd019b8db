"""Reports on accuracy, as lines of text."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from duet_export.cli.printing import Fields, pick, table

if TYPE_CHECKING:
    from duet_export.workflows.calibrate import Calibration
    from duet_export.workflows.compare import Comparison
    from duet_export.workflows.evaluate import Evaluation

_MOST_ROWS = 30
_FIGURES = {"mse": "mse", "mae": "mae", "raw_mse": "raw_mse", "raw_mae": "raw_mae", "mase": "mase"}
_FIGURES |= {"wape %": "wape", "bias %": "bias"}
_OF_INTERVALS = {f"{key} %": key for key in ("coverage", "below", "above")}
_OF_INTERVALS |= {key: key for key in ("width", "raw_width", "score")}
_OF_QUANTILES = {"pinball": "pinball", "at or under %": "under"}


def _pick(scores: Fields, headings: dict[str, str]) -> dict[str, Any]:
    return {heading: scores[key] for heading, key in headings.items()}


def _seen_line(seen: Fields | None) -> str:
    if seen is None:
        return (
            "Whether the model has seen these rows is not known: it or the table records no dates."
        )
    if not seen["windows"]:
        return f"None is in rows that the model has seen, which end at {seen['validation_end']}."
    return (
        f"{seen['windows']:,} are in rows that the model has seen: {seen['training_windows']:,} in "
        f"its training part (to {seen['training_end']}), and the rest in its validation part (to "
        f"{seen['validation_end']})."
    )


def evaluation_lines(report: "Evaluation", by: Sequence[str]) -> Iterator[str]:
    """Spell the report of `evaluate`, with the breakdowns in `by`."""
    start, end = report["period"]
    part = "" if report["part"] == "all" else f"{report['part']} "
    yield f"{report['windows']:,} {part}windows, {start} to {end} (mse, mae: scaled)"
    first, last = report["scored_steps"]
    if report["every"] > 1 or first > 1:
        yield f"An origin every {report['every']:,} rows; steps {first} to {last} are scored."
    yield _seen_line(report["seen"])
    contenders: Fields = {"model": report, **report["baselines"]}
    yield table(
        [{"": name.replace("_", " ")} | _pick(one, _FIGURES) for name, one in contenders.items()]
    )
    yield from _defeats(report)
    if intervals := report["intervals"]:
        yield table(
            [{"interval": f"{n}%"} | _pick(one, _OF_INTERVALS) for n, one in intervals.items()]
        )
    if report["pinball"] is not None:
        yield table([_quantile_row(report, share) for share in report["quantiles"]])
        yield f"mean pinball loss: {report['pinball']:.4g} (scaled)"

    yield from _breakdowns(report, by)
    if report["passed"] is not None:
        yield _coverage_verdict(report)


def _defeats(report: Fields) -> Iterator[str]:
    for metric, name in report["beaten_by"].items():
        if name is not None:
            yield (
                f"The {name.replace('_', ' ')} beats the model on {metric.upper()}: "
                f"{report['baselines'][name][metric]:.4g} against {report[metric]:.4g}."
            )


def _coverage_verdict(report: "Evaluation") -> str:
    limit, stock = report["min_coverage"], report["stock"]
    what = (
        f"{stock:g} quantile of totals" if stock else f"{next(iter(report['intervals']))}% interval"
    )
    if report["passed"]:
        return f"\nThe {what} covers at least {limit:g}%."
    from duet_export.workflows.evaluate import held_in_each_period

    held = {name: one or 0 for name, one in held_in_each_period(report).items()}
    worst = min(held, key=held.__getitem__)
    return f"\nFAILED: the {what} covers {held[worst]:.1f}% in {worst}, under {limit:g}%"


def _quantile_row(report: "Evaluation", share: str) -> Fields:
    row = {"quantile": share} | _pick(report["quantiles"][share], _OF_QUANTILES)
    if of_total := report["sum_quantiles"].get(share):
        row |= {f"total: {name}": one for name, one in _pick(of_total, _OF_QUANTILES).items()}
    return row


def _by_step(columns: Fields, first: int) -> Fields:
    rows = zip(*columns.values(), strict=True)
    return {str(step): dict(zip(columns, row, strict=True)) for step, row in enumerate(rows, first)}


def _breakdowns(report: Fields, by: Sequence[str]) -> Iterator[str]:
    """Each stands beside the baseline that is best overall."""
    best = min(report["baselines"], key=lambda name: report["baselines"][name]["mae"])
    intervals, first = report["intervals"].items(), report["scored_steps"][0]

    def breakdown(title: str, groups: Fields, coverages: Fields) -> str:
        rows = []
        for name, scores in groups.items():
            row = {title: name} | _pick(scores, _FIGURES)
            row[f"{best.replace('_', ' ')} raw_mae"] = scores["baselines"][best]["raw_mae"]
            row |= {f"% within {n}": held[name]["coverage"] for n, held in coverages.items()}
            for share, total in scores.get("sum_quantiles", {}).items():
                is_stock = (
                    float(share) == report["stock"] if report["stock"] else float(share) > 0.5
                )
                row |= {f"% totals under {share}": total["under"]} if is_stock else {}
            rows.append(row | ({"windows": scores["windows"]} if "windows" in scores else {}))
        return table(rows)

    if "channel" in by or (not by and 1 < len(report["channels"]) <= _MOST_ROWS):
        yield breakdown("channel", report["channels"], {n: one["channels"] for n, one in intervals})
    if "step" in by:
        own, other = (_by_step(report["steps"][name], first) for name in ("model", best))
        groups = {n: one | {"baselines": {best: other[n]}} for n, one in own.items()}
        yield breakdown("step", groups, {n: _by_step(one["steps"], first) for n, one in intervals})
    if "entity" in by:
        yield breakdown("entity", report["entities"], {n: one["entities"] for n, one in intervals})
    for unit, periods in report["periods"].items():
        held = {
            n: {name: one["intervals"][n] for name, one in periods.items()} for n, _ in intervals
        }
        yield breakdown(unit, periods, held)


def _percent(change: Fields) -> dict[str, Any]:
    low, high = change["interval"] or (None, None)
    return {"change %": change["change"], "95% from": low, "to": high}


def comparison_lines(report: "Comparison") -> Iterator[str]:
    start, end = report["period"]
    windows = f"{report['windows']:,} windows of {report['horizon']} steps"
    yield f"{windows}, {start} to {end}, in OLD's scaled units"
    rows = []
    for name, one in (("OLD", report["old"]), ("NEW", report["new"])):
        row = {"": name} | pick(one, "model", "mse", "mae", "pinball")
        row |= {f"% within {level}": held["coverage"] for level, held in one["intervals"].items()}
        seen = one["seen"]["windows"] if one["seen"] else "not known"
        rows.append(row | {"ms": one["latency_ms"], "windows seen": seen})
    yield table(rows, 2)
    for title, groups in (("channel", report["channels"]), ("entity", report.get("entities", {}))):
        if len(groups) > 1:
            worst = sorted(groups, key=lambda name: -(groups[name]["change"] or 0))[:_MOST_ROWS]
            errors = {f"{side} {report['metric']}": f"{side}_error" for side in ("old", "new")}
            yield table(
                [{title: n} | _pick(groups[n], errors) | _percent(groups[n]) for n in worst]
            )
            if len(groups) > len(worst):
                yield f"the worst {len(worst)} of {len(groups):,}; --json has all"
    yield f"\n{_verdict(report)}"
    if report["passed"] is not None:
        outcome = "within" if report["passed"] else "FAILED: past"
        yield f"{outcome} the limit of {report['max_increase']:+g}%"


def _verdict(report: "Comparison") -> str:
    if report["change"] is None:
        return "OLD has no error on these rows, and NEW has"
    metric = "pinball loss" if report["metric"] == "pinball" else report["metric"].upper()
    change = f"NEW's {metric} is {report['change']:+.2f}% from OLD's"
    if report["interval"] is None:
        return f"{change}; these are too few rows to say how sure that is"
    low, high = report["interval"]
    meaning = "worse" if low > 0 else "better" if high < 0 else "no clear difference"
    return f"{change} (95% interval {low:+.2f}% to {high:+.2f}%): {meaning}"


def calibration_lines(report: "Calibration") -> Iterator[str]:
    start, end = report["period"]
    yield f"{report['windows']:,} windows, {start} to {end}"
    rows = [
        {"": when, "interval": f"{level}%"} | _pick(one, _OF_INTERVALS)
        for when, intervals in (("before", report["before"]), ("after", report["after"]))
        for level, one in intervals.items()
    ]
    if rows:
        yield table(rows, 2)
    if report["after"]:
        yield '"after" is estimated on the last third of the rows, from the first two thirds alone.'
    else:
        yield "These are too few rows to estimate the coverage afterwards."
    yield f"wrote {report['output']}"
