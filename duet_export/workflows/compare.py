"""May I ship this? Two models on the same forecast origins, in the old one's units."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec import UNSET, UnsetType

from duet_core.data.arrays import Floats, Integers
from duet_core.errors import ConfigError, DataError
from duet_core.files import PathLike
from duet_core.reports import Report
from duet_core.scoring.origins import Question, shared_origins
from duet_core.scoring.scorer import Bands, Coverage, Figure
from duet_core.scoring.selection import Seen, Selection, count_seen
from duet_core.scoring.uncertainty import ratio_margin
from duet_core.tables.files.sources import Source
from duet_core.tables.options import TableOptions
from duet_export.backends.registry import open_model
from duet_export.backends.runner import LoadedModel
from duet_export.runtime import arrays
from duet_export.runtime.forecaster import Forecaster, loaded_model
from duet_export.workflows import latency
from duet_export.workflows.evaluate import forecast_batch, scored_levels

_TIMING_SECONDS = 0.25


class Change(Report, frozen=True):
    """In percent of OLD's MSE, above zero where NEW is worse."""

    old_mse: Figure
    new_mse: Figure
    change: Figure
    interval: list[float] | None  # 95%; None with too few origins


class Contender(Report, frozen=True):
    model: str
    mse: float
    mae: float
    intervals: dict[str, Coverage[Figure]]
    latency_ms: float  # the median for one window
    seen: Seen | None


class Comparison(Report, frozen=True):
    windows: int
    horizon: int
    period: list[str]
    old: Contender
    new: Contender
    change: Figure
    interval: list[float] | None
    max_increase: float | None
    passed: bool | None  # None without a limit
    channels: dict[str, Change]
    entities: dict[str, Change] | UnsetType = UNSET


def compare(
    old: Forecaster | PathLike,
    new: Forecaster | PathLike,
    data: Source,
    *,
    from_time: object = None,
    max_increase: float | None = None,
    target: Sequence[str] | None = None,
    level: Sequence[float] | None = None,
    device: str | None = None,
    threads: int | None = None,
    table: TableOptions | None = None,
) -> dict[str, Any]:
    """By default on the rows that neither has seen. `passed` is False past `max_increase`."""
    if max_increase is not None and not np.isfinite(max_increase):
        raise ConfigError(f"--max-increase is a percentage, got {max_increase}")
    models = [
        loaded_model(one) if isinstance(one, Forecaster) else open_model(one, device, threads)
        for one in (old, new)
    ]
    question = Question(data, table, from_time, target)
    selections = shared_origins(models[0].metadata, models[1].metadata, question)
    std = models[0].metadata.scaling.std[selections[0].channels]
    sides = [_score(*pair, std, level) for pair in zip(models, selections, strict=True)]
    return _report([str(old), str(new)], sides, max_increase).as_dict()


@dataclass(frozen=True)
class _Side:
    model: LoadedModel
    selection: Selection
    squared: Floats  # summed over the steps, [windows, channels], as are the next two
    absolute: Floats
    cells: Floats
    bands: dict[float, Bands]


def _score(
    model: LoadedModel, selection: Selection, std: Floats, level: Sequence[float] | None
) -> _Side:
    windows, channels = selection.windows, selection.channels
    levels = scored_levels(model, level, channels)
    bands = {one: Bands(windows.horizon, 1, std, one) for one in levels}
    sums = []
    for batch in windows.batches():
        outcomes = batch.outcomes()[..., channels]
        forecast, intervals = forecast_batch(model, batch, levels, windows.horizon)
        errors = (forecast[..., channels] - outcomes) / std
        sums.append([np.nansum(one, 1) for one in (errors**2, np.abs(errors), ~np.isnan(errors))])
        for one, (lower, upper) in intervals.items():
            as_one_entity = np.zeros(len(batch), np.int64)
            bands[one].add(as_one_entity, lower[..., channels], upper[..., channels], outcomes)
    squared, absolute, cells = np.concatenate(sums, 1)
    if not cells.any():
        raise DataError("every value to be forecast is a filled gap")
    return _Side(model, selection, squared, absolute, cells, bands)


def _change(sides: list[_Side], windows: Integers, channels: slice) -> Change:
    """Entities at one origin share the same luck, so their errors are added up first."""
    selection = sides[0].selection
    ticks = selection.table.step_of_row[selection.windows.starts[windows]]
    _, origin = np.unique(ticks, return_inverse=True)
    by_window = (side.squared[windows, channels].sum(1) for side in sides)
    old, new = (np.bincount(origin, one).astype(np.float64) for one in by_window)
    cells = sides[0].cells[windows, channels].sum()
    if not cells:
        return Change(None, None, None, None)
    old_mse, new_mse = float(old.sum() / cells), float(new.sum() / cells)
    if not old_mse:
        return Change(old_mse, new_mse, None if new_mse else 0.0, None)
    change, margin = (
        100 * (new_mse / old_mse - 1),
        ratio_margin(new, old, selection.windows.horizon),
    )
    interval = None if margin is None else [change - 100 * margin, change + 100 * margin]
    return Change(old_mse, new_mse, change, interval)


def _contenders(names: list[str], sides: list[_Side]) -> list[Contender]:
    timers = {}
    for index, side in enumerate(sides):
        window = side.selection.windows[:1]
        timers[index] = latency.wall_clock(
            arrays.predict, side.model, window.inputs(), window.horizon
        )
    samples = latency.measure(timers, _TIMING_SECONDS)
    return [
        Contender(
            model=name,
            mse=float(side.squared.sum() / side.cells.sum()),
            mae=float(side.absolute.sum() / side.cells.sum()),
            intervals={f"{level:g}": band.scores() for level, band in side.bands.items()},
            latency_ms=latency.percentiles(samples[index])[0],
            seen=count_seen(side.selection, side.model.metadata.table),
        )
        for index, (name, side) in enumerate(zip(names, sides, strict=True))
    ]


def _report(names: list[str], sides: list[_Side], max_increase: float | None) -> Comparison:
    selection = sides[0].selection
    table, windows = selection.table, selection.windows
    every, whole = np.arange(len(windows)), slice(None)
    overall = _change(sides, every, whole)
    entities = {}
    if table.ids is not None:
        scored, firsts = np.unique(table.entity_of_row[windows.starts], return_index=True)
        for entity, own in zip(scored, np.split(every, firsts[1:]), strict=True):
            entities[table.ids[entity]] = _change(sides, own, whole)
    old, new = _contenders(names, sides)
    within = None if max_increase is None else new.mse <= old.mse * (1 + max_increase / 100)
    return Comparison(
        windows=len(windows),
        horizon=windows.horizon,
        period=selection.period,
        old=old,
        new=new,
        change=overall.change,
        interval=overall.interval,
        max_increase=max_increase,
        passed=within,
        channels={
            name: _change(sides, every, slice(index, index + 1))
            for index, name in enumerate(selection.names)
        },
        entities=entities or UNSET,
    )
