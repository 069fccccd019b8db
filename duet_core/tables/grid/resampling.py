"""--resample: moving each time to the nearest step, or gathering rows into bins."""

import logging
import re
from dataclasses import dataclass, replace
from datetime import timedelta

import numpy as np
import pandas as pd

from duet_core.data.arrays import Booleans, Integers
from duet_core.errors import ConfigError, DataError
from duet_core.tables.columns.rows import Rows
from duet_core.tables.grid.timeaxis import DAY, TimeAxis
from duet_core.tables.values.zones import local_times, micros

log = logging.getLogger(__name__)

_SPANS = {"ms": 1000, "s": 10**6, "min": 60 * 10**6, "h": 3600 * 10**6, "d": DAY, "w": 7 * DAY}
_MONTHS = {"M": 1, "MS": 1, "Q": 3, "QS": 3, "Y": 12, "YS": 12}
_MONDAY = 4 * DAY  # the first after 1970 began
_USUAL = 0.95  # the share of gaps that count as usual


@dataclass(frozen=True)
class Rule:
    """The step of --resample, and how the rows in a bin are gathered."""

    span: int  # in microseconds, or 0 for a rule in months
    months: int
    how: str | None

    @classmethod
    def parse(cls, text: str) -> "Rule":
        """Read a rule such as `15min` or `D:sum`."""
        found = re.fullmatch(r"([1-9]\d{0,5})? ?([A-Za-z]+)(?::(mean|sum|last))?", text.strip())
        if found is None or not (found[2] in _MONTHS or found[2].lower() in _SPANS):
            raise ConfigError(
                "--resample takes a step such as 30s, 15min, h, D, W, M, Q or Y, and then perhaps "
                f":mean, :sum or :last; got {text!r}"
            )
        count, unit = int(found[1] or 1), found[2]
        if unit in _MONTHS:
            return cls(0, count * _MONTHS[unit], found[3])
        return cls(count * _SPANS[unit.lower()], 0, found[3])

    @property
    def in_days(self) -> bool:
        """Whether a step is a whole number of days."""
        return self.span % DAY == 0

    def clock(self, times: pd.DatetimeIndex) -> Integers:
        """Return the times that bins are cut on. Bins under a day keep to standard time."""
        if self.in_days or times.tz is None:
            return local_times(times).view(np.int64)
        standard = (times[0].utcoffset() or timedelta()) - (times[0].dst() or timedelta())
        return micros(times) + standard // timedelta(microseconds=1)

    def is_finer_than(self, rows: Rows) -> bool:
        """Whether the rows lie on a grid of their own, with a longer step."""
        if not (self.span and isinstance(rows.times, pd.DatetimeIndex)):
            return False
        clock = np.unique(local_times(rows.times).view(np.int64))
        on_edges = (self.bins(clock)[0] == clock).all()
        return bool(len(clock) > 2 and on_edges and np.diff(clock).min() > self.span)

    def bins(self, wall: Integers) -> tuple[Integers, Integers]:
        """The start and the end of the bin around each time, all in microseconds."""
        if self.span:
            start = wall - (wall - _MONDAY * (self.span % (7 * DAY) == 0)) % self.span
            return start, start + self.span
        month = wall.astype("datetime64[us]").astype("datetime64[M]").astype(np.int64)
        first = month - month % self.months
        edges = np.array([first, first + self.months], "datetime64[M]")
        start, end = edges.astype("datetime64[us]").astype(np.int64)
        return start, end

    def axis(self, times: pd.DatetimeIndex) -> TimeAxis:
        """Return the time axis of the resampled table."""
        if self.months:
            return TimeAxis("month", self.months, times.tz)
        if self.in_days:
            return TimeAxis("day", self.span // DAY, times.tz)
        return TimeAxis("time", self.span, times.tz)


def resample(rows: Rows, rule: Rule, whole_bins: bool = True) -> Rows:
    """With `whole_bins`, each entity's last bin is left out if it seems unfinished."""
    times = rows.times
    if not isinstance(times, pd.DatetimeIndex):
        raise DataError("--resample needs a column of dates; name it with --time-column")
    wall = rule.clock(times)
    start, end = rule.bins(wall)
    target = start if rule.how else np.where(wall - start <= end - wall, start, end)
    if rule.in_days:
        moved = pd.DatetimeIndex(target.astype("datetime64[us]"))
        moved = moved.tz_localize(times.tz, np.ones(len(moved), bool), "shift_forward")
    else:  # from the instant, which keeps a repeated hour's two passes apart
        moved = times.as_unit("us") + (target - wall).astype("timedelta64[us]")
    rows = replace(rows, times=moved)
    if rule.how is None:
        return rows
    keep = np.ones(len(wall), bool)
    if whole_bins:
        rows, keep = _without_unfinished_bins(rows, wall, end)
    if not keep.any():
        raise DataError("the table does not fill one bin of --resample; choose a shorter step")
    in_order = np.argsort(micros(times), kind="stable")
    return _gathered(rows.take(in_order[keep[in_order]]), rule.how)


def _without_unfinished_bins(rows: Rows, wall: Integers, end: Integers) -> tuple[Rows, Booleans]:
    """Also the rows to keep. Where empty rows run on past the values, the bin is emptied."""
    dropped, emptied = _in_unfinished_bin(rows.entity, wall, end), np.zeros(len(wall), bool)
    if (valued := rows.has_value).any():
        emptied[valued] = _in_unfinished_bin(rows.entity[valued], wall[valued], end[valued])
    if (lost := dropped | emptied).any():
        assert rows.times is not None
        log.warning(
            "left out the last bin, from %s, which seems unfinished", rows.times[lost].max()
        )
    values = rows.values.copy()
    values[emptied, : len(rows.channels)] = np.nan
    return replace(rows, values=values), ~dropped


def _in_unfinished_bin(entity: Integers, wall: Integers, end: Integers) -> Booleans:
    """The rows of a last bin whose closing silence is longer than the table's usual gaps."""
    order = np.lexsort((wall, entity))
    gaps = np.diff(wall[order])[np.diff(entity[order]) == 0]
    if not (gaps > 0).any():
        return np.zeros(len(wall), bool)
    usual = np.quantile(gaps[gaps > 0], _USUAL, method="higher")
    latest = pd.DataFrame({"time": wall, "end": end}).groupby(entity).transform("max")
    last_end = latest["end"].to_numpy()
    return np.asarray((end == last_end) & (last_end - latest["time"].to_numpy() > usual))


def _gathered(rows: Rows, how: str) -> Rows:
    """One row for each bin. A known number is averaged, never summed; a category takes its last."""
    assert rows.times is not None
    groups = pd.DataFrame(rows.values).groupby([rows.series, rows.times], sort=False)
    ways = [how] * len(rows.channels)
    ways += ["last" if one.kind == "category" or how == "last" else "mean" for one in rows.known]
    _, firsts = np.unique(groups.ngroup().to_numpy(), return_index=True)
    binned = rows.take(firsts)
    way_of_cell = np.array(ways) if binned.column is None else np.array(ways)[binned.column, None]
    values = binned.values
    for way in set(ways):
        gathered = groups.sum(min_count=1) if way == "sum" else groups.agg(way)
        values = np.where(way_of_cell == way, gathered.to_numpy(), values)
    if how == "sum":
        counts = groups.count().to_numpy()
        in_part = (
            (way_of_cell == "sum") & (counts > 0) & (counts < groups.size().to_numpy()[:, None])
        )
        if in_part.any():
            log.warning("%s sums lack some of their cells, which are empty", f"{in_part.sum():,}")
    return replace(binned, values=values)
