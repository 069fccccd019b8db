"""The regular grid that a table's times lie on, so that gaps show and the future follows."""

import re
from dataclasses import dataclass
from datetime import tzinfo
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from duet_core.data.arrays import Integers
from duet_core.tables.values.zones import local_times, micros

Unit = Literal["row", "number", "time", "day", "business day", "month", "part of a month"]
Days = NDArray[np.datetime64]

# Spans of time are in microseconds, which are also the ticks of the unit "time".
SECOND = 1_000_000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
WEEK = 7 * DAY

WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
WORKING_WEEK = "Mon Tue Wed Thu Fri"
LAST_DAY = 31  # stands for the last day of any month
_EPOCH = np.datetime64("1970-01-01")
_WEEKDAY_OF_EPOCH = WEEKDAYS.index("Thu")

# These are the names that a frequency can have, with their ticks, and the longest comes first.
_FREQUENCY_NAMES: dict[Unit, dict[str, int]] = {
    "month": {"Y": 12, "Q": 3, "M": 1},
    "business day": {"B": 1},
    "day": {"W": 7, "D": 1},
    "time": {"W": WEEK, "D": DAY, "h": HOUR, "min": MINUTE, "s": SECOND, "ms": 1000, "us": 1},
}
_SEASON_OF_FREQUENCY = {"D": 7, "W": 52, "M": 12, "Q": 4, "2W": 26, "2M": 6, "2Q": 2}
_WEEKS_IN_A_YEAR = 52

# The seasonal head was pretrained on seasons up to a day of minutes, and a week of them.
_LONGEST_SEASON = 1440
_LONGEST_LONG_SEASON = 10_080


@dataclass(frozen=True)
class TimeAxis:
    """A mapping between times and whole numbers, the ticks. Rows are `step` ticks apart."""

    unit: Unit = "row"
    step: int = 1
    zone: tzinfo | None = None
    clock: int = 0  # microseconds past midnight, for units of a day and more
    day: int | str = 1  # of the unit "month": a number, "first business" or "last business"
    decimals: int = 0  # of the unit "number"
    week: str = WORKING_WEEK  # the open days of the unit "business day", as pandas' weekmask
    month_days: tuple[int, ...] = ()  # of the unit "part of a month", such as the 1st and 15th

    @classmethod
    def of_frequency(cls, frequency: str, zone: tzinfo | None, clock: int, day: int) -> "TimeAxis":
        """Return the axis whose `frequency` is this one."""
        count, name, listed = re.findall(r"(\d*)([A-Za-z]+)\(?([^)]*)", frequency)[0]
        if name == "C":
            return cls("business day", 1, zone, clock, week=listed)
        if listed:
            month_days = tuple(int(number) for number in listed.split())
            return cls("part of a month", 1, zone, clock, month_days=month_days)
        unit = next(unit for unit, names in _FREQUENCY_NAMES.items() if name in names)
        step = int(count or 1) * _FREQUENCY_NAMES[unit][name]
        if unit == "time":
            return cls(unit, step, zone)
        return cls(unit, step, zone, clock, day)

    @property
    def frequency(self) -> str | None:
        """The step's name, such as "15min", "B" or "Q". It is None where rows carry no dates."""
        if self.unit in ("row", "number") or not self.step:
            return None
        if self.unit == "part of a month":
            return f"M({' '.join(map(str, self.month_days))})"
        if self.week != WORKING_WEEK:
            return f"C({self.week})"  # C is pandas' letter for custom business days.
        names = _FREQUENCY_NAMES[self.unit]
        name = next(name for name, ticks in names.items() if self.step % ticks == 0)
        count = self.step // names[name]
        return name if count == 1 else f"{count}{name}"

    @property
    def season(self) -> int | None:
        """The rows in the most obvious cycle: a day, a week, a month or a year."""
        if self.unit == "time":
            return self._rows_in(DAY)
        if self.unit == "business day":
            return len(self.week.split())
        if self.unit == "part of a month":
            return len(self.month_days)
        return _SEASON_OF_FREQUENCY.get(self.frequency or "")

    @property
    def seasons(self) -> tuple[int, int]:
        """The rows in the seasonal head's season and in its long one, or 1 and 0 for none."""
        if self.unit == "time":
            return self._seasons_of_the_clock()
        season = self.season or 1
        if self.unit == "business day" or self.frequency == "D":
            return season, season * _WEEKS_IN_A_YEAR
        if self.unit == "part of a month":
            return season, season * 12
        return season, 0

    def _seasons_of_the_clock(self) -> tuple[int, int]:
        """Return the longest of the clock's cycles that the head can take, and the next one up."""
        if self.season is None:
            return 1, 0
        for span, longer_span in ((DAY, WEEK), (HOUR, DAY), (MINUTE, HOUR), (SECOND, MINUTE)):
            rows = self._rows_in(span)
            if rows is not None and rows <= _LONGEST_SEASON:
                long_rows = longer_span // self.step
                return rows, long_rows if long_rows <= _LONGEST_LONG_SEASON else 0
        return 1, 0

    def _rows_in(self, span: int) -> int | None:
        """Return how many steps make up a span, if that is a whole number above 1."""
        rows, rest = divmod(span, self.step)
        return rows if rows > 1 and not rest else None

    def times(self, ticks: Integers) -> "pd.Index[Any]":
        """Convert ticks to timestamps, or to numbers where there are no dates."""
        if self.unit in ("row", "number"):
            return pd.Index(ticks / 10**self.decimals if self.decimals else ticks)
        if self.unit == "time":
            times = pd.DatetimeIndex(ticks.view("datetime64[us]"), copy=False)
            return times.tz_localize("UTC").tz_convert(self.zone) if self.zone else times
        wall = self.days(ticks).view(np.int64) * DAY + self.clock
        return on_the_clock_of(self.zone, wall)

    def ticks(self, times: pd.DatetimeIndex) -> Integers:
        """Convert timestamps to ticks."""
        if self.unit == "time":
            return micros(times)
        return self.ticks_of_days(local_times(times).view(np.int64) // DAY)

    def ticks_of_days(self, days: Integers) -> Integers:
        """Convert days since 1970 began to the ticks of a unit of a day or more."""
        if self.unit == "day":
            return days
        first = int(days.min())
        last = int(days.max())
        if last - first + 1 < len(days):
            # A panel repeats each day many times, and calendar arithmetic is slow.
            return self.ticks_of_days(np.arange(first, last + 1))[days - first]
        dates = days.view("datetime64[D]")
        if self.unit == "business day":
            return np.busday_count(_EPOCH, dates, self.week)
        months = dates.astype("datetime64[M]").view(np.int64)
        if self.unit == "month":
            return months
        part = np.searchsorted(self.month_days, day_of_month(dates))
        return np.asarray(months * len(self.month_days) + part)

    def days(self, ticks: Integers) -> Days:
        """Convert the ticks of a unit of a day or more to dates."""
        if self.unit == "day":
            return ticks.astype("datetime64[D]")
        if self.unit == "business day":
            return np.busday_offset(_EPOCH, ticks, "forward", self.week)
        if self.unit == "part of a month":
            months, part = np.divmod(ticks, len(self.month_days))
            return _on_day(months, np.array(self.month_days)[part])
        if self.day == "first business":
            return np.busday_offset(_on_day(ticks, 1), 0, roll="forward")
        if self.day == "last business":
            return np.busday_offset(_on_day(ticks, LAST_DAY), 0, roll="backward")
        return _on_day(ticks, int(self.day))

    def texts(self, ticks: Integers) -> list[str]:
        """Spell ticks as times, for a message."""
        if self.unit == "row":
            return [f"row {tick}" for tick in ticks]
        return [str(time).removesuffix(" 00:00:00") for time in self.times(ticks)]

    def describe(self, tick: int) -> str:
        """Spell one tick as a time, for a message."""
        return self.texts(np.array([tick]))[0]


def on_the_clock_of(zone: tzinfo | None, wall: Integers) -> pd.DatetimeIndex:
    """Turn microseconds on the wall clock into times. A repeated hour means its first pass."""
    times = pd.DatetimeIndex(wall.view("datetime64[us]"), copy=False)
    if zone is None:
        return times
    is_summer = np.ones(len(times), bool)
    return times.tz_localize(zone, ambiguous=is_summer, nonexistent="shift_forward")


def weekday(days: Integers) -> Integers:
    """Return the weekday of days since 1970 began, with Monday as 0."""
    return (days + _WEEKDAY_OF_EPOCH) % 7


def day_of_month(dates: Days) -> Integers:
    """Return each date's day of the month, from 1."""
    first = dates.astype("datetime64[M]").astype("datetime64[D]")
    return np.asarray((dates - first).astype(np.int64) + 1)


def _on_day(months: Integers, day: Integers | int) -> Days:
    """Return this day of each month, or the last day of a month that is shorter."""
    first = months.astype("datetime64[M]").astype("datetime64[D]").view(np.int64)
    next_first = (months + 1).astype("datetime64[M]").astype("datetime64[D]").view(np.int64)
    days: Integers = np.minimum(first + day, next_first) - 1
    return days.view("datetime64[D]")
