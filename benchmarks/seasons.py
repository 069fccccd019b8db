"""How often the choice of a season is right on simulated daily series, and how long it takes.

python -m benchmarks.seasons
"""

import time
from collections.abc import Callable
from itertools import product

import numpy as np
import pandas as pd

from benchmarks import results
from duet_core import TableOptions
from duet_core.scoring.seasons import Seasons, choose_seasons
from duet_core.tables import Table, read_table

_CALENDAR = Seasons(7, 364)
_HORIZON = 14
_PERIODS = (8, 10, 14, 28)
_LENGTHS = (144, 500)
# A cycle's standard deviation is this many times the noise's, which is plain to the eye.
_STRENGTH = 2

generator = np.random.default_rng(1)


def _with_outliers(noise: np.ndarray) -> np.ndarray:
    noise[generator.integers(len(noise), size=3)] = 1e5
    return noise


def _with_gaps(noise: np.ndarray) -> np.ndarray:
    return np.where(generator.random(len(noise)) < 0.25, np.nan, noise)


# Each turns white noise into what lies under a cycle.
BACKGROUNDS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "noise": lambda noise: noise,
    "a random walk": np.cumsum,
    "a steep trend": lambda noise: noise + 0.2 * np.arange(len(noise)),
    "three outliers": _with_outliers,
    "a quarter absent": _with_gaps,
}
# Each gives a cycle's values at phases from 0 to 1.
SHAPES: list[Callable[[np.ndarray], np.ndarray]] = [
    lambda phase: np.sin(2 * np.pi * phase),
    lambda phase: phase,
    lambda phase: np.where(phase < 0.5, 1, 0),
    lambda phase: np.where(phase == 0, 1, 0),
    lambda phase: generator.normal(size=len(phase)),
]


def as_table(series: np.ndarray) -> Table:
    """Read `[series, days]` as a panel."""
    count, days = series.shape
    frame = pd.DataFrame(
        {
            "id": np.arange(count).repeat(days),
            "ds": np.tile(pd.date_range("2022-01-01", periods=days), count),
            "y": series.ravel(),
        }
    )
    return read_table(frame, TableOptions(id_column="id"), raw_windows=True)


def trial(background: str, days: int, cycle: np.ndarray) -> Seasons:
    """Choose the seasons of one series in which `cycle` repeats."""
    values = np.resize(cycle, days) + BACKGROUNDS[background](generator.normal(size=days))
    return choose_seasons(as_table(values[None]), _HORIZON)


def scaled_cycle(shape: Callable[[np.ndarray], np.ndarray], period: int) -> np.ndarray:
    cycle = shape(np.arange(period) / period)
    return _STRENGTH * (cycle - cycle.mean()) / cycle.std()


def accuracy(background: str) -> results.Row:
    """Try every period, shape and length, and as many series that have a week or no cycle."""
    found = []
    kept = []
    for period, shape, days in product(_PERIODS, SHAPES, _LENGTHS):
        found.append(trial(background, days, scaled_cycle(shape, period)).season == period)
        kept.append(trial(background, days, scaled_cycle(shape, 7)) == _CALENDAR)
        kept.append(trial(background, days, np.zeros(1)) == _CALENDAR)
    return {
        "beside": background,
        "period found": f"{sum(found)} of {len(found)}",
        "calendar kept": f"{sum(kept)} of {len(kept)}",
    }


def timing(series: int, days: int) -> results.Row:
    table = as_table(generator.normal(size=(series, days)) + np.arange(days) % 10)
    seconds = []
    for _ in range(5):
        began = time.perf_counter()
        choose_seasons(table, _HORIZON)
        seconds.append(time.perf_counter() - began)
    return {"series": series, "days": days, "ms": 1000 * np.median(seconds)}


if __name__ == "__main__":
    results.show([accuracy(background) for background in BACKGROUNDS])
    results.show([timing(1, 144), timing(10_000, 500)])
