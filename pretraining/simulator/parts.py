"""The random parts from which the families build their series."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.signal import lfilter

from duet_core.data.arrays import Booleans, Floats

# The bank has noise with each of these memories, in steps. The shortest is white.
_MEMORIES = np.geomspace(0.15, 30_000, 54)
_BANK_STEPS = 2**19
# A filter has forgotten its start from zero after so many steps, even at the longest memory.
_WARM_UP = 120_000
# So many groups of series each share one memory when impulses fade, which keeps that quick.
_FADING_GROUPS = 12
# A series without a season has this many steps where a family needs a cycle's length.
_PLAIN_CYCLE = 6


class Noise:
    """Long stretches of noise with unit variance, from which slices are far cheaper than draws."""

    def __init__(self, random: np.random.Generator) -> None:
        # The first axis has first-order autoregressions, and then smooth second-order ones.
        self._bank = np.empty((2, len(_MEMORIES), _BANK_STEPS), np.float32)
        for index, memory in enumerate(_MEMORIES):
            series = random.standard_normal(_WARM_UP + _BANK_STEPS)
            for order in range(2):
                series = lfilter([1], [1, -np.exp(-1 / memory)], series)
                settled = series[_WARM_UP:]
                self._bank[order, index] = settled / settled.std()

    def draw(
        self, random: np.random.Generator, memories: Floats, is_smooth: Booleans, steps: int
    ) -> Floats:
        """Return a row of noise for each memory."""
        index = np.searchsorted(_MEMORIES, memories.ravel()).clip(max=len(_MEMORIES) - 1)
        starts = random.integers(_BANK_STEPS - steps, size=len(index))
        order = is_smooth.ravel().astype(int)
        return sliding_window_view(self._bank, steps, 2)[order, index, starts]


@dataclass(frozen=True)
class Parts:
    """Draws the parts of `count` series, as `[count, steps]`, and their sizes, as `[count, 1]`."""

    random: np.random.Generator
    noise: Noise
    count: int
    steps: int
    season: int  # It is 1 if there is none.
    long_season: int  # It is 0 if there is none.
    first_origin: int  # No forecast begins before this step.

    @property
    def cycle(self) -> int:
        """The season, or a few steps if it is very short or there is none."""
        return max(self.season, _PLAIN_CYCLE)

    @property
    def has_week_of_days(self) -> bool:
        return self.long_season == 7 * self.season

    @property
    def time(self) -> Floats:
        """The steps' numbers, `[steps]`."""
        return np.arange(self.steps, dtype=np.float32)

    def between(self, low: float, high: float) -> Floats:
        return self.random.uniform(low, high, (self.count, 1)).astype(np.float32)

    def size(self, low: float, high: float, chance: float = 1.0) -> Floats:
        """Draw sizes evenly on a log scale. Each series has one by this chance, and else 0."""
        return np.exp(self.between(np.log(low), np.log(high))) * self.chance(chance)

    def chance(self, probability: float) -> Booleans:
        return self.random.random((self.count, 1)) < probability

    def sign(self, chance_of_plus: float = 0.5) -> Floats:
        return np.where(self.chance(chance_of_plus), np.float32(1), np.float32(-1))

    def normal(self) -> Floats:
        return self.random.standard_normal((self.count, 1), np.float32)

    def one_of(self, *options: tuple[float, Floats]) -> Floats:
        """Give each series one of these options, each of which follows its weight."""
        weights, series = zip(*options, strict=True)
        ends = np.cumsum(weights) / sum(weights)
        drawn = self.between(0, 1)
        return np.select([drawn <= end for end in ends], series, series[-1])

    def white(self) -> Floats:
        return self.wander(0.1, 0.1)

    def wander(self, shortest: float, longest: float, smooth: float = 0.0) -> Floats:
        """Draw noise whose memory lies between so many steps. It is `smooth` by that chance."""
        memories = self.size(shortest, longest)
        return self.noise.draw(self.random, memories, self.chance(smooth), self.steps)

    def events(self, rates: Floats | float) -> Booleans:
        """Mark steps, each by its series' own chance."""
        return self.random.random((self.count, self.steps), np.float32) < rates

    def spells(self, rates: Floats, lengths: Floats) -> Booleans:
        """Mark runs of so many steps, which begin at these rates."""
        step = np.arange(self.steps, dtype=np.int32)
        latest_start = np.maximum.accumulate(np.where(self.events(rates), step, -(2**30)), 1)
        return step - latest_start < lengths

    def step_of_a_break(self) -> Floats:
        """Draw the step of a break that nothing foretells, such as a stop or a change of units.

        It comes before every forecast, and often just before. Breaks are far more common here than
        in life, so within the horizon they would teach huge bands for every calm series.
        """
        earlier = self.between(0, 0.65) * self.chance(0.5) * self.first_origin
        return self.first_origin - 1 - earlier

    def shocks(self) -> Floats:
        """Draw white noise whose tails may be heavy, and whose size may come in clusters."""
        tails = self.between(0, 0.55) * self.chance(0.7) * self.white()
        clusters = self.size(0.1, 0.6, chance=0.5) * self.wander(3, 10 * max(self.season, 8))
        return self.white() * np.exp(tails + clusters)

    def fading(self, impulses: Floats, shortest: float, longest: float) -> Floats:
        """Let each impulse die away, with a memory of between so many steps."""
        result = np.empty(impulses.shape, np.float32)
        for rows in np.array_split(self.random.permutation(self.count), _FADING_GROUPS):
            memory = np.exp(self.random.uniform(np.log(shortest), np.log(longest)))
            result[rows] = lfilter([1], [1, -np.exp(-1 / memory)], impulses[rows])
        return result

    def held(self, values: Floats, changes: Booleans) -> Floats:
        """Keep each value until the next change."""
        latest = np.maximum.accumulate(np.where(changes, np.arange(self.steps), 0), 1)
        return np.take_along_axis(values, latest, 1)

    def regimes(self, rates: Floats) -> Floats:
        """Draw a level with unit variance, which is drawn again at these rates."""
        return self.held(self.white(), self.events(rates))

    def by_cycle(self, values: Floats) -> Floats:
        """Give all steps of a cycle the same one of these values."""
        return values[:, np.arange(self.steps) // self.season]

    def phase(self, period: int) -> Floats:
        """Return each step's place in a cycle, from 0 to 1. Each series starts at its own place."""
        start = self.random.integers(period, size=(self.count, 1))
        return ((np.arange(self.steps) + start) % period / period).astype(np.float32)

    def shape(self, period: int, roughest: float = 0.0, smoothest: float = 2.5) -> Floats:
        """Draw one cycle of a season, `[count, period]`, with unit variance.

        Its harmonics fall with a power between `roughest` and `smoothest`.
        """
        harmonics = np.arange(1, period // 2 + 1)
        sizes = harmonics ** -self.between(roughest, smoothest)
        sizes[:, :1] *= self.size(0.5, 2.5)
        real, imaginary = self.random.standard_normal((2, *sizes.shape))
        spectrum = np.pad(sizes * (real + 1j * imaginary), [(0, 0), (1, 0)])
        shape = standardised(np.fft.irfft(spectrum, period))
        peaked = np.exp(shape * self.between(0.3, 1.2)) * self.sign(0.8)
        return standardised(np.where(self.chance(0.3), peaked, shape)).astype(np.float32)

    def repeated(self, shape: Floats) -> Floats:
        """Repeat one cycle over all of the steps."""
        return np.tile(shape, self.steps // shape.shape[1] + 1)[:, : self.steps]

    def drifting(self, shape: Floats, period: float, delay: Floats | float = 0.0) -> Floats:
        """Repeat a shape with a period that need not be whole, and late by any `delay`."""
        length = shape.shape[1]
        place = (self.time - delay) * (length / period) + np.zeros((self.count, 1), np.float32)
        before = np.floor(place).astype(int)
        earlier = np.take_along_axis(shape, before % length, 1)
        later = np.take_along_axis(shape, (before + 1) % length, 1)
        return earlier + (place % 1) * (later - earlier)

    def evolving(self, roughest: float, smoothest: float, change: Floats, memory: float) -> Floats:
        """Draw a season whose shape changes by so much, over about `memory` cycles."""
        season = self.repeated(self.shape(self.season, roughest, smoothest))
        steps = memory * self.season
        for _ in range(3):
            other = self.repeated(self.shape(self.season, roughest, smoothest))
            season = season + 0.6 * change * other * self.wander(steps / 3, steps * 3)
        return season

    def waves(self, shortest: float, longest: float) -> Floats:
        """Draw a cycle with unit variance, whose length no calendar gives and whose phase slips."""
        periods = self.size(shortest, longest)
        slip = (self.size(0.03, 0.8, chance=0.8) / np.sqrt(periods) * self.white()).cumsum(1)
        start = self.between(0, 2 * np.pi)
        return 2**0.5 * np.sin(2 * np.pi * self.time / periods + slip + start)

    def days_off(self) -> Floats:
        """Mark the weekends of a series within the day, and a few holidays, with up to 1."""
        return self.working_week()[1]

    def working_week(self) -> tuple[Floats, Floats]:
        """Return the time of day, from 0 to 1, and the marks of `days_off` on the same clock."""
        start = self.random.integers(7 * self.season, size=(self.count, 1))
        day, step_of_day = np.divmod(np.arange(self.steps) + start, self.season)
        clock = (step_of_day / self.season).astype(np.float32)
        if not self.has_week_of_days:
            return clock, np.zeros_like(clock)
        is_holiday = np.take_along_axis(
            self.events(self.size(0.01, 0.04, 0.7)), day % self.steps, 1
        )
        saturday = np.where(self.chance(0.5), 1, self.between(0.3, 1))
        weekend = np.select([day % 7 == 5, day % 7 == 6], [saturday, 1], 0)
        return clock, np.maximum(weekend, is_holiday).astype(np.float32)

    def measured(self, series: Floats) -> Floats:
        """Give series a level, and then a skew, a floor at zero, rounding or a stuck meter."""
        series = standardised(series)
        skewed = np.exp((series * self.size(0.08, 0.9)).clip(-6, 5))
        floored = (series + self.between(-0.5, 1.8)).clip(0)
        shifted = series + self.size(1, 30, chance=0.88)
        series = self.one_of((0.35, skewed), (0.1, floored), (0.55, shifted))

        tick = series.std(1, keepdims=True) * self.size(0.02, 0.5) + 1e-9
        series = np.where(self.chance(0.15), np.round(series / tick) * tick, series)

        trouble = self.wander(self.cycle / 2, 4 * self.cycle, smooth=1)
        is_out = (trouble > self.between(1.5, 2.8)) & self.chance(0.1)
        return np.where(is_out & self.chance(0.5), 0, self.held(series, ~is_out))


def standardised(series: Floats) -> Floats:
    return (series - series.mean(1, keepdims=True)) / (series.std(1, keepdims=True) + 1e-9)


def logistic(values: Floats) -> Floats:
    return 0.5 + 0.5 * np.tanh(values / 2)
