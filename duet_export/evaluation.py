"""Rolling-origin scores of a model on a table, beside naive baselines."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np

from duet_core.data.arrays import Floats
from duet_core.data.dataset import check_rows
from duet_core.data.metrics import Coverage, Errors, ratio
from duet_core.data.options import TableOptions
from duet_core.data.reader import read_table
from duet_core.data.sources import Source
from duet_core.data.splits import Part, Shares
from duet_core.data.table import Table
from duet_core.data.windows import Windows
from duet_core.errors import ConfigError, DataError
from duet_core.files import PathLike
from duet_export.runtime.forecaster import Forecaster
from duet_export.runtime.frames import reported_channels

log = logging.getLogger(__name__)

_DEFAULT_LEVELS = (80, 95)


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
    forecaster = model if isinstance(model, Forecaster) else Forecaster.load(model)
    scored = select(forecaster, data, part, split, rows, target, table)
    return score(forecaster, scored, level, season)


@dataclass(frozen=True)
class Selection:
    table: Table
    windows: Windows
    channels: list[int]
    part: Part


def select(
    forecaster: Forecaster,
    data: Source,
    part: Part,
    split: Shares | None,
    rows: int | None,
    target: Sequence[str] | None,
    options: TableOptions | None,
) -> Selection:
    if part not in get_args(Part):
        raise ConfigError(f"part must be one of {get_args(Part)}, got {part!r}")
    if part == "all" and (split is not None or rows is not None):
        raise ConfigError("--part all scores the whole table, so it takes no --split or --rows")
    schema, lookback, horizon = forecaster._metadata.table, forecaster.lookback, forecaster.horizon
    parts = schema.split.changed(split, rows)
    table = read_table(data, options, schema)
    check_rows(table, rows)
    if rows is None and part != "all" and parts.rows not in (None, table.steps):
        used = min(parts.rows or 0, table.steps)
        log.info(
            "the model recorded --rows %d; splitting %d of %d rows", parts.rows, used, table.steps
        )
    windows = table.windows(lookback, horizon, parts, part)
    if not len(windows):
        start, stop = parts.bounds(table.steps, part)
        raise DataError(
            f"the {part} part has {stop - start:,} rows after {start:,} earlier ones, and a window "
            f"needs {horizon} after {lookback}. Give more rows or another --split, or score the "
            "whole table with --part all"
        )
    return Selection(table, windows, reported_channels(table, schema, target), part)


def score(
    forecaster: Forecaster, selection: Selection, level: Sequence[float] | None, season: int | None
) -> dict[str, Any]:
    table, windows, channels = selection.table, selection.windows, selection.channels
    scaler, intervals = forecaster._scaler, forecaster._metadata.intervals
    if level is None:
        levels: list[float] = [n for n in _DEFAULT_LEVELS if intervals and n in intervals.levels]
    else:
        levels = np.ravel(level).tolist()
        intervals = forecaster._intervals(levels, None)
    std = scaler.std[channels]
    periods = {"last_value": 1}
    if usable := _usable_season(selection, season):
        periods["seasonal_naive"] = usable
    errors = {name: Errors(windows.horizon, std) for name in ("model", *periods)}
    coverage = {one: Coverage(std) for one in levels}
    by_entity = np.zeros((4, len(table.first_ticks)))  # windows, cells, squared, absolute

    for batch in windows.batches():
        history, future = batch.history(), batch.outcomes()[..., channels]
        observed = ~np.isnan(future)
        residual = forecaster.predict(history)[..., channels] - future
        scaled = errors["model"].add(residual, observed)
        for name, period in periods.items():
            errors[name].add(_naive(batch, period)[..., channels] - future, observed)
        for one in levels:
            assert intervals is not None
            half_width = intervals.half_width(history, scaler, one)[..., channels]
            coverage[one].add(residual, half_width, observed)
        sums = [values.sum((1, 2)) for values in (observed, np.square(scaled), np.abs(scaled))]
        np.add.at(
            by_entity.T,
            table.entity_of_row[batch.starts],
            np.stack([np.ones(len(batch)), *sums], 1),
        )
    if not errors["model"].count.any():
        raise DataError(f"every value to be forecast in the {selection.part} part is a filled gap")

    names = [table.channels[channel] for channel in channels]
    ticks = table.ticks[windows.starts + windows.lookback]
    last = int(ticks.max()) + (windows.horizon - 1) * table.axis.step
    report = errors["model"].scores() | {
        "windows": len(windows),
        "part": selection.part,
        "period": [table.axis.describe(int(ticks.min())), table.axis.describe(last)],
        "baselines": {name: errors[name].scores() | {"season": n} for name, n in periods.items()},
        "channels": _by_name(names, errors["model"].scores(0)),
        "steps": {name: one.scores(1) for name, one in errors.items()},
        "intervals": {
            f"{one:g}": held.scores() | {"channels": _by_name(names, held.scores(per_channel=True))}
            for one, held in coverage.items()
        },
    }
    if table.ids is not None:
        counts, cells, squared, absolute = by_entity
        figures = {"mse": ratio(squared, cells), "mae": ratio(absolute, cells)}
        figures["windows"] = counts.astype(int).tolist()
        report["entities"] = _by_name([str(one) for one in table.ids], figures)
    return report


def _by_name(names: list[str], columns: dict[str, list[Any]]) -> dict[str, dict[str, Any]]:
    return {name: {key: one[at] for key, one in columns.items()} for at, name in enumerate(names)}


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
