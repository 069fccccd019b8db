"""Laying rows on their time grid, so that every gap shows."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from duet_core.data.arrays import Floats, Integers
from duet_core.logs import log
from duet_core.table_options import Duplicates
from duet_core.tables.columns.rows import Rows
from duet_core.tables.context import ReadContext
from duet_core.tables.grid.misfits import check_span, off_grid
from duet_core.tables.grid.runs import blocks, counting_from
from duet_core.tables.grid.table import (
    ABSENT,
    DUPLICATE,
    EMPTY,
    INFINITE,
    OK,
    Table,
)
from duet_core.tables.grid.timeaxis import TimeAxis

# Models read float32, so anything larger is as good as infinite.
LARGEST = float(np.finfo(np.float32).max)

# From about this length on, copying each block is faster than listing the rows to take.
_ROWS_WORTH_A_COPY = 100


class _Grid(NamedTuple):
    """The cells on their grid. `Table` explains the fields."""

    cells: Floats
    faults: NDArray[np.uint8] | None
    offsets: Integers
    first_ticks: Integers
    stray: str | None = None


def place_on_grid(
    rows: Rows, axis: TimeAxis, ticks: Integers, context: ReadContext, sentinel: str | None
) -> Table:
    """Put each row at its entity and time, and mark every cell that holds no reading."""
    grid = _in_blocks(rows, axis, ticks) or _scattered(rows, axis, ticks, context)
    grid = _with_faults_marked(grid)
    return Table(
        cells=grid.cells,
        faults=grid.faults,
        offsets=grid.offsets,
        first_ticks=grid.first_ticks,
        stray=grid.stray,
        axis=axis,
        channels=rows.channels,
        known=rows.known,
        entities=rows.entities,
        time_source=rows.time_source,
        typed=rows.typed,
        context=context,
        sentinel=sentinel,
        ignored_ends=_last_times(rows) if context.options.ignore_time and rows.known else None,
    )


def _with_faults_marked(grid: _Grid) -> _Grid:
    """Add the empty and the infinite cells to the faults, and put NaN in every faulty cell."""
    cells = grid.cells
    # A NaN fails both comparisons.
    are_readings = cells.min() >= -LARGEST and cells.max() <= LARGEST
    if are_readings and (grid.faults is None or not grid.faults.any()):
        return grid._replace(faults=None)
    faults = np.zeros(cells.shape, np.uint8) if grid.faults is None else grid.faults
    faults[np.isnan(cells) & (faults == OK)] = EMPTY
    faults[(cells > LARGEST) | (cells < -LARGEST)] = INFINITE
    is_unusable = (faults == INFINITE) | (faults == DUPLICATE)
    if is_unusable.any():
        cells = np.where(is_unusable, np.nan, cells)
    return grid._replace(cells=cells, faults=faults)


def _last_times(rows: Rows) -> pd.Series | None:
    """Return the time of each entity's last value."""
    if rows.times is None:
        return None
    has_value = rows.has_value
    return pd.Series(rows.times[has_value]).groupby(rows.entity[has_value]).max()


def _in_blocks(rows: Rows, axis: TimeAxis, ticks: Integers) -> _Grid | None:
    """Return the grid, if the rows come entity by entity and step by step, so only blocks move."""
    if rows.given is not None and not rows.given.all():
        return None
    follows_on = np.empty(len(ticks) - 1, bool)
    for block in blocks(len(follows_on)):
        follows_on[block] = ticks[1:][block] - ticks[:-1][block] == axis.step
    if rows.entities is None:
        if not follows_on.all():
            return None
        return _Grid(rows.values, None, np.array([0, len(ticks)]), ticks[:1].copy())

    changes_entity = rows.entity[1:] != rows.entity[:-1]
    if np.count_nonzero(changes_entity) != len(rows.entities) - 1:
        return None
    starts = np.concatenate([[0], np.flatnonzero(changes_entity) + 1])
    order = rows.entity[starts].argsort()
    has_one_block_each = (rows.entity[starts[order]] == np.arange(len(starts))).all()
    if not (has_one_block_each and (follows_on | changes_entity).all()):
        return None

    stops = np.concatenate([starts[1:], [len(ticks)]])
    lengths = (stops - starts)[order]
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    cells = rows.values
    if (starts[order] != offsets[:-1]).any():
        cells = _reordered(cells, starts[order], offsets)
    return _Grid(cells, None, offsets, ticks[starts[order]])


def _reordered(cells: Floats, sources: Integers, offsets: Integers) -> Floats:
    """Move the block that starts at each of the `sources` to its offset."""
    lengths = np.diff(offsets)
    if lengths.mean() < _ROWS_WORTH_A_COPY:
        return cells[counting_from(sources, lengths)]
    moved = np.empty_like(cells)
    for source, offset, length in np.stack([sources, offsets[:-1], lengths], 1).tolist():
        moved[offset : offset + length] = cells[source : source + length]
    return moved


def _scattered(rows: Rows, axis: TimeAxis, ticks: Integers, context: ReadContext) -> _Grid:
    """Return the grid of rows that come in any order, and may skip or repeat times."""
    entity_count = 1 if rows.entities is None else len(rows.entities)
    first_ticks = np.full(entity_count, ticks.max())
    last_ticks = np.full(entity_count, ticks.min() - axis.step)
    np.minimum.at(first_ticks, rows.entity, ticks)
    np.maximum.at(last_ticks, rows.entity, ticks)
    # An entity whose only bin was left out has no rows.
    lengths = ((last_ticks - first_ticks) // axis.step + 1).clip(min=0)
    offsets = np.concatenate([[0], np.cumsum(lengths)])

    slot = np.empty_like(ticks)
    for block in blocks(len(ticks)):
        entity = rows.entity[block]
        elapsed = ticks[block] - first_ticks[entity]
        steps = elapsed // axis.step
        if (steps * axis.step != elapsed).any():
            raise off_grid(rows, axis, ticks)
        slot[block] = offsets[entity] + steps
    grid_rows = int(offsets[-1])
    stray = check_span(rows, axis, ticks, grid_rows, context.options)

    # `counts` says how many rows each cell has, in one column for all unless the table was long.
    counts = np.bincount(slot, minlength=grid_rows).astype(np.int32)[:, None]
    shares_slots = counts.max() > 1
    if rows.given is not None:
        counts = np.zeros((grid_rows, rows.width), np.int32)
        np.add.at(counts, slot, rows.given)
    values = rows.values
    duplicates = context.options.duplicates
    if shares_slots:
        slot, values = _merged(rows, slot, duplicates or "first")

    cells = np.full((rows.width, grid_rows), np.nan).T
    cells[slot] = values
    faults = np.zeros(cells.shape, np.uint8)
    np.copyto(faults, ABSENT, where=counts == 0)
    is_repeated = counts > 1
    if not duplicates:
        np.copyto(faults, DUPLICATE, where=is_repeated)
    elif is_repeated.any():
        # A choice that was made at training deserves more notice than one made in this call.
        note = log.info if context.given.duplicates else log.warning
        note("kept the %s of %d repeated times", duplicates, is_repeated.any(1).sum())
    return _Grid(cells, faults, offsets, first_ticks, stray)


def _merged(rows: Rows, slot: Integers, which: Duplicates) -> tuple[Integers, Floats]:
    """Return each slot once, with one value in each column."""
    by_slot = pd.DataFrame(rows.values).groupby(slot)
    merged = by_slot.agg(which)
    if which == "mean":
        for column, feature in enumerate(rows.known, len(rows.channels)):
            if feature.kind == "category":
                # Categories have no mean.
                merged[column] = by_slot[column].last()
    return merged.index.to_numpy(), merged.to_numpy()
