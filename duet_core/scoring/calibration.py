"""Measuring a model's intervals on its validation windows."""

import logging
import math
from collections.abc import Sequence

import numpy as np

from duet_core.data.arrays import Floats, Integers
from duet_core.data.intervals import LEVELS, Intervals, own_spread, windows_needed
from duet_core.data.scaler import Scaler
from duet_core.data.windows import Windows
from duet_core.errors import listing
from duet_core.scoring.metrics import interval_score
from duet_core.scoring.predictor import Predictor, forecast_batch

log = logging.getLogger(__name__)

_FLOORS = (0.25, 0.1, 0.03, 0.01, 0.003, 0.001, 1e-4, 1e-5, 1e-6)  # the first is a single entity's
_JUDGED_LEVEL, _AS_GOOD = 80, 0.002
_MAX_SCORES_FOR_FLOOR = 2**21
_MAX_SCORES = 2**25
# Past this many steps times channels, all nine levels would outweigh the model in its file.
_MANY_CELLS, _FEW_LEVELS = 250_000, (50, 80, 95, 99)


def _stored_levels(cells: int) -> tuple[int, ...]:
    return LEVELS if cells <= _MANY_CELLS else _FEW_LEVELS


def calibrate(predictor: Predictor, windows: Windows, scaler: Scaler) -> Intervals:
    """Measure the quantiles of a predictor's residuals, from which its intervals follow."""
    horizon, channels = windows.horizon, len(scaler.std)
    most = max(_MAX_SCORES // (horizon * channels), 2 * windows_needed(LEVELS[-1]))
    windows = windows.spread_out(most)
    # Both in scaled units, with the windows last.
    residuals = np.empty((horizon, channels, len(windows)), np.float32)
    spreads = np.empty((channels, len(windows)), np.float32)
    for span in windows.spans():
        batch = windows[span]
        spread = own_spread(batch.history(), batch.history_observed(), horizon)
        spreads[:, span] = (spread[:, 0] / scaler.std).T
        residual = np.abs(forecast_batch(predictor, batch).point - batch.outcomes()) / scaler.std
        residuals[..., span] = residual.transpose(1, 2, 0)
    floor = _FLOORS[0]
    if windows.entity is not None:
        floor = _fairest_floor(residuals, spreads, windows.entities())
    residuals /= spreads + floor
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
    stored = _stored_levels(counts.size)
    levels = tuple(level for level in stored if windows_needed(level) <= per_channel.max())
    quantiles = np.full((len(levels), *counts.shape), np.nan, "<f4")
    for table, level in zip(quantiles, levels, strict=True):
        ranks = np.ceil((counts + 1) * level / 100).astype(np.int64).clip(max=scores.shape[2]) - 1
        enough = per_channel >= windows_needed(level)
        table[:, enough] = np.take_along_axis(scores, ranks[..., None], 2)[:, enough, 0]
    windows = int(per_channel.max())
    return Intervals(levels=levels, windows=windows, floor=floor, quantiles=quantiles.tobytes())


def note_missing_levels(intervals: Intervals, channels: Sequence[str], horizon: int) -> None:
    """Say which levels, and which channels, could not be calibrated."""
    stored = _stored_levels(horizon * len(channels))
    if missing := [level for level in stored if level not in intervals.levels]:
        log.warning(
            "no intervals at %s percent: these need %s validation rows in turn, and there are %d. "
            "Give more rows, or a larger validation share in --split",
            ", ".join(map(str, missing)),
            ", ".join(str(windows_needed(level) + horizon - 1) for level in missing),
            intervals.windows + horizon - 1,
        )
    named = np.zeros(len(channels), bool)
    for level in intervals.levels:
        lacking = np.isnan(intervals.quantile(level, len(channels))).any(0) & ~named
        if lacking.any():
            log.warning(
                "%s will have no intervals%s, as too much of the validation part is filled in",
                listing(np.array(channels)[lacking]),
                "" if level == intervals.levels[0] else f" at {level:g}% or above",
            )
        named |= lacking
