"""Split-conformal prediction intervals, per channel and horizon step."""

import math

import numpy as np
from msgspec import Struct

from duet_core.data.arrays import Booleans, Floats, Integers
from duet_core.errors import ConfigError

LEVELS = (50, 60, 70, 80, 85, 90, 95, 98, 99)
_MOST_FILLED = 0.5  # of a history that still gets an interval


def windows_needed(level: float) -> int:
    """The fewest residuals that the stored level at or above `level` percent needs."""
    stored = min(one for one in LEVELS if one >= level)
    return math.ceil(stored / (100 - stored))


def own_spread(history: Floats, observed: Booleans | None, horizon: int) -> Floats:
    """Each history's standard deviation, `[batch, 1, channels]`; NaN where too much is filled."""
    spread = history.std(1, keepdims=True, dtype=np.float64)
    if observed is None:
        return np.asarray(spread)
    usable = (observed.mean(1, keepdims=True) >= 1 - _MOST_FILLED) & (_stale(observed) <= horizon)
    # Filled cells repeat one value, which would shrink the spread.
    of_observed = history.std(1, keepdims=True, dtype=np.float64, where=observed | ~usable)
    return np.where(usable, np.maximum(spread, of_observed), np.nan)


def filled_widening(history: Floats, observed: Booleans, horizon: int) -> Floats:
    """Return how much wider filled cells make a band, or NaN where too much is filled."""
    share_observed = np.maximum(observed.mean(1, keepdims=True), 1 - _MOST_FILLED)
    return np.where(np.isnan(own_spread(history, observed, horizon)), np.nan, 1 / share_observed)


def _stale(observed: Booleans) -> Integers:
    """How many filled cells end each history, `[batch, 1, channels]`."""
    return np.asarray(observed[:, ::-1].argmax(1, keepdims=True))


class Intervals(Struct, frozen=True, kw_only=True):
    """Quantiles of |residual| / (std of the window's history + floor), in scaled units."""

    levels: tuple[float, ...]
    windows: int  # of the best-observed channel
    floor: float
    quantiles: bytes  # little-endian float32 [levels, horizon, channels]; NaN where there is none

    def check(self, level: float) -> None:
        """Refuse a level that is out of range, or that validation was too short to calibrate."""
        if not 1 <= level <= LEVELS[-1]:
            raise ConfigError(f"a level is a percentage from 1 to {LEVELS[-1]}, got {level:g}")
        if level > max(self.levels, default=0):
            raise ConfigError(
                f"a {level:g}% interval needs at least {windows_needed(level)} validation windows, "
                f"and this model had {self.windows} (filled gaps do not count). Train with more "
                "validation data, or lower the level"
            )

    def quantile(self, level: float, channels: int) -> Floats:
        """Return the residuals' quantile, `[horizon, channels]`, between the stored levels."""
        self.check(level)
        table = np.frombuffer(self.quantiles, "<f4").reshape(len(self.levels), -1, channels)
        above = int(np.searchsorted(self.levels, level))
        low_level, low = (self.levels[above - 1], table[above - 1]) if above else (0, 0.0)
        share = (level - low_level) / (self.levels[above] - low_level)
        return np.asarray(low + share * (table[above] - low))

    def half_width(
        self, history: Floats, std: Floats, level: float, observed: Booleans | None = None
    ) -> Floats:
        """Half the interval in raw units, `[batch, horizon, channels]`; NaN where there is none."""
        quantile = self.quantile(level, len(std))
        horizon = len(quantile)
        spread = own_spread(history, observed, horizon) + self.floor * std
        if observed is None:
            return np.asarray(quantile * spread)
        # A history that ends in filled cells is really forecasting that many steps further, and
        # one with fewer observed cells knows less. Both widen the band.
        further = np.minimum(np.arange(horizon)[:, None] + _stale(observed), horizon - 1)
        quantile = np.maximum(quantile, quantile[further, np.arange(len(std))])
        return np.asarray(quantile * spread * filled_widening(history, observed, horizon))
