"""The rule of `resample`: the length of a bin, and how the rows in one are gathered."""

import re
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import pandas as pd

from duet_core.data.arrays import Integers
from duet_core.errors import ConfigError
from duet_core.messages import option
from duet_core.tables.columns.rows import Rows
from duet_core.tables.grid.timeaxis import (
    DAY,
    HOUR,
    MINUTE,
    SECOND,
    WEEK,
    TimeAxis,
    on_the_clock_of,
)
from duet_core.tables.values.zones import local_times, micros

_RULE = re.compile(
    r"(?P<count>[1-9]\d{0,5})? ?(?P<unit>[A-Za-z]+)(?::(?P<how>mean|sum|last|count))?"
)
_SPANS = {"ms": 1000, "s": SECOND, "min": MINUTE, "h": HOUR, "d": DAY, "w": WEEK}
_MONTHS = {"M": 1, "MS": 1, "Q": 3, "QS": 3, "Y": 12, "YS": 12}

# Weeks begin on Mondays, and 1970 began on a Thursday.
_FIRST_MONDAY = 4 * DAY


@dataclass(frozen=True)
class Rule:
    """A step to snap times to or, with `how`, a bin to gather rows in."""

    step: str  # as it was written, such as "15min"
    span: int  # in microseconds, or 0 for a rule in months
    months: int
    how: str | None  # "mean", "sum", "last" or "count"

    @classmethod
    def parse(cls, text: str) -> "Rule":
        """Read a rule such as `15min` or `D:sum`."""
        found = _RULE.fullmatch(text.strip())
        if found is None or not (found["unit"] in _MONTHS or found["unit"].lower() in _SPANS):
            raise ConfigError(
                f"{option('resample')} takes a step such as 30s, 15min, h, D, W, M, Q or Y, and "
                f"then perhaps :count, :mean, :sum or :last; got {text!r}"
            )
        step = found[0].partition(":")[0]
        count = int(found["count"] or 1)
        if found["unit"] in _MONTHS:
            return cls(step, 0, count * _MONTHS[found["unit"]], found["how"])
        return cls(step, count * _SPANS[found["unit"].lower()], 0, found["how"])

    @property
    def gathers(self) -> bool:
        """Whether rows are gathered into bins, and not only moved to the nearest step."""
        return self.how is not None

    @property
    def adds_up(self) -> bool:
        """Whether a bin with no row may be worth zero."""
        return self.how in ("sum", "count")

    @property
    def in_days(self) -> bool:
        """Whether each bin is a whole number of the local clock's days."""
        return self.span % DAY == 0

    def clock(self, times: pd.DatetimeIndex) -> Integers:
        """Return the times that bins are cut on, in microseconds.

        Bins under a day keep to standard time, so that they keep their length all year.
        """
        if self.in_days or times.tz is None:
            return local_times(times).view(np.int64)
        standard = (times[0].utcoffset() or timedelta()) - (times[0].dst() or timedelta())
        return micros(times) + standard // timedelta(microseconds=1)

    def bins(self, clock: Integers) -> tuple[Integers, Integers]:
        """Return the start and the end of the bin around each time of `clock`."""
        if self.span:
            anchor = _FIRST_MONDAY if self.span % WEEK == 0 else 0
            start = clock - (clock - anchor) % self.span
            return start, start + self.span
        month = clock.astype("datetime64[us]").astype("datetime64[M]").astype(np.int64)
        first_month = month - month % self.months
        return _start_of(first_month), _start_of(first_month + self.months)

    def moved(self, times: pd.DatetimeIndex, target: Integers) -> pd.DatetimeIndex:
        """Move each time to its `target`, which is on the `clock`."""
        if self.in_days:
            return on_the_clock_of(times.tz, target)
        # Moving the instant keeps the two passes of a repeated hour apart.
        return times.as_unit("us") + (target - self.clock(times)).astype("timedelta64[us]")

    def axis(self, times: pd.DatetimeIndex) -> TimeAxis:
        """Return the axis that the bins of these times lie on."""
        if self.months:
            return TimeAxis("month", self.months, times.tz)
        if self.in_days:
            return TimeAxis("day", self.span // DAY, times.tz)
        return TimeAxis("time", self.span, times.tz)

    def is_finer_than(self, rows: Rows) -> bool:
        """Tell whether the rows lie on a grid of their own, with a longer step."""
        if not (self.span and isinstance(rows.times, pd.DatetimeIndex)):
            return False
        clock = np.unique(local_times(rows.times).view(np.int64))
        starts, _ = self.bins(clock)
        return bool(len(clock) > 2 and (starts == clock).all() and np.diff(clock).min() > self.span)


def _start_of(months: Integers) -> Integers:
    return months.astype("datetime64[M]").astype("datetime64[us]").astype(np.int64)
