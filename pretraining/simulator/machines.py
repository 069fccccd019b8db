"""Families of series that machines, schedules and textbooks make, at any frequency."""

import numpy as np

from duet_core.data.arrays import Floats
from pretraining.simulator.parts import Parts, logistic, standardised


def sensor(draw: Parts) -> Floats:
    """Machines and networks: a weaker season, noise of many memories, regimes and outages."""
    has_season = draw.season > 1
    cycle = draw.season if has_season else int(draw.random.choice([6, 24, 60]))
    series = draw.size(0.05, 0.8, chance=0.85) * draw.shocks()
    series += draw.size(0.15, 1.2, chance=0.85) * draw.wander(0.7, 1 + cycle / 3, smooth=0.3)
    series += draw.size(0.15, 1.5, chance=0.75) * draw.wander(cycle / 3, 4 * cycle, smooth=0.3)
    series += draw.size(0.3, 3, chance=0.7) * draw.wander(4 * cycle, 80 * cycle)
    series += draw.size(0.3, 3, chance=0.35) * draw.regimes(draw.size(0.02, 0.4) / cycle)
    is_burst = draw.events(draw.size(0.02, 0.5, chance=0.35) / cycle)
    bursts = is_burst * (draw.white() + 1.5 * draw.normal())
    series += draw.size(0.7, 4) * draw.fading(bursts, 0.3, cycle / 2)
    series += draw.size(0.3, 3, chance=0.06 if has_season else 0.3) * draw.waves(3, 6 * cycle)
    if has_season:
        season = draw.evolving(0.5, 2.2, draw.size(0.1, 0.9), memory=15)
        strength = draw.size(0.1, 0.5) * draw.wander(cycle / 4, 2 * cycle)
        strength += draw.size(0.1, 0.6) * draw.wander(5 * cycle, 40 * cycle)
        series += draw.size(0.2, 3.5, chance=0.85) * season * np.exp(strength)
        if draw.has_week_of_days:
            weekend = draw.normal() - 0.5 * season
            series += draw.size(0.1, 1.5, chance=0.25) * draw.days_off() * weekend
    return draw.measured(series + 0.01 * draw.white())


def regular(draw: Parts) -> Floats:
    """Schedules, meters and textbook examples: a fixed season, a straight trend, plain noise."""
    cycles_so_far = draw.time / draw.cycle
    slope = draw.size(0.005, 5, chance=0.15 if draw.has_week_of_days else 0.55) * draw.sign(0.75)
    # A young line is steep for its level. Without any, such growth would always pass for compound.
    since_launch = (draw.time - draw.step_of_a_break()).clip(0) / draw.cycle
    is_young = draw.chance(0.55) & (slope > 0)
    young_slope = draw.size(1, 50)
    series = np.where(is_young, young_slope * since_launch, slope * cycles_so_far)
    if draw.season > 1:
        growth = 1 + draw.size(0.01, 0.2, chance=0.2) * cycles_so_far
        series += draw.chance(0.85 if draw.has_week_of_days else 0.5) * growth * _exact_season(draw)
    if draw.long_season:
        long_shape = draw.repeated(draw.shape(draw.long_season, 1.5, 5))
        series += draw.size(0.2, 2, chance=0.4) * long_shape
    if draw.has_week_of_days:
        # On days off, the day's shape shrinks towards its low.
        lowest = series.min(1, keepdims=True) - draw.between(0, 1)
        shrinks = draw.between(0.3, 1) * draw.chance(0.7) * (slope == 0)
        series -= shrinks * draw.days_off() * (series - lowest)
    waves = draw.waves(4, 8 * draw.cycle)
    series += draw.size(0.3, 2, chance=0.05 if draw.season > 1 else 0.3) * waves
    noise = np.where(draw.chance(0.6), draw.size(0.03, 1.5), draw.size(0.001, 0.03, chance=0.6))
    # A series of nothing but noise must have some.
    noise = np.where(series.std(1, keepdims=True) > 0, noise, 1)
    level = np.where(is_young, draw.size(0.06, 2) * young_slope, draw.size(1, 100, chance=0.8))
    return series + noise * draw.white() + level


def _exact_season(draw: Parts) -> Floats:
    """Draw a sine, a sawtooth, a shift pattern, a lone peak or any shape, with unit variance."""
    phase = draw.phase(draw.season)
    shape = draw.one_of(
        (0.35, np.sin(2 * np.pi * phase)),
        (0.1, phase * draw.sign()),
        (0.12, (phase < draw.between(0.2, 0.8)).astype(np.float32)),
        (0.05, (phase == 0) * draw.sign(0.7)),
        (0.38, draw.repeated(draw.shape(draw.season))),
    )
    return standardised(shape)


def endings(draw: Parts) -> Floats:
    """Series whose course ends: they stop, jump to a new level, level off, or run out."""
    noise = draw.size(0.0005, 0.25, chance=0.9) * draw.white()
    season = np.zeros_like(noise)
    if draw.season > 1:
        season += draw.size(0.05, 0.4, chance=0.45) * draw.repeated(draw.shape(draw.season))
    usual = np.exp(season + noise)
    is_before_break = draw.time < draw.step_of_a_break()
    stopped = np.where(is_before_break, usual, 0)
    moved = np.where(is_before_break, usual, usual * np.exp(draw.size(0.1, 4) * draw.sign()))

    # A curve has begun to move by the first forecast, since a calm series would not foretell it.
    since_break = draw.time - draw.step_of_a_break()
    pace = draw.size(1.5, max(draw.first_origin / 9, 3))
    curve = logistic((since_break / pace + draw.between(-1.5, 2)) * draw.sign(0.8))
    levelled = (curve + draw.size(0.01, 1, chance=0.5)) * usual**0.2

    filling_up = 1 + since_break.clip(max=0) / draw.first_origin
    # A falling line does foretell its end at zero, so that may come after a forecast.
    running_out = (draw.between(0.5, 1.5) - draw.time / draw.first_origin).clip(0)
    capped = np.where(draw.chance(0.5), running_out, filling_up) * usual**0.03
    return draw.one_of((0.23, stopped), (0.25, moved), (0.4, levelled), (0.12, capped))
