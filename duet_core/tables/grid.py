"""Placing rows on the time grid, and filling its gaps."""

import logging

import numpy as np
import pandas as pd

from duet_core.data.arrays import Floats, Integers
from duet_core.errors import DataError
from duet_core.tables.faults import ABSENT, DUPLICATE, EMPTY, INFINITE, SOUND
from duet_core.tables.table import Table
from duet_core.tables.timeaxis import TimeAxis

log = logging.getLogger(__name__)

_SPARE_CELLS = 10**7  # what a grid may hold beyond ten times the cells that were read


def place_on_grid(
    values: Floats,
    entity: Integers,
    ticks: Integers,
    channel: Integers | None,
    channels: int,
    axis: TimeAxis,
    duplicates: str | None,
) -> tuple[Floats, Integers, Integers, Integers]:
    """A table's values, faults, bounds and first ticks. `channel` is given for long tables."""
    span = pd.Series(ticks).groupby(entity).agg(["min", "max"])
    first, last = span["min"].to_numpy(), span["max"].to_numpy()
    _check_regular(ticks, entity, axis)
    bounds = np.concatenate([[0], np.cumsum((last - first) // axis.step + 1)])
    if int(bounds[-1]) * channels > 10 * values.size + _SPARE_CELLS:
        distinct = np.unique(ticks)
        jump = int(np.diff(distinct).argmax())
        raise DataError(
            f"the times leave nearly all of their grid empty; the longest jump is from "
            f"{axis.describe(distinct[jump])} to {axis.describe(distinct[jump + 1])}. Correct "
            "that time, or take the rows as consecutive steps with --ignore-time"
        )

    # A slot is a whole row of a wide table, or one cell of a long one.
    slot = bounds[entity] + (ticks - first[entity]) // axis.step
    slot = slot if channel is None else slot * channels + channel
    slots = int(bounds[-1]) * channels // values.shape[1]
    counts = np.bincount(slot, minlength=slots)
    if duplicates and counts.max() > 1:
        log.info("kept the %s of %d repeated times", duplicates, (counts > 1).sum())
        merged = pd.DataFrame(values).groupby(slot).agg(duplicates)
        slot, values, counts = merged.index.to_numpy(), merged.to_numpy(), counts.clip(max=1)

    grid = np.full((slots, values.shape[1]), np.nan)
    grid[slot] = values
    faults = np.zeros(grid.shape, np.uint8)
    faults[np.isnan(grid)] = EMPTY
    faults[np.abs(grid) > np.finfo(np.float32).max] = INFINITE
    faults[counts == 0] = ABSENT
    faults[counts > 1] = DUPLICATE
    grid[faults != SOUND] = np.nan
    return grid.reshape(-1, channels), faults.reshape(-1, channels), bounds, first


def _check_regular(ticks: Integers, entity: Integers, axis: TimeAxis) -> None:
    phase = pd.Series(ticks % axis.step)
    if (phase.groupby(entity).nunique() == 1).all():
        return
    # Blame the rarest phase, which need not be the one that differs from the first row.
    rarest = phase.groupby([entity, phase.to_numpy()]).transform("size")
    mixed = phase.groupby(entity).transform("nunique") > 1
    stray = int(ticks[rarest.where(mixed, len(ticks)).argmin()])
    raise DataError(
        f"{axis.describe(stray)} is off the regular grid of the other times (frequency "
        f"{axis.frequency or axis.step / 10**axis.decimals}). Resample the table, or take the "
        "rows as consecutive steps with --ignore-time"
    )


def carry_forward(table: Table) -> Floats:
    """Fill gaps from the last earlier value of the same entity, so that no later row leaks."""
    filled = pd.DataFrame(table.values).groupby(table.entity_of_row).ffill().to_numpy(copy=True)
    filled[table.faults == DUPLICATE] = np.nan
    counts = (np.isnan(table.values) & ~np.isnan(filled)).sum(0)
    if counts.any():
        log.warning(
            "filled %s cells with the last earlier value (most in %r: %s)",
            *(f"{counts.sum():,}", table.channels[counts.argmax()], f"{counts.max():,}"),
        )
    return filled
