"""A made-up table to try the tool on: a small power grid, hour by hour."""

import numpy as np
import pandas as pd


def sample_table(rows: int = 6000, seed: int = 0) -> pd.DataFrame:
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
