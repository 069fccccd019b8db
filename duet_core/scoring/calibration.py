"""Calibrating a model's bands on windows that it has not learned."""

import math

import numpy as np

from duet_core.config import ModelConfig
from duet_core.data.arrays import Floats, Integers
from duet_core.data.bands import (
    LEVELS,
    Bands,
    Intervals,
    QuantileCalibration,
    history_std,
    windows_needed,
)
from duet_core.data.schema import Scaler
from duet_core.data.windows import Windows
from duet_core.logs import log
from duet_core.messages import listing
from duet_core.scoring.predictor import Predictor, forecast_batch, forecast_windows
from duet_core.scoring.scorer import interval_score

_FLOORS = (0.25, 0.1, 0.03, 0.01, 0.003, 0.001, 1e-4, 1e-5, 1e-6)  # the first is a single entity's
_JUDGED_LEVEL, _AS_GOOD = 80, 0.002
_MAX_SCORES_FOR_FLOOR = 2**21
_MAX_SCORES = 2**25
_MOST_VALUES = 2**22
# The evidence, in outcomes that do not overlap, at which validation counts as much as the model.
_FOR_INCREMENTS, _FOR_PRETRAINED, _FOR_MEDIAN, _FOR_ONE_CHANNEL = 4, 50, 200, 50
_FACTORS = 0.1, 20.0  # the most that an increment may shrink and grow
_WIDENING_SCALE = 8
_MOST_WIDENING = 1.5


def calibrate(
    predictor: Predictor, windows: Windows, config: ModelConfig, scaler: Scaler, wider: float = 1
) -> tuple[Intervals | None, QuantileCalibration | None]:
    """Return a point model's offsets, or the factors of a quantile model's own quantiles.

    The predictor gives any quantiles as they were learned, before calibration and any clip.
    Every band is then made so many times `wider`.
    """
    if config.quantiles:
        return None, _quantile_factors(predictor, windows, config, wider)
    return _offsets(predictor, windows, scaler, wider), None


def small_sample_widening(independent_windows: float) -> float:
    """Return how much wider a band must be when so few windows without overlap have checked it."""
    return min(1 + _WIDENING_SCALE / independent_windows**2, _MOST_WIDENING)


def note_uncalibrated(bands: Bands, calibration: QuantileCalibration | None) -> None:
    """Say which quantiles, and which channels, there were too few windows to calibrate."""
    config, intervals = bands.config, bands.intervals
    if (found := intervals or calibration) is None or config.is_seasonal:  # which is pretrained
        return
    if intervals is None:
        left = [share for share in config.shown_quantiles if found.windows < windows_needed(share)]
        listed = ", ".join(f"{one:g}" for one in left)
        what = f"the quantiles {listed} are given as they were learned"
    else:
        left = [level / 100 for level in LEVELS if level not in intervals.levels]
        what = f"no intervals at {', '.join(f'{100 * one:g}' for one in left)} percent"
    if left:
        rows = (one + config.horizon - 1 for one in (max(map(windows_needed, left)), found.windows))
        counts = "calibrating all of them needs {} validation rows, and there are {}".format(*rows)
        log.warning("%s: %s. Give more rows, or a larger validation share in --split", what, counts)
    named = np.zeros(config.channels, bool)
    for level in intervals.levels if intervals else ():
        assert intervals is not None
        lacking = np.isnan(intervals.quantile(level, config.channels)).any(0) & ~named
        if lacking.any():
            log.warning(
                "%s will have no intervals%s, as too much of the validation part is filled in",
                listing(np.array(bands.schema.channels)[lacking]),
                "" if level == intervals.levels[0] else f" at {level:g}% or above",
            )
        named |= lacking


def _offsets(predictor: Predictor, windows: Windows, scaler: Scaler, wider: float) -> Intervals:
    """Measure the quantiles of a point forecast's residuals."""
    horizon, channels = windows.horizon, len(scaler.std)
    most = max(_MAX_SCORES // (horizon * channels), 2 * windows_needed(LEVELS[-1] / 100))
    windows = windows.drawn(most)
    # Both in scaled units, with the windows last.
    residuals = np.empty((horizon, channels, len(windows)), np.float32)
    spreads = np.empty((channels, len(windows)), np.float32)
    for span in windows.spans():
        batch = windows[span]
        spread = history_std(batch.history(), batch.history_observed(), horizon)
        spreads[:, span] = (spread[:, 0] / scaler.std).T
        residual = np.abs(forecast_batch(predictor, batch).point - batch.outcomes()) / scaler.std
        residuals[..., span] = residual.transpose(1, 2, 0)
    floor = _FLOORS[0]
    if windows.entity is not None:
        floor = _fairest_floor(residuals, spreads, windows.entities())
    residuals /= (spreads + floor) / wider
    return _from_scores(residuals, floor)


def _fairest_floor(residuals: Floats, spreads: Floats, entity: Integers) -> float:
    """The floor with the best interval score, where every entity counts alike whatever its size.

    The scaler is pooled, so a floor that suits the largest entity swamps the smallest.
    """
    residuals = residuals[:: math.ceil(residuals.size / _MAX_SCORES_FOR_FLOOR)]

    def log_score(floor: float) -> float:
        intervals = _from_scores(residuals / (spreads + floor), floor)
        if _JUDGED_LEVEL not in intervals.levels:
            return 0.0
        half = intervals.quantile(_JUDGED_LEVEL, len(spreads))[..., None] * (spreads + floor)
        cells = interval_score(2 * half, np.maximum(residuals - half, 0), _JUDGED_LEVEL)
        totals = np.bincount(entity, np.nansum(cells, (0, 1)))
        return float(np.log(totals[totals > 0]).mean()) if totals.any() else 0.0

    scores = np.array([log_score(floor) for floor in _FLOORS])
    # The largest of the nearly best, since a small floor leaves a flat window almost no band.
    return _FLOORS[int(np.argmax(scores <= scores.min() + _AS_GOOD))]


def _from_scores(scores: Floats, floor: float) -> Intervals:
    """Sorts `scores`, `[horizon, channels, windows]`, in which NaN marks a filled cell."""
    scores.sort()  # NaN goes last
    counts = np.count_nonzero(~np.isnan(scores), axis=2)
    per_channel = counts.min(0)
    levels = tuple(level for level in LEVELS if windows_needed(level / 100) <= per_channel.max())
    quantiles = np.full((len(levels), *counts.shape), np.nan, "<f4")
    for table, level in zip(quantiles, levels, strict=True):
        ranks = np.ceil((counts + 1) * level / 100).astype(np.int64).clip(max=scores.shape[2]) - 1
        enough = per_channel >= windows_needed(level / 100)
        table[:, enough] = np.take_along_axis(scores, ranks[..., None], 2)[:, enough, 0]
    windows = int(per_channel.max())
    return Intervals(levels=levels, windows=windows, floor=floor, quantiles=quantiles.tobytes())


def _quantile_factors(
    predictor: Predictor, windows: Windows, config: ModelConfig, wider: float
) -> QuantileCalibration:
    """Find the factors under which each quantile has its share of these outcomes below it.

    Overlapping windows say little, so with few rows each factor stays near what was learned.
    """
    values_a_window = config.horizon * config.channels * config.increments
    drawn = windows.drawn(max(_MOST_VALUES // values_a_window, 200))
    forecast, outcomes = forecast_windows(predictor, drawn), drawn.outcomes()
    # In a flat window's units any change is huge, and would set the factors for all windows.
    outcomes = np.where(np.ptp(drawn.history(), 1, keepdims=True) > 0, outcomes, np.nan)
    kinds = [(forecast.quantiles, outcomes), (forecast.sums, outcomes.cumsum(1))]
    factors = [
        _factors(np.stack(list(learned.values())), seen, config, windows.horizons, len(windows))
        for learned, seen in kinds[: 1 + config.sums]
    ]
    stretch = np.where(np.equal(config.quantiles, 0.5), 1, wider)[:, None]  # not the median's shift
    stretched = np.multiply(factors, stretch).round(6)
    return QuantileCalibration(windows=len(windows), factors=stretched.tolist())


def _factors(
    learned: Floats, outcomes: Floats, config: ModelConfig, horizons: float, windows: int
) -> Floats:
    """Work from the median outwards. `learned` is `[quantiles, windows, horizon, channels]`."""
    quantile_levels = config.quantiles
    # Where a quantile will be clipped to zero, its outcome says nothing of the factor.
    counted = np.where((learned <= 0) & config.clipped, np.nan, outcomes)
    median, channels = quantile_levels.index(0.5), outcomes.shape[2]
    factors, calibrated = np.ones((len(quantile_levels), channels)), learned.astype(np.float64)
    is_pretrained = config.is_seasonal and not config.cardinalities
    half_way = _FOR_PRETRAINED if is_pretrained else _FOR_INCREMENTS
    band = calibrated[-1] - calibrated[0]
    factors[median] = 0
    if len(quantile_levels) > 1 and not is_pretrained:  # whose median a short past would mislead
        shift = _quantile(counted[median] - learned[median], band, 0.5, horizons)
        factors[median] = np.nan_to_num(shift) * _weight(horizons * channels, _FOR_MEDIAN)
        calibrated[median] += factors[median] * band
    for index in (*range(median + 1, len(quantile_levels)), *range(median - 1, -1, -1)):
        side = 1 if index > median else -1
        increment = learned[index] - learned[index - side]
        if windows >= windows_needed(quantile_levels[index]):
            beyond = side * (counted[index] - calibrated[index - side])
            share = 0.5 + abs(quantile_levels[index] - 0.5)
            wanted = _quantile(beyond, side * increment, share, horizons)
            factor = np.nan_to_num(wanted, nan=1).clip(*_FACTORS)
            factors[index] = factor ** _weight(horizons * channels**0.5, half_way)
        elif index - side != median:  # too far out to measure, so it follows its neighbour
            factors[index] = factors[index - side]
        calibrated[index] = calibrated[index - side] + factors[index] * increment
    if is_pretrained and np.allclose(np.flip(quantile_levels), np.subtract(1, quantile_levels)):
        return np.sqrt(factors * factors[::-1])  # it knows the skew better than these rows do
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
