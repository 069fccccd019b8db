"""Naive forecasts, which any model should beat."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from duet_core.data.arrays import Floats, Forecast
from duet_core.data.windows import Windows
from duet_core.errors import ConfigError
from duet_core.keywords import check_number
from duet_core.logs import log
from duet_core.tables import Table


@dataclass(frozen=True)
class Naive:
    """The seasonal naive forecast. With a season of one row, it repeats the last value."""

    lookback: int  # the length of the season

    def forecast(self, history: Floats, horizon: int, **_: object) -> Forecast:
        """Repeat the last season until the horizon is full."""
        return Forecast(history[:, np.arange(horizon) % self.lookback - self.lookback])


@dataclass(frozen=True)
class MovingMean:
    """The mean of the latest rows, which is hard to beat on noisy counts."""

    lookback: int

    @classmethod
    def suited_to(cls, table: Table, windows: Windows, season: int | None) -> "MovingMean":
        """Take four seasons, or 28 rows where there is no season, as far as the windows reach."""
        season = season or table.axis.season or 7
        return cls(min(4 * season, windows.lookback // season * season or windows.lookback))

    def forecast(self, history: Floats, horizon: int, **_: object) -> Forecast:
        return Forecast(history.mean(1, keepdims=True).repeat(horizon, 1))


def naive_periods(table: Table, windows: Windows, season: int | None = None) -> dict[str, int]:
    """Return the name and season of each baseline that every window has the rows for."""
    check_number("--season", season, "a whole number", whole=True)
    if season is not None and season < 1:
        raise ConfigError(f"--season must be at least 1, got {season}")
    periods, own = {"last_value": 1}, table.axis.season
    wanted = {"seasonal_naive": season or own}
    if own and table.axis.unit == "time" and season != 7 * own:
        wanted["weekly_naive"] = 7 * own
    for name, period in wanted.items():
        if period is None:
            log.info("no seasonal baseline: this frequency has no season; give one with --season")
        elif _reaches_back(table, windows, period):
            periods[name] = period
        else:
            kind = name.removesuffix("_naive")
            log.info("no %s baseline: some windows lack %d complete rows before them", kind, period)
    return periods


def _reaches_back(table: Table, windows: Windows, period: int) -> bool:
    starts = windows.starts + windows.lookback - period
    inside = starts >= table.offsets[table.entity_of_row[windows.starts]]
    return bool(inside.all() and not table.touch_gaps(starts, period).any())


def naive_errors(table: Table, windows: Windows, period: int) -> Floats:
    """MASE's scale, `[entities, channels]`: the naive MAE before each entity's first forecast.

    NaN where that is zero or cannot be measured.
    """
    entity, entities = table.entity_of_row, len(table.first_ticks)
    first_origin = np.full(entities, len(entity))
    np.minimum.at(first_origin, entity[windows.starts], windows.starts + windows.lookback)
    rows = np.arange(len(entity))
    rows = rows[(rows < first_origin[entity]) & (rows - period >= table.offsets[entity])]
    changes = np.abs(table.values[rows] - table.values[rows - period])
    if table.observed is not None:
        changes[~(table.observed[rows] & table.observed[rows - period])] = np.nan
    means = pd.DataFrame(changes).groupby(entity[rows]).mean().reindex(range(entities)).to_numpy()
    return np.where(means > 0, means, np.nan)
