"""Bands, in NumPy alone. Every band is a pair of quantiles, and every model gives quantiles.

A quantile model gives positive increments, and its quantiles are the point forecast plus sums of
those, so they never cross. Calibration and interpolation are linear maps of them. A point model's
quantiles lie at fixed offsets from its forecast, in units of each window's standard deviation.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import NormalDist

import numpy as np
from msgspec import Struct

from duet_core.config import ModelConfig
from duet_core.data.arrays import Booleans, Floats, Forecast, Integers, interval_level
from duet_core.data.schema import Schema
from duet_core.data.windows import is_padding, padded_widening
from duet_core.errors import ConfigError

LEVELS = (50, 60, 70, 80, 85, 90, 95, 98, 99)
_ROWS_FOR_A_SPREAD = 24
_MOST_FILLED = 0.5  # of a history that still gets an interval


def normal_scores(quantiles: Sequence[float]) -> Floats:
    """Return where these quantiles of a standard normal distribution lie."""
    return np.array([NormalDist().inv_cdf(share) for share in quantiles])


def _outwards(quantiles: Sequence[float]) -> Floats:
    """Return the matrix that adds increments from the median outwards, `[quantiles, quantiles]`."""
    median, (row, column) = quantiles.index(0.5), np.indices((len(quantiles),) * 2)
    above, below = (median < column) & (column <= row), (row <= column) & (column < median)
    return np.asarray(above * 1.0 - below)


def grid_offsets(grid: Sequence[float]) -> Floats:
    """Return the map from increments to each quantile's distance from the point.

    The median lies its own increment above the point, less one more increment that comes last.
    """
    block = np.hstack([_outwards(grid), -np.ones((len(grid), 1))])
    block[:, grid.index(0.5)] = 1
    return block


def increment_matrix(config: ModelConfig) -> Floats:
    """Return the map from the head's increments to each quantile's distance from the point.

    It is `[kinds * quantiles, increments]`, where the kinds are single steps and then running
    means.
    """
    block = interpolation(config.grid, config.quantiles) @ grid_offsets(config.grid)
    return np.kron(np.eye(1 + config.sums), block)


class QuantileCalibration(Struct, frozen=True, kw_only=True):
    """How validation widened or narrowed each learned quantile.

    `factors` is `[kinds][quantiles][channels]`. Each multiplies its quantile's increment from the
    next one towards the median. The median's own entry shifts them all, in widths of the band.
    """

    windows: int
    factors: list[list[list[float]]]

    def fits(self, config: ModelConfig) -> bool:
        """Tell whether it has a factor for every kind, quantile and channel of a model."""
        sizes = [[len(row) for row in kind] for kind in self.factors]
        return sizes == [[config.channels] * len(config.quantiles)] * (1 + config.sums)


def calibration_matrix(config: ModelConfig, calibration: QuantileCalibration | None) -> Floats:
    """Return each channel's map from learned to calibrated quantiles, `[channels, rows, rows]`."""
    count, median = len(config.quantiles), config.quantiles.index(0.5)
    matrix = np.tile(np.eye(count * (1 + config.sums)), (config.channels, 1, 1))
    identity = np.eye(count)
    sides = np.sign(np.arange(count) - median)
    increments = sides[:, None] * (identity - identity[np.arange(count) - sides])
    for kind, factors in enumerate(np.array(calibration.factors) if calibration else []):
        centre = identity[median] + factors[median][:, None] * (identity[-1] - identity[0])
        own = slice(kind * count, (kind + 1) * count)
        widened = _outwards(config.quantiles) @ (factors.T[:, :, None] * increments)
        matrix[:, own, own] = centre[:, None] + widened
    return matrix


def interpolation(learned: Sequence[float], quantile_levels: Sequence[float]) -> Floats:
    """Return the weights of the `learned` quantiles at each level, `[levels, learned]`.

    They are linear in the normal score, and so exact for a normal distribution.
    """
    scores, at = normal_scores(learned), normal_scores(quantile_levels)
    weights = np.stack([np.interp(at, scores, unit) for unit in np.eye(len(learned))], 1)
    for end, inner in ((0, 1), (-1, -2)) if len(learned) > 1 else ():  # past an end, go straight on
        beyond = np.maximum((at - scores[end]) / (scores[end] - scores[inner]), 0)
        weights[:, [end, inner]] += np.outer(beyond, [1, -1])
    return weights


def windows_needed(quantile: float) -> int:
    """Return the fewest windows in which an outcome is likely to lie beyond this quantile."""
    return math.ceil(round(1 / min(quantile, 1 - quantile), 6)) - 1


def stored_level(level: float) -> int:
    """Return the stored level that an interval at this one needs."""
    return min(one for one in LEVELS if one >= level)


def history_std(history: Floats, observed: Booleans | None, horizon: int) -> Floats:
    """Each history's standard deviation, `[batch, 1, channels]`; NaN where too much is filled."""
    spread = history.std(1, keepdims=True, dtype=np.float64)
    if observed is None:
        return np.asarray(spread)
    usable = (observed.mean(1, keepdims=True) >= 1 - _MOST_FILLED) & (_stale(observed) <= horizon)
    # Filled cells repeat one value, which would shrink the spread.
    of_observed = history.std(1, keepdims=True, dtype=np.float64, where=observed | ~usable)
    return np.where(usable, np.maximum(spread, of_observed), np.nan)


def _filled_widening(history: Floats, observed: Booleans, horizon: int) -> Floats:
    """Return how much wider filled cells make a band, or NaN where too much is filled."""
    share_observed = np.maximum(observed.mean(1, keepdims=True), 1 - _MOST_FILLED)
    return np.where(np.isnan(history_std(history, observed, horizon)), np.nan, 1 / share_observed)


def _stale(observed: Booleans) -> Integers:
    """How many filled cells end each history, `[batch, 1, channels]`."""
    return np.asarray(observed[:, ::-1].argmax(1, keepdims=True))


class Intervals(Struct, frozen=True, kw_only=True):
    """Quantiles of |residual| / (std of the window's history + floor), in scaled units."""

    levels: tuple[float, ...]
    windows: int  # of the best-observed channel
    floor: float
    quantiles: bytes  # little-endian float32 [levels, horizon, channels]; NaN where there is none

    def quantile(self, level: float, channels: int) -> Floats:
        """Return the residuals' quantile, `[horizon, channels]`, between the stored levels."""
        table = np.frombuffer(self.quantiles, "<f4").reshape(len(self.levels), -1, channels)
        above = int(np.searchsorted(self.levels, level))
        low_level, low = (self.levels[above - 1], table[above - 1]) if above else (0, 0.0)
        share = (level - low_level) / (self.levels[above] - low_level)
        return np.asarray(low + share * (table[above] - low))


@dataclass(frozen=True)
class Bands:
    """The quantiles that a model can give, wherever they come from."""

    config: ModelConfig
    schema: Schema
    std: Floats  # of the scaler
    intervals: Intervals | None  # a point model's offsets

    @property
    def widest(self) -> float:
        """The level of the widest interval, in percent. It is 0 if there is none."""
        if learned := self.config.quantiles:
            return interval_level(max(learned[0], 1 - learned[-1]))
        return max(self.intervals.levels, default=0) if self.intervals else 0

    def check(self, quantile_levels: Sequence[float]) -> None:
        """Refuse quantiles that the model cannot give, and say what would give them."""
        learned, level = self.config.quantiles, max(map(interval_level, quantile_levels))
        if learned and (
            beyond := [one for one in quantile_levels if not learned[0] <= one <= learned[-1]]
        ):
            listed = ",".join(f"{share:g}" for share in sorted({*learned, *beyond}))
            raise ConfigError(
                f"this model's quantiles run from {learned[0]:g} to {learned[-1]:g}, and this "
                f"needs {' and '.join(map(str, beyond))}. Train with --quantiles {listed}"
            )
        if learned or level <= self.widest:
            return
        if self.intervals is None:
            raise ConfigError(
                "this model has no intervals, as it was imported without validation data. "
                "Import it again with --data and --split"
            )
        if level > LEVELS[-1]:
            raise ConfigError(f"a level is a percentage from 1 to {LEVELS[-1]}, got {level:g}")
        needed = windows_needed(stored_level(level) / 100)
        raise ConfigError(
            f"a {level:g}% interval needs at least {needed} validation windows, and this model had "
            f"{self.intervals.windows} (filled gaps do not count). Train with more validation "
            "data, or lower the level"
        )

    def around(
        self,
        made: Forecast,
        history: Floats,
        quantile_levels: Sequence[float],
        observed: Booleans | None = None,
        real_rows: Integers | None = None,
    ) -> Forecast:
        """Return a forecast with these quantiles and the median, and NaN where there are none.

        They widen where the history was filled in, or padded before its `real_rows`.
        """
        config, reading = self.config, self.schema.reading
        quantile_levels = sorted({*quantile_levels, 0.5})
        if real_rows is not None and observed is not None:  # padding is not a gap
            observed = observed | is_padding(config.lookback, real_rows)
        if config.quantiles:
            found = _interpolated(made, quantile_levels)
        else:
            offsets = {
                one: self._offset(one, history, observed) for one in quantile_levels if one != 0.5
            }
            steps = made.point.shape[1]
            quantiles = {one: made.point + own[:, :steps] for one, own in offsets.items()}
            found = Forecast(made.point, quantiles | {0.5: made.point})
        if observed is not None:
            found = found.widened(_filled_widening(history, observed, config.horizon))
        if real_rows is not None:
            knows_padding = bool(config.quantiles and reading and reading.pad)
            found = self._clipped(found).widened(padded_widening(history, real_rows, knows_padding))
            found = self._at_least_usual(found, history, real_rows)
        return self._clipped(found)

    def _at_least_usual(self, forecast: Forecast, history: Floats, real: Integers) -> Forecast:
        """A few rows say nothing of the spread, so the table's usual one sets the least band."""
        if self.schema.spreads is None or real.min() >= _ROWS_FOR_A_SPREAD:
            return forecast
        constant, share = np.transpose(self.schema.spreads)
        level = history.mean(1, keepdims=True, where=~is_padding(history.shape[1], real))
        doubt = np.maximum(1 / real - 1 / _ROWS_FOR_A_SPREAD, 0)[:, None, None]
        variance = doubt * (constant**2 + (share * level) ** 2)

        def at_least(kind: Mapping[float, Floats], steps: Integers | int) -> dict[float, Floats]:
            # Each step has its own noise, and all share the error of the level.
            spread, found = np.sqrt(variance * (steps + steps**2)), {}
            for (quantile, own), score in zip(kind.items(), normal_scores([*kind]), strict=True):
                further = np.maximum if score > 0 else np.minimum
                found[quantile] = further(own, kind[0.5] + score * spread)
            return found

        steps = np.arange(1, forecast.point.shape[1] + 1)[:, None]
        kinds = at_least(forecast.quantiles, 1), at_least(forecast.sums, steps)
        return Forecast(forecast.point, *kinds)

    def _offset(self, quantile: float, history: Floats, observed: Booleans | None) -> Floats:
        assert self.intervals is not None
        table = self.intervals.quantile(interval_level(quantile), len(self.std))
        horizon = self.config.horizon
        if observed is not None:  # a history that ends in filled cells is forecasting further
            further = np.minimum(np.arange(horizon)[:, None] + _stale(observed), horizon - 1)
            table = np.maximum(table, table[further, np.arange(len(self.std))])
        unit = history_std(history, observed, horizon) + self.intervals.floor * self.std
        return np.asarray(np.sign(quantile - 0.5) * table * unit)

    def _clipped(self, forecast: Forecast) -> Forecast:
        if not any(clipped := self.config.clipped):
            return forecast
        return forecast.apply(partial(np.maximum, np.where(clipped, 0, -np.inf).astype(np.float32)))


def _interpolated(forecast: Forecast, quantile_levels: list[float]) -> Forecast:
    if quantile_levels == list(forecast.quantiles):
        return forecast
    weights = interpolation(list(forecast.quantiles), quantile_levels)

    def mixed(kind: Mapping[float, Floats]) -> dict[float, Floats]:
        arrays = np.tensordot(weights, np.stack(list(kind.values())), 1) if kind else ()
        return dict(zip(quantile_levels, arrays, strict=False))

    return Forecast(forecast.point, mixed(forecast.quantiles), mixed(forecast.sums))
