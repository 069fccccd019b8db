"""Made-up tables to try the tool on. Their numbers are chosen only to look plausible."""

import numpy as np
import pandas as pd

from duet_core.data.arrays import Floats

_START = "2025-01-01"
_HOURS_IN_A_YEAR = 8766

# Slow noise starts this many hours early, so that the table's first rows are like its others.
_WARM_UP_HOURS = 500

# The weather at the park holds for this many hours at a time.
_HOURS_OF_ONE_WEATHER = 6


def _daily_wave(hours: Floats, peak_hour: int, peaks_a_day: int = 1) -> Floats:
    """Return a wave between -1 and 1 that is highest at `peak_hour`."""
    return np.asarray(np.cos(2 * np.pi * peaks_a_day * (hours - peak_hour) / 24))


def _slow_noise(generator: np.random.Generator, rows: int, half_life: float) -> Floats:
    """Return noise that forgets half of itself in `half_life` hours, with a spread near 1."""
    white = pd.Series(generator.normal(size=rows + _WARM_UP_HOURS))
    smoothed = white.ewm(halflife=half_life).mean()[_WARM_UP_HOURS:]
    # Smoothing divides the variance by about three half-lives.
    return np.asarray(smoothed * np.sqrt(3 * half_life))


def sample_table(rows: int = 6000, seed: int = 0) -> pd.DataFrame:
    """Return a small power grid, hour by hour: its load, price, solar output and temperature."""
    generator = np.random.default_rng(seed)
    hours = np.arange(rows, dtype=np.float64)

    winter = np.cos(2 * np.pi * hours / _HOURS_IN_A_YEAR)
    temperature = 11 - 8 * winter + 4 * _daily_wave(hours, peak_hour=15)
    temperature += 1.5 * _slow_noise(generator, rows, half_life=48)

    daylight = np.maximum(_daily_wave(hours, peak_hour=12), 0)
    solar = daylight * (60 + 8 * _slow_noise(generator, rows, half_life=24))

    load = 420 + 70 * _daily_wave(hours, peak_hour=14)
    load += 35 * _daily_wave(hours, peak_hour=19, peaks_a_day=2)
    load -= 4 * temperature
    load += 8 * _slow_noise(generator, rows, half_life=4)

    price = 20 + 0.16 * load - 0.3 * solar + 2 * _slow_noise(generator, rows, half_life=2)
    return pd.DataFrame(
        {
            "time": pd.date_range(_START, periods=rows, freq="h"),
            "load": load.round(1),
            "price": price.round(2),
            "solar": solar.round(1),
            "temperature": temperature.round(1),
        }
    )


def known_sample(rows: int = 6000, ahead: int = 168) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return hourly visitors to a park, who mind the weather and holidays.

    The second table has the known columns alone, for the `ahead` hours that follow.
    """
    generator = np.random.default_rng(1)
    all_rows = rows + ahead
    times = pd.date_range(_START, periods=all_rows, freq="h")
    hours = np.asarray(times.hour)
    day_of_row = np.arange(all_rows) // 24
    days = day_of_row[-1] + 1

    is_holiday = (generator.random(days) < 0.08)[day_of_row]
    spells = generator.choice(["sun", "cloud", "rain"], all_rows // _HOURS_OF_ONE_WEATHER + 1)
    weather = spells.repeat(_HOURS_OF_ONE_WEATHER)[:all_rows]
    winter = np.cos(2 * np.pi * day_of_row / 365)
    warmth_of_day = generator.normal(0, 4, days)[day_of_row] - 8 * winter
    temperature = 12 + warmth_of_day + 4 * _daily_wave(hours, peak_hour=15)

    is_day_off = is_holiday | (times.day_of_week >= 5)
    expected = 60 * np.maximum(_daily_wave(hours, peak_hour=14) + 0.4, 0)
    expected *= np.where(is_day_off, 2, 1)
    expected *= np.where(weather == "rain", 0.3, 1)
    expected *= np.exp(temperature / 30)
    table = pd.DataFrame(
        {
            "time": times,
            "visitors": generator.poisson(expected),
            "temperature": temperature.round(1),
            "weather": weather,
            "holiday": is_holiday.astype(np.int64),
        }
    )
    return table[:rows], table[rows:].drop(columns="visitors")
