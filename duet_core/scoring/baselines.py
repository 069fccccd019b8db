"""Naive forecasts, which any model should beat. They pass over absent cells."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from duet_core.data.arrays import Floats, Forecast
from duet_core.data.padding import carry_forward
from duet_core.data.windows import Windows
from duet_core.errors import ConfigError
from duet_core.keywords import check_number
from duet_core.logs import log
from duet_core.messages import option
from duet_core.tables import Table

_DAYS_IN_A_WEEK = 7
# A mean of this many seasons smooths the noise of counts, and still follows their level.
_SEASONS_AVERAGED = 4


@dataclass(frozen=True)
class Naive:
    """The seasonal naive forecast. With a season of one row, it repeats the last value."""

    season: int
    reach: int = 0  # It looks this many rows back for a reading in place of an absent one.

    @property
    def lookback(self) -> int:
        """The number of rows of history that it reads."""
        return max(self.season, self.reach)

    def forecast(self, history: Floats, horizon: int, **_: object) -> Forecast:
        """Repeat the latest reading at each phase, or the latest of all where a phase has none."""
        last_season = history[:, -self.season :]
        if np.isnan(last_season).any():
            batch, rows, channels = history.shape
            whole_seasons = history[:, rows % self.season :]
            by_season = whole_seasons.reshape(batch, -1, self.season * channels)
            last_season = _latest_readings(by_season).reshape(batch, self.season, channels)
            last_season = np.where(np.isnan(last_season), _latest_readings(history), last_season)
        return Forecast(last_season[:, np.arange(horizon) % self.season])


@dataclass(frozen=True)
class MovingMean:
    """The mean of the latest rows, which is hard to beat on noisy counts."""

    rows: int
    reach: int = 0  # It looks this many rows back for a reading if all of its own are absent.

    @property
    def lookback(self) -> int:
        """The number of rows of history that it reads."""
        return max(self.rows, self.reach)

    @classmethod
    def suited_to(cls, table: Table, windows: Windows, season: int | None) -> "MovingMean":
        """Take four seasons, or 28 rows where there is no season, as far as the windows reach."""
        season = season or table.axis.season or _DAYS_IN_A_WEEK
        seasons_held = windows.lookback // season
        rows = min(seasons_held, _SEASONS_AVERAGED) * season if seasons_held else windows.lookback
        return cls(rows, _reach(table, windows))

    def forecast(self, history: Floats, horizon: int, **_: object) -> Forecast:
        """Give every step the mean of the readings among the latest rows."""
        latest = history[:, -self.rows :]
        readings = np.count_nonzero(~np.isnan(latest), axis=1, keepdims=True)
        mean = np.nansum(latest, axis=1, keepdims=True) / np.maximum(readings, 1)
        if not readings.all():
            mean = np.where(readings > 0, mean, _latest_readings(history))
        return Forecast(mean.repeat(horizon, axis=1))


def _latest_readings(history: Floats) -> Floats:
    """Return each column's last value that is not NaN, as `[batch, 1, columns]`."""
    return carry_forward(history)[:, -1:]


def _reach(table: Table, windows: Windows) -> int:
    """Give a baseline the model's own history where cells may be absent, so that both forecast."""
    return windows.lookback if table.raw_windows else 0


def naive_baselines(table: Table, windows: Windows, season: int | None = None) -> dict[str, Naive]:
    """Return, by name, each naive forecast for which the windows have enough earlier rows."""
    check_number(option("season"), season, "a whole number", whole=True)
    if season is not None and season < 1:
        raise ConfigError(f"{option('season')} must be at least 1, got {season}")

    calendar_season = table.axis.season
    wanted = {}
    if season_rows := season or calendar_season:
        wanted["seasonal"] = season_rows
    else:
        log.info(
            "no seasonal baseline: this frequency has no season; give one with %s", option("season")
        )
    # For rows shorter than a day, the calendar's season is the day.
    if calendar_season and table.axis.unit == "time":
        week = _DAYS_IN_A_WEEK * calendar_season
        if season != week:
            wanted["weekly"] = week

    reach = _reach(table, windows)
    baselines = {"last_value": Naive(1, reach)}
    for kind, rows in wanted.items():
        if _has_earlier_rows(table, windows, rows):
            baselines[f"{kind}_naive"] = Naive(rows, reach)
        else:
            log.info("no %s baseline: some windows lack %d complete rows before them", kind, rows)
    return baselines


def _has_earlier_rows(table: Table, windows: Windows, rows: int) -> bool:
    """Tell whether every window has so many rows before its origin that a baseline can read."""
    if table.raw_windows and rows <= windows.lookback:
        return True
    starts = windows.last_rows + 1 - rows
    if (starts < table.offsets[windows.entities()]).any():
        return False
    return table.raw_windows or not table.touch_gaps(starts, rows).any()


def naive_errors(table: Table, windows: Windows, season: int) -> Floats:
    """Return the scale of MASE, `[entities, channels]`, or NaN where it is zero or unknown.

    That is the seasonal naive forecast's MAE on the rows before an entity's first origin.
    """
    entities = len(table.first_ticks)
    rows = np.arange(len(table.cells))
    first_origin = np.full(entities, len(rows))
    np.minimum.at(first_origin, windows.entities(), windows.last_rows + 1)

    is_early = rows < first_origin[table.entity_of_row]
    has_a_season_before = rows - season >= table.offsets[table.entity_of_row]
    rows = rows[is_early & has_a_season_before]
    errors = np.abs(table.values[rows] - table.values[rows - season])
    if table.observed is not None:
        errors[~(table.observed[rows] & table.observed[rows - season])] = np.nan
    by_entity = pd.DataFrame(errors).groupby(table.entity_of_row[rows]).mean()
    means = by_entity.reindex(range(entities)).to_numpy()
    return np.where(means > 0, means, np.nan)
