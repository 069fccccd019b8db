"""Simulated series, from which a short table learns what series in general do."""

import numpy as np

from duet_core.data.arrays import Floats


class Simulator:
    """Draws series with a wandering level, a damped slope, a drifting season and correlated noise.

    Each part has a random strength in each series, and may be absent.
    """

    def __init__(self, count: int, steps: int, generator: np.random.Generator) -> None:
        self._count, self._steps, self._random = count, steps, generator

    def series(self, shapes: Floats | None) -> Floats:
        """Return `[count, steps]`, each standardised. `shapes` holds real seasons, one to a row."""
        pace = (12 if shapes is None else shapes.shape[1]) ** -0.5  # so that a season moves alike
        drift = self._random.normal(size=(self._count, 1)) * self._strength(0.03, 1, chance=0.7)
        slope = drift + self._persistent(self._shocks(0.005, 0.15, chance=0.4), 0.7, 1)
        level = pace * (slope + self._shocks(0.05, 2, chance=0.8)).cumsum(1)
        total = level + self._persistent(self._shocks(0.2, 1.5), -0.2, 0.9)
        if shapes is not None:
            total += self._seasons(shapes) * self._strength(0.3, 8, chance=0.85)
        # In half of them the parts multiply, so that the season grows with the level.
        growth = self._strength(0.1, 0.7, chance=0.5)
        total = standardised(total)
        return standardised(np.where(growth > 0, np.exp(growth * total), total))

    def _strength(self, low: float, high: float, chance: float = 1.0) -> Floats:
        """Draw one size for each series, evenly on a log scale, or zero by the other chance."""
        sizes = low * (high / low) ** self._random.random((self._count, 1))
        return np.asarray(sizes * (self._random.random((self._count, 1)) < chance))

    def _shocks(self, low: float, high: float, chance: float = 1.0) -> Floats:
        heavy_tailed = self._random.standard_t(5, (self._count, self._steps))
        return np.asarray(heavy_tailed * self._strength(low, high, chance))

    def _persistent(self, shocks: Floats, low: float, high: float) -> Floats:
        """Filter shocks by a first-order autoregression, with a coefficient from this range."""
        memory, by_step = self._random.uniform(low, high, self._count), shocks.T.copy()
        for step in range(1, self._steps):
            by_step[step] += memory * by_step[step - 1]
        return by_step.T

    def _seasons(self, shapes: Floats) -> Floats:
        """Most series take a real shape with some change, and the others a made-up one."""
        count, length, random = self._count, shapes.shape[1], self._random
        harmonics = np.arange(length // 2 + 1)
        decay = np.maximum(harmonics, 1) ** -random.uniform(0, 2, (count, 1))
        phases = np.exp(2j * np.pi * random.random(decay.shape))
        spectrum = (harmonics > 0) * decay * random.rayleigh(size=decay.shape) * phases
        made_up = standardised(np.fft.irfft(spectrum, length))
        real = shapes[random.integers(len(shapes), size=count)]
        real = real + made_up * self._strength(0.03, 0.5)
        shape = np.where(random.random((count, 1)) < 0.7, real, made_up)
        changes = random.normal(size=(count, self._steps // length + 2, length))
        cycles = shape[:, None] + (changes * self._strength(0.01, 0.2)[..., None]).cumsum(1)
        steps = random.integers(length, size=(count, 1)) + np.arange(self._steps)
        return np.take_along_axis(cycles.reshape(count, -1), steps, 1)


def standardised(series: Floats) -> Floats:
    """Give each row a mean of 0 and, unless it is flat, a standard deviation of 1."""
    centred = series - series.mean(-1, keepdims=True)
    return np.asarray(centred / (centred.std(-1, keepdims=True) + 1e-12))


def season_shapes(histories: Floats, season: int) -> Floats | None:
    """Return the mean season of each row, with its trend taken out; None if none holds a season."""
    cycles = histories.shape[1] // season
    if season < 2 or not cycles:
        return None
    by_cycle = histories[:, -cycles * season :].reshape(len(histories), cycles, season)
    levels = by_cycle.mean(2)
    slope = (levels[:, -1] - levels[:, 0]) / (max(cycles - 1, 1) * season)
    return standardised(by_cycle.mean(1) - slope[:, None] * np.arange(season))
