"""The backtest: rolling-origin scores of a model on a table, beside naive baselines."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import UNSET, UnsetType
from msgspec.structs import asdict

from duet_core.data.forecast import interval_level
from duet_core.data.splits import Part, Shares
from duet_core.errors import DataError
from duet_core.files import PathLike, check_writable
from duet_core.reports import Report
from duet_core.scoring.baselines import Naive, naive_errors, naive_periods
from duet_core.scoring.metrics import Breakdown
from duet_core.scoring.predictor import Predictor
from duet_core.scoring.ranges import note_unusual_windows
from duet_core.scoring.scorer import Asked, Coverage, Errors, Figure, QuantileScores, Scorer, Scores
from duet_core.scoring.selection import Scope, Seen, Selection, count_seen, select_windows
from duet_core.table_options import TableOptions
from duet_core.tables import Source
from duet_export.backends.runner import LoadedModel
from duet_export.runtime import bounds
from duet_export.runtime.forecaster import Forecaster, opened
from duet_export.runtime.predictor import ModelPredictor
from duet_export.workflows.forecasts_file import recording

log = logging.getLogger(__name__)

_DEFAULT_LEVELS = (80, 95)
_USUAL_QUANTILES = (0.1, 0.5, 0.9)


class Baseline(Scores[Figure], frozen=True):
    """A naive baseline's scores, and the season that it repeats."""

    season: int


class GroupScores(Scores[Figure], frozen=True):
    """The scores of one channel, beside the baselines' there."""

    baselines: dict[str, Scores[Figure]]


class EntityScores(GroupScores, frozen=True):
    """The scores of one entity of a panel."""

    windows: int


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
    sum_quantiles: dict[str, QuantileScores]  # of the whole horizon's total
    entities: dict[str, EntityScores] | UnsetType = UNSET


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
    forecasts: PathLike | None = None,
    table: TableOptions | None = None,
) -> dict[str, Any]:
    """Score every window of `part`, at stride 1. The split defaults to the model's own.

    `forecasts` is a table to write each window's forecast to.
    """
    if forecasts is not None:
        check_writable(forecasts, model, data)
    scope = Scope(part=part, split=split, rows=rows, target=target, from_time=from_time)
    with opened(model) as loaded:
        selection = select_windows(loaded.metadata.task, data, table, scope)
        return score(loaded, selection, level, season, forecasts).as_dict()


def score(
    model: LoadedModel,
    selection: Selection,
    level: Sequence[float] | None,
    season: int | None,
    forecasts: PathLike | None = None,
) -> Evaluation:
    """Score a loaded model and the baselines on the selected windows."""
    table, windows, channels = selection.table, selection.windows, selection.channels
    note_unusual_windows(table, model.metadata.task, windows)
    periods = naive_periods(table, windows, season)
    scales = naive_errors(table, windows, periods.get("seasonal_naive", 1))
    scorer = Scorer(windows, model.metadata.scaling.std, channels, naive_errors=scales)
    predictors: dict[str, Predictor] = {"model": ModelPredictor(model)}
    predictors |= {name: Naive(period) for name, period in periods.items()}
    asked = what_to_score(model, level, channels)
    written = Asked(asked.levels, model.metadata.model.quantiles)

    with recording(forecasts, selection, written) as record:
        errors = scorer.score(
            predictors, {"model": asked}, lambda batch, made: record(batch, made["model"])
        )
        if not errors["model"].count:
            raise DataError(
                f"every value to be forecast in the {selection.part} part is a filled gap"
            )
    return _report(selection, errors, periods, count_seen(selection, model.metadata.table))


def what_to_score(model: LoadedModel, levels: Sequence[float] | None, channels: list[int]) -> Asked:
    """Return the levels that were asked for or the usual ones, and the quantiles to score.

    A point model is scored on its median and its 80% interval's bounds, where it has them.
    """
    learned, intervals = model.metadata.model.quantiles, model.metadata.intervals
    if learned:
        highest = interval_level(max(learned[0], 1 - learned[-1]))
    else:
        highest = max(intervals.levels, default=0) if intervals else 0
    quantiles = learned or (_USUAL_QUANTILES if highest >= interval_level(0.9) else ())
    if levels is not None:
        bounds.check_levels(model.metadata, bounds.as_levels(levels), channels=channels)
        return Asked(bounds.as_levels(levels), quantiles)
    for level in _DEFAULT_LEVELS:
        if level > highest:
            log.info("no coverage at %d%%: the model has no intervals at that level", level)
    return Asked([level for level in _DEFAULT_LEVELS if level <= highest], quantiles)


def _report(
    selection: Selection,
    errors: dict[str, Errors],
    periods: dict[str, int],
    seen: Seen | None,
) -> Evaluation:
    table, own = selection.table, errors["model"]

    def groups(by: Breakdown, names: Sequence[str]) -> dict[str, GroupScores]:
        columns = {name: one.scores(by) for name, one in errors.items()}
        return {
            name: GroupScores(
                **_at(columns["model"], index),
                baselines={one: Scores(**_at(columns[one], index)) for one in periods},
            )
            for index, name in enumerate(names)
        }

    def coverages(by: Breakdown, level: str, names: Sequence[str]) -> dict[str, Coverage[Figure]]:
        columns = own.coverages(by)[level]
        return {name: Coverage(**_at(columns, index)) for index, name in enumerate(names)}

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
            name: Baseline(**asdict(errors[name].scores()), season=period)
            for name, period in periods.items()
        },
        channels=groups("channel", selection.names),
        steps={name: one.scores("step") for name, one in errors.items()},
        intervals=intervals,
        pinball=own.mean_pinball(),
        quantiles=own.quantile_scores(),
        sum_quantiles=own.quantile_scores(of_sums=True),
        entities=entities or UNSET,
    )


def _at(columns: Report, index: int) -> dict[str, Any]:
    """Return one group's figures, out of a report that holds a list for each."""
    return {name: getattr(columns, name)[index] for name in columns.__struct_fields__}
