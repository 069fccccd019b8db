"""--resample: moving each time to the nearest step, or gathering rows into bins."""

import re
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Literal

import numpy as np
import pandas as pd

from duet_core.data.arrays import Booleans, Floats, Integers
from duet_core.data.known import NO_EVENT, Feature
from duet_core.errors import ConfigError, DataError
from duet_core.logs import log
from duet_core.messages import listing
from duet_core.table_options import TableOptions
from duet_core.tables.columns.rows import Rows
from duet_core.tables.grid.timeaxis import DAY, WEEK, TimeAxis
from duet_core.tables.values.zones import local_times, micros

_SPANS = {"ms": 1000, "s": 10**6, "min": 60 * 10**6, "h": 3600 * 10**6, "d": DAY, "w": WEEK}
_MONTHS = {"M": 1, "MS": 1, "Q": 3, "QS": 3, "Y": 12, "YS": 12}
_MONDAY = 4 * DAY  # the first after 1970 began
_FEWEST_BINS = 3  # that show how a bin usually begins and ends
_QUIET_BINS = 28  # a silence this long, or twice an entity's longest, is not yet a withdrawal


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
            start = wall - (wall - _MONDAY * (self.span % WEEK == 0)) % self.span
            return start, start + self.span
        month = wall.astype("datetime64[us]").astype("datetime64[M]").astype(np.int64)
        first = month - month % self.months
        edges = np.array([first, first + self.months], "datetime64[M]")
        start, end = edges.astype("datetime64[us]").astype(np.int64)
        return start, end

    def axis(self, times: pd.DatetimeIndex) -> TimeAxis:
        if self.months:
            return TimeAxis("month", self.months, times.tz)
        if self.in_days:
            return TimeAxis("day", self.span // DAY, times.tz)
        return TimeAxis("time", self.span, times.tz)


def resample(
    rows: Rows, rule: Rule, options: TableOptions, whole_bins: bool = True
) -> tuple[Rows, bool]:
    """Move or gather the rows, and tell whether they were regular readings and not events.

    With `whole_bins`, partial bins go, short ones are gaps, and quiet entities run on.
    """
    times = rows.times
    if not isinstance(times, pd.DatetimeIndex):
        raise DataError("--resample needs a column of dates; name it with --time-column")
    wall = rule.clock(times)
    start, end = rule.bins(wall)

    def moved(target: Integers) -> pd.DatetimeIndex:
        if not rule.in_days:  # from the instant, which keeps a repeated hour's two passes apart
            return times.as_unit("us") + (target - wall).astype("timedelta64[us]")
        local = pd.DatetimeIndex(target.astype("datetime64[us]"))
        return local.tz_localize(times.tz, np.ones(len(local), bool), "shift_forward")

    if rule.how is None:
        return replace(rows, times=moved(np.where(wall - start <= end - wall, start, end))), False
    keep, fullness, starts = np.ones(len(wall), bool), None, moved(start)
    is_sum = whole_bins and rule.how == "sum"
    if is_sum and (options.duplicates or not _repeats_are_events(rows)):
        phase = start % WEEK * bool(rule.span)
        length, is_steady = micros(moved(end)) - micros(starts), _has_steady_step(rows)
        fullness = _fullness_of_bins(rows, start, length, phase, is_steady)
        if fullness is not None or is_steady or options.duplicates:
            rows, keep = _without_repeats(rows, options.duplicates)
    rows, is_single = replace(rows, times=starts), keep
    if whole_bins:
        rows, keep = without_partial_bins(rows, wall, start, end, also_first=rule.how != "last")
    if not keep.any():
        raise DataError("the table does not fill one bin of --resample; choose a shorter step")
    if fullness is not None:
        rows = _without_short_bins(rows, keep[:, None] & (fullness < 0.999))
    in_order = np.argsort(micros(times), kind="stable")
    binned = _gathered(rows.take(in_order[(keep & is_single)[in_order]]), rule.how)
    if not is_sum or rows.entities is None or fullness is not None:
        return binned, fullness is not None
    # An empty bin has no known values, so only --fill can carry those on.
    may_run_on = np.full(len(rows.entities), options.fill or not rows.known)
    may_run_on[rows.entity[~keep & (start > start[keep].min()) & (end <= end[keep].max())]] = False
    return with_quiet_entities(binned, may_run_on, int(np.median(end - start))), False


def _gathered(rows: Rows, how: str) -> Rows:
    """Make one row of each bin. A known number is averaged, never summed.

    A category takes the bin's last event or, where it has no "(empty)", simply its last value.
    """
    assert rows.times is not None
    no_event = np.array([np.nan] * len(rows.channels) + [_no_event(one) for one in rows.known])
    is_empty = rows.values == (no_event if rows.column is None else no_event[rows.column, None])
    keys = [rows.series, rows.times]
    groups = pd.DataFrame(np.where(is_empty, np.nan, rows.values)).groupby(keys, sort=False)
    ways = [how] * len(rows.channels)
    ways += ["last" if one.kind == "category" or how == "last" else "mean" for one in rows.known]
    _, firsts = np.unique(groups.ngroup().to_numpy(), return_index=True)
    binned = rows.take(firsts)
    way_of_cell = np.array(ways) if binned.column is None else np.array(ways)[binned.column, None]
    values = binned.values
    for way in set(ways):
        gathered = groups.sum(min_count=1) if way == "sum" else groups.agg(way)
        values = np.where(way_of_cell == way, gathered.to_numpy(), values)
    if any(one.kind == "category" for one in rows.known):
        had_empty = pd.DataFrame(is_empty).groupby(keys, sort=False).any().to_numpy()
        column_of_cell = np.arange(rows.width) if binned.column is None else binned.column[:, None]
        values = np.where(np.isnan(values) & had_empty, no_event[column_of_cell], values)
        is_category = np.pad([bool(one.categories) for one in rows.known], (len(rows.channels), 0))
        if mixed := int((is_category[column_of_cell] & (groups.nunique().to_numpy() > 1)).sum()):
            log.warning("%s bins hold several categories, and keep only the last", f"{mixed:,}")
    if how == "sum":
        counts = groups.count().to_numpy()
        sizes = groups.size().to_numpy()[:, None]
        in_part = (way_of_cell == "sum") & (counts > 0) & (counts < sizes)
        if in_part.any():
            log.warning("%s sums lack some of their cells, which are empty", f"{in_part.sum():,}")
    return replace(binned, values=values)


def _no_event(feature: Feature) -> float:
    return feature.categories.index(NO_EVENT) if NO_EVENT in feature.categories else np.nan


def without_partial_bins(
    rows: Rows, clock: Integers, start: Integers, end: Integers, also_first: bool
) -> tuple[Rows, Booleans]:
    """Return the rows, and which to keep. A partial bin with empty rows after it is emptied."""

    def in_partial_last(chosen: Booleans, time: Integers, edge: Integers) -> Booleans:
        found, entity = np.zeros(len(clock), bool), rows.entity[chosen]
        # One sensor may stop early, and the whole table may be cut off in the middle of a bin.
        groups = [entity, 0 * entity] if entity.any() else [entity]
        for group in groups if chosen.any() else []:
            found[chosen] |= _stops_early(group, time[chosen], edge[chosen])
        return found

    every = np.ones(len(clock), bool)
    dropped, emptied = (in_partial_last(one, clock, end) for one in (every, rows.has_value))
    # With time reversed, a first bin is a last one.
    first = in_partial_last(every, -clock, -start) if also_first else ~every
    for which, lost in (("first", first), ("last", dropped | emptied)):
        if lost.any():
            assert rows.times is not None
            state = "unfinished" if which == "last" else "to start late"
            log.warning(
                "left out the %s bin, from %s, which seems %s", which, rows.times[lost].max(), state
            )
    values = rows.values.copy()
    values[emptied, : len(rows.channels)] = np.nan
    return replace(rows, values=values), ~(dropped | first)


def _stops_early(group: Integers, time: Integers, end: Integers) -> Booleans:
    """Mark the rows of each group's last bin, if it falls silent clearly sooner than others do."""
    by_bin = pd.Series(end - time).groupby([group, end])
    bins = by_bin.min().rename_axis(["group", "end"]).reset_index(name="silence")
    is_last = ~bins["group"].duplicated(keep="last")
    others = bins["silence"].where(~is_last)
    if others.count() < _FEWEST_BINS:  # then a silence is unusual if it outlasts the usual gaps
        order = np.lexsort((time, group))
        gaps = np.diff(time[order])[np.diff(group[order]) == 0]
        limit = np.quantile(gaps[gaps > 0], 0.95, method="higher") if gaps.any() else np.inf
    else:
        # A shop may close early on Saturdays, so a bin is held to those of its own weekday.
        alike = others.groupby(bins["end"] % WEEK)
        # Among many bins, the longest silence may be an outage.
        longest = alike.transform("quantile", 0.95, "lower").where(alike.transform("count") >= 8)
        own = 2 * longest.fillna(alike.transform("max")) - alike.transform("median")
        overall = 2 * others.max() - others.median()
        limit = own.where(alike.transform("count") >= _FEWEST_BINS, overall)
    return np.asarray((is_last & (bins["silence"] > limit)).to_numpy()[by_bin.ngroup()])


def with_quiet_entities(bins: Rows, may_run_on: Booleans, length: int) -> Rows:
    """Give each entity that has only gone quiet a sum of zero in the table's last bin.

    `length` is that of a bin, in microseconds. The bins between then count as empty ones.
    """
    assert isinstance(bins.times, pd.DatetimeIndex)
    assert bins.entities is not None
    time, valued = micros(bins.times), bins.has_value
    if not valued.any():
        return bins
    newest = int(np.where(valued, time, time.min()).argmax())
    by_entity = pd.Series(time).groupby(bins.entity)  # each in order of time
    silence = (time[newest] - by_entity.max()) / length
    longest = by_entity.diff().groupby(bins.entity).max().fillna(0) / length
    is_quiet = (silence <= np.maximum(2 * longest, _QUIET_BINS)) & may_run_on[silence.index]
    quiet, ended = (silence.index[(silence > 0) & one].to_numpy() for one in (is_quiet, ~is_quiet))
    for which, what in ((quiet, "quiet, with sums of 0"), (ended, "ended at their last rows")):
        if len(which):
            log.warning(
                "%s have no rows at the table's end, and are taken as %s",
                *(listing(bins.entities.names[which], 20), what),
            )
    longer = bins.take(np.concatenate([np.arange(len(time)), np.full(len(quiet), newest)]))
    longer.entity[len(time) :] = quiet
    longer.values[len(time) :] = np.nan
    longer.values[len(time) :, : len(bins.channels)] = 0
    return longer


def _repeats_are_events(rows: Rows) -> bool:
    """Overlapping exports repeat rows exactly, or repeat a few short stretches. Events do not."""
    frame = pd.DataFrame({"series": rows.series, "time": rows.times})
    counts, repeats = frame.value_counts(sort=False).sort_index(), frame.duplicated().sum()
    are_copies = frame.assign(value=rows.values[:, 0]).duplicated().sum() >= 0.9 * repeats
    stretches = np.count_nonzero(np.diff(counts > 1, prepend=False)) / 2 / frame["series"].nunique()
    are_scattered = stretches > 3 or repeats > 0.2 * len(frame)
    return bool((counts > 3).mean() > 0.03 or (are_scattered and not are_copies))


def _has_steady_step(rows: Rows) -> bool:
    """Tell whether most rows follow the one before by the same step, as working days do."""
    times = pd.DataFrame({"series": rows.series, "time": rows.times}).drop_duplicates()
    steps = times.sort_values("time").groupby("series")["time"].diff().dropna()
    return bool(len(steps) >= 20 and steps.value_counts(normalize=True).max() > 0.75)


def _fullness_of_bins(
    rows: Rows, start: Integers, length: Integers, phase: Integers, is_steady: bool
) -> Floats | None:
    """Return the share of its usual cells that each cell's bin has, or None for a list of events.

    A shop may close early on Saturdays, so a bin is held to those at its `phase` of the week.
    """
    keys = {"series": rows.series, "phase": phase, "start": start}
    by_bin = pd.DataFrame(keys | {"time": rows.times, "length": length}).groupby(list(keys))
    bins = by_bin.agg(count=("time", "nunique"), length=("length", "first")).reset_index()
    bins["rate"] = bins["count"] / bins["length"]  # as months and days of clock changes differ
    alike, sizes = bins.groupby(["series", "phase"]), ["count", "rate"]
    usual = alike[sizes].transform("median")
    usual[alike["count"].transform("size") < 3] = bins.groupby("series")[sizes].transform("median")
    needed = 0.85 if length.min() < WEEK - DAY else 0.95  # many a week has a holiday
    is_regular = len(bins) > 3 and np.isclose(bins[sizes], usual, atol=0).any(1).mean() >= needed
    if bins["count"].median() == 1:  # as for rare events, so hardly any bin may be absent
        steps = alike["start"].diff().dropna()
        is_regular = is_regular and len(steps) > 50 and (steps < 1.2 * steps.min()).mean() >= 0.99
    fewest = ((usual["rate"] * bins["length"] + 1e-6) // 1).clip(1, usual["count"])
    of_row, share = by_bin.ngroup().to_numpy(), (bins["count"] / fewest).to_numpy()
    if not is_regular:  # readings that lose a row now and then have a gap only in half a bin
        if not (is_steady and fewest.median() > 1 and share.clip(max=1).mean() >= 0.97):
            return None
        share = np.where(share < 0.5, share, 1)
    with_values = pd.DataFrame(~np.isnan(rows.values)).groupby(of_row).transform("mean")
    return np.asarray(share[of_row, None] * with_values)


def _without_repeats(
    rows: Rows, which: Literal["first", "last", "mean"] | None
) -> tuple[Rows, Booleans]:
    """Return the rows with one value for each time, and mark one row of each time."""
    assert rows.times is not None
    by_time = pd.DataFrame(rows.values).groupby([rows.series, rows.times])
    is_first = by_time.cumcount().to_numpy() == 0
    if is_first.all():
        return rows, is_first
    if which is None:
        row = int(is_first.argmin())
        raise DataError(
            f"{rows.times[row]} is given more than once ({rows.lines.name} {rows.lines[row]}), and "
            "would be summed twice. Keep one with --duplicates, or name a clock with --timezone"
        )
    return replace(rows, values=by_time.transform(which).to_numpy()), is_first


def _without_short_bins(rows: Rows, is_short: Booleans) -> Rows:
    """Empty the channels' cells in short bins, so that those are gaps."""
    assert rows.times is not None
    column = np.arange(rows.width) if rows.column is None else rows.column[:, None]
    is_short = is_short & (column < len(rows.channels)) & ~np.isnan(rows.values)
    if len(short := rows.times[np.nonzero(is_short)[0]]):
        log.warning("some bins lack rows, and are gaps; the latest is from %s", short.max())
    return replace(rows, values=np.where(is_short, np.nan, rows.values))
