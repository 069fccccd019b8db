"""The regular grid that a table's timestamps lie on, so that gaps show and the future follows."""

from dataclasses import dataclass
from datetime import tzinfo
from typing import Any, Literal

import numpy as np
import pandas as pd

from duet_core.data.arrays import Integers

Unit = Literal["row", "number", "time", "day", "business day", "month"]
_DAY = 86_400_000_000  # ticks of the "time" unit are microseconds
_SPANS = {"h": 3_600_000_000, "min": 60_000_000, "s": 1_000_000, "ms": 1000, "us": 1}
_NAMES: dict[Unit, dict[str, int]] = {
    "time": {"W": 7 * _DAY, "D": _DAY} | _SPANS,
    "day": {"W": 7, "D": 1},
    "business day": {"B": 1},
    "month": {"Y": 12, "Q": 3, "M": 1},
}
_SEASONS = {"D": 7, "B": 5, "W": 52, "M": 12, "Q": 4}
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

    @property
    def frequency(self) -> str | None:
        """Such as "15min", "B" or "Q". None where the rows carry no dates."""
        if self.unit not in _NAMES or not self.step:
            return None
        name, size = next(pair for pair in _NAMES[self.unit].items() if self.step % pair[1] == 0)
        return name if self.step == size else f"{self.step // size}{name}"

    @property
    def season(self) -> int | None:
        """The rows in the most obvious cycle: a day, a week or a year."""
        if self.unit == "time":
            return _DAY // self.step if self.step < _DAY and _DAY % self.step == 0 else None
        return _SEASONS.get(self.frequency or "")

    def times(self, ticks: Integers) -> "pd.Index[Any]":
        if self.unit in ("row", "number"):
            return pd.Index(ticks / 10**self.decimals if self.decimals else ticks)
        if self.unit == "time":
            times = pd.DatetimeIndex(ticks.astype("datetime64[us]"))
            return times.tz_localize("UTC").tz_convert(self.zone) if self.zone else times
        wall = pd.DatetimeIndex(self._days(ticks) + np.timedelta64(self.clock, "us"))
        summer = np.ones(len(wall), bool)
        return wall.tz_localize(self.zone, ambiguous=summer, nonexistent="shift_forward")

    def _days(self, ticks: Integers) -> Any:
        if self.unit == "day":
            return ticks.astype("datetime64[D]")
        if self.unit == "business day":
            return np.busday_offset(_EPOCH, ticks)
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


def date_axis(
    times: pd.DatetimeIndex, entity: Integers, expected: str | None
) -> tuple[TimeAxis, Integers]:
    """The axis that `times` lie on, and their ticks. `expected` settles short stretches."""
    wall = times.tz_localize(None).as_unit("us").to_numpy()
    days = wall.astype("datetime64[D]")
    clocks = np.unique((wall - days).astype(np.int64))
    if len(clocks) > 1:
        naive = times.tz_convert(None) if times.tz else times
        ticks = naive.as_unit("us").to_numpy().astype(np.int64)
        return TimeAxis("time", _usual_step(ticks, entity), times.tz), ticks

    clock = int(clocks[0])
    ticks = days.astype(np.int64)
    step = _usual_step(ticks, entity)
    if step >= 28:
        months = days.astype("datetime64[M]").astype(np.int64)
        for day in (31, int(times.day.max()), "first business", "last business"):
            axis = TimeAxis("month", _usual_step(months, entity), times.tz, clock, day)
            if (axis._days(months) == days).all():
                return axis, months
    if step in (1, 3) and np.is_busday(days).all():
        span = np.arange(days.min(), days.max())
        weekends = int((~np.is_busday(span)).sum()) // 2
        # One absent weekend in a daily series is more likely a gap.
        if expected == "B" or (step == 1 and weekends >= 2):
            return TimeAxis("business day", 1, times.tz, clock), np.busday_count(_EPOCH, days)
    return TimeAxis("day", step, times.tz, clock), ticks
