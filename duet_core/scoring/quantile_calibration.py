"""Calibrating learned quantiles on windows that the model has not learned."""

import logging
import math

import numpy as np

from duet_core.config import ModelConfig
from duet_core.data.arrays import Floats
from duet_core.data.quantiles import QuantileCalibration
from duet_core.data.windows import Windows
from duet_core.scoring.predictor import Predictor, forecast_windows

log = logging.getLogger(__name__)

_MOST_VALUES = 2**22
# The evidence, in outcomes that do not overlap, at which validation counts as much as the model.
_FOR_GAPS, _FOR_MEDIAN, _FOR_ONE_CHANNEL = 4, 200, 50
_FACTORS = 0.1, 20.0  # the most that a gap may shrink and grow


def windows_needed(quantile: float) -> int:
    """Return the fewest windows in which an outcome is likely to lie beyond this quantile."""
    return math.ceil(round(1 / min(quantile, 1 - quantile), 6)) - 1


def calibrate_quantiles(
    predictor: Predictor, windows: Windows, config: ModelConfig
) -> QuantileCalibration:
    """Find the factors under which each quantile has its share of these outcomes below it.

    Overlapping windows say little, so with few rows each factor stays near what was learned.
    """
    horizons = len(windows) / windows.horizon + len(np.unique(windows.entities()))
    drawn = windows.drawn(
        max(_MOST_VALUES // (config.horizon * config.channels * config.gap_rows), 200)
    )
    forecast, outcomes = forecast_windows(predictor, drawn), drawn.outcomes()
    kinds = [(forecast.quantiles, outcomes), (forecast.sums, outcomes.cumsum(1))]
    factors = [
        _factors(np.stack(list(learned.values())), seen, config, horizons, len(windows))
        for learned, seen in kinds[: 1 + config.sums]
    ]
    return QuantileCalibration(windows=len(windows), factors=np.round(factors, 6).tolist())


def _factors(
    learned: Floats, outcomes: Floats, config: ModelConfig, horizons: float, windows: int
) -> Floats:
    """Work from the median outwards. `learned` is `[quantiles, windows, horizon, channels]`."""
    shares = config.quantiles
    # Where a quantile will be clipped to zero, its outcome says nothing of the factor.
    counted = np.where((learned <= 0) & config.non_negative, np.nan, outcomes)
    median, channels = shares.index(0.5), outcomes.shape[2]
    factors, calibrated = np.ones((len(shares), channels)), learned.astype(np.float64)
    band = calibrated[-1] - calibrated[0]
    factors[median] = 0
    if len(shares) > 1:
        shift = _quantile(counted[median] - learned[median], band, 0.5, horizons)
        factors[median] = np.nan_to_num(shift) * _weight(horizons * channels, _FOR_MEDIAN)
        calibrated[median] += factors[median] * band
    for index in (*range(median + 1, len(shares)), *range(median - 1, -1, -1)):
        side = 1 if index > median else -1
        gap = learned[index] - learned[index - side]
        if windows >= windows_needed(shares[index]):
            beyond = side * (counted[index] - calibrated[index - side])
            wanted = _quantile(beyond, side * gap, 0.5 + abs(shares[index] - 0.5), horizons)
            factor = np.nan_to_num(wanted, nan=1).clip(*_FACTORS)
            factors[index] = factor ** _weight(horizons * channels**0.5, _FOR_GAPS)
            factors[index] *= math.sqrt(1 + 1 / horizons)  # for what so few rows leave unsure
        calibrated[index] = calibrated[index - side] + factors[index] * gap
    return factors


def _quantile(distance: Floats, unit: Floats, share: float, horizons: float) -> Floats:
    """Return each channel's quantile of `distance / unit`, drawn towards that of all channels."""
    ratios = distance / np.where(unit > 0, unit, np.nan)
    by_channel = [column[~np.isnan(column)] for column in ratios.reshape(-1, ratios.shape[2]).T]
    pooled = np.concatenate(by_channel)
    overall = np.quantile(pooled, share) if len(pooled) else np.nan
    own = np.array([np.quantile(one, share) if len(one) else overall for one in by_channel])
    return np.asarray(overall + _weight(horizons, _FOR_ONE_CHANNEL) * (own - overall))


def _weight(evidence: float, half_way: float) -> float:
    return evidence / (evidence + half_way)


def note_learned_quantiles(calibration: QuantileCalibration, config: ModelConfig) -> None:
    """Name the quantiles that there were too few validation windows to calibrate."""
    if left := [q for q in config.quantiles if calibration.windows < windows_needed(q)]:
        log.warning(
            "the quantiles %s are given as they were learned: calibrating them needs %d validation "
            "rows, and there are %d. Give more rows, or a larger validation share in --split",
            ", ".join(f"{share:g}" for share in left),
            max(map(windows_needed, left)) + config.horizon - 1,
            calibration.windows + config.horizon - 1,
        )
