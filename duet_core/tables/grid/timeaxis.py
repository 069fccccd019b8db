"""The regular grid that a table's timestamps lie on, so that gaps show and the future follows."""

import re
from dataclasses import dataclass
from datetime import tzinfo
from typing import Any, Literal

import numpy as np
import pandas as pd

from duet_core.data.arrays import Integers
from duet_core.tables.values.zones import local_times, micros

Unit = Literal["row", "number", "time", "day", "business day", "month"]
DAY = 86_400_000_000  # ticks of the "time" unit are microseconds
WEEK = 7 * DAY
_SPANS = {"h": 3_600_000_000, "min": 60_000_000, "s": 1_000_000, "ms": 1000, "us": 1}
_NAMES: dict[Unit, dict[str, int]] = {
    "time": {"W": 7 * DAY, "D": DAY} | _SPANS,
    "day": {"W": 7, "D": 1},
    "business day": {"B": 1},
    "month": {"Y": 12, "Q": 3, "M": 1},
}
_SEASONS = {"D": 7, "W": 52, "M": 12, "Q": 4, "2W": 26, "2M": 6, "2Q": 2}
_LONGEST_SEASON = 288
_WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
_WORKING_WEEK = "Mon Tue Wed Thu Fri"
_EPOCH = np.datetime64("1970-01-01")  # a Thursday


@dataclass(frozen=True)
class TimeAxis:
    """Maps whole `ticks` of a unit to times. Consecutive rows are `step` ticks apart."""

    unit: Unit = "row"
    step: int = 1
    zone: tzinfo | None = None
    clock: int = 0  # microseconds past midnight, for units of a day and more
    day: int | str = 1  # within a month: its number, "first business" or "last business"
    decimals: int = 0  # of the "number" unit
    week: str = _WORKING_WEEK  # the days of the "business day" unit, as pandas' weekmask

    @property
    def frequency(self) -> str | None:
        """Such as "15min", "B" or "Q". None where the rows carry no dates."""
        if self.unit not in _NAMES or not self.step:
            return None
        if self.week != _WORKING_WEEK:
            return f"C({self.week})"  # pandas' CustomBusinessDay
        name, size = next(pair for pair in _NAMES[self.unit].items() if self.step % pair[1] == 0)
        return name if self.step == size else f"{self.step // size}{name}"

    @property
    def season(self) -> int | None:
        """The rows in the most obvious cycle: a day, a week or a year."""
        if self.unit == "time":
            return DAY // self.step if self.step < DAY and DAY % self.step == 0 else None
        if self.unit == "business day":
            return len(self.week.split())
        return _SEASONS.get(self.frequency or "")

    @property
    def seasons(self) -> tuple[int, int]:
        """The rows in the seasonal head's season and in its longer one, or 1 and 0 for none."""
        season = self.season or 1
        if season > _LONGEST_SEASON:  # then it is an hour of a day, or else a minute
            span = next((one for one in _SPANS.values() if one <= _LONGEST_SEASON * self.step), 0)
            rows = span // self.step if span % self.step == 0 else 1
            return max(rows, 1), season * (rows * 24 == season)
        cycles = 7 if self.unit == "time" else 52 * (self.unit == "business day" or season == 7)
        return season, season * cycles * (season > 1)

    def times(self, ticks: Integers) -> "pd.Index[Any]":
        """Convert ticks to timestamps, or to numbers where there are no dates."""
        if self.unit in ("row", "number"):
            return pd.Index(ticks / 10**self.decimals if self.decimals else ticks)
        if self.unit == "time":
            times = pd.DatetimeIndex(ticks.view("datetime64[us]"), copy=False)
            return times.tz_localize("UTC").tz_convert(self.zone) if self.zone else times
        wall = pd.DatetimeIndex(self._days(ticks) + np.timedelta64(self.clock, "us"))
        if self.zone is None:
            return wall
        summer = np.ones(len(wall), bool)
        return wall.tz_localize(self.zone, ambiguous=summer, nonexistent="shift_forward")

    def ticks(self, times: pd.DatetimeIndex) -> Integers:
        if self.unit == "time":
            return micros(times)
        days = local_times(times).astype("datetime64[D]")
        if self.unit == "business day":
            return np.busday_count(_EPOCH, days, self.week)
        return days.astype("datetime64[M]" if self.unit == "month" else days.dtype).view(np.int64)

    def _days(self, ticks: Integers) -> Any:
        if self.unit == "day":
            return ticks.astype("datetime64[D]")
        if self.unit == "business day":
            return np.busday_offset(_EPOCH, ticks, "forward", self.week)
        first = ticks.astype("datetime64[M]").astype("datetime64[D]")
        last = (ticks + 1).astype("datetime64[M]").astype("datetime64[D]") - np.timedelta64(1, "D")
        if isinstance(self.day, int):
            return np.minimum(first + np.timedelta64(self.day - 1, "D"), last)
        if self.day == "first business":
            return np.busday_offset(first, 0, roll="forward")
        return np.busday_offset(last, 0, roll="backward")

    def texts(self, ticks: Integers) -> list[str]:
        if self.unit == "row":
            return [f"row {tick}" for tick in ticks]
        return [str(time).removesuffix(" 00:00:00") for time in self.times(ticks)]

    def describe(self, tick: int) -> str:
        return self.texts(np.array([tick]))[0]


def _usual_step(ticks: Integers, entity: Integers) -> int:
    """The commonest distance between an entity's consecutive times; 0 if none has two."""
    steps, same_entity = np.diff(ticks), entity[1:] == entity[:-1]
    if len(steps) and steps[0] > 0:  # as in most tables, which then need no sorting
        as_the_first = np.count_nonzero((steps == steps[0]) & same_entity)
        if as_the_first == len(ticks) - (entity.max() + 1) > 0:
            return int(steps[0])
    order = np.lexsort((ticks, entity))
    steps = np.diff(ticks[order])[np.diff(entity[order]) == 0]
    sizes, counts = np.unique(steps[steps > 0], return_counts=True)
    return int(sizes[counts.argmax()]) if len(sizes) else 0


def number_axis(numbers: Any, entity: Integers) -> tuple[TimeAxis, Integers]:
    """An axis for plain numbers: step counts, years, seconds since some start."""
    exact = (n for n in range(7) if np.allclose(numbers.round(n), numbers, rtol=0, atol=1e-9))
    decimals = next(exact, 6)
    ticks = (numbers * 10**decimals).round().astype(np.int64)
    return TimeAxis("number", _usual_step(ticks, entity) or 1, decimals=decimals), ticks


def date_axis(times: pd.DatetimeIndex, entity: Integers, expected: str | None) -> TimeAxis:
    """The axis that `times` lie on. `expected` settles short stretches."""
    wall = local_times(times).view(np.int64)
    clock = int(wall[0] % DAY)
    if expected and len(times) == entity.max() + 1:  # single rows show no step
        return _expected_axis(expected, times, clock)
    if (wall[:2] % DAY != clock).any() or (wall % DAY != clock).any():
        return TimeAxis("time", _usual_step(micros(times), entity), times.tz)

    ticks = wall // DAY
    days, step = ticks.view("datetime64[D]"), _usual_step(ticks, entity)
    if step >= 28:
        months = days.astype("datetime64[M]").astype(np.int64)
        for day in (31, int(times.day.max()), "first business", "last business"):
            axis = TimeAxis("month", _usual_step(months, entity), times.tz, clock, day)
            if (axis._days(months) == days).all():
                return axis
    if 0 < step < 7 and (week := _working_week(ticks, step, expected)):
        return TimeAxis("business day", 1, times.tz, clock, week=week)
    return TimeAxis("day", step, times.tz, clock)


def _expected_axis(frequency: str, times: pd.DatetimeIndex, clock: int) -> TimeAxis:
    count, name, week = re.findall(r"(\d*)([A-Za-z]+)\(?([^)]*)", frequency)[0]
    unit: Unit = next((one for one in reversed(_NAMES) if name in _NAMES[one]), "business day")
    step, day = int(count or 1) * _NAMES[unit].get(name, 1), int(times.day.max())
    day = 31 if times.is_month_end.all() else day
    return TimeAxis(unit, step, times.tz, clock * (unit != "time"), day, week=week or _WORKING_WEEK)


def _working_week(days: Integers, step: int, expected: str | None) -> str | None:
    """The weekdays that have rows, if the others are always closed."""
    first, last = int(days.min()), int(days.max())
    present = np.bincount(days - first) > 0
    weekdays = (np.arange(first, last + 1) + 3) % 7
    open_days = [name for day, name in enumerate(_WEEKDAYS) if present[weekdays == day].any()]
    custom_week = re.sub(r"^C\((.*)\)$|.*", r"\1", expected or "")
    remembered = _WORKING_WEEK if expected == "B" else custom_week
    if remembered and set(open_days) <= set(remembered.split()):
        return remembered
    is_open = np.isin(weekdays, [_WEEKDAYS.index(name) for name in open_days])
    times_closed = np.count_nonzero(~is_open) // max(7 - len(open_days), 1)
    week = " ".join(open_days)
    # One absent weekend in a daily series is more likely a gap.
    if week == _WORKING_WEEK:
        return week if step == 1 and times_closed >= 2 else None
    is_full = present[is_open].mean() >= 0.8
    if expected is None and is_full and len(open_days) > 1 and times_closed >= 3:
        return week
    return None
