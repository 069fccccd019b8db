"""The units in which errors count, so that no entity and no outlier drowns the others.

Each function takes compact windows in a model's own units, and gives `[entities, channels]`.
"""

import numpy as np

from duet_core.data.arrays import Floats
from duet_core.data.windows import Windows
from duet_core.training.checkpoint import Checkpoint

# An entity's spread is measured on so many of its rows, evenly spaced.
_ROWS_FOR_A_SPREAD = 128
# In a normal distribution, the 10% and the 90% quantile lie this many standard deviations apart.
_DECILE_RANGE = 2.563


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
    """Return each entity's spread.

    It comes from the range between the outer deciles, which a few outliers do not move. A series
    that is nearly always at one value has no such range, and gets its standard deviation.
    """
    values = windows.values
    entity = np.zeros(len(values), np.int64) if windows.entity is None else windows.entity
    if windows.padding is not None:
        values = values[~windows.padding]
        entity = entity[~windows.padding]
    present, first_rows, lengths = np.unique(entity, return_index=True, return_counts=True)
    shares = (np.arange(_ROWS_FOR_A_SPREAD) + 0.5) / _ROWS_FOR_A_SPREAD
    rows = first_rows[:, None] + (shares * lengths[:, None]).astype(np.int64)

    ordered = np.sort(values[rows], axis=1)  # Absent cells go last.
    readings = np.count_nonzero(~np.isnan(ordered), axis=1, keepdims=True)
    low = np.take_along_axis(ordered, readings // 10, axis=1)[:, 0]
    high = np.take_along_axis(ordered, (readings - 1 - readings // 10).clip(0), axis=1)[:, 0]
    spreads = windows.entity_sizes()
    spreads[present] = np.where(high > low, (high - low) / _DECILE_RANGE, spreads[present])
    return spreads
