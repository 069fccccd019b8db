"""Filling gaps with the last earlier value, so that no later row leaks into a forecast."""

import numpy as np

from duet_core.data.arrays import Floats, Integers


def carry_forward(values: Floats, firsts: Integers | None = None) -> Floats:
    """Fill each NaN in `[..., rows, columns]`. Nothing is carried into the rows in `firsts`."""
    is_source = ~np.isnan(values)
    if firsts is not None:
        is_source[..., firsts, :] = True
    rows = np.arange(values.shape[-2], dtype=np.int32)[:, None]
    source = np.maximum.accumulate(rows * is_source, axis=-2)
    return np.take_along_axis(values, source, -2)
