"""Families of series with several steps in a day. Their season is the day."""

import numpy as np

from duet_core.data.arrays import Floats
from pretraining.simulator.parts import Parts, logistic, standardised


def demand(draw: Parts) -> Floats:
    """Load, traffic and prices: smooth, and driven by people and weather."""
    day = draw.season
    hour = day / 24
    shape = draw.evolving(0.9, 2.4, draw.size(0.05, 0.5), memory=20)
    series = shape * np.exp(draw.size(0.04, 0.35) * draw.wander(day / 3, 4 * day, smooth=0.7))
    series += _response_to_weather(draw, shape)

    if draw.has_week_of_days:
        other_shape = draw.repeated(draw.shape(day, 1, 2.2)) * draw.between(0, 1)
        weekend = other_shape - shape * draw.between(0, 0.9) - 0.6 + 0.6 * draw.normal()
        series += draw.size(0.15, 1.3, chance=0.7) * draw.days_off() * weekend
        series += draw.size(0.02, 0.25, chance=0.6) * draw.repeated(draw.shape(7 * day, 0.3, 1))
    elif draw.long_season:
        series *= draw.size(0.01, 0.5)
        series += draw.size(0.1, 2, chance=0.8) * draw.repeated(draw.shape(draw.long_season, 1))

    series += draw.size(0.03, 0.4) * draw.wander(hour, 6 * hour, smooth=0.6)
    clouds = draw.by_cycle(draw.wander(0.3, 2))
    series += draw.size(0.1, 0.6, chance=0.25) * shape.clip(0) * clouds
    busy = np.exp(draw.between(0, 0.5) * shape.clip(-2, 2))
    series += draw.size(0.005, 0.3) * busy * draw.shocks()
    is_spike = draw.events(draw.size(0.002, 0.03, chance=0.25) * busy**2 / hour)
    spikes = is_spike * np.exp(0.7 * draw.white())
    series += draw.size(0.5, 3) * draw.fading(spikes, hour / 2, 4 * hour)
    return draw.measured(series)


def _response_to_weather(draw: Parts, shape: Floats) -> Floats:
    day = draw.season
    fronts = draw.wander(day / 2, 2.5 * day, smooth=1)
    temperature = fronts + draw.size(0.3, 1.5) * draw.wander(8 * day, 60 * day)
    cooling = np.logaddexp(0, 2 * temperature + draw.normal()) / 2
    driver = draw.size(0.15, 1.5) * np.where(draw.chance(0.5), cooling, temperature)
    other_shape = draw.repeated(draw.shape(day, 1.5, 3))
    response = 1 + draw.between(0, 0.5) * shape + draw.between(0, 0.4) * other_shape
    return driver * response * np.exp(draw.size(0.1, 0.5) * draw.wander(3 * day, 20 * day))


def weather(draw: Parts) -> Floats:
    """Temperature, pressure, humidity, wind and rain, which know nothing of the week."""
    day = draw.season
    hour = day / 24
    clear_sky = logistic(2 * draw.wander(day / 3, 2 * day, smooth=0.5) + draw.normal())
    daily = draw.repeated(draw.shape(day, 1.8, 3.5)) * (draw.between(0.1, 0.8) + clear_sky)
    fronts = draw.wander(day / 4, 1.5 * day, smooth=1)
    fronts += draw.size(0.1, 1) * draw.wander(day / 2, 5 * day)
    fronts += draw.size(0.2, 1.5) * draw.wander(10 * day, 90 * day, smooth=0.5)
    gusts = draw.wander(hour / 3, 4 * hour) * np.exp(0.4 * draw.wander(2 * hour, day))

    air = draw.size(0.03, 2.5) * daily + fronts + draw.size(0.01, 0.3) * gusts
    air = standardised(air)
    temperature = air + draw.size(0.3, 100)
    vapour = np.exp(draw.size(0.1, 0.7) * air)
    humidity = np.minimum(air, draw.between(0.8, 2)) + 5
    breeze = draw.size(0.1, 1) * daily + fronts * draw.size(0.3, 1) + gusts
    breeze += draw.size(0.1, 0.8) * draw.white()
    wind = np.logaddexp(0, draw.size(0.5, 2) * standardised(breeze) + draw.between(0, 2))
    wetness = draw.wander(hour, 8 * hour) + 0.5 * draw.wander(day / 2, 3 * day)
    rain = (wetness - draw.between(1.2, 2.2)).clip(0) ** 1.5 * np.exp(0.6 * draw.white())
    return draw.one_of(
        (0.45, temperature), (0.2, vapour), (0.1, humidity), (0.19, wind), (0.06, rain)
    )


def sunshine(draw: Parts) -> Floats:
    """Solar output and light, which are zero at night, and loads from which they are taken."""
    day = draw.season
    hour = day / 24
    sunrise = draw.between(-0.3, 0.4) + 0.1 * draw.wander(30 * day, 90 * day, smooth=1)
    sun = (np.cos(2 * np.pi * draw.phase(day)) - sunrise).clip(0) ** draw.between(0.8, 1.5)
    clouds = draw.wander(day / 4, 2 * day) + draw.size(0.2, 1) * draw.wander(hour / 3, 3 * hour)
    clear_sky = logistic(draw.size(0.7, 3) * clouds + draw.between(-0.5, 3))
    light = sun * (draw.between(0.05, 0.3) + clear_sky)

    load = 0.2 * draw.evolving(1, 2, draw.size(0.1, 0.5), memory=20)
    load += draw.size(0.03, 0.2) * draw.wander(hour, day) + draw.size(0.01, 0.1) * draw.shocks()
    net_load = draw.between(0.5, 1.5) + load - draw.size(0.5, 4) * light
    return draw.one_of((0.65, light), (0.35, net_load))


def opening_hours(draw: Parts) -> Floats:
    """Offices, shops and machines, which rest at night, and often on days off."""
    day = draw.season
    hour = day / 24
    from_noon = np.abs(draw.phase(day) - 0.5)
    is_open = logistic((draw.between(0.15, 0.35) - from_noon) / draw.size(0.002, 0.06))
    # Some run day and night.
    activity = np.where(draw.chance(0.25), 1, is_open)
    activity = activity * np.exp(draw.between(0, 0.4) * draw.repeated(draw.shape(day, 1, 2.5)))
    if draw.has_week_of_days:
        closure = draw.between(0.6, 1.4).clip(max=1) * draw.chance(0.85)
        activity = activity * (1 - closure * draw.days_off())

    noise = draw.size(0.003, 0.4)
    variation = draw.shocks() + draw.size(0.3, 2, chance=0.7) * draw.wander(hour, day)
    variation += draw.size(0.3, 2, chance=0.5) * draw.wander(2 * day, 30 * day)
    base = draw.size(0.01, 2, chance=0.65) * np.exp(0.3 * noise * variation)
    series = base + activity * np.exp((noise * variation).clip(-4, 4))
    arrivals = draw.random.poisson(series * draw.size(0.5, 200)).astype(np.float32)
    return draw.one_of((0.7, series), (0.3, arrivals))


def commuting(draw: Parts) -> Floats:
    """Trips, road occupancy and speeds: rush hours on working days, and one hump on days off."""
    day = draw.season
    hour = day / 24
    clock, is_day_off = draw.working_week()

    def hump(at: Floats, width: Floats) -> Floats:
        """Return a daily peak. Its time and its width are shares of the day."""
        distance = np.abs((clock - at + 0.5) % 1 - 0.5)
        return np.exp(-((distance / width) ** 2))

    morning = draw.size(0.3, 3) * hump(draw.between(0.28, 0.38), draw.size(0.03, 0.1))
    evening = draw.size(0.3, 3) * hump(draw.between(0.66, 0.8), draw.size(0.04, 0.13))
    working = morning + evening + hump(draw.between(0.5, 0.62), draw.between(0.18, 0.32))
    resting = draw.size(0.15, 2.2) * hump(draw.between(0.5, 0.68), draw.between(0.15, 0.3))
    usual = working + is_day_off * (resting - working) + draw.size(0.01, 0.6)
    if draw.has_week_of_days:
        # Each day of the week has small habits of its own, such as a late Friday night.
        usual *= np.exp(draw.size(0.03, 0.35) * draw.repeated(draw.shape(7 * day, 0.3, 1)))

    variation = draw.size(0.02, 0.25) * draw.wander(hour, 8 * hour, smooth=0.4)
    variation += draw.size(0.02, 0.2) * draw.wander(day / 2, 4 * day)
    variation += draw.size(0.03, 0.4, chance=0.7) * draw.wander(10 * day, 90 * day)
    rain = (draw.wander(2 * hour, 10 * hour, smooth=0.5) - draw.between(1, 2)).clip(0)
    variation -= draw.size(0.3, 2, chance=0.5) * rain
    flow = usual * np.exp((variation + draw.size(0.01, 0.2) * draw.shocks()).clip(-5, 3))

    trips = draw.random.poisson(flow * draw.size(2, 400)).astype(np.float32)
    # A road keeps its speed until the flow nears its capacity.
    load = flow / (usual.max(1, keepdims=True) * draw.between(0.5, 1.1))
    speed = 1 / (1 + load ** draw.between(3, 8)) + draw.size(0.005, 0.06) * draw.shocks()
    return draw.one_of((0.4, trips), (0.35, flow + draw.size(0.1, 5, chance=0.5)), (0.25, speed))


def workload(draw: Parts) -> Floats:
    """Queues, stocks and work in progress, which fill and drain once in the longest season."""
    period = draw.long_season or draw.cycle
    tempo = period / 7
    delay = draw.size(0.01, 0.2, chance=0.8) * tempo * draw.wander(2 * tempo, period, smooth=1)
    shape = draw.drifting(draw.shape(min(period, 168), 1.3, 3), period, delay)
    if draw.long_season:
        shape += draw.size(0.05, 0.5, chance=0.6) * draw.repeated(draw.shape(draw.season, 1.5))
    usual = (shape + draw.between(0.2, 2.2)).clip(0)
    # Some counters climb through the period, and are then reset and lie idle for a while.
    climb = (draw.phase(period) - draw.between(0, 0.3)).clip(0) ** draw.size(0.2, 1.2)
    usual = np.where(draw.chance(0.2), 3 * climb, usual)
    variation = draw.wander(tempo / 8, 1.5 * tempo, smooth=0.3)
    variation += draw.size(0.1, 1) * draw.wander(period / 2, 6 * period)
    series = usual + draw.size(0.02, 0.6) * np.sqrt(usual) * variation
    series += draw.size(0.005, 0.15, chance=0.5) * np.sqrt(usual) * draw.white()
    whole_units = np.round(series.clip(0) * draw.size(2, 100))
    return draw.one_of((0.6, whole_units), (0.4, series + draw.size(0.1, 10)))
