"""Made-up tables to try the tool on."""

import numpy as np
import pandas as pd


def sample_table(rows: int = 6000, seed: int = 0) -> pd.DataFrame:
    """A small power grid, hour by hour."""
    generator = np.random.default_rng(seed)
    hours = np.arange(rows)

    def wander(memory: float) -> np.ndarray:
        noise = pd.Series(generator.normal(size=rows + 500)).ewm(halflife=memory).mean()[500:]
        return np.asarray(noise * np.sqrt(3 * memory))

    def daily(peak: int, times: int = 1) -> np.ndarray:
        return np.asarray(np.cos(2 * np.pi * times * (hours - peak) / 24))

    temperature = 11 - 8 * np.cos(2 * np.pi * hours / 8766) + 4 * daily(15) + 1.5 * wander(48)
    solar = np.maximum(daily(12), 0) * (60 + 8 * wander(24))
    load = 420 + 70 * daily(14) + 35 * daily(19, 2) - 4 * temperature + 8 * wander(4)
    price = 20 + 0.16 * load - 0.3 * solar + 2 * wander(2)
    table = pd.DataFrame({"load": load, "price": price, "solar": solar, "temperature": temperature})
    table.insert(0, "time", pd.date_range("2025-01-01", periods=rows, freq="h"))
    return table.round({"load": 1, "price": 2, "solar": 1, "temperature": 1})


def known_sample(rows: int = 6000, ahead: int = 168) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Hourly visitors to a park, who mind the weather and holidays; and the hours after."""
    generator, count = np.random.default_rng(1), rows + ahead
    times = pd.date_range("2025-01-01", periods=count, freq="h")
    day, hour = np.arange(count) // 24, np.asarray(times.hour)
    holiday = (generator.random(day[-1] + 1) < 0.08)[day]
    weather = generator.choice(["sun", "cloud", "rain"], count // 6 + 1).repeat(6)[:count]
    warmth = generator.normal(0, 4, day[-1] + 1)[day] - 8 * np.cos(2 * np.pi * day / 365)
    temperature = 12 + warmth + 4 * np.cos(2 * np.pi * (hour - 15) / 24)
    open_air = np.maximum(np.cos(2 * np.pi * (hour - 14) / 24) + 0.4, 0)
    day_off = holiday | (times.day_of_week >= 5)
    usual = 60 * open_air * (1 + day_off) * np.where(weather == "rain", 0.3, 1)
    visitors = generator.poisson(usual * np.exp(temperature / 30))
    known = {"temperature": temperature.round(1), "weather": weather, "holiday": holiday * 1}
    table = pd.DataFrame({"time": times, "visitors": visitors} | known)
    return table[:rows], table[rows:].drop(columns="visitors")
