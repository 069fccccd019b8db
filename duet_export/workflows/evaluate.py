"""The backtest: rolling-origin scores of a model on a table, beside naive baselines."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec import UNSET, UnsetType
from msgspec.structs import asdict, replace

from duet_core.data.splits import Part, Shares
from duet_core.errors import ConfigError, DataError, check_number
from duet_core.files import PathLike, check_writable
from duet_core.reports import Report
from duet_core.scoring.baselines import MovingMean, Naive, naive_errors, naive_periods
from duet_core.scoring.metrics import Breakdown
from duet_core.scoring.predictor import Predictor
from duet_core.scoring.ranges import note_unusual_windows
from duet_core.scoring.schedule import Periods, Schedule, Steps
from duet_core.scoring.scorer import Asked, Coverage, Errors, Figure, QuantileScores, Scorer, Scores
from duet_core.scoring.selection import Scope, Seen, Selection, count_seen, select_windows
from duet_core.table_options import TableOptions
from duet_core.tables import Source
from duet_export.backends.runner import LoadedModel
from duet_export.runtime import bounds
from duet_export.runtime.forecaster import Forecaster, opened
from duet_export.runtime.predictor import ModelPredictor
from duet_export.workflows.forecasts_file import recording


class Baseline(Scores[Figure], frozen=True):
    """A naive baseline's scores, and the rows that it repeats or averages."""

    season: int


class GroupScores(Scores[Figure], frozen=True):
    """The scores of one channel, beside the baselines' there."""

    baselines: dict[str, Scores[Figure]]


class EntityScores(GroupScores, frozen=True):
    """The scores of one entity of a panel."""

    windows: int


class PeriodScores(GroupScores, frozen=True):
    """The scores of the outcomes in one day, week or month."""

    pinball: Figure
    intervals: dict[str, Coverage[Figure]]


class IntervalScores(Coverage[Figure], frozen=True):
    """One interval's figures, overall and by group."""

    channels: dict[str, Coverage[Figure]]
    steps: Coverage[list[Figure]]
    entities: dict[str, Coverage[Figure]] | UnsetType = UNSET


class Evaluation(Scores[Figure], frozen=True):
    """The report of `evaluate`."""

    windows: int
    part: Part
    period: list[str]
    seen: Seen | None  # None where it is not known
    baselines: dict[str, Baseline]
    channels: dict[str, GroupScores]
    steps: dict[str, Scores[list[Figure]]]
    intervals: dict[str, IntervalScores]
    pinball: Figure  # the mean over `quantiles`, in scaled units
    quantiles: dict[str, QuantileScores]
    sum_quantiles: dict[str, QuantileScores]  # of the total up to the last scored step
    every: int
    scored_steps: list[int]  # the first and the last, counted from 1
    beaten_by: dict[str, str | None]  # for "mse" and "mae", the best baseline that does better
    periods: dict[str, dict[str, PeriodScores]]  # by unit, and then by date
    min_coverage: float | None
    passed: bool | None  # None without a limit
    entities: dict[str, EntityScores] | UnsetType = UNSET


@dataclass(frozen=True, kw_only=True)
class Figures:
    """What to measure on the selected windows."""

    level: Sequence[float] | None = None
    season: int | None = None
    periods: Sequence[str] = ()
    min_coverage: float | None = None

    def __post_init__(self) -> None:
        check_number("--min-coverage", self.min_coverage, "a percentage")
        if self.min_coverage is None:
            return
        if not 0 <= self.min_coverage <= 100:
            raise ConfigError(f"--min-coverage is a percentage, got {self.min_coverage:g}")
        if len(bounds.as_levels(self.level)) != 1:
            raise ConfigError("--min-coverage tests one interval, so give one --level, such as 80")


def evaluate(
    model: Forecaster | PathLike,
    data: Source,
    *,
    part: Part = "test",
    split: Shares | None = None,
    rows: int | None = None,
    target: Sequence[str] | None = None,
    level: Sequence[float] | None = None,
    season: int | None = None,
    from_time: object = None,
    every: int = 1,
    steps: Steps | None = None,
    by: str | Sequence[str] = (),
    min_coverage: float | None = None,
    forecasts: PathLike | None = None,
    table: TableOptions | None = None,
) -> dict[str, Any]:
    """Score the windows of `part`. The split defaults to the model's own.

    A forecast is made `every` so many rows, and its `steps`, such as (13, 36), are scored. `by`
    names periods: "day", "week" or "month". `forecasts` is a table to write each forecast to.
    """
    if forecasts is not None:
        check_writable(forecasts, model, data)
    schedule = Schedule(every, steps)
    scope = Scope(
        part=part, split=split, rows=rows, target=target, from_time=from_time, schedule=schedule
    )
    periods = [by] if isinstance(by, str) else by
    figures = Figures(level=level, season=season, periods=periods, min_coverage=min_coverage)
    with opened(model) as loaded:
        selection = select_windows(loaded.metadata.task, data, table, scope)
        return score(loaded, selection, figures, forecasts).as_dict()


def score(
    model: LoadedModel, selection: Selection, figures: Figures, forecasts: PathLike | None = None
) -> Evaluation:
    """Score a loaded model and the baselines on the selected windows."""
    table, windows, channels = selection.table, selection.windows, selection.channels
    note_unusual_windows(table, model.metadata.task, windows)
    seasons = naive_periods(table, windows, figures.season)
    baselines: dict[str, Predictor] = {name: Naive(rows) for name, rows in seasons.items()}
    baselines["moving_mean"] = MovingMean.suited_to(table, windows, figures.season)
    periods = {unit: Periods.of(table, unit) for unit in figures.periods}
    scorer = Scorer(
        windows,
        model.metadata.scaling.std,
        channels,
        naive_errors=naive_errors(table, windows, seasons.get("seasonal_naive", 1)),
        steps=selection.steps,
        periods={unit: one.of_row for unit, one in periods.items()},
    )
    predictors = {"model": ModelPredictor(model), **baselines}
    asked = bounds.what_to_score(model.metadata, figures.level, channels)
    written = Asked(asked.levels, model.metadata.model.quantiles)

    with recording(forecasts, selection, written) as record:
        errors = scorer.score(
            predictors, {"model": asked}, lambda batch, made: record(batch, made["model"])
        )
        if not errors["model"].count:
            raise DataError(
                f"every value to be forecast in the {selection.part} part is a filled gap"
            )
    seen = count_seen(selection, model.metadata.table)
    report = _report(selection, errors, baselines, periods, seen)
    return report if figures.min_coverage is None else _judged(report, figures.min_coverage)


def _judged(report: Evaluation, limit: float) -> Evaluation:
    """Hold the one interval's coverage to the limit, overall and in every period."""
    groups: list[Evaluation | PeriodScores] = [
        report,
        *(one for unit in report.periods.values() for one in unit.values()),
    ]
    held = [one.coverage for group in groups for one in group.intervals.values()]
    passed = held[0] is not None and all(one >= limit for one in held if one is not None)
    return replace(report, min_coverage=limit, passed=passed)


def _report(
    selection: Selection,
    errors: dict[str, Errors],
    baselines: Mapping[str, Predictor],
    periods: Mapping[str, Periods],
    seen: Seen | None,
) -> Evaluation:
    table, own = selection.table, errors["model"]

    def groups(by: Breakdown, names: Sequence[str]) -> dict[str, GroupScores]:
        columns = {name: one.scores(by) for name, one in errors.items()}
        return {
            name: GroupScores(
                **_at(columns["model"], index),
                baselines={one: Scores(**_at(columns[one], index)) for one in baselines},
            )
            for index, name in enumerate(names)
        }

    def coverages(by: Breakdown, level: str, names: Sequence[str]) -> dict[str, Coverage[Figure]]:
        columns = own.coverages(by)[level]
        return {name: Coverage(**_at(columns, index)) for index, name in enumerate(names)}

    def by_period(unit: str, names: list[str]) -> dict[str, PeriodScores]:
        scores, pinball, held = groups(unit, names), own.mean_pinball(unit), own.coverages(unit)
        return {
            name: PeriodScores(
                **asdict(scores[name]),
                pinball=pinball[index],
                intervals={level: Coverage(**_at(one, index)) for level, one in held.items()},
            )
            for index, name in enumerate(names)
            if scores[name].mse is not None
        }

    def best_baseline(metric: str) -> str | None:
        best = min(baselines, key=lambda name: errors[name].loss(metric))
        return best if errors[best].loss(metric) < own.loss(metric) else None

    ids = [] if table.ids is None else table.ids.tolist()
    counts = np.bincount(selection.windows.entities(), minlength=len(ids))
    entities = {
        name: EntityScores(**asdict(scores), windows=int(count))
        for (name, scores), count in zip(groups("entity", ids).items(), counts, strict=False)
    }
    intervals = {
        level: IntervalScores(
            **asdict(overall),
            channels=coverages("channel", level, selection.names),
            steps=own.coverages("step")[level],
            entities=coverages("entity", level, ids) or UNSET,
        )
        for level, overall in own.coverages().items()
    }
    return Evaluation(
        **asdict(own.scores()),
        windows=len(selection.windows),
        part=selection.part,
        period=selection.period,
        seen=seen,
        baselines={
            name: Baseline(**asdict(errors[name].scores()), season=baseline.lookback)
            for name, baseline in baselines.items()
        },
        channels=groups("channel", selection.names),
        steps={name: one.scores("step") for name, one in errors.items()},
        intervals=intervals,
        pinball=own.mean_pinball(),
        quantiles=own.quantile_scores(),
        sum_quantiles=own.quantile_scores(of_sums=True),
        every=selection.schedule.every,
        scored_steps=[selection.steps.start + 1, selection.steps.stop],
        beaten_by={metric: best_baseline(metric) for metric in ("mse", "mae")},
        periods={unit: by_period(unit, one.names) for unit, one in periods.items()},
        min_coverage=None,
        passed=None,
        entities=entities or UNSET,
    )


def _at(columns: Report, index: int) -> dict[str, Any]:
    """Return one group's figures, out of a report that holds a list for each."""
    return {name: getattr(columns, name)[index] for name in columns.__struct_fields__}
