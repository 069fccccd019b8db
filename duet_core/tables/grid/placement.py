"""Laying rows on the time grid, so that every gap shows."""

import logging
from typing import NamedTuple

import numpy as np
import pandas as pd

from duet_core.data.arrays import Floats, Integers
from duet_core.errors import DataError
from duet_core.table_options import TableOptions
from duet_core.tables.columns.rows import Rows
from duet_core.tables.grid.frequency import off_grid, stray_time
from duet_core.tables.grid.table import ABSENT, DUPLICATE, EMPTY, INFINITE, OK
from duet_core.tables.grid.timeaxis import TimeAxis

log = logging.getLogger(__name__)

_SPARE_CELLS = 10**7  # what a grid may hold beyond ten times the cells that were read
_LARGEST = float(np.finfo(np.float32).max)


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
    if grid.cells.min() >= -_LARGEST and grid.cells.max() <= _LARGEST:  # a NaN fails both
        return grid._replace(faults=None)
    cells = grid.cells
    faults = np.zeros(cells.shape, np.uint8) if grid.faults is None else grid.faults
    faults[np.isnan(cells) & (faults == OK)] = EMPTY
    faults[np.abs(cells) > _LARGEST] = INFINITE
    cells[faults != OK] = np.nan
    return grid._replace(faults=faults)


def _as_it_lies(rows: Rows, axis: TimeAxis, ticks: Integers) -> Grid | None:
    """The grid, if the rows come entity by entity and step by step, so that only blocks move."""
    if rows.column is not None:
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

    # A slot is a whole row of a wide table, or one cell of a long one.
    slot, values = offsets[entity] + step_of_row, rows.values
    if rows.column is not None:
        slot, values = _once_for_each_time(rows, slot * width + rows.column)
    slots = int(offsets[-1]) * width // values.shape[1]
    counts = np.bincount(slot, minlength=slots)
    if options.duplicates and counts.max() > 1:
        log.info("kept the %s of %d repeated times", options.duplicates, (counts > 1).sum())
        slot, values = _merged(rows, slot, values, options.duplicates)
        counts = counts.clip(max=1)

    cells = np.full((slots, values.shape[1]), np.nan)
    cells[slot] = values
    cells[counts > 1] = np.nan
    faults = np.zeros(cells.shape, np.uint8)
    faults[counts == 0] = ABSENT
    faults[counts > 1] = DUPLICATE
    return Grid(cells.reshape(-1, width), faults.reshape(-1, width), offsets, first, stray)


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


def _once_for_each_time(rows: Rows, slot: Integers) -> tuple[Integers, Floats]:
    """In a long table, a known column repeats its value beside every series."""
    assert rows.column is not None
    is_known = rows.column >= len(rows.channels)
    if not is_known.any():
        return slot, rows.values
    cells = pd.DataFrame({"slot": slot, "value": rows.values[:, 0]})
    keep = ~(is_known & cells.duplicated().to_numpy())
    differing = np.flatnonzero(keep)[(is_known & keep)[keep] & cells[keep].duplicated("slot")]
    if len(differing):
        name = rows.known[rows.column[differing[0]] - len(rows.channels)].name
        raise DataError(
            f"the known column {name!r} has two values for one time ({rows.lines.name} "
            f"{rows.lines[differing[0]]}). If each series has its own, read the table as a panel "
            "with --id-column"
        )
    return slot[keep], rows.values[keep]


def _merged(rows: Rows, slot: Integers, values: Floats, how: str) -> tuple[Integers, Floats]:
    groups = pd.DataFrame(values).groupby(slot)
    merged = groups.agg(how)
    if how == "mean" and rows.column is None:  # categories have none
        for index, feature in enumerate(rows.known, len(rows.channels)):
            if feature.kind == "category":
                merged[index] = groups[index].last()
    return merged.index.to_numpy(), merged.to_numpy()
