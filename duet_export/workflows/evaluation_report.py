"""The report of `evaluate`, which puts a model's scores beside those of naive baselines."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NotRequired

import numpy as np

from duet_core.data.schema import Part
from duet_core.scoring.leakage import Seen
from duet_core.scoring.scorer import Coverage, Errors, Figure, QuantileScores, Scores
from duet_export.workflows.backtests import Backtest

# Scores by step are a list for each figure, with an entry for each step.
Columns = dict[str, list[Figure]]


class Baseline(Scores):
    """A naive baseline's scores, and the number of rows that it repeats or averages."""

    season: int


class GroupScores(Scores):
    """The scores of one channel, entity or period, beside the baselines' there."""

    baselines: dict[str, Scores]
    sum_quantiles: dict[str, QuantileScores]
    windows: NotRequired[int]  # Only an entity has this.
    pinball: NotRequired[Figure]  # Only a period has this and the next.
    intervals: NotRequired[dict[str, Coverage]]


class IntervalScores(Coverage):
    """One interval's figures, overall and by group."""

    channels: dict[str, Coverage]
    steps: Columns
    entities: NotRequired[dict[str, Coverage]]


class Evaluation(Scores):
    """The report of `evaluate`. Intervals and quantiles are keyed by their level as text."""

    windows: int
    part: Part
    period: list[str]  # These are the first and the last time that is scored.
    seen: Seen | None  # It is None where what the model has seen is not known.
    baselines: dict[str, Baseline]
    channels: dict[str, GroupScores]
    steps: dict[str, Columns]  # These are for "model", and for each baseline.
    intervals: dict[str, IntervalScores]
    pinball: Figure  # This is the mean over `quantiles`, in scaled units.
    quantiles: dict[str, QuantileScores]
    sum_quantiles: dict[str, QuantileScores]  # They are of the total up to the last scored step.
    every: int
    scored_steps: list[int]  # These are the first and the last, counted from 1.
    beaten_by: dict[str, str | None]  # For "mse" and "mae", this names any baseline that wins.
    periods: dict[str, dict[str, GroupScores]]  # They are keyed by unit, and then by date.
    min_coverage: float | None
    stock: float | None
    passed: bool | None  # It is None without a `min_coverage`.
    entities: NotRequired[dict[str, GroupScores]]


@dataclass(frozen=True)
class Results:
    """The errors of a model and its baselines in one backtest."""

    backtest: Backtest
    model: Errors
    baselines: Mapping[str, Errors]
    baseline_rows: Mapping[str, int]  # These are the rows that each repeats or averages.
    period_names: Mapping[str, list[str]]  # They are keyed by unit, such as "month".

    def report(self, every: int, min_coverage: float | None, stock: float | None) -> Evaluation:
        """Gather all the figures, and test the coverage against any limit."""
        selection = self.backtest.selection
        everyone = {"model": self.model, **self.baselines}
        report = Evaluation(
            **self.model.scores()[0],  # type: ignore[typeddict-item]
            windows=len(selection.windows),
            part=selection.part,
            period=selection.period,
            seen=self.backtest.seen,
            baselines={
                name: Baseline(**errors.scores()[0], season=self.baseline_rows[name])
                for name, errors in self.baselines.items()
            },
            channels=self._groups("channel", selection.names),
            steps={name: _as_columns(errors.scores("step")) for name, errors in everyone.items()},
            intervals=self._intervals(),
            pinball=self.model.mean_pinball(),
            quantiles=_of_group(self.model.quantile_scores(), 0),
            sum_quantiles=_of_group(self.model.quantile_scores(of_sums=True), 0),
            every=every,
            scored_steps=[selection.steps.start + 1, selection.steps.stop],
            beaten_by={metric: self._better_baseline(metric) for metric in ("mse", "mae")},
            periods={unit: self._periods(unit) for unit in self.period_names},
            min_coverage=min_coverage,
            stock=stock,
            passed=None,
        )
        if selection.table.ids is not None:
            report["entities"] = self._entities(selection.table.ids.tolist())
        if min_coverage is not None:
            overall, *of_periods = held_in_each_period(report).values()
            measured = [coverage for coverage in of_periods if coverage is not None]
            report["passed"] = overall is not None and min([overall, *measured]) >= min_coverage
        return report

    def _groups(self, by: str, names: Sequence[str]) -> dict[str, GroupScores]:
        of_model = self.model.scores(by)
        of_baselines = {name: errors.scores(by) for name, errors in self.baselines.items()}
        of_totals = self.model.quantile_scores(by, of_sums=True)
        return {
            name: GroupScores(
                **of_model[group],  # type: ignore[typeddict-item]
                baselines=_of_group(of_baselines, group),
                sum_quantiles=_of_group(of_totals, group),
            )
            for group, name in enumerate(names)
        }

    def _entities(self, ids: list[str]) -> dict[str, GroupScores]:
        entities = self._groups("entity", ids)
        windows = np.bincount(self.backtest.selection.windows.entities(), minlength=len(ids))
        for scores, count in zip(entities.values(), windows.tolist(), strict=True):
            scores["windows"] = count
        return entities

    def _periods(self, unit: str) -> dict[str, GroupScores]:
        """Return the scores of those days, weeks or months in which anything was scored."""
        periods = self._groups(unit, self.period_names[unit])
        pinball = self.model.mean_pinball(unit)
        coverages = self.model.coverages(unit)
        for group, scores in enumerate(periods.values()):
            scores["pinball"] = pinball[group]
            scores["intervals"] = _of_group(coverages, group)
        return {name: scores for name, scores in periods.items() if scores["mse"] is not None}

    def _intervals(self) -> dict[str, IntervalScores]:
        selection = self.backtest.selection
        by_channel = self.model.coverages("channel")
        by_step = self.model.coverages("step")
        intervals = {
            level: IntervalScores(
                **overall,  # type: ignore[typeddict-item]
                channels=dict(zip(selection.names, by_channel[level], strict=True)),
                steps=_as_columns(by_step[level]),
            )
            for level, overall in self.model.overall_coverage().items()
        }
        if (ids := selection.table.ids) is not None:
            for level, by_entity in self.model.coverages("entity").items():
                intervals[level]["entities"] = dict(zip(ids, by_entity, strict=True))
        return intervals

    def _better_baseline(self, metric: str) -> str | None:
        """Name the best baseline, if it beats the model."""
        losses = {name: errors.loss(metric) for name, errors in self.baselines.items()}
        better = [name for name, loss in losses.items() if loss < self.model.loss(metric)]
        return min(better, key=losses.__getitem__, default=None)


def held_in_each_period(report: Evaluation) -> dict[str, Figure]:
    """Return the coverage of a report's stock level or one interval, overall and by period."""

    def coverage(scores: Any) -> Any:
        if report["stock"]:
            return scores["sum_quantiles"][f"{report['stock']:g}"]["under"]
        return next(iter(scores["intervals"].values()))["coverage"]

    coverages = {"all rows": coverage(report)}
    for unit, periods in report["periods"].items():
        for name, scores in periods.items():
            coverages[f"{unit} {name}"] = coverage(scores)
    return coverages


def _of_group(figures: Mapping[str, Sequence[Any]], group: int) -> dict[str, Any]:
    """Pick one group's entry from each of several lists."""
    return {name: by_group[group] for name, by_group in figures.items()}


def _as_columns(steps: Sequence[Mapping[str, Any]]) -> Columns:
    return {figure: [step[figure] for step in steps] for figure in steps[0]}
