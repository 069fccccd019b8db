"""Split-conformal prediction intervals, per channel and horizon step."""

import math
from collections.abc import Callable

import numpy as np
from msgspec import Struct

from duet_core.data.arrays import Floats
from duet_core.data.scaler import Scaler
from duet_core.data.tensors import HISTORY, Tensors
from duet_core.data.windows import Windows
from duet_core.errors import ConfigError

LEVELS = (50, 60, 70, 80, 85, 90, 95, 98, 99)
SPREAD_FLOOR = 0.25
_MAX_SCORES = 2**25


def windows_needed(level: float) -> int:
    """The fewest residuals that have a conformal quantile at `level` percent."""
    return math.ceil(level / (100 - level))


def _spread(history: Floats, std: Floats, floor: float) -> Floats:
    """Each window's own scale in raw units, `[batch, 1, channels]`."""
    return np.asarray(history.std(1, keepdims=True, dtype=np.float64) + floor * std)


class Intervals(Struct, frozen=True, kw_only=True):
    """Quantiles of |residual| / (std of the window's history + floor), in scaled units."""

    levels: tuple[float, ...]
    windows: int
    floor: float
    quantiles: bytes  # little-endian float32 [levels, horizon, channels]

    @classmethod
    def calibrate(
        cls, forecast: Callable[[Tensors], Floats], windows: Windows, scaler: Scaler
    ) -> "Intervals":
        cells = windows.horizon * len(scaler.std)
        windows = windows.spread_out(max(_MAX_SCORES // cells, 2 * windows_needed(LEVELS[-1])))
        scores = np.empty((cells, len(windows)), np.float32)
        done = 0
        for batch in windows.batches():
            inputs = batch.inputs()
            residual = np.abs(forecast(inputs) - batch.outcomes())
            score = residual / _spread(inputs[HISTORY], scaler.std, SPREAD_FLOOR)
            scores[:, done : done + len(batch)] = score.reshape(-1, cells).T
            done += len(batch)
        scores.sort()  # NaN, from filled cells, goes last
        counts = (~np.isnan(scores)).sum(1)
        levels = tuple(level for level in LEVELS if windows_needed(level) <= counts.min())
        ranks = np.ceil(np.outer(counts + 1, levels) / 100).astype(np.int64) - 1
        quantiles = np.take_along_axis(scores, ranks, 1).T.astype("<f4").tobytes()
        fewest = int(counts.min())
        return cls(levels=levels, windows=fewest, floor=SPREAD_FLOOR, quantiles=quantiles)

    def check(self, level: float) -> None:
        if not 1 <= level <= LEVELS[-1]:
            raise ConfigError(f"a level is a percentage from 1 to {LEVELS[-1]}, got {level:g}")
        if level > max(self.levels, default=0):
            needed = windows_needed(min(stored for stored in LEVELS if stored >= level))
            raise ConfigError(
                f"a {level:g}% interval needs at least {needed} validation windows, and this "
                f"model had {self.windows} (filled gaps do not count). Train with more "
                "validation data or without the emptiest channel, or lower the level"
            )

    def half_width(self, history: Floats, scaler: Scaler, level: float) -> Floats:
        """Half the interval in raw units, `[batch, horizon, channels]`."""
        self.check(level)
        table = np.frombuffer(self.quantiles, "<f4").reshape(len(self.levels), -1, len(scaler.std))
        above = int(np.searchsorted(self.levels, level))
        low_level, low = (self.levels[above - 1], table[above - 1]) if above else (0, 0.0)
        share = (level - low_level) / (self.levels[above] - low_level)
        quantile = low + share * (table[above] - low)
        return np.asarray(quantile * _spread(history, scaler.std, self.floor))
