"""Bands, in NumPy alone. Every band is a pair of quantiles, and every model gives quantiles.

A quantile model gives positive increments, and its quantiles are the point forecast plus sums of
those, so they never cross. Calibration and interpolation are linear maps of them. A point model's
quantiles lie at fixed offsets from its forecast, in units of each window's standard deviation.

A quantile's *level* is its probability, such as 0.1. An interval's level is a percentage, such as
80. A model with `sums` has two *kinds* of quantiles: those of single steps, and of running means.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from statistics import NormalDist

import numpy as np
from msgspec import Struct

from duet_core.config import ModelConfig
from duet_core.data import padding
from duet_core.data.arrays import Booleans, Floats, Forecast, Integers, interval_level
from duet_core.data.schema import Schema
from duet_core.errors import ConfigError
from duet_core.messages import option

# A point model stores its intervals at these levels, and interpolates between them.
LEVELS = (50, 60, 70, 80, 85, 90, 95, 98, 99)


def normal_scores(quantiles: Sequence[float]) -> Floats:
    """Return where these quantiles of a standard normal distribution lie."""
    return np.array([NormalDist().inv_cdf(quantile_level) for quantile_level in quantiles])


def _sums_from_the_median(quantiles: Sequence[float]) -> Floats:
    """Return the map from increments to distances from the median, `[quantiles, quantiles]`.

    Each quantile adds up the increments between the median and itself, with the sign of its side.
    """
    median = quantiles.index(0.5)
    matrix = np.zeros((len(quantiles), len(quantiles)))
    for row in range(len(quantiles)):
        if row > median:
            matrix[row, median + 1 : row + 1] = 1
        else:
            matrix[row, row:median] = -1
    return matrix


def grid_offsets(grid: Sequence[float]) -> Floats:
    """Return the map from increments to distances from the point, `[grid, grid + 1]`.

    Increments are positive, yet the median may lie on either side of the point. So it lies its own
    increment above the point, less one more increment that comes last.
    """
    last_increment = np.full((len(grid), 1), -1.0)
    matrix = np.hstack([_sums_from_the_median(grid), last_increment])
    matrix[:, grid.index(0.5)] = 1
    return matrix


def increment_matrix(config: ModelConfig) -> Floats:
    """Return the map from the head's increments to each quantile's distance from the point.

    It is `[kinds * quantiles, increments]`.
    """
    of_one_kind = interpolation(config.grid, config.quantiles) @ grid_offsets(config.grid)
    return np.kron(np.eye(config.quantile_kinds), of_one_kind)


class QuantileCalibration(Struct, frozen=True, kw_only=True):
    """How validation widened or narrowed each learned quantile.

    `factors` is `[kinds][quantiles][channels]`. Each multiplies its quantile's increment from the
    next one towards the median. The median's own entry shifts them all, in widths of the band.
    """

    windows: int
    factors: list[list[list[float]]]

    def fits(self, config: ModelConfig) -> bool:
        """Tell whether it has a factor for every kind, quantile and channel of a model."""
        sizes = [[len(by_channel) for by_channel in kind] for kind in self.factors]
        sizes_of_one_kind = [config.channels] * len(config.quantiles)
        return sizes == [sizes_of_one_kind] * config.quantile_kinds


def calibration_matrix(config: ModelConfig, calibration: QuantileCalibration | None) -> Floats:
    """Return each channel's map from learned to calibrated quantiles.

    It is `[channels, kinds * quantiles, kinds * quantiles]`.
    """
    count = len(config.quantiles)
    matrix = np.tile(np.eye(count * config.quantile_kinds), (config.channels, 1, 1))
    if calibration is None:
        return matrix

    # Row q of `pick` takes quantile q, and row q of `increments` takes its step from the median.
    pick = np.eye(count)
    median = config.quantiles.index(0.5)
    sides = np.sign(np.arange(count) - median)
    inner_neighbours = np.arange(count) - sides
    increments = sides[:, None] * (pick - pick[inner_neighbours])
    band_width = pick[-1] - pick[0]

    for kind, factors in enumerate(np.array(calibration.factors)):
        shifted_median = pick[median] + factors[median][:, None] * band_width
        scaled_increments = factors.T[:, :, None] * increments
        distances = _sums_from_the_median(config.quantiles) @ scaled_increments
        block = slice(kind * count, (kind + 1) * count)
        matrix[:, block, block] = shifted_median[:, None] + distances
    return matrix


def interpolation(learned: Sequence[float], quantile_levels: Sequence[float]) -> Floats:
    """Return the weights of the `learned` quantiles at each level, `[levels, learned]`.

    They are linear in the normal score, and so exact for a normal distribution.
    """
    learned_scores = normal_scores(learned)
    scores = normal_scores(quantile_levels)
    columns = [np.interp(scores, learned_scores, unit) for unit in np.eye(len(learned))]
    weights = np.stack(columns, axis=1)
    if len(learned) == 1:
        return weights
    # Past either end, the line through the last two quantiles goes straight on.
    for end, inner in ((0, 1), (-1, -2)):
        last_gap = learned_scores[end] - learned_scores[inner]
        gaps_beyond = np.maximum((scores - learned_scores[end]) / last_gap, 0)
        weights[:, end] += gaps_beyond
        weights[:, inner] -= gaps_beyond
    return weights


def windows_needed(quantile: float) -> int:
    """Return the fewest windows in which an outcome is likely to lie beyond this quantile."""
    tail = min(quantile, 1 - quantile)
    # Without the rounding, 1 / (1 - 0.9) would lie just above 10.
    return math.ceil(round(1 / tail, 6)) - 1


def stored_level(level: float) -> int:
    """Return the stored level that an interval at this one needs."""
    return min(stored for stored in LEVELS if stored >= level)


class Intervals(Struct, frozen=True, kw_only=True):
    """A point model's conformal intervals.

    They are quantiles of |residual| / (std of the window's history + floor), in scaled units.
    """

    levels: tuple[float, ...]
    windows: int  # The validation windows of the best-observed channel.
    floor: float
    quantiles: bytes  # Little-endian float32 [levels, horizon, channels]; NaN where there is none.

    def quantile(self, level: float, channels: int) -> Floats:
        """Return the residuals' quantile, `[horizon, channels]`, between the stored levels."""
        table = np.frombuffer(self.quantiles, "<f4").reshape(len(self.levels), -1, channels)
        above = int(np.searchsorted(self.levels, level))
        # Below the lowest stored level lies the interval of level 0, which has no width.
        level_below = self.levels[above - 1] if above else 0
        quantile_below = table[above - 1] if above else 0.0
        fraction = (level - level_below) / (self.levels[above] - level_below)
        return np.asarray(quantile_below + fraction * (table[above] - quantile_below))


@dataclass(frozen=True)
class Bands:
    """The quantiles that a model can give, whether it learned them or has conformal intervals."""

    config: ModelConfig
    schema: Schema
    std: Floats  # The scaler's standard deviation of each channel.
    intervals: Intervals | None  # Only a point model has these.

    @property
    def widest(self) -> float:
        """The level of the widest interval, in percent. It is 0 if there is none."""
        if learned := self.config.quantiles:
            return interval_level(max(learned[0], 1 - learned[-1]))
        if self.intervals is None:
            return 0
        return max(self.intervals.levels, default=0)

    def check(self, quantile_levels: Sequence[float]) -> None:
        """Refuse quantiles that the model cannot give, and say what would give them."""
        if self.config.quantiles:
            self._check_learned(quantile_levels)
        else:
            self._check_conformal(max(map(interval_level, quantile_levels)))

    def _check_learned(self, quantile_levels: Sequence[float]) -> None:
        learned = self.config.quantiles
        beyond = [wanted for wanted in quantile_levels if not learned[0] <= wanted <= learned[-1]]
        if beyond:
            listed = ",".join(f"{quantile:g}" for quantile in sorted({*learned, *beyond}))
            raise ConfigError(
                f"this model's quantiles run from {learned[0]:g} to {learned[-1]:g}, and this "
                f"needs {' and '.join(map(str, beyond))}. Train with {option('quantiles', listed)}"
            )

    def _check_conformal(self, level: float) -> None:
        if level <= self.widest:
            return
        if self.intervals is None:
            raise ConfigError(
                "this model has no intervals, as it was imported without validation data. "
                f"Import it again with {option('data')} and {option('split')}"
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
        """Return the forecast `made` with these quantiles and the median, or NaN for any it lacks.

        For a model that needs complete windows, they widen where `history` was not `observed` but
        filled in, and where it was padded before its `real_rows`.
        """
        quantile_levels = sorted({*quantile_levels, 0.5})
        if self.config.reads_raw_windows:
            return self._clipped(_interpolated(made, quantile_levels))
        if real_rows is not None and observed is not None:
            # Padding has a widening of its own, so it does not count as filled.
            observed = observed | padding.is_padding(self.config.lookback, real_rows)
        if self.config.quantiles:
            forecast = _interpolated(made, quantile_levels)
        else:
            forecast = self._conformal(made.point, history, quantile_levels, observed)
        if observed is not None:
            factor = padding.filled_widening(history, observed, self.config.horizon)
            forecast = forecast.widened(factor)
        if real_rows is not None:
            forecast = self._widened_for_padding(forecast, history, real_rows)
        return self._clipped(forecast)

    def _conformal(
        self,
        point: Floats,
        history: Floats,
        quantile_levels: Sequence[float],
        observed: Booleans | None,
    ) -> Forecast:
        """Return a point forecast with quantiles at its intervals' offsets."""
        steps = point.shape[1]
        quantiles: dict[float, Floats] = {}
        for quantile_level in quantile_levels:
            if quantile_level != 0.5:
                offset = self._offset(quantile_level, history, observed)
                quantiles[quantile_level] = point + offset[:, :steps]
        quantiles[0.5] = point
        return Forecast(point, quantiles)

    def _offset(self, quantile_level: float, history: Floats, observed: Booleans | None) -> Floats:
        """Return how far a quantile lies from the point, `[batch, horizon, channels]`."""
        assert self.intervals is not None
        horizon = self.config.horizon
        channels = len(self.std)
        residuals = self.intervals.quantile(interval_level(quantile_level), channels)
        if observed is not None:
            # A history that ends in filled cells is really forecast from further back.
            real_steps = np.arange(horizon)[:, None] + padding.filled_at_end(observed)
            real_steps = np.minimum(real_steps, horizon - 1)
            residuals = np.maximum(residuals, residuals[real_steps, np.arange(channels)])
        unit = padding.history_std(history, observed, horizon) + self.intervals.floor * self.std
        return np.asarray(np.sign(quantile_level - 0.5) * residuals * unit)

    def _widened_for_padding(
        self, forecast: Forecast, history: Floats, real_rows: Integers
    ) -> Forecast:
        reading = self.schema.reading
        knows_padding = bool(self.config.quantiles and reading and reading.pad)
        factor = padding.padded_widening(history, real_rows, knows_padding)
        forecast = self._clipped(forecast).widened(factor)
        if self.schema.spreads is None:
            return forecast
        return padding.with_usual_spread(forecast, history, real_rows, self.schema.spreads)

    def _clipped(self, forecast: Forecast) -> Forecast:
        """Raise the channels that the model clips at zero to that floor."""
        clipped = self.config.clipped
        if not any(clipped):
            return forecast
        floor = np.where(clipped, 0, -np.inf).astype(np.float32)
        return forecast.apply(lambda values: np.maximum(floor, values))


def _interpolated(forecast: Forecast, quantile_levels: Sequence[float]) -> Forecast:
    """Return a forecast with these quantiles in place of its learned ones."""
    learned = tuple(forecast.quantiles)

    def at_each_level(kind: Mapping[float, Floats]) -> dict[float, Floats]:
        if not kind:
            return {}
        interpolated: dict[float, Floats] = {}
        for wanted in quantile_levels:
            if wanted in kind:
                interpolated[wanted] = kind[wanted]
            else:
                terms = [weight * kind[source] for source, weight in _neighbours(learned, wanted)]
                interpolated[wanted] = np.sum(terms, axis=0)
        return interpolated

    return Forecast(forecast.point, at_each_level(forecast.quantiles), at_each_level(forecast.sums))


@lru_cache(maxsize=256)
def _neighbours(learned: tuple[float, ...], wanted: float) -> list[tuple[float, np.float64]]:
    """Return the learned quantiles that make up another, each with its weight."""
    (weights,) = interpolation(learned, [wanted])
    return [(source, weight) for source, weight in zip(learned, weights, strict=True) if weight]
