"""Families of sales, visits and counts."""

import numpy as np

from duet_core.data.arrays import Floats
from pretraining.simulator.parts import Parts

_DAYS_IN_A_YEAR = 365.25


def daily(draw: Parts) -> Floats:
    """Sales and visits by the day: a week, a year, holidays and promotions."""
    week = draw.season
    year = _DAYS_IN_A_YEAR * week / 7
    lasting = draw.size(0.3, 2.5, chance=0.6) * draw.wander(0.7, 6)
    series = draw.size(0.15, 1) * (draw.shocks() + lasting)
    weekly = draw.evolving(0, 1.2, draw.size(0.03, 0.4), memory=25)
    series += draw.size(0.15, 2.5, chance=0.78) * weekly

    annual = draw.drifting(draw.shape(120, 0.9, 3.5), year)
    annual *= 1 + 0.15 * draw.wander(year / 2, 2 * year, smooth=1)
    series += draw.size(0.2, 4, chance=0.7) * annual
    is_holiday = draw.random.random((draw.count, 365)) < 0.015
    holidays = is_holiday * (draw.normal() + draw.normal())
    day_of_year = np.arange(draw.steps) * 7 // week % 365
    series += draw.size(0.7, 4, chance=0.4) * holidays[:, day_of_year]
    series += draw.size(0.05, 0.6, chance=0.12) * draw.drifting(draw.shape(30), year / 12)

    series += draw.size(0.1, 1.2, chance=0.7) * draw.wander(8, 150, smooth=0.3)
    drift = draw.size(0.2, 4, chance=0.55) * (draw.normal() + 0.5) / year
    breaks = draw.events(draw.size(0.5, 5, chance=0.3) / year) * draw.white() * draw.size(0.5, 3)
    walk = draw.size(0.01, 0.2, chance=0.5) * draw.white()
    series += (drift + breaks + walk).cumsum(1)
    offers = draw.events(draw.size(0.005, 0.06, chance=0.3)) * np.exp(0.5 * draw.white())
    return draw.measured(series + draw.size(1, 4) * draw.fading(offers, 0.2, 4))


def counts(draw: Parts) -> Floats:
    """Items sold and calls taken, from several a step to a few a year, with stock-outs."""
    cycle = draw.season if draw.season > 1 else 8
    log_rate = draw.size(0.1, 0.7, chance=0.85) * draw.wander(2 * cycle, 40 * cycle)
    log_rate += draw.size(0.05, 0.5, chance=0.5) * draw.wander(1, 2 * cycle)
    log_rate += draw.size(0.2, 0.8, chance=0.3) * draw.regimes(draw.size(0.01, 0.1) / cycle)
    if draw.has_week_of_days:
        log_rate += draw.size(0.3, 1.4) * draw.repeated(draw.shape(cycle, 1, 2))
    elif draw.season > 1:
        log_rate += draw.size(0.05, 0.5, chance=0.85) * draw.repeated(draw.shape(cycle, 0, 2))
    if draw.long_season:
        long_shape = draw.repeated(draw.shape(draw.long_season, 0.7))
        log_rate += draw.size(0.05, 0.5, chance=0.4) * long_shape

    # Some slow movers sell at one steady rate.
    log_rate *= draw.chance(0.7)

    sold = _sold(draw, draw.size(0.01, 20) * np.exp(log_rate.clip(-6, 3)))
    lumps = np.where(draw.chance(0.25), np.exp(draw.between(0.2, 1) * draw.white()), 1)
    shortage = draw.wander(cycle, 12 * cycle, smooth=0.6)
    is_out_of_stock = (shortage > draw.between(0.5, 2.2)) & draw.chance(0.25)
    is_unreleased = (draw.time < draw.step_of_a_break()) & draw.chance(0.1)
    return np.where(is_out_of_stock | is_unreleased, 0, sold * lumps)


def promoted(draw: Parts) -> Floats:
    """Goods with a steady base and a weak season, whose sales jump during each promotion."""
    cycle = draw.cycle
    days_in_a_step = 1 if draw.long_season else 7
    log_rate = draw.size(0.05, 0.4) * draw.wander(cycle, 20 * cycle)
    if draw.season > 1:
        log_rate += draw.size(0.02, 0.4, chance=0.7) * draw.repeated(draw.shape(draw.season, 0.5))
    rate_of_offers = draw.size(0.003, 0.03) * days_in_a_step
    is_on_offer = draw.spells(rate_of_offers, draw.between(4, 18) / days_in_a_step)
    log_rate += is_on_offer * draw.size(0.2, 2) * np.exp(0.3 * draw.wander(1, 10))
    return _sold(draw, draw.size(0.5, 300) * np.exp(log_rate.clip(-6, 4)))


def _sold(draw: Parts, rate: Floats) -> Floats:
    """Draw counts that vary more than a Poisson's do, as real demand does."""
    evenness = draw.size(0.6, 60)
    uneven_rate = rate * draw.random.gamma(evenness, 1 / evenness, rate.shape)
    return draw.random.poisson(uneven_rate).astype(np.float32)
