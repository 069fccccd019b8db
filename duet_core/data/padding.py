"""Filling gaps, padding short histories and widening the bands of both. This module is frozen.

A new seasonal model reads absent cells itself, and uses none of this. The linear head needs a
complete window, and so do the seasonal models of earlier releases. Their forecasts depend on every
formula here, so a change would alter what stored files give.
"""

from collections.abc import Mapping, Sequence
from statistics import NormalDist

import numpy as np

from duet_core.data.arrays import Booleans, Floats, Forecast, Integers

# A history with a smaller share of real readings says too little about its spread to get a band.
_LEAST_OBSERVED_SHARE = 0.5

# With this many real rows, a history's spread is known well enough to set its band alone.
_ROWS_FOR_A_SPREAD = 24


def carry_forward(values: Floats, firsts: Integers | None = None) -> Floats:
    """Replace each NaN in `[..., rows, columns]` with the last earlier reading of its column.

    `firsts` lists the rows at which an entity begins. Nothing is carried into those.
    """
    is_source = ~np.isnan(values)
    if firsts is not None:
        is_source[..., firsts, :] = True
    rows = np.arange(values.shape[-2], dtype=np.int32)[:, None]
    source_row = np.maximum.accumulate(np.where(is_source, rows, 0), axis=-2)
    return np.take_along_axis(values, source_row, axis=-2)


def is_padding(lookback: int, real_rows: Integers) -> Booleans:
    """Mark the rows that precede each history's real ones, `[batch, lookback, 1]`."""
    rows = np.arange(lookback)[:, None]
    first_real = lookback - real_rows[:, None, None]
    return np.asarray(rows < first_real)


def pad_start(history: Floats, real_rows: Integers, season: int) -> Floats:
    """Make up all but the last `real_rows` of each history, `[batch, lookback, channels]`.

    With two seasons of real rows, the first season repeats. With fewer, a season's pattern cannot
    be told from its noise, and the mean stands in.
    """
    lookback = history.shape[1]
    if real_rows.min(initial=lookback) >= lookback:
        return history
    rows = np.arange(lookback)
    first_real = (lookback - real_rows)[:, None]
    is_real = rows >= first_real
    same_phase = first_real + (rows - first_real) % season
    source_row = np.where(is_real, rows, same_phase).clip(max=lookback - 1)
    repeated = np.take_along_axis(history, source_row[..., None], axis=1)
    mean = history.mean(axis=1, keepdims=True, where=is_real[..., None])
    has_pattern = (real_rows >= 2 * season) & (season > 1)
    return np.where((is_real | has_pattern[:, None])[..., None], repeated, mean)


def repeat_start(values: Floats, lookback: int, real_rows: Integers, season: int) -> Floats:
    """Replace the padded rows of `[batch, rows, columns]`, whose history has `lookback` rows.

    The first season of real rows repeats, or all of them if they are fewer. Known values are padded
    so. A mean would not do for them, because a category must stay a whole number.
    """
    rows = np.arange(values.shape[1])
    first_real = (lookback - real_rows)[:, None]
    period = np.minimum(real_rows, season)[:, None]
    same_phase = first_real + (rows - first_real) % period
    source_row = np.where(rows >= first_real, rows, same_phase)
    return np.take_along_axis(values, source_row[..., None], axis=1)


def filled_at_end(observed: Booleans) -> Integers:
    """Count the filled cells that end each history, `[batch, 1, channels]`."""
    return np.asarray(observed[:, ::-1].argmax(axis=1, keepdims=True))


def history_std(history: Floats, observed: Booleans | None, horizon: int) -> Floats:
    """Return each history's standard deviation, `[batch, 1, channels]`.

    It is NaN where over half of it is filled in, or its last reading is over a horizon old.
    """
    spread = history.std(axis=1, keepdims=True, dtype=np.float64)
    if observed is None:
        return np.asarray(spread)
    has_enough = observed.mean(axis=1, keepdims=True) >= _LEAST_OBSERVED_SHARE
    is_usable = has_enough & (filled_at_end(observed) <= horizon)
    # Filled cells repeat one value, which would shrink the spread.
    counted = observed | ~is_usable
    observed_spread = history.std(axis=1, keepdims=True, dtype=np.float64, where=counted)
    return np.where(is_usable, np.maximum(spread, observed_spread), np.nan)


def filled_widening(history: Floats, observed: Booleans, horizon: int) -> Floats:
    """Return how much wider filled cells make each band, `[batch, 1, channels]`.

    It is NaN where too much is filled in for a band to be given.
    """
    observed_share = np.maximum(observed.mean(axis=1, keepdims=True), _LEAST_OBSERVED_SHARE)
    has_no_band = np.isnan(history_std(history, observed, horizon))
    return np.where(has_no_band, np.nan, 1 / observed_share)


def padded_widening(history: Floats, real_rows: Integers, knows_padding: bool) -> Floats:
    """Return how much wider padding makes each band, `[batch, 1, channels]`.

    Few rows say little about the level. Padding also hides the spread, from any model but one
    that learned its quantiles on padded histories, which `knows_padding` says.
    """
    lookback = history.shape[1]
    rows = real_rows[:, None, None]
    # The level and the spread are both estimated from these rows, and each adds 1 / rows.
    for_estimates = np.where(rows < lookback, np.sqrt(1 + 2 / rows), 1.0)
    if knows_padding:
        return for_estimates
    is_real = ~is_padding(lookback, real_rows)
    padded_spread = history.std(axis=1, keepdims=True, dtype=np.float64)
    real_spread = history.std(axis=1, keepdims=True, dtype=np.float64, where=is_real)
    # A flat history has no ratio of spreads, so it gets the one that padding by the mean causes.
    for_hidden_spread = np.sqrt(lookback / rows) * np.ones_like(real_spread)
    np.divide(real_spread, padded_spread, out=for_hidden_spread, where=padded_spread > 0)
    return np.asarray(for_estimates * np.maximum(for_hidden_spread, 1))


def with_usual_spread(
    forecast: Forecast,
    history: Floats,
    real_rows: Integers,
    usual_spreads: Sequence[tuple[float, float]],
) -> Forecast:
    """Widen the bands of very short histories to what the table's usual spread implies.

    `usual_spreads` is `Schema.spreads`: for each channel, a constant and a share of the level.
    """
    if real_rows.min() >= _ROWS_FOR_A_SPREAD:
        return forecast
    constant, share_of_level = np.transpose(usual_spreads)
    is_real = ~is_padding(history.shape[1], real_rows)
    level = history.mean(axis=1, keepdims=True, where=is_real)
    # The table's spread counts in full for one row, and fades as the history's becomes known.
    weight = np.maximum(1 / real_rows - 1 / _ROWS_FOR_A_SPREAD, 0)[:, None, None]
    variance = weight * (constant**2 + (share_of_level * level) ** 2)

    def at_least(bands: Mapping[float, Floats], summed: Integers | int) -> dict[float, Floats]:
        # Each of the summed steps has its own noise, and all share the error of the level.
        spread = np.sqrt(variance * (summed + summed**2))
        widened = {}
        for quantile_level, bound in bands.items():
            score = NormalDist().inv_cdf(quantile_level)
            further_out = np.maximum if score > 0 else np.minimum
            widened[quantile_level] = further_out(bound, bands[0.5] + score * spread)
        return widened

    steps = np.arange(1, forecast.point.shape[1] + 1)[:, None]
    return Forecast(forecast.point, at_least(forecast.quantiles, 1), at_least(forecast.sums, steps))
