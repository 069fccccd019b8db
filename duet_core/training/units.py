"""The units in which errors count, so that no entity and no outlier drowns the others.

Each function takes compact windows in a model's own units, and gives `[entities, channels]`.
"""

from dataclasses import replace

import numpy as np

from duet_core.data.arrays import Floats, Integers
from duet_core.data.windows import Windows
from duet_core.training.checkpoint import Checkpoint

# An entity's usual readings are found among so many of its rows, evenly spaced.
_ROWS_SAMPLED = 128
# A series' usual distance from its median is the one that this share of its readings stay within.
# With a smaller share, the days of a solar plant would pass for bursts.
_SHARE_OF_USUAL_READINGS = 0.75
# A reading counts as this many usual distances out at most. That is 11 standard deviations of a
# normal distribution, so it leaves all but outliers and bursts alone.
_MOST_USUAL_DISTANCES = 10


def spreads_for_validation(windows: Windows, model: Checkpoint) -> Floats:
    """Return the unit of each entity's errors. It does not depend on the model's head."""
    if model.training.window_loss:
        return _robust_spreads(windows)
    # Errors count in the table's standard deviations, which are 1 for a model that reads those.
    table_spread = model.scaler.std / model.input_scaler.std
    return np.tile(table_spread, (windows.entities().max() + 1, 1))


def spreads_for_training(windows: Windows, model: Checkpoint) -> Floats:
    """Return each entity's spread, from which `Objective` takes the unit of a window's errors."""
    if model.config.reads_raw_windows:
        return spreads_for_validation(windows, model)
    # Any other model reads a window by its standard deviation, so the entity's must match that.
    return windows.entity_sizes()


def _robust_spreads(windows: Windows) -> Floats:
    """Return each entity's standard deviation, with its outliers and bursts pulled in."""
    entity = np.zeros(len(windows.values), np.int64) if windows.entity is None else windows.entity
    readings = _sampled_readings(windows, entity)
    median = _quantile(readings, 0.5)
    distances = np.abs(readings - median[:, None])
    # Readings at the median are left out, so that the usual distance of sparse sales is a sale's.
    usual = _quantile(np.where(distances > 0, distances, np.nan), _SHARE_OF_USUAL_READINGS)

    # Where the sample shows no distance the bounds are NaN, and pull nothing in.
    lowest = (median - _MOST_USUAL_DISTANCES * usual)[entity]
    highest = (median + _MOST_USUAL_DISTANCES * usual)[entity]
    pulled_in = np.where(windows.values < lowest, lowest, windows.values)
    pulled_in = np.where(pulled_in > highest, highest, pulled_in)
    return replace(windows, values=pulled_in).entity_sizes()


def _sampled_readings(windows: Windows, entity: Integers) -> Floats:
    """Return some rows of each entity, `[entities, rows, channels]`, or NaN if it has none."""
    has_reading = ~np.isnan(windows.values).all(axis=1)
    if windows.padding is not None:
        has_reading &= ~windows.padding
    present, first_rows, lengths = np.unique(
        entity[has_reading], return_index=True, return_counts=True
    )
    shares = (np.arange(_ROWS_SAMPLED) + 0.5) / _ROWS_SAMPLED
    rows = first_rows[:, None] + (shares * lengths[:, None]).astype(np.int64)
    shape = (entity[-1] + 1, _ROWS_SAMPLED, windows.values.shape[1])
    readings = np.full(shape, np.nan, windows.values.dtype)
    readings[present] = windows.values[has_reading][rows]
    return readings


def _quantile(cells: Floats, level: float) -> Floats:
    """Return a quantile of `[entities, rows, channels]` over the rows that are not NaN.

    `np.nanquantile` would loop over the series in Python, and warn of each that has no reading.
    """
    ordered = np.sort(cells, axis=1)  # NaN goes last.
    counts = np.count_nonzero(~np.isnan(ordered), axis=1, keepdims=True)
    return np.take_along_axis(ordered, (level * counts).astype(np.int64), axis=1)[:, 0]
