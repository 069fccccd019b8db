"""Making up the rows that a history lacks: its gaps, and the time before a short one began."""

import numpy as np

from duet_core.data.arrays import Booleans, Floats, Integers

FEWEST_ROWS = 3  # of real history, in a window that is learned or scored


def carry_forward(values: Floats, firsts: Integers | None = None) -> Floats:
    """Fill each NaN in `[..., rows, columns]`. Nothing is carried into the rows in `firsts`."""
    is_source = ~np.isnan(values)
    if firsts is not None:
        is_source[..., firsts, :] = True
    rows = np.arange(values.shape[-2], dtype=np.int32)[:, None]
    source = np.maximum.accumulate(rows * is_source, axis=-2)
    return np.take_along_axis(values, source, -2)


def is_padding(lookback: int, real: Integers) -> Booleans:
    """Mark the rows before each history's last `real` ones, `[batch, lookback, 1]`."""
    return np.asarray(np.arange(lookback)[:, None] < lookback - real[:, None, None])


def pad_start(history: Floats, real: Integers, season: int) -> Floats:
    """Make up all but the last `real` rows of each history, `[batch, lookback, channels]`.

    With two seasons of real rows, the first season repeats. With fewer, a season's pattern cannot
    be told from its noise, and the mean stands in.
    """
    lookback = history.shape[1]
    if real.min(initial=lookback) >= lookback:
        return history
    steps, first = np.arange(lookback), (lookback - real)[:, None]
    is_real = steps >= first
    source = np.where(is_real, steps, first + (steps - first) % season).clip(max=lookback - 1)
    repeated = np.take_along_axis(history, source[..., None], 1)
    mean = history.mean(1, keepdims=True, where=is_real[..., None])
    repeats = (real >= 2 * season) & (season > 1)
    return np.where((is_real | repeats[:, None])[..., None], repeated, mean)


def padded_widening(history: Floats, real: Integers, knows_padding: bool) -> Floats:
    """Return how much wider the band of each padded history must be, `[batch, 1, channels]`.

    Few rows say little about the level. Padding also hides the spread, from any model but one
    that learned its quantiles on padded histories.
    """
    lookback, rows = history.shape[1], real[:, None, None]
    factor = np.where(rows < lookback, np.sqrt(1 + 2 / rows), 1.0)
    if knows_padding:
        return factor
    padded = history.std(1, keepdims=True, dtype=np.float64)
    own = history.std(1, keepdims=True, dtype=np.float64, where=~is_padding(lookback, real))
    hidden = np.sqrt(lookback / rows) * np.ones_like(own)  # which also serves a flat history
    np.divide(own, padded, out=hidden, where=padded > 0)
    return np.asarray(factor * np.maximum(hidden, 1))
