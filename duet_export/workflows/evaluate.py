"""Rolling-origin scores of a model on a table, beside naive baselines."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import UNSET, UnsetType
from msgspec.structs import asdict

from duet_core.data.arrays import Floats
from duet_core.data.splits import Part, Shares
from duet_core.data.tensors import HISTORY
from duet_core.data.windows import Windows
from duet_core.errors import ConfigError, DataError
from duet_core.files import PathLike
from duet_core.tables.options import TableOptions
from duet_core.tables.sources import Source
from duet_export.backends.registry import open_model
from duet_export.backends.runner import LoadedModel
from duet_export.runtime import arrays, bounds
from duet_export.runtime.forecaster import Forecaster, loaded_model
from duet_export.runtime.frames import as_levels
from duet_export.workflows.scoring import Bands, Coverage, Errors, Figure, Scores, at
from duet_export.workflows.selection import Scope, Seen, Selection, count_seen, select

log = logging.getLogger(__name__)

_DEFAULT_LEVELS = (80, 95)


class Baseline(Scores[Figure], frozen=True):
    season: int


class EntityScores(Scores[Figure], frozen=True):
    windows: int


class IntervalScores(Coverage[Figure], frozen=True):
    channels: dict[str, Coverage[Figure]]


class Evaluation(Scores[Figure], frozen=True):
    windows: int
    part: Part
    period: list[str]
    seen: Seen | None  # None where it is not known
    baselines: dict[str, Baseline]
    channels: dict[str, Scores[Figure]]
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
    table: TableOptions | None = None,
) -> dict[str, Any]:
    """Score every window of `part`, at stride 1. The split defaults to the model's own."""
    loaded = loaded_model(model) if isinstance(model, Forecaster) else open_model(model)
    scope = Scope(part=part, split=split, rows=rows, target=target)
    return score(loaded, select(loaded.metadata, data, table, scope), level, season).as_dict()


def score(
    model: LoadedModel, selection: Selection, level: Sequence[float] | None, season: int | None
) -> Evaluation:
    table, windows, channels = selection.table, selection.windows, selection.channels
    metadata = model.metadata
    periods = {"last_value": 1}
    if usable := _usable_season(selection, season):
        periods["seasonal_naive"] = usable
    sizes = windows.horizon, len(table.first_ticks), metadata.scaling.std[channels]
    errors = {name: Errors(*sizes) for name in ("model", *periods)}
    bands = {one: Bands(*sizes) for one in _levels(model, level, channels)}

    for batch in windows.batches():
        inputs, outcomes = batch.inputs(), batch.outcomes()[..., channels]
        entity = table.entity_of_row[batch.starts]
        forecast, observed = arrays.predict(model, inputs), batch.history_observed()
        errors["model"].add(entity, forecast[..., channels], outcomes)
        for name, period in periods.items():
            errors[name].add(entity, _naive(batch, period)[..., channels], outcomes)
        for one, band in bands.items():
            lower, upper = bounds.around(metadata, forecast.copy(), inputs[HISTORY], one, observed)
            band.add(entity, lower[..., channels], upper[..., channels], outcomes)
    if errors["model"].scores().mse is None:
        raise DataError(f"every value to be forecast in the {selection.part} part is a filled gap")
    return _report(selection, errors, bands, periods, count_seen(selection, metadata.table))


def _levels(model: LoadedModel, asked: Sequence[float] | None, channels: list[int]) -> list[float]:
    intervals = model.metadata.intervals
    if asked is None:
        highest = max(intervals.levels, default=0) if intervals else 0
        for level in _DEFAULT_LEVELS:
            if level > highest:
                log.info("no coverage at %d%%: the model has no intervals at that level", level)
        return [level for level in _DEFAULT_LEVELS if level <= highest]
    bounds.check_levels(model.metadata, as_levels(asked), channels=channels)
    return as_levels(asked)


def _report(
    selection: Selection,
    errors: dict[str, Errors],
    bands: dict[float, Bands],
    periods: dict[str, int],
    seen: Seen | None,
) -> Evaluation:
    table, names, own = selection.table, selection.names, errors["model"]
    by_channel, intervals = own.scores("channel"), {}
    for level, band in bands.items():
        held = band.scores("channel")
        channels = {name: Coverage(**at(held, index)) for index, name in enumerate(names)}
        intervals[f"{level:g}"] = IntervalScores(**asdict(band.scores()), channels=channels)
    entities: dict[str, EntityScores] | UnsetType = UNSET
    if table.ids is not None:
        by_entity = own.scores("entity")
        counts = np.bincount(
            table.entity_of_row[selection.windows.starts], minlength=len(table.ids)
        )
        entities = {
            str(name): EntityScores(**at(by_entity, index), windows=int(counts[index]))
            for index, name in enumerate(table.ids)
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
        channels={name: Scores(**at(by_channel, index)) for index, name in enumerate(names)},
        steps={name: one.scores("step") for name, one in errors.items()},
        intervals=intervals,
        entities=entities,
    )


def _naive(batch: Windows, period: int) -> Floats:
    """The last `period` rows, repeated. They may reach back past the model's lookback."""
    steps = np.arange(batch.horizon) % period - period
    repeated: Floats = batch.values[(batch.starts + batch.lookback)[:, None] + steps]
    return repeated


def _usable_season(selection: Selection, asked: int | None) -> int | None:
    table, windows = selection.table, selection.windows
    if asked is not None and asked < 1:
        raise ConfigError(f"--season must be at least 1, got {asked}")
    season = asked or table.axis.season
    if season is None:
        log.info(
            "no seasonal baseline: the frequency has no obvious season; give one with --season"
        )
        return None
    starts = windows.starts + windows.lookback - season
    reach = starts >= table.bounds[table.entity_of_row[windows.starts]]
    if not reach.all() or table.touch_gaps(starts, season).any():
        log.info("no seasonal baseline: some windows lack %d complete rows before them", season)
        return None
    return season
