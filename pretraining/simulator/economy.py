"""Families of series by the week, the month, the quarter or the year."""

import numpy as np

from duet_core.data.arrays import Floats
from pretraining.simulator.parts import Parts

_WEEKS = 52
# A year is a little longer than 52 weeks, so its dates creep through them.
_WEEKS_IN_A_YEAR = 52.18
# Float32 holds the exponential of this, with room for a sum.
_LARGEST_LOG = 38


def business(draw: Parts) -> Floats:
    """Sales, output, visitors and prices."""
    year = draw.season if draw.season > 1 else int(draw.random.choice([1, 1, 1, 2, 4, 12]))
    # One product is noisy, and a whole economy is not.
    is_noisy = draw.chance(0.5 if draw.season > 1 else 0.25)
    noise = np.where(is_noisy, draw.size(0.04, 0.35), draw.size(0.001, 0.05))
    pace = draw.size(0.01, 0.14)  # The log level moves about so far in a year.
    unrest = np.exp(draw.size(0.2, 0.8, chance=0.8) * draw.wander(year, 8 * year))

    level = _trend(draw, year, pace, noise, unrest)
    by_phase = draw.repeated(draw.shape(max(year, 2), 0, 1))
    uneven = np.exp(draw.size(0.1, 0.5, chance=0.3) * by_phase)
    lasting = draw.size(0.2, 1, chance=0.4) * draw.wander(0.7, 1 + year / 2)
    level += noise * unrest**0.6 * (uneven * draw.shocks() + lasting)
    is_odd = draw.events(draw.size(0.005, 0.04, chance=0.3))
    level += noise * is_odd * draw.white() * draw.size(2, 6)
    if draw.season > 1:
        strength = (noise + pace / year**0.5) * draw.size(0.3, 8, chance=0.78)
        level += np.minimum(strength, 0.6) * _yearly_season(draw)
    return _between_sum_and_product(draw, level)


def _trend(draw: Parts, year: int, pace: Floats, noise: Floats, unrest: Floats) -> Floats:
    """Return a log level with growth that turns, a random walk, breaks, cycles and slumps."""
    growth = pace * (0.75 + 0.8 * draw.normal()) * draw.chance(0.85)
    changing = draw.wander(year / 2, 15 * year, smooth=0.2)
    growth = growth + pace * draw.size(0.15, 1.2, chance=0.75) * changing
    growth += pace * draw.size(0.4, 2, chance=0.5) * draw.regimes(draw.size(0.05, 0.4) / year)

    walk = pace * draw.size(0.2, 1.3, chance=0.85) * unrest * draw.shocks()
    # A total over a period has momentum.
    walk += draw.size(0.2, 0.8, chance=0.3) * np.roll(walk, 1, 1)
    breaks = draw.events(draw.size(0.03, 0.3, chance=0.35) / year) * (draw.white() - 0.3)
    jumps = breaks * (pace + noise) * draw.size(0.7, 3)
    level = (growth / year + walk / year**0.5 + jumps).cumsum(1)

    level += pace * draw.size(0.3, 1.5, chance=0.35) * draw.wander(year / 4, 2 * year, smooth=0.7)
    level += pace * draw.size(0.3, 1.5, chance=0.12) * draw.waves(3 * year, 12 * year)
    slumps = draw.events(draw.size(0.04, 0.2, chance=0.25) / year) * -np.abs(draw.white())
    return level + (pace + noise) * draw.size(0.5, 3) * draw.fading(slumps, year / 2, 3 * year)


def _yearly_season(draw: Parts) -> Floats:
    year = draw.season
    roughest = 0.3 if year > 12 else 0.0
    season = draw.evolving(roughest, 1.8, draw.size(0.08, 0.7, chance=0.85), memory=10)
    if year == _WEEKS:
        holidays = draw.drifting(draw.shape(2 * _WEEKS, 0, 1.2), _WEEKS_IN_A_YEAR)
        season += draw.size(0.2, 1.5, chance=0.5) * holidays
    strength = draw.size(0.05, 0.4, chance=0.6) * draw.wander(2 * year, 20 * year, smooth=0.5)
    return season * np.exp(strength)


def _between_sum_and_product(draw: Parts, level: Floats) -> Floats:
    """Turn a log level into a series, whose growth is steady in size, in percent, or between."""
    level = level - level.mean(1, keepdims=True)
    level /= np.maximum(np.abs(level).max(1, keepdims=True) / 5, 1)
    power = np.where(draw.chance(0.5), 0.02, draw.between(0.1, 1))
    lifted = 1 + power * (level - level.min(1, keepdims=True) * draw.between(0.8, 1.2))
    # A few series, such as profits, can be negative.
    return lifted.clip(0.02) ** (1 / power) - draw.size(0.5, 3, chance=0.07)


def outbreaks(draw: Parts) -> Floats:
    """Illness, rain and seasonal goods: a peak in each cycle, whose time and height vary."""
    cycle = draw.season
    period = _WEEKS_IN_A_YEAR if cycle == _WEEKS else cycle
    delay = draw.size(0.01, 0.09) * cycle * draw.wander(cycle / 4, cycle / 2, smooth=1)
    season = draw.drifting(draw.shape(cycle, 1.2, 2.5), period, delay)
    height = 1 + draw.size(0.08, 0.55) * draw.wander(cycle / 6, cycle, smooth=1)
    level = draw.size(0.3, 1) * (season + 1) * height + draw.size(0.02, 0.2) * draw.shocks()
    level += draw.size(0.05, 0.35) * draw.wander(cycle / 25, cycle / 3, smooth=0.7)
    drift = draw.size(0.02, 0.2, chance=0.7) * (draw.normal() + 0.7) / cycle
    walk = draw.size(0.02, 0.25, chance=0.7) / cycle**0.5 * draw.white()
    level += (drift + walk).cumsum(1)
    return np.exp((level - level.mean(1, keepdims=True)).clip(-6, 6))


def climate(draw: Parts) -> Floats:
    """Temperature, flow and load: a smooth year, with weather that lasts for days or months."""
    year = draw.season if draw.season >= 12 else 365.25 * draw.season / 7
    if draw.season == _WEEKS:
        year = _WEEKS_IN_A_YEAR
    week = year / _WEEKS
    annual = draw.drifting(draw.shape(120, 1.5, 4), year)
    unrest = np.exp(draw.between(0, 0.4) * draw.drifting(draw.shape(120, 2, 4), year))
    weather = draw.wander(week / 6, week, smooth=0.15) + draw.size(0.1, 0.8) * draw.shocks()
    series = draw.size(0.1, 4) * annual + unrest * weather
    series += draw.size(0.1, 1.5, chance=0.7) * draw.wander(2 * week, year)
    return draw.measured(series)


def booms(draw: Parts) -> Floats:
    """Users, cases and inflated prices: fast compound growth or decay, which may stall."""
    fastest = min(_LARGEST_LOG / draw.steps, 0.15)
    rate = draw.size(fastest / 8, fastest) * draw.sign(0.85)
    pace = 1 + draw.size(0.1, 1, chance=0.7) * draw.wander(10, 150, smooth=0.5)
    is_stalled = (draw.time > draw.step_of_a_break()) & draw.chance(0.2)
    growth = np.where(is_stalled, 0, pace) + draw.size(0.1, 2, chance=0.7) * draw.shocks()
    level = (rate * growth).cumsum(1) + draw.size(0.002, 0.12) * draw.shocks()
    if draw.season > 1:
        level += draw.size(0.02, 0.3, chance=0.5) * draw.repeated(draw.shape(draw.season))
    return np.exp((level - level.min(1, keepdims=True)).clip(max=_LARGEST_LOG))


def market(draw: Parts) -> Floats:
    """Prices and rates, which are nearly random walks."""
    drift = draw.size(0.01, 0.15, chance=0.4) * (draw.normal() + 0.4)
    momentum = draw.size(0.02, 0.2, chance=0.25) * draw.wander(5, 200)
    returns = draw.shocks() + drift + momentum
    # A price that somebody sets moves only now and then.
    is_held = draw.chance(0.1) & ~draw.events(draw.size(0.02, 0.5))
    returns = np.where(is_held, 0, returns)
    return np.exp((draw.size(0.001, 0.02) * returns.cumsum(1)).clip(-5, 5))
