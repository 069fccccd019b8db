"""Simulated series. What the head knows of time series, it knows from this file.

A family is one kind of real series. Each is built from parts of random strength, and many parts
are absent from any one series. No real series is read.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.signal import lfilter

from duet_core.data.arrays import Floats

_MEMORIES = np.geomspace(0.15, 6000, 48)  # in steps
_BANK_STEPS = 2**18


class Noise:
    """Long stretches of noise with unit variance, from which slices are far cheaper than draws."""

    def __init__(self, random: np.random.Generator) -> None:
        self._random = random
        self.bank = np.empty((2, len(_MEMORIES), _BANK_STEPS), np.float32)
        for index, memory in enumerate(_MEMORIES):
            series = random.standard_normal(_BANK_STEPS + 30_000)
            for smoothness in range(2):
                series = lfilter([1], [1, -np.exp(-1 / memory)], series)
                self.bank[smoothness, index] = series[30_000:] / series[30_000:].std()

    def draw(self, memories: Floats, is_smooth: Floats, steps: int) -> Floats:
        """Return a row for each memory: a first-order autoregression, or a smooth second-order."""
        index = np.searchsorted(_MEMORIES, memories.ravel()).clip(max=len(_MEMORIES) - 1)
        starts = self._random.integers(_BANK_STEPS - steps, size=len(index))
        return sliding_window_view(self.bank, steps, 2)[is_smooth.ravel() * 1, index, starts]


@dataclass(frozen=True)
class Parts:
    """Draws the parts of `count` series, as `[count, steps]`, and their sizes, as `[count, 1]`."""

    random: np.random.Generator
    noise: Noise
    count: int
    steps: int
    season: int
    long_season: int  # 0 if there is none

    def between(self, low: float, high: float) -> Floats:
        return self.random.uniform(low, high, (self.count, 1)).astype(np.float32)

    def size(self, low: float, high: float, chance: float = 1.0) -> Floats:
        """Draw sizes evenly on a log scale, or zero by the other chance."""
        return np.exp(self.between(np.log(low), np.log(high))) * self.chance(chance)

    def chance(self, share: float) -> Floats:
        return self.random.random((self.count, 1)) < share

    def normal(self) -> Floats:
        return self.random.standard_normal((self.count, 1), np.float32)

    def white(self) -> Floats:
        return self.wander(0.1, 0.1)

    def wander(self, shortest: float, longest: float, smooth: float = 0.0) -> Floats:
        """Draw noise whose memory lies between so many steps. It is `smooth` by that chance."""
        return self.noise.draw(self.size(shortest, longest), self.chance(smooth), self.steps)

    def events(self, rates: Floats) -> Floats:
        """Mark steps, each by its series' own chance."""
        return self.random.random((self.count, self.steps), np.float32) < rates

    def shocks(self) -> Floats:
        """Draw white noise whose tails may be heavy, and whose size may come in clusters."""
        tails = self.between(0, 0.55) * self.chance(0.7) * self.white()
        clusters = self.size(0.1, 0.6, 0.5) * self.wander(3, 10 * max(self.season, 8))
        return self.white() * np.exp(tails + clusters)

    def fading(self, impulses: Floats, shortest: float, longest: float) -> Floats:
        """Let each impulse die away. Groups of series share a memory, which keeps this quick."""
        result = np.empty_like(impulses)
        for rows in np.array_split(self.random.permutation(self.count), 12):
            memory = np.exp(self.random.uniform(np.log(shortest), np.log(longest)))
            result[rows] = lfilter([1], [1, -np.exp(-1 / memory)], impulses[rows])
        return result

    def held(self, values: Floats, changes: Floats) -> Floats:
        """Keep each value until the next change."""
        latest = np.maximum.accumulate(changes * np.arange(self.steps), 1)
        return np.take_along_axis(values, latest, 1)

    def by_cycle(self, values: Floats) -> Floats:
        """Give all steps of a cycle the same one of these values."""
        return values[:, np.arange(self.steps) // self.season]

    def shape(self, period: int, roughest: float = 0.0, smoothest: float = 2.5) -> Floats:
        """Draw one cycle of a season, `[count, period]`, with unit variance."""
        harmonics = np.arange(1, period // 2 + 1)
        sizes = harmonics ** -self.between(roughest, smoothest)
        sizes[:, :1] *= self.size(0.5, 2.5)
        real, imaginary = self.random.standard_normal((2, *sizes.shape))
        spectrum = np.pad(sizes * (real + 1j * imaginary), [(0, 0), (1, 0)])
        shape = standardised(np.fft.irfft(spectrum, period))
        peaked = np.exp(shape * self.between(0.3, 1.2)) * np.where(self.chance(0.8), 1, -1)
        return standardised(np.where(self.chance(0.3), peaked, shape)).astype(np.float32)

    def repeated(self, shape: Floats, period: float = 0, delay: Floats | float = 0.0) -> Floats:
        """Repeat a shape, with a period that need not be whole, and late by any `delay`."""
        length = shape.shape[1]
        if not period:
            return shape[:, np.arange(self.steps) % length]
        place = (np.arange(self.steps) - delay) * (length / period) + np.zeros((self.count, 1))
        before, share = np.floor(place).astype(int), (place % 1).astype(np.float32)
        early, late = (np.take_along_axis(shape, (before + one) % length, 1) for one in (0, 1))
        return early + share * (late - early)

    def evolving(self, roughest: float, smoothest: float, change: Floats, memory: float) -> Floats:
        """Draw a season whose shape changes by so much, over about `memory` cycles."""
        cycle = self.season
        season = self.repeated(self.shape(cycle, roughest, smoothest))
        for _ in range(3):
            other = self.repeated(self.shape(cycle, roughest, smoothest))
            season += 0.6 * change * other * self.wander(memory * cycle / 3, memory * cycle * 3)
        return season

    def waves(self, shortest: float, longest: float) -> Floats:
        """Draw a cycle whose length no calendar gives, and whose phase may slip."""
        periods = self.size(shortest, longest)
        slip = (self.size(0.03, 0.8, 0.8) / np.sqrt(periods) * self.white()).cumsum(1)
        return 1.4 * np.sin(2 * np.pi * np.arange(self.steps) / periods + slip + 9 * self.normal())


def standardised(series: Floats) -> Floats:
    return (series - series.mean(1, keepdims=True)) / (series.std(1, keepdims=True) + 1e-9)


def business(draw: Parts) -> Floats:
    """Sales, output, visitors and prices, by the week, the month, the quarter or the year."""
    year = draw.season if draw.season > 1 else int(draw.random.choice([1, 1, 1, 2, 4, 12]))
    is_noisy = draw.chance(0.5 if draw.season > 1 else 0.25)  # as one product is, beside an economy
    noise = np.where(is_noisy, draw.size(0.04, 0.35), draw.size(0.001, 0.05))
    pace = draw.size(0.01, 0.14)  # of the level, in a year
    growth = pace * (0.75 + 0.8 * draw.normal()) * draw.chance(0.85)
    growth = growth + pace * draw.size(0.15, 1.2, 0.75) * draw.wander(year / 2, 15 * year, 0.2)
    turns = draw.held(draw.white(), draw.events(draw.size(0.05, 0.4) / year))
    growth += pace * draw.size(0.4, 2, 0.5) * turns
    unrest = np.exp(draw.size(0.2, 0.8, 0.8) * draw.wander(year, 8 * year))
    walk = pace * draw.size(0.2, 1.3, 0.85) * unrest * draw.shocks()
    walk += draw.size(0.2, 0.8, 0.3) * np.roll(walk, 1, 1)  # a total over a period has momentum
    breaks = draw.events(draw.size(0.03, 0.3, 0.35) / year) * (draw.white() - 0.3)
    jumps = breaks * (pace + noise) * draw.size(0.7, 3)
    level = (growth / year + walk / year**0.5 + jumps).cumsum(1)
    level += pace * draw.size(0.3, 1.5, 0.35) * draw.wander(year / 4, 2 * year, 0.7)
    level += pace * draw.size(0.3, 1.5, 0.12) * draw.waves(3 * year, 12 * year)
    slumps = draw.events(draw.size(0.04, 0.2, 0.25) / year) * -np.abs(draw.white())
    level += (pace + noise) * draw.size(0.5, 3) * draw.fading(slumps, year / 2, 3 * year)
    uneven = np.exp(draw.size(0.1, 0.5, 0.3) * draw.repeated(draw.shape(max(year, 2), 0, 1)))
    lasting = draw.size(0.2, 1, 0.4) * draw.wander(0.7, 1 + year / 2)
    level += noise * unrest**0.6 * (uneven * draw.shocks() + lasting)
    level += noise * draw.events(draw.size(0.005, 0.04, 0.3)) * draw.white() * draw.size(2, 6)
    if draw.season > 1:
        strength = (noise + pace / year**0.5) * draw.size(0.3, 8, 0.78)
        season = draw.evolving(0.3 * (year > 12), 1.8, draw.size(0.08, 0.7, 0.85), 10)
        if year == 52:  # a year is a little longer, so holidays creep through the weeks
            season += draw.size(0.2, 1.5, 0.5) * draw.repeated(draw.shape(104, 0, 1.2), 52.18)
        season *= np.exp(draw.size(0.05, 0.4, 0.6) * draw.wander(2 * year, 20 * year, 0.5))
        level += np.minimum(strength, 0.6) * season
    level -= level.mean(1, keepdims=True)
    level /= np.maximum(np.abs(level).max(1, keepdims=True) / 5, 1)
    # Between sums and products: growth may be steady in size, or steady in percent.
    power = np.where(draw.chance(0.5), 0.02, draw.between(0.1, 1))
    lifted = 1 + power * (level - level.min(1, keepdims=True) * draw.between(0.8, 1.2))
    return (lifted.clip(0.02) ** (1 / power)) - draw.chance(0.07) * draw.size(0.5, 3)


def outbreaks(draw: Parts) -> Floats:
    """Illness, rain and seasonal goods: a peak in each cycle, whose time and height vary."""
    cycle = draw.season
    delay = draw.size(0.01, 0.09) * cycle * draw.wander(cycle / 4, cycle / 2, 1)
    season = draw.repeated(
        draw.shape(cycle, 1.2, 2.5), cycle * (1.0035 if cycle == 52 else 1), delay
    )
    height = 1 + draw.size(0.05, 0.4) * draw.wander(cycle / 6, cycle, 1)
    level = draw.size(0.3, 1) * (season + 1) * height + draw.size(0.02, 0.2) * draw.shocks()
    level += draw.size(0.05, 0.35) * draw.wander(cycle / 25, cycle / 3, 0.7)
    drift = draw.size(0.02, 0.2, 0.7) * (draw.normal() + 0.7) / cycle
    level += (drift + draw.size(0.02, 0.25, 0.7) / cycle**0.5 * draw.white()).cumsum(1)
    return np.exp((level - level.mean(1, keepdims=True)).clip(-6, 6))


def booms(draw: Parts) -> Floats:
    """Users, cases and inflated prices: fast compound growth or decay, which may stall."""
    fastest = min(35 / draw.steps, 0.15)  # in a step, so that float32 holds the whole series
    rate = draw.size(fastest / 8, fastest) * np.where(draw.chance(0.85), 1, -1)
    pace = 1 + draw.size(0.1, 1, 0.7) * draw.wander(10, 150, 0.5)
    is_stalled = (draw.wander(30, 200, 1) > 0.7) & draw.chance(0.35)
    level = (rate * (pace * ~is_stalled + draw.size(0.1, 2, 0.7) * draw.shocks())).cumsum(1)
    level += draw.size(0.002, 0.12) * draw.shocks()
    if draw.season > 1:
        level += draw.size(0.02, 0.3, 0.5) * draw.repeated(draw.shape(draw.season))
    return np.exp((level - level.min(1, keepdims=True)).clip(max=38))


def _days_off(draw: Parts) -> Floats:
    """Mark the weekends of a series within the day, and a few holidays."""
    days = np.arange(draw.steps) + draw.random.integers(7 * draw.season, size=(draw.count, 1))
    days //= draw.season
    holidays = np.take_along_axis(draw.events(np.float32(0.025)), days % draw.steps, 1)
    weekend = (days % 7 == 5) * draw.between(0.5, 1) + (days % 7 == 6)
    return np.maximum(weekend, holidays).astype(np.float32)


def demand(draw: Parts) -> Floats:
    """Load, traffic and temperature within the day: smooth, and driven by people and weather."""
    day, hour = draw.season, draw.season / 24
    shape = draw.evolving(0.9, 2.4, draw.size(0.05, 0.5), 20)
    weather = draw.wander(day / 2, 2.5 * day, 1) + draw.size(0.3, 1.5) * draw.wander(
        8 * day, 60 * day
    )
    cooling = np.logaddexp(0, 2 * weather + draw.normal()) / 2
    weather = draw.size(0.15, 1.5) * np.where(draw.chance(0.5), cooling, weather)
    response = 1 + draw.between(0, 0.5) * shape + draw.between(0, 0.4) * draw.evolving(1.5, 3, 0, 9)
    series = shape * np.exp(draw.size(0.04, 0.35) * draw.wander(day / 3, 4 * day, 0.7))
    series += weather * response * np.exp(draw.size(0.1, 0.5) * draw.wander(3 * day, 20 * day))
    if draw.long_season == 7 * day:
        other = draw.repeated(draw.shape(day, 1, 2.2)) * draw.between(0, 1)
        weekend = other - shape * draw.between(0, 0.9) - 0.6 + 0.6 * draw.normal()
        series += draw.size(0.15, 1.3, 0.7) * _days_off(draw) * weekend
        series += draw.size(0.02, 0.25, 0.6) * draw.repeated(draw.shape(7 * day, 0.3, 1))
    elif draw.long_season:
        series *= draw.size(0.01, 0.5)
        series += draw.size(0.1, 2, 0.8) * draw.repeated(draw.shape(draw.long_season, 1))
    series += draw.size(0.03, 0.4) * draw.wander(hour, 6 * hour, 0.6)
    clouds = draw.size(0.1, 0.6, 0.25) * shape.clip(0) * draw.by_cycle(draw.wander(0.3, 2))
    series += clouds
    busy = np.exp(draw.between(0, 0.5) * shape.clip(-2, 2))
    series += draw.size(0.005, 0.3) * busy * draw.shocks()
    spikes = draw.events(draw.size(0.002, 0.03, 0.25) * busy**2 / hour) * np.exp(0.7 * draw.white())
    series += draw.size(0.5, 3) * draw.fading(spikes.astype(np.float32), hour / 2, 4 * hour)
    return _observed(draw, series)


def sensor(draw: Parts) -> Floats:
    """Machines and networks: a weaker season, noise of many memories, regimes and outages."""
    cycle = draw.season if draw.season > 1 else int(draw.random.choice([6, 24, 60]))
    series = draw.size(0.05, 0.8) * draw.shocks() * draw.chance(0.85)
    series += draw.size(0.15, 1.2, 0.85) * draw.wander(0.7, 1 + cycle / 3, 0.3)
    series += draw.size(0.15, 1.5, 0.75) * draw.wander(cycle / 3, 4 * cycle, 0.3)
    series += draw.size(0.3, 3, 0.7) * draw.wander(4 * cycle, 80 * cycle)
    regimes = draw.held(draw.white(), draw.events(draw.size(0.02, 0.4) / cycle))
    series += draw.size(0.3, 3, 0.35) * regimes
    bursts = draw.events(draw.size(0.02, 0.5, 0.35) / cycle) * (draw.white() + 1.5 * draw.normal())
    series += draw.size(0.7, 4) * draw.fading(bursts, 0.3, cycle / 2)
    series += draw.size(0.3, 3, 0.06 if draw.season > 1 else 0.3) * draw.waves(3, 6 * cycle)
    if draw.season > 1:
        season = draw.evolving(0.5, 2.2, draw.size(0.1, 0.9), 15)
        strength = draw.size(0.1, 0.5) * draw.wander(cycle / 4, 2 * cycle)
        strength += draw.size(0.1, 0.6) * draw.wander(5 * cycle, 40 * cycle)
        series += draw.size(0.2, 3.5, 0.88) * season * np.exp(strength)
    if draw.long_season == 7 * cycle:
        series += draw.size(0.1, 1.5, 0.25) * _days_off(draw) * (draw.normal() - 0.5 * season)
    return _observed(draw, series + 0.01 * draw.white())


def daily(draw: Parts) -> Floats:
    """Sales, visits and weather by the day: a week, a year, holidays and promotions."""
    week = draw.season
    year = 365.25 * week / 7
    noise = draw.size(0.15, 1)
    series = noise * (draw.shocks() + draw.size(0.3, 2.5, 0.6) * draw.wander(0.7, 6))
    series += draw.size(0.15, 2.5, 0.78) * draw.evolving(0, 1.2, draw.size(0.03, 0.4), 25)
    annual = draw.repeated(draw.shape(120, 0.9, 3.5), year)
    series += draw.size(0.2, 4, 0.7) * annual * (1 + 0.15 * draw.wander(year / 2, 2 * year, 1))
    dates = (draw.random.random((draw.count, 365)) < 0.015) * (draw.white()[:, :1] + draw.normal())
    on_dates = np.take(dates, (np.arange(draw.steps) * 7 // week) % 365, 1).astype(np.float32)
    series += draw.size(0.7, 4, 0.4) * on_dates
    series += draw.size(0.1, 1.2, 0.7) * draw.wander(8, 150, 0.3)
    series += draw.size(0.05, 0.6, 0.12) * draw.repeated(draw.shape(30), year / 12)
    drift = draw.size(0.2, 4, 0.55) * (draw.normal() + 0.5) / year
    breaks = draw.events(draw.size(0.5, 5, 0.3) / year) * draw.white() * draw.size(0.5, 3)
    series += (drift + breaks + draw.size(0.01, 0.2, 0.5) * draw.white()).cumsum(1)
    offers = draw.events(draw.size(0.005, 0.06, 0.3)) * np.exp(0.5 * draw.white())
    return _observed(draw, series + draw.size(1, 4) * draw.fading(offers, 0.2, 4))


def counts(draw: Parts) -> Floats:
    """Items sold and calls taken, from several a step to a few a year, with stock-outs."""
    cycle = draw.season if draw.season > 1 else 8
    log_rate = draw.size(0.1, 0.7, 0.85) * draw.wander(2 * cycle, 40 * cycle)
    log_rate += draw.size(0.05, 0.5, 0.5) * draw.wander(1, 2 * cycle)
    regimes = draw.held(draw.white(), draw.events(draw.size(0.01, 0.1) / cycle))
    log_rate += draw.size(0.2, 0.8, 0.3) * regimes
    is_within_day = draw.long_season == 7 * cycle
    if draw.season > 1:
        strength = draw.size(0.3, 1.4) if is_within_day else draw.size(0.05, 0.5, 0.85)
        log_rate += strength * draw.repeated(draw.shape(cycle, 1.0 * is_within_day, 2))
    if draw.long_season:
        log_rate += draw.size(0.05, 0.5, 0.4) * draw.repeated(draw.shape(draw.long_season, 0.7))
    rate = draw.size(0.01, 20) * np.exp(log_rate.clip(-6, 3))
    evenness = draw.size(0.6, 60)
    sold = draw.random.poisson(rate * draw.random.gamma(evenness, 1 / evenness, rate.shape))
    lumps = np.where(draw.chance(0.25), np.exp(draw.between(0.2, 1) * draw.white()), 1)
    absent = draw.wander(cycle, 12 * cycle, 0.6) > draw.between(0.5, 2.2)
    unreleased = np.arange(draw.steps) < draw.steps * draw.between(0, 0.9) * draw.chance(0.12)
    return sold * lumps * ~(absent & draw.chance(0.35)) * ~unreleased


def market(draw: Parts) -> Floats:
    """Prices and rates, which are nearly random walks."""
    returns = draw.shocks() + draw.size(0.01, 0.15, 0.4) * (draw.normal() + 0.4)
    returns += draw.size(0.02, 0.2, 0.25) * draw.wander(5, 200)
    returns *= np.where(draw.chance(0.1), draw.events(draw.size(0.02, 0.5)), 1)  # a set price
    return np.exp((draw.size(0.001, 0.02) * returns.cumsum(1)).clip(-5, 5))


def regular(draw: Parts) -> Floats:
    """Schedules, meters and textbook examples: a fixed season, a straight trend, plain noise."""
    cycle = max(draw.season, 6)
    time = np.arange(draw.steps, dtype=np.float32) / cycle
    series = draw.size(0.005, 1, 0.55) * np.sign(draw.normal() + 0.7) * time
    if draw.season > 1:
        sine = 1.4 * np.sin(2 * np.pi * time + 9 * draw.normal())
        shape = np.where(draw.chance(0.5), sine, draw.repeated(draw.shape(draw.season)))
        series += shape * draw.chance(0.85) * (1 + draw.size(0.01, 0.2, 0.2) * time)
    if draw.long_season:
        series += draw.size(0.2, 2, 0.4) * draw.repeated(draw.shape(draw.long_season, 1.5, 5))
    series += draw.size(0.3, 2, 0.1 if draw.season > 1 else 0.4) * draw.waves(4, 8 * cycle)
    return series + draw.size(0.004, 1.5) * draw.white() + draw.size(1, 100, 0.8)


def _observed(draw: Parts, series: Floats) -> Floats:
    """Give series a level, and then a skew, a floor at zero, rounding or a stuck meter."""
    series, kind = standardised(series), draw.between(0, 1)
    skewed = np.exp((series * draw.size(0.08, 0.9)).clip(-6, 5))
    floored = (series + draw.between(-0.5, 1.8)).clip(0)
    shifted = series + draw.size(1, 30, 0.88)
    series = np.where(kind < 0.35, skewed, np.where(kind < 0.45, floored, shifted))
    tick = series.std(1, keepdims=True) * draw.size(0.02, 0.5) + 1e-9
    series = np.where(draw.chance(0.15), np.round(series / tick) * tick, series)
    cycle = max(draw.season, 6)
    is_out = (draw.wander(cycle / 2, 4 * cycle, 1) > draw.between(1.5, 2.8)) & draw.chance(0.12)
    return np.where(is_out & draw.chance(0.5), 0, draw.held(series, ~is_out))


Family = Callable[[Parts], Floats]
_WITHIN_DAY = {demand: 0.45, sensor: 0.39, counts: 0.07, market: 0.04, regular: 0.05}
_BY_DAY = {daily: 0.43, counts: 0.33, sensor: 0.07, market: 0.09, regular: 0.05, booms: 0.03}
_BY_WEEK = {business: 0.5, outbreaks: 0.28, sensor: 0.05, counts: 0.07, market: 0.04}
_BY_WEEK |= {regular: 0.04, booms: 0.02}
_BY_MONTH = {business: 0.79, outbreaks: 0.04, sensor: 0.03, counts: 0.05, market: 0.02}
_BY_MONTH |= {regular: 0.04, booms: 0.03}
_UNDATED = {business: 0.52, sensor: 0.19, counts: 0.07, market: 0.09, regular: 0.08, booms: 0.05}


@dataclass(frozen=True)
class Frequency:
    """One kind of table: its seasons, its families, and its share of pretraining."""

    season: int
    long_season: int
    families: dict[Family, float]
    usual_horizon: int
    share: float

    def simulate(self, random: np.random.Generator, noise: Noise, count: int, steps: int) -> Floats:
        """Return about `count` series, from all of the families."""
        parts = [
            family(
                Parts(random, noise, round(share * count) + 1, steps, self.season, self.long_season)
            )
            for family, share in self.families.items()
        ]
        return np.concatenate(parts, dtype=np.float32)


FREQUENCIES = (
    Frequency(1, 0, _UNDATED, 8, 0.08),
    Frequency(2, 0, _BY_MONTH, 4, 0.005),
    Frequency(4, 0, _BY_MONTH, 8, 0.1),
    Frequency(12, 0, _BY_MONTH, 18, 0.17),
    Frequency(26, 0, _BY_WEEK, 13, 0.01),
    Frequency(52, 0, _BY_WEEK, 26, 0.1),
    Frequency(5, 260, _BY_DAY, 20, 0.03),
    Frequency(7, 364, _BY_DAY, 30, 0.16),
    Frequency(4, 28, _WITHIN_DAY, 16, 0.01),
    Frequency(8, 56, _WITHIN_DAY, 24, 0.01),
    Frequency(12, 84, _WITHIN_DAY, 36, 0.01),
    Frequency(24, 168, _WITHIN_DAY, 72, 0.22),
    Frequency(48, 336, _WITHIN_DAY, 96, 0.04),
    Frequency(96, 672, _WITHIN_DAY, 96, 0.025),
    Frequency(144, 1008, _WITHIN_DAY, 144, 0.008),
    Frequency(288, 2016, _WITHIN_DAY, 144, 0.007),
    Frequency(60, 1440, _WITHIN_DAY, 60, 0.01),
)
