"""Finding a table's frequency, and laying its rows on that grid so that every gap shows."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from duet_core.data.arrays import Floats, Integers
from duet_core.errors import DataError
from duet_core.logs import log
from duet_core.table_options import TableOptions
from duet_core.tables.columns.rows import Rows
from duet_core.tables.context import ReadContext
from duet_core.tables.grid.resampling import Rule
from duet_core.tables.grid.table import ABSENT, DUPLICATE, EMPTY, INFINITE, OK
from duet_core.tables.grid.timeaxis import DAY, TimeAxis, date_axis, number_axis
from duet_core.tables.values.zones import local_times, micros

_SECONDS = {"W": 604_800, "D": 86_400, "h": 3600, "min": 60, "s": 1}
_MOST_STRAYS = 3
_LONG_JUMP = 30  # steps
_SPARE_CELLS = 10**7  # what a grid may hold beyond ten times the cells that were read
_LARGEST = float(np.finfo(np.float32).max)


def find_axis(rows: Rows, context: ReadContext, rule: Rule | None) -> tuple[TimeAxis, Integers]:
    """Return the time axis that the rows lie on, and each row's tick on it."""
    if rows.times is None or context.options.ignore_time:
        axis, ticks = TimeAxis(), count_rows(rows)
    elif isinstance(rows.times, pd.DatetimeIndex):
        axis = date_axis(rows.times, rows.entity, context.frequency)
        # Days without rows stay out of a working week, unless they are to add up to zero.
        is_daily_level = rule and rule.span == DAY and rule.how != "sum"
        keeps_its_week = axis.unit == "business day" and is_daily_level
        if rule is not None and not keeps_its_week:
            axis = rule.axis(rows.times)
        if rule is None and axis.frequency != context.frequency:
            _check_no_stray_weekday(rows, axis)
        ticks = axis.ticks(rows.times)
    else:
        axis, ticks = number_axis(rows.times, rows.entity)
    if not axis.step:
        raise DataError(
            "the time column needs two different times to show a frequency. To take the rows as "
            "consecutive steps, pass --ignore-time"
        )
    return axis, ticks


def _check_no_stray_weekday(rows: Rows, axis: TimeAxis) -> None:
    """One Saturday among weekdays would otherwise make a gap of every other Saturday."""
    if axis.unit not in ("day", "business day") or axis.step != 1:
        return
    assert isinstance(rows.times, pd.DatetimeIndex)
    days = local_times(rows.times).astype("datetime64[D]").astype(np.int64)
    present = days.min() + np.flatnonzero(np.bincount(days - days.min()))
    counts = np.bincount(present % 7, minlength=7)
    rare = (counts > 0) & (counts <= min(counts.max() // 5, _MOST_STRAYS))
    if rare.any() and counts.max() >= 0.8 * (np.ptp(days) / 7):
        row = int(rare[days % 7].argmax())
        time = rows.times[row]
        raise DataError(
            f"{time.date()} on {rows.lines.name} {rows.lines[row]} is a {time.day_name()}, and "
            "hardly any other row is. Remove such rows, or take the rows as consecutive steps "
            "with --ignore-time"
        )


def count_rows(rows: Rows) -> Integers:
    """Each row's number in its entity, from 1, in order of time if there are times."""
    if rows.times is None and rows.entities is None:
        return np.arange(1, len(rows.entity) + 1)
    order = pd.Series(np.zeros(len(rows.entity)) if rows.times is None else rows.times)
    return order.groupby(rows.entity).rank(method="first").to_numpy(np.int64)


def check_frequency(axis: TimeAxis, context: ReadContext) -> None:
    """Refuse a table whose frequency is not the model's, or whose clock may not be."""
    expected, schema = context.frequency, context.schema
    has_clock = axis.unit == "time" or axis.clock
    if schema and axis.zone and has_clock and not context.options.timezone:
        schema.check_zone(str(axis.zone), "name the clock of its training table with --timezone")
    if expected is None or axis.frequency == expected:
        return
    if axis.frequency is None:
        if not context.options.ignore_time:
            log.warning("the table has no dates, so its rows are taken to be %s apart", expected)
        return
    raise DataError(
        f"the model was trained on data at frequency {expected}, and this table is at "
        f"{axis.frequency}. If it is finer, gather its rows with --resample, such as "
        f"{expected}:mean; otherwise train a model on it"
    )


def off_grid(rows: Rows, axis: TimeAxis, ticks: Integers) -> DataError:
    """Return the error that names a time which lies between the grid's steps."""
    phase, entity = pd.Series(ticks % axis.step), rows.entity
    # Blame the rarest phase, which need not be the one that differs from the first row.
    rarest = phase.groupby([entity, phase.to_numpy()]).transform("size")
    mixed = phase.groupby(entity).transform("nunique") > 1
    row = int(rarest.where(mixed, len(ticks)).argmin())
    where = f"{axis.describe(ticks[row])} is off the regular grid of the other times"
    where += f" ({rows.lines.name} {rows.lines[row]})"
    as_steps = "--ignore-time takes the rows as consecutive steps"
    if axis.frequency is None:
        return DataError(f"{where}. Correct it; or {as_steps}")
    assert isinstance(rows.times, pd.DatetimeIndex)
    seconds = np.median(np.diff(np.unique(micros(rows.times) / 1e6)))
    step = _round_step(float(seconds))
    return DataError(
        f"{where}. For readings that come a little early or late, --resample {step} moves each to "
        f"the nearest step. For events, choose a bin and how to gather them, as in --resample "
        f"1h:sum. Otherwise {as_steps}"
    )


def _round_step(seconds: float) -> str:
    """In the largest unit of which it is nearly a whole number."""
    if seconds > 27 * _SECONDS["D"]:
        return "M"
    for unit, size in _SECONDS.items():
        count = round(seconds / size)
        if abs(count * size - seconds) < 0.05 * seconds:
            return unit if count == 1 and unit.isupper() else f"{count}{unit}"
    return f"{max(round(1000 * seconds), 1)}ms"


def stray_time(rows: Rows, axis: TimeAxis, ticks: Integers) -> tuple[str, bool] | None:
    """Describe a time that lies far from all others, and say whether it is the latest."""
    distinct = np.unique(ticks)
    jumps = np.diff(distinct)
    at = int(jumps.argmax())
    before, after = distinct[: at + 1], distinct[at + 1 :]
    strays, others = (after, before) if len(after) <= len(before) else (before, after)
    if (
        len(strays) > _MOST_STRAYS
        or len(others) < 3 * len(strays)
        or jumps[at] < _LONG_JUMP * axis.step
    ):
        return None
    edges = axis.times(distinct[at : at + 2])
    most_of_a_year = axis.frequency is not None and (edges[1] - edges[0]).days > 200
    if jumps[at] < np.ptp(others) and not most_of_a_year:
        return None
    row = int(np.argmax(ticks == strays[0]))
    message = (
        f"{axis.describe(strays[0])} on {rows.lines.name} {rows.lines[row]} lies far from the "
        f"other times, which run from {axis.describe(others[0])} to {axis.describe(others[-1])}. "
        "Correct it, or remove that row"
    )
    return message, strays is after


class Grid(NamedTuple):
    """The cells on their grid. `Table` explains the fields."""

    cells: Floats
    faults: Integers | None  # None if no cell is a gap
    offsets: Integers
    first_ticks: Integers
    stray: str | None = None  # about a first time that lies far before the others


def place_on_grid(rows: Rows, axis: TimeAxis, ticks: Integers, options: TableOptions) -> Grid:
    """Put each row at its entity and time, and mark every cell that is a gap."""
    grid = _as_it_lies(rows, axis, ticks) or _scattered(rows, axis, ticks, options)
    is_whole = grid.faults is None or not grid.faults.any()
    if is_whole and grid.cells.min() >= -_LARGEST and grid.cells.max() <= _LARGEST:  # a NaN fails
        return grid._replace(faults=None)
    cells = grid.cells
    faults = np.zeros(cells.shape, np.uint8) if grid.faults is None else grid.faults
    faults[np.isnan(cells) & (faults == OK)] = EMPTY
    faults[np.abs(cells) > _LARGEST] = INFINITE
    cells[faults != OK] = np.nan
    return grid._replace(faults=faults)


def _as_it_lies(rows: Rows, axis: TimeAxis, ticks: Integers) -> Grid | None:
    """The grid, if the rows come entity by entity and step by step, so that only blocks move."""
    if rows.given is not None and not rows.given.all():
        return None
    starts = np.concatenate([[0], np.flatnonzero(rows.entity[1:] != rows.entity[:-1]) + 1])
    order = rows.entity[starts].argsort()
    if (rows.entity[starts[order]] != np.arange(len(starts))).any():
        return None
    steps = np.diff(ticks)
    steps[starts[1:] - 1] = axis.step
    if (steps != axis.step).any():
        return None
    lengths = np.diff(starts, append=len(ticks))[order]
    offsets, cells = np.concatenate([[0], np.cumsum(lengths)]), rows.values
    if (moves := starts[order] - offsets[:-1]).any():
        cells = cells.T.take(np.arange(len(ticks)) + moves.repeat(lengths), axis=1).T
    return Grid(cells, None, offsets, ticks[starts[order]])


def _scattered(rows: Rows, axis: TimeAxis, ticks: Integers, options: TableOptions) -> Grid:
    entity, width = rows.entity, rows.width
    first, last = np.full((2, entity.max() + 1), [[ticks.max()], [ticks.min()]])
    np.minimum.at(first, entity, ticks)
    np.maximum.at(last, entity, ticks)
    step_of_row, beside = np.divmod(ticks - first[entity], axis.step)
    if beside.any():
        raise off_grid(rows, axis, ticks)
    offsets = np.concatenate([[0], np.cumsum((last - first) // axis.step + 1).clip(min=0)])
    stray = _check_span(rows, axis, ticks, int(offsets[-1]), options)

    slot, values = offsets[entity] + step_of_row, rows.values
    counts = np.bincount(slot, minlength=int(offsets[-1]))[:, None]
    is_merged = counts.max() > 1
    if rows.given is not None:
        counts = np.zeros((len(counts), width), np.int32)
        np.add.at(counts, slot, rows.given)
    if is_merged:
        groups = pd.DataFrame(values).groupby(slot)
        merged = groups.agg(options.duplicates or "first")
        for index, feature in enumerate(rows.known, len(rows.channels)):
            if feature.kind == "category" and options.duplicates == "mean":  # which they lack
                merged[index] = groups[index].last()
        slot, values = merged.index.to_numpy(), merged.to_numpy()
    if options.duplicates and counts.max() > 1:
        log.info("kept the %s of %d repeated times", options.duplicates, (counts > 1).any(1).sum())
        counts = counts.clip(max=1)

    cells = np.full((len(counts), width), np.nan)
    cells[slot] = values
    faults = np.select([counts == 0, counts > 1], [ABSENT, DUPLICATE], OK).astype(np.uint8)
    return Grid(cells, np.broadcast_to(faults, cells.shape).copy(), offsets, first, stray)


def _check_span(
    rows: Rows, axis: TimeAxis, ticks: Integers, grid_rows: int, options: TableOptions
) -> str | None:
    if grid_rows * rows.width <= rows.values.size or axis.unit == "row":
        return None
    stray, is_latest = stray_time(rows, axis, ticks) or (None, False)
    too_empty = grid_rows * rows.width > 10 * rows.values.size + _SPARE_CELLS
    if stray and (is_latest or options.fill or too_empty):
        raise DataError(stray)
    if too_empty:
        distinct = np.unique(ticks)
        jump = int(np.diff(distinct).argmax())
        raise DataError(
            f"the times leave nearly all of their grid empty; the longest jump is from "
            f"{axis.describe(distinct[jump])} to {axis.describe(distinct[jump + 1])}. For events, "
            "gather them into bins, as with --resample 1h:sum; or take the rows as consecutive "
            "steps with --ignore-time"
        )
    return stray
