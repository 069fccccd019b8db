"""Measuring a model's intervals on its validation windows."""

import logging
from collections.abc import Callable, Sequence

import numpy as np

from duet_core.data.arrays import Floats
from duet_core.data.intervals import LEVELS, Intervals, own_spread, windows_needed
from duet_core.data.scaler import Scaler
from duet_core.data.tensors import HISTORY, Tensors
from duet_core.data.windows import Windows
from duet_core.errors import listing

log = logging.getLogger(__name__)

SPREAD_FLOOR = 0.25
_MAX_SCORES = 2**25
# Past this many steps times channels, all nine levels would outweigh the model in its file.
_MANY_CELLS, _FEW_LEVELS = 250_000, (50, 80, 95, 99)


def _stored_levels(cells: int) -> tuple[int, ...]:
    return LEVELS if cells <= _MANY_CELLS else _FEW_LEVELS


def calibrate(forecast: Callable[[Tensors], Floats], windows: Windows, scaler: Scaler) -> Intervals:
    horizon, channels = windows.horizon, len(scaler.std)
    most = max(_MAX_SCORES // (horizon * channels), 2 * windows_needed(LEVELS[-1]))
    windows = windows.spread_out(most)
    scores = np.empty((horizon, channels, len(windows)), np.float32)
    done = 0
    for batch in windows.batches():
        inputs = batch.inputs()
        spread = own_spread(inputs[HISTORY], batch.history_observed(), horizon)
        residual = np.abs(forecast(inputs) - batch.outcomes())
        score = residual / (spread + SPREAD_FLOOR * scaler.std)
        scores[..., done : done + len(batch)] = score.transpose(1, 2, 0)
        done += len(batch)
    return _from_scores(scores, SPREAD_FLOOR)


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
