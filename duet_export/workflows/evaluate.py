"""Rolling-origin scores of a model on a table, beside naive baselines."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import UNSET, UnsetType
from msgspec.structs import asdict

from duet_core.data.arrays import Float32
from duet_core.data.splits import Part, Shares
from duet_core.data.tensors import HISTORY
from duet_core.data.windows import Windows
from duet_core.errors import DataError
from duet_core.files import PathLike, check_writable
from duet_core.scoring.baselines import naive, naive_errors, naive_periods
from duet_core.scoring.metrics import Breakdown
from duet_core.scoring.scorer import Bands, Coverage, Errors, Figure, Scores, at
from duet_core.scoring.selection import Scope, Seen, Selection, count_seen, select
from duet_core.tables.files.sources import Source
from duet_core.tables.options import TableOptions
from duet_export.backends.registry import open_model
from duet_export.backends.runner import LoadedModel
from duet_export.runtime import arrays, bounds
from duet_export.runtime.forecaster import Forecaster, loaded_model
from duet_export.workflows.forecasts_file import recording

log = logging.getLogger(__name__)

_DEFAULT_LEVELS = (80, 95)


class Baseline(Scores[Figure], frozen=True):
    season: int


class GroupScores(Scores[Figure], frozen=True):
    baselines: dict[str, Scores[Figure]]


class EntityScores(GroupScores, frozen=True):
    windows: int


class IntervalScores(Coverage[Figure], frozen=True):
    channels: dict[str, Coverage[Figure]]
    steps: Coverage[list[Figure]]
    entities: dict[str, Coverage[Figure]] | UnsetType = UNSET


class Evaluation(Scores[Figure], frozen=True):
    windows: int
    part: Part
    period: list[str]
    seen: Seen | None  # None where it is not known
    baselines: dict[str, Baseline]
    channels: dict[str, GroupScores]
    steps: dict[str, Scores[list[Figure]]]
    intervals: dict[str, IntervalScores]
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
    loaded = loaded_model(model) if isinstance(model, Forecaster) else open_model(model)
    scope = Scope(part=part, split=split, rows=rows, target=target, from_time=from_time)
    selection = select(loaded.metadata, data, table, scope)
    return score(loaded, selection, level, season, forecasts).as_dict()


def score(
    model: LoadedModel,
    selection: Selection,
    level: Sequence[float] | None,
    season: int | None,
    forecasts: PathLike | None = None,
) -> Evaluation:
    table, windows, channels = selection.table, selection.windows, selection.channels
    metadata, horizon, std = model.metadata, windows.horizon, model.metadata.scaling.std[channels]
    periods = naive_periods(table, windows, season)
    scales = naive_errors(table, windows, periods.get("seasonal_naive", 1))[:, channels]
    errors = {name: Errors(horizon, std, scales) for name in ("model", *periods)}
    levels = scored_levels(model, level, channels)
    bands = {one: Bands(horizon, len(scales), std, one) for one in levels}

    with recording(forecasts, selection) as record:
        for batch in windows.batches():
            entity, outcomes = table.entity_of_row[batch.starts], batch.outcomes()[..., channels]
            forecast, intervals = forecast_batch(model, batch, levels)
            errors["model"].add(entity, forecast[..., channels], outcomes)
            for name, period in periods.items():
                errors[name].add(entity, naive(batch, period)[..., channels], outcomes)
            for one, (lower, upper) in intervals.items():
                bands[one].add(entity, lower[..., channels], upper[..., channels], outcomes)
            record(batch, forecast, intervals)
        if errors["model"].scores().mse is None:
            raise DataError(
                f"every value to be forecast in the {selection.part} part is a filled gap"
            )
    return _report(selection, errors, bands, periods, count_seen(selection, metadata.table))


def forecast_batch(
    model: LoadedModel, batch: Windows, levels: Sequence[float], steps: int | None = None
) -> tuple[Float32, dict[float, tuple[Float32, Float32]]]:
    inputs, observed = batch.inputs(), batch.history_observed()
    forecast = arrays.predict(model, inputs, steps)
    return forecast, {
        level: bounds.around(model.metadata, forecast.copy(), inputs[HISTORY], level, observed)
        for level in levels
    }


def scored_levels(
    model: LoadedModel, asked: Sequence[float] | None, channels: list[int]
) -> list[float]:
    intervals = model.metadata.intervals
    if asked is None:
        highest = max(intervals.levels, default=0) if intervals else 0
        for level in _DEFAULT_LEVELS:
            if level > highest:
                log.info("no coverage at %d%%: the model has no intervals at that level", level)
        return [level for level in _DEFAULT_LEVELS if level <= highest]
    bounds.check_levels(model.metadata, bounds.as_levels(asked), channels=channels)
    return bounds.as_levels(asked)


def _report(
    selection: Selection,
    errors: dict[str, Errors],
    bands: dict[float, Bands],
    periods: dict[str, int],
    seen: Seen | None,
) -> Evaluation:
    table, own = selection.table, errors["model"]

    def groups(by: Breakdown, names: Sequence[str]) -> dict[str, GroupScores]:
        columns = {name: one.scores(by) for name, one in errors.items()}
        return {
            name: GroupScores(
                **at(columns["model"], index),
                baselines={one: Scores(**at(columns[one], index)) for one in periods},
            )
            for index, name in enumerate(names)
        }

    def coverages(band: Bands, by: Breakdown, names: Sequence[str]) -> dict[str, Coverage[Figure]]:
        columns = band.scores(by)
        return {name: Coverage(**at(columns, index)) for index, name in enumerate(names)}

    ids = [] if table.ids is None else table.ids.tolist()
    counts = np.bincount(table.entity_of_row[selection.windows.starts], minlength=len(ids))
    entities = {
        name: EntityScores(**asdict(scores), windows=int(count))
        for (name, scores), count in zip(groups("entity", ids).items(), counts, strict=False)
    }
    intervals = {
        f"{level:g}": IntervalScores(
            **asdict(band.scores()),
            channels=coverages(band, "channel", selection.names),
            steps=band.scores("step"),
            entities=coverages(band, "entity", ids) or UNSET,
        )
        for level, band in bands.items()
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
        entities=entities or UNSET,
    )
