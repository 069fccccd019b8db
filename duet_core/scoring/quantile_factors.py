"""The factors that calibrate a quantile model.

Each quantile lies an increment beyond its neighbour towards the median. A factor scales that
increment, so that the right share of held-out outcomes lies below the quantile. Factors keep the
model's own sense of which windows are uncertain, and quantiles still cannot cross.

Overlapping windows say little, so each factor is shrunk towards 1 by the evidence for it, which is
counted in windows that do not overlap.
"""

import math
from collections.abc import Mapping

import numpy as np

from duet_core.config import ModelConfig
from duet_core.data.arrays import Booleans, Floats
from duet_core.data.bands import QuantileCalibration, windows_needed
from duet_core.data.windows import Windows
from duet_core.scoring.predictor import Predictor, forecast_windows

# So many forecast values take a moment to make, and more would not move a factor.
_MOST_VALUES = 2**22
# However large a window is, this many are drawn, as a 99% interval needs.
_FEWEST_DRAWN = 200

# With this much evidence, the outcomes count as much as what the model has learned.
_EVIDENCE_FOR_LEARNED = 4  # These increments were learned on one table alone.
_EVIDENCE_FOR_PRETRAINED = 50  # Pretrained ones have met far more series than any table has.
_EVIDENCE_FOR_MEDIAN = 200  # A past bias seldom lasts.
_EVIDENCE_FOR_ONE_CHANNEL = 50  # This is for a channel's own factor, against that of all channels.

# Beyond these limits, a factor only tells that an increment was nearly zero or nothing happened.
_LEAST_FACTOR = 0.1
_GREATEST_FACTOR = 20.0
# Outcomes further out than this come in a few clusters, which cannot place a pretrained quantile.
_FURTHEST_MEASURED = 0.005
# A channel whose usual error is under this share of its history's spread is free of noise.
_NOISE_FREE = 0.02
# Factors are stored to this many decimals, so that a file's text stays short.
_DECIMALS = 6


def quantile_factors(
    predictor: Predictor, windows: Windows, config: ModelConfig, wider: float
) -> QuantileCalibration:
    """Find the factors for single steps, and for any running totals, and make them `wider`."""
    values_per_window = config.horizon * config.channels * config.increments
    drawn = windows.drawn(max(_MOST_VALUES // values_per_window, _FEWEST_DRAWN))
    forecast = forecast_windows(predictor, drawn)
    history = drawn.history()
    least = np.fmin.reduce(history, axis=1, keepdims=True)
    most = np.fmax.reduce(history, axis=1, keepdims=True)

    # In a flat window's units any change is huge, and would set the factors for all windows.
    outcomes = np.where(most > least, drawn.outcomes(), np.nan)
    may_be_clipped = np.asarray(config.clipped)
    if config.reads_raw_windows:
        outcomes[..., _noise_free_channels(history, forecast.point - outcomes)] = np.nan
        may_be_clipped = may_be_clipped | (least >= 0)

    factors = [_factors(forecast.quantiles, outcomes, may_be_clipped, config, windows)]
    if config.sums:
        totals = outcomes.cumsum(axis=1)
        factors.append(_factors(forecast.sums, totals, may_be_clipped, config, windows))
    # The median's entry is a shift, which is not widened.
    widening = np.where(np.equal(config.quantiles, 0.5), 1, wider)[:, None]
    widened = np.multiply(factors, widening).round(_DECIMALS)
    return QuantileCalibration(windows=len(windows), factors=widened.tolist())


def _noise_free_channels(history: Floats, errors: Floats) -> Booleans:
    """Mark the channels that are forecast almost exactly, from `[windows, rows, channels]`.

    Their errors are the head's own imprecision. Factors that fitted those would spoil the bands
    that it rightly gives to any noisy history.
    """
    spreads = np.ma.masked_invalid(history).std(axis=1)
    mean_errors = np.ma.masked_invalid(np.abs(errors)).mean(axis=1)
    usual_share = np.ma.median(mean_errors / spreads, axis=0)  # type: ignore[no-untyped-call]
    return np.asarray(np.ma.filled(usual_share < _NOISE_FREE, False))


def _factors(
    quantiles: Mapping[float, Floats],
    outcomes: Floats,
    may_be_clipped: Booleans,
    config: ModelConfig,
    windows: Windows,
) -> Floats:
    """Return `[quantiles, channels]`, found from the median outwards.

    Each quantile, and `outcomes`, is `[drawn windows, horizon, channels]`.
    """
    levels = config.quantiles
    median = levels.index(0.5)
    channels = outcomes.shape[2]
    independent = windows.horizons
    # A network for known values changes the errors so much that pretraining says little of them.
    is_pretrained = config.is_seasonal and not config.has_known_network

    learned = np.stack(list(quantiles.values()))
    # Where a quantile is clipped to zero, its outcome says nothing of the factor.
    counted = np.where((learned <= 0) & may_be_clipped, np.nan, outcomes)
    calibrated = learned.astype(np.float64)
    factors = np.ones((len(levels), channels))

    factors[median] = 0
    # A short past would mislead a pretrained median. And where the point forecast is the median,
    # as it may be with raw windows, a shift would part the two.
    if len(levels) > 1 and not (is_pretrained or config.reads_raw_windows):
        band = calibrated[-1] - calibrated[0]
        shift = _ratio_quantile(counted[median] - learned[median], band, 0.5, independent)
        trust = _trust(independent * channels, _EVIDENCE_FOR_MEDIAN)
        factors[median] = trust * np.nan_to_num(shift)
        calibrated[median] += factors[median] * band

    # Channels move together, so their evidence adds up only by its root.
    evidence = independent * math.sqrt(channels)
    trust = _trust(evidence, _EVIDENCE_FOR_PRETRAINED if is_pretrained else _EVIDENCE_FOR_LEARNED)
    upwards = range(median + 1, len(levels))
    downwards = range(median - 1, -1, -1)
    for index in [*upwards, *downwards]:
        side = 1 if index > median else -1
        inner = index - side
        increment = learned[index] - learned[inner]
        if _can_measure(levels[index], config, len(windows)):
            distance = side * (counted[index] - calibrated[inner])
            share_inside = max(levels[index], 1 - levels[index])
            wanted = _ratio_quantile(distance, side * increment, share_inside, independent)
            wanted = np.nan_to_num(wanted, nan=1).clip(_LEAST_FACTOR, _GREATEST_FACTOR)
            factors[index] = wanted**trust
        elif inner != median:
            factors[index] = factors[inner]
        calibrated[index] = calibrated[inner] + factors[index] * increment

    if is_pretrained and np.allclose(np.flip(levels), np.subtract(1, levels)):
        # The head knows the skew better than these rows do, so both sides get the same factor.
        return np.sqrt(factors * factors[::-1])
    return factors


def _can_measure(quantile_level: float, config: ModelConfig, windows: int) -> bool:
    """Tell whether so many windows have outcomes beyond a quantile."""
    needed = windows_needed(quantile_level)
    if config.reads_raw_windows and needed > windows_needed(_FURTHEST_MEASURED):
        return False
    return windows >= needed


def _ratio_quantile(distance: Floats, unit: Floats, level: float, independent: int) -> Floats:
    """Return each channel's quantile of `distance / unit`, drawn towards that of all channels.

    A channel with no such ratio gets that of all channels, which is NaN if none has any.
    """
    ratios = distance / np.where(unit > 0, unit, np.nan)
    columns = ratios.reshape(-1, ratios.shape[2]).T
    by_channel = [column[~np.isnan(column)] for column in columns]
    of_channels = np.array(
        [np.quantile(column, level) if len(column) else np.nan for column in by_channel]
    )
    if len(by_channel) == 1 or np.isnan(of_channels).all():
        return of_channels
    overall = np.quantile(np.concatenate(by_channel), level)
    trust = _trust(independent, _EVIDENCE_FOR_ONE_CHANNEL)
    return np.asarray(overall + trust * np.nan_to_num(of_channels - overall))


def _trust(evidence: float, evidence_for_half: float) -> float:
    """Return a weight from 0 to 1, which is a half at `evidence_for_half`."""
    return evidence / (evidence + evidence_for_half)
