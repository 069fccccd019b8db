"""The report of evaluate."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from duet_export.cli.reports.layout import (
    BAND_COLUMNS,
    MOST_ROWS,
    Fields,
    headed,
    in_words,
    table,
)

if TYPE_CHECKING:
    from duet_export.workflows.evaluation_report import Evaluation

# These are the headings of the scores, and their keys in the report.
_ERROR_COLUMNS = {
    "mse": "mse",
    "mae": "mae",
    "raw_mse": "raw_mse",
    "raw_mae": "raw_mae",
    "mase": "mase",
    "wape %": "wape",
    "bias %": "bias",
}
_QUANTILE_COLUMNS = {"pinball": "pinball", "at or under %": "under"}


def evaluation_lines(report: "Evaluation", by: Sequence[str]) -> Iterator[str]:
    """Spell the scores of the model and the baselines, with the breakdowns that `by` names."""
    yield from _scope_lines(report)
    contenders: Fields = {"model": report, **report["baselines"]}
    yield table(
        [
            {"": in_words(name)} | headed(scores, _ERROR_COLUMNS)
            for name, scores in contenders.items()
        ]
    )
    yield from _defeat_lines(report)
    if bands := report["intervals"]:
        yield table(
            [
                {"interval": f"{level}%"} | headed(scores, BAND_COLUMNS)
                for level, scores in bands.items()
            ]
        )
    if report["pinball"] is not None:
        yield table([_quantile_row(report, quantile) for quantile in report["quantiles"]])
        yield f"mean pinball loss: {report['pinball']:.4g} (scaled)"
    yield from _breakdowns(report, by)
    if report["passed"] is not None:
        yield _coverage_verdict(report)


def _scope_lines(report: "Evaluation") -> Iterator[str]:
    """Say which windows and steps were scored."""
    start, end = report["period"]
    windows = "windows" if report["part"] == "all" else f"{report['part']} windows"
    yield f"{report['windows']:,} {windows}, {start} to {end} (mse, mae: scaled)"
    first, last = report["scored_steps"]
    if report["every"] > 1 or first > 1:
        yield f"An origin every {report['every']:,} rows; steps {first} to {last} are scored."
    yield _seen_line(report["seen"])


def _seen_line(seen: Fields | None) -> str:
    if seen is None:
        return "Whether the model has seen these rows is not known: it or the table has no dates."
    if not seen["windows"]:
        return f"None is in rows that the model has seen, which end at {seen['validation_end']}."
    return (
        f"{seen['windows']:,} are in rows that the model has seen: {seen['training_windows']:,} in "
        f"its training part (to {seen['training_end']}), and the rest in its validation part (to "
        f"{seen['validation_end']})."
    )


def _defeat_lines(report: Fields) -> Iterator[str]:
    """Name each baseline that is better than the model."""
    for metric, baseline in report["beaten_by"].items():
        if baseline is not None:
            yield (
                f"The {in_words(baseline)} beats the model on {metric.upper()}: "
                f"{report['baselines'][baseline][metric]:.4g} against {report[metric]:.4g}."
            )


def _quantile_row(report: "Evaluation", quantile: str) -> Fields:
    row = {"quantile": quantile} | headed(report["quantiles"][quantile], _QUANTILE_COLUMNS)
    if scores_of_total := report["sum_quantiles"].get(quantile):
        for heading, score in headed(scores_of_total, _QUANTILE_COLUMNS).items():
            row[f"total: {heading}"] = score
    return row


def _coverage_verdict(report: "Evaluation") -> str:
    from duet_export.workflows.evaluation_report import held_in_each_period

    limit = report["min_coverage"]
    if report["stock"]:
        subject = f"{report['stock']:g} quantile of totals"
    else:
        subject = f"{min(report['intervals'])}% interval"
    if report["passed"]:
        return f"\nThe {subject} covers at least {limit:g}%."
    # A period in which nothing could be scored has failed nothing.
    held = held_in_each_period(report)
    coverages = {period: coverage for period, coverage in held.items() if coverage is not None}
    if not coverages:
        return f"\nFAILED: no outcome could be scored against the {subject}"
    worst = min(coverages, key=lambda period: coverages[period])
    return f"\nFAILED: the {subject} covers {coverages[worst]:.1f}% in {worst}, under {limit:g}%"


def _breakdowns(report: Fields, by: Sequence[str]) -> Iterator[str]:
    """Yield a table for each breakdown. Channels get one unasked, if there are a few."""
    bands = report["intervals"]
    has_a_few_channels = 1 < len(report["channels"]) <= MOST_ROWS
    if "channel" in by or (not by and has_a_few_channels):
        band_scores = {level: band["channels"] for level, band in bands.items()}
        yield _breakdown(report, "channel", report["channels"], band_scores)
    if "step" in by:
        yield _step_breakdown(report)
    if "entity" in by:
        band_scores = {level: band["entities"] for level, band in bands.items()}
        yield _breakdown(report, "entity", report["entities"], band_scores)
    for unit, periods in report["periods"].items():
        band_scores = {
            level: {name: period["intervals"][level] for name, period in periods.items()}
            for level in bands
        }
        yield _breakdown(report, unit, periods, band_scores)


def _step_breakdown(report: Fields) -> str:
    first_step = report["scored_steps"][0]
    baseline = _best_baseline(report)
    model_scores = _by_step(report["steps"]["model"], first_step)
    baseline_scores = _by_step(report["steps"][baseline], first_step)
    for step, scores in model_scores.items():
        scores["baselines"] = {baseline: baseline_scores[step]}
    band_scores = {
        level: _by_step(band["steps"], first_step) for level, band in report["intervals"].items()
    }
    return _breakdown(report, "step", model_scores, band_scores)


def _by_step(lists: Fields, first_step: int) -> dict[str, dict[str, Any]]:
    """Turn a list of steps for each score into the scores of each step."""
    steps = enumerate(zip(*lists.values(), strict=True), first_step)
    return {str(step): dict(zip(lists, scores, strict=True)) for step, scores in steps}


def _best_baseline(report: Fields) -> str:
    return str(min(report["baselines"], key=lambda name: report["baselines"][name]["mae"]))


def _breakdown(report: Fields, heading: str, groups: Fields, band_scores: Fields) -> str:
    """Lay out the scores of each group, beside those of the baseline that is best overall.

    `groups` has the scores by a group's name. `band_scores` has them by level, and then by name.
    """
    baseline = _best_baseline(report)
    rows = []
    for name, scores in groups.items():
        row = {heading: name} | headed(scores, _ERROR_COLUMNS)
        row[f"{in_words(baseline)} raw_mae"] = scores["baselines"][baseline]["raw_mae"]
        for level, scores_by_name in band_scores.items():
            row[f"% within {level}"] = scores_by_name[name]["coverage"]
        for quantile, scores_of_total in scores.get("sum_quantiles", {}).items():
            if _is_stock_level(float(quantile), report["stock"]):
                row[f"% totals under {quantile}"] = scores_of_total["under"]
        if "windows" in scores:
            row["windows"] = scores["windows"]
        rows.append(row)
    return table(rows)


def _is_stock_level(quantile: float, stock: float | None) -> bool:
    """Tell whether stock is held to this quantile. With none given, any above the median may be."""
    return quantile > 0.5 if stock is None else quantile == stock
