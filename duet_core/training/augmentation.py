"""More windows than a table has: mixed, simulated and cropped ones, drawn afresh for each batch."""

from typing import NamedTuple

import numpy as np

from duet_core.data.arrays import Floats, Integers
from duet_core.data.filling import FEWEST_ROWS, pad_start
from duet_core.data.windows import Windows

SIZE_SHARE = 0.2  # of an entity's spread, which is added to a window's to give its unit
_REAL_MIX, _SIMULATED_MIX = 0.7, 0.4  # the most that is added to a window, in its own spreads
_MIXED, _CROPPED = 0.7, 0.15  # shares of the windows
_MOST_SIMULATED, _SIMULATED_VALUES = 32_768, 2**22


class Sample(NamedTuple):
    """A batch of windows as arrays. NaN marks an outcome that is not known."""

    history: Floats
    known: Floats | None
    outcomes: Floats
    sizes: Floats  # the spread of each window's entity, [batch, 1, channels]


class Augmenter:
    """Varies batches of `windows`, in whatever units those have.

    A share of each batch is `simulated`, and if that is above 0 the rest are mixed with others.
    With `crops`, some histories are cut short and padded, as a young entity's are.
    """

    def __init__(self, windows: Windows, simulated: float, crops: bool, seed: int) -> None:
        self._windows, self._simulated, self._crops = windows, simulated, crops
        self._sizes = windows.entity_sizes()
        if simulated:
            steps = windows.lookback + windows.horizon
            histories = windows.drawn(256).past().transpose(0, 2, 1).reshape(-1, windows.lookback)
            # A made-up season would contradict the calendar, so with known values there is none.
            shapes = season_shapes(histories, windows.season) if windows.known is None else None
            count = min(_MOST_SIMULATED, _SIMULATED_VALUES // steps)
            simulator = Simulator(count, steps, np.random.default_rng(seed))
            self._pool = simulator.series(shapes).astype(np.float32)

    def sample(self, which: Integers, random: np.random.Generator) -> Sample:
        batch = self._windows[which]
        lookback, sizes = batch.lookback, self._sizes[batch.entities(), None]
        rows = np.concatenate([batch.past(), batch.outcomes()], 1)
        if self._simulated:
            rows, sizes = self._mixed(rows, sizes, random)
        history = rows[:, :lookback]
        if self._crops:
            real = batch.real_rows()
            shorter = FEWEST_ROWS * (real / FEWEST_ROWS) ** random.random(len(real))
            real = np.where(random.random(len(real)) < _CROPPED, shorter.astype(np.int64), real)
            history = pad_start(history, np.maximum(real, 1), batch.season)
        return Sample(history, batch.known_values(), rows[:, lookback:], sizes)

    def _mixed(
        self, rows: Floats, sizes: Floats, random: np.random.Generator
    ) -> tuple[Floats, Floats]:
        windows, (count, _, channels) = self._windows, rows.shape
        mean, spread = _moments(rows[:, : windows.lookback])

        def simulated() -> Floats:
            drawn = random.integers(len(self._pool), size=(count, channels))
            return self._pool[drawn].swapaxes(1, 2)

        def amount(most: float) -> Floats:
            shares = random.random((2, count, 1, 1), np.float32)
            return np.asarray(most * shares[0] * (shares[1] < _MIXED))

        rows = rows + amount(_SIMULATED_MIX) * simulated() * spread
        if windows.known is not None:  # another window's changes would have other causes
            return rows, sizes
        others = windows[random.integers(len(windows), size=(count,))]
        other = np.concatenate([others.past(), others.future()], 1)
        other_mean, other_spread = _moments(other[:, : windows.lookback])
        other_unit = other_spread + SIZE_SHARE * self._sizes[others.entities(), None]
        rows = rows + amount(_REAL_MIX) * (other - other_mean) / other_unit * spread

        # A simulated window takes the place, the level and the size of a real one.
        replaced, unit = random.random((count, 1, 1)) < self._simulated, spread + SIZE_SHARE * sizes
        return np.where(replaced, mean + simulated() * unit, rows), np.where(replaced, unit, sizes)


def _moments(history: Floats) -> tuple[Floats, Floats]:
    return history.mean(1, keepdims=True), history.std(1, keepdims=True)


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
