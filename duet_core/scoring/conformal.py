"""Conformal intervals, which give a point model its bands.

A score is an absolute residual over its window's spread plus a floor, all in scaled units. An
interval stores a quantile of the held-out scores for each step and channel. So a forecast's band
grows with the spread of its own history.
"""

import math

import numpy as np

from duet_core.data.arrays import Floats, Integers
from duet_core.data.bands import LEVELS, Intervals, windows_needed
from duet_core.data.padding import history_std
from duet_core.data.schema import Scaler
from duet_core.data.windows import Windows
from duet_core.scoring.predictor import Predictor, forecast_batch
from duet_core.scoring.scorer import interval_score

# The floor keeps a flat window from getting no band. This one suits a table of a single entity.
_USUAL_FLOOR = 0.25
# A panel's scaler is pooled, so its small entities may need a far lower floor.
_PANEL_FLOORS = (_USUAL_FLOOR, 0.1, 0.03, 0.01, 0.003, 0.001, 1e-4, 1e-5, 1e-6)
# The floors are judged on the interval that users ask for most.
_JUDGED_LEVEL = 80
# Interval scores within this share of each other differ by chance alone.
_AS_GOOD = 0.002
# These many scores take 128 MB, and more would not move a quantile.
_MOST_SCORES = 2**25
# Each floor that is tried sorts the scores again, so the floor is chosen on fewer of them.
_MOST_SCORES_FOR_FLOOR = 2**21


def conformal_intervals(
    predictor: Predictor, windows: Windows, scaler: Scaler, wider: float
) -> Intervals:
    """Measure the quantiles of a point forecast's residuals, and make them so many times wider."""
    horizon = windows.horizon
    channels = len(scaler.std)
    # However large a window is, the widest interval gets twice the windows that it needs.
    fewest_windows = 2 * windows_needed(LEVELS[-1] / 100)
    windows = windows.drawn(max(_MOST_SCORES // (horizon * channels), fewest_windows))

    # The windows come last, since the scores are sorted along them.
    residuals = np.empty((horizon, channels, len(windows)), np.float32)
    spreads = np.empty((channels, len(windows)), np.float32)
    for span in windows.spans():
        batch = windows[span]
        spread = history_std(batch.history(), batch.history_observed(), horizon)
        spreads[:, span] = (spread[:, 0] / scaler.std).T
        residual = np.abs(forecast_batch(predictor, batch).point - batch.outcomes()) / scaler.std
        residuals[..., span] = residual.transpose(1, 2, 0)

    floor = _USUAL_FLOOR
    if windows.entity is not None:
        floor = _fairest_floor(residuals, spreads, windows.entities())
    residuals /= (spreads + floor) / wider  # They become the scores in place, to save memory.
    return _intervals_of(residuals, floor)


def _fairest_floor(residuals: Floats, spreads: Floats, entities: Integers) -> float:
    """Return the floor with the best interval score, where every entity counts alike.

    A floor that suits the largest entity would swamp the smallest.
    """
    residuals = residuals[:: math.ceil(residuals.size / _MOST_SCORES_FOR_FLOOR)]
    channels = len(spreads)

    def mean_log_score(floor: float) -> float:
        units = spreads + floor
        intervals = _intervals_of(residuals / units, floor)
        if _JUDGED_LEVEL not in intervals.levels:
            return 0.0
        half_width = intervals.quantile(_JUDGED_LEVEL, channels)[..., None] * units
        outside = np.maximum(residuals - half_width, 0)
        of_cells = interval_score(2 * half_width, outside, _JUDGED_LEVEL)
        of_entities = np.bincount(entities, np.nansum(of_cells, axis=(0, 1)))
        # In logarithms, an entity's size is a constant that no floor changes.
        return float(np.log(of_entities[of_entities > 0]).mean()) if of_entities.any() else 0.0

    scores = np.array([mean_log_score(floor) for floor in _PANEL_FLOORS])
    # The largest of the nearly best wins, since a small floor leaves a flat window almost no band.
    return _PANEL_FLOORS[int(np.argmax(scores <= scores.min() + _AS_GOOD))]


def _intervals_of(scores: Floats, floor: float) -> Intervals:
    """Take the quantiles of `scores`, `[horizon, channels, windows]`, which it sorts in place.

    NaN marks a score that does not count. A level that a channel has too few scores for is NaN.
    """
    scores.sort()  # NaN is sorted last.
    counts = np.count_nonzero(~np.isnan(scores), axis=2)
    windows_of_channel = counts.min(axis=0)
    most_windows = int(windows_of_channel.max())
    levels = tuple(level for level in LEVELS if windows_needed(level / 100) <= most_windows)

    quantiles = np.full((len(levels), *counts.shape), np.nan, "<f4")
    for of_level, level in zip(quantiles, levels, strict=True):
        # The conformal rank counts the score to come among the others.
        ranks = np.ceil((counts + 1) * level / 100).astype(np.int64)
        places = np.minimum(ranks, scores.shape[2]) - 1
        at_rank = np.take_along_axis(scores, places[..., None], axis=2)[..., 0]
        has_enough = windows_of_channel >= windows_needed(level / 100)
        of_level[:, has_enough] = at_rank[:, has_enough]
    return Intervals(
        levels=levels, windows=most_windows, floor=floor, quantiles=quantiles.tobytes()
    )
