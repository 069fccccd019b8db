"""Bins that hold only some of their rows, and so would give too small a sum or a skewed mean."""

from dataclasses import replace

import numpy as np
import pandas as pd

from duet_core.data.arrays import Booleans, Floats, Integers
from duet_core.logs import log
from duet_core.tables.columns.rows import Rows
from duet_core.tables.grid.row_kind import of_channels
from duet_core.tables.grid.rule import Rule
from duet_core.tables.grid.runs import number_pairs
from duet_core.tables.grid.timeaxis import WEEK
from duet_core.tables.values.zones import micros

# It takes this many bins to show what is usual for one.
_FEWEST_BINS = 3

# Among this many bins or more, the longest silence may be an outage, so a quantile stands in.
_MANY_BINS = 8
_LONGEST_USUAL = 0.95

# If fewer bins than this are whole, lost rows are routine. Many a week or month has a holiday, so
# long bins reach that point sooner.
_MOSTLY_WHOLE = 0.85
_MOSTLY_WHOLE_OF_LONG_BINS = 0.95

# A mean, or a sum whose losses are routine, may lack two rows or a tenth of them, but never half.
_TOLERATED_ROWS = 2
_TOLERATED_SHARE = 0.1

# Fewer rows in most of this many bins, or for over a week of days, mean that the schedule changed.
_BINS_OF_A_SCHEDULE = 15


def without_partial_ends(rows: Rows, rule: Rule, of_each_entity: bool) -> tuple[Rows, Integers]:
    """Drop a first bin that starts late, and a last one that stops early.

    The whole table may be cut off in the middle of a bin, and so may one entity. The result is the
    other rows, and the entities that lost their last bin. A partial bin that empty rows follow is
    emptied instead, as those rows may hold known values.
    """
    assert isinstance(rows.times, pd.DatetimeIndex)
    clock = rule.clock(rows.times)
    start, end = rule.bins(clock)
    groupings = [np.zeros_like(rows.entity)]
    if of_each_entity and rows.entity.any():
        groupings.append(rows.entity)

    has_value = rows.has_value
    is_unfinished = np.zeros(len(clock), bool)
    is_emptied = np.zeros(len(clock), bool)
    starts_late = np.zeros(len(clock), bool)
    for group in groupings:
        is_unfinished |= _stops_early(group, clock, end)
        if has_value.any() and not has_value.all():
            values_stop_early = _stops_early(group[has_value], clock[has_value], end[has_value])
            is_emptied[has_value] |= values_stop_early
        if rule.how != "last":
            # With time reversed, a first bin is a last one.
            starts_late |= _stops_early(group, -clock, -start)

    is_cut_off = is_unfinished | is_emptied
    for which, is_lost, state in (
        ("first", starts_late, "to start late"),
        ("last", is_cut_off, "unfinished"),
    ):
        if is_lost.any():
            latest = rule.moved(rows.times[is_lost], start[is_lost]).max()
            log.warning("left out the %s bin, from %s, which seems %s", which, latest, state)
    if is_emptied.any():
        values = rows.values.copy()
        values[is_emptied, : len(rows.channels)] = np.nan
        rows = replace(rows, values=values)

    is_kept = ~(is_unfinished | starts_late)
    # An entity is cut off only if the others go on without it.
    is_cut_off &= start <= start[is_kept & has_value].max(initial=start.min())
    return rows.take(is_kept), np.unique(rows.entity[is_cut_off])


def _stops_early(group: Integers, time: Integers, end: Integers) -> Booleans:
    """Mark the rows of each group's last bin, if it falls silent clearly sooner than others do."""
    bin_of_row, firsts = number_pairs(group, end)
    silences = pd.Series(end - time).groupby(bin_of_row).min()
    ends = pd.Series(end[firsts])
    is_last = ends == ends.groupby(group[firsts]).transform("max")
    other_silences = silences.where(~is_last)
    limit: pd.Series | float
    if other_silences.count() < _FEWEST_BINS:
        limit = _longest_usual_step(group, time)
    elif silences[is_last].max() <= other_silences.min():
        return np.zeros(len(time), bool)
    else:
        limit = _longest_usual_silence(other_silences, ends % WEEK)
    return np.asarray((is_last & (silences > limit)).to_numpy()[bin_of_row])


def _longest_usual_step(group: Integers, time: Integers) -> float:
    order = np.lexsort((time, group))
    steps = np.diff(time[order])[np.diff(group[order]) == 0]
    if not steps.any():
        return np.inf
    return float(np.quantile(steps[steps > 0], _LONGEST_USUAL, method="higher"))


def _longest_usual_silence(silences: pd.Series, time_of_week: pd.Series) -> pd.Series:
    """Return a limit for each bin, as far beyond the longest silence as that is from the median.

    A shop may close early on Saturdays, so a bin is held to those at its own time of the week.
    """
    alike = silences.groupby(time_of_week)
    count = alike.transform("count")
    longest = alike.transform("quantile", _LONGEST_USUAL, "lower")
    longest = longest.where(count >= _MANY_BINS, alike.transform("max"))
    limit = 2 * longest - alike.transform("median")
    overall_limit = 2 * silences.max() - silences.median()
    return limit.where(count >= _FEWEST_BINS, overall_limit)


def without_short_bins(rows: Rows, rule: Rule, absent_are_zero: bool) -> Rows:
    """Empty the channels in each bin of readings that lacks too many, so that it becomes a gap.

    The rows hold no time twice. If absent rows are zeros, only empty cells are lacking.
    """
    assert isinstance(rows.times, pd.DatetimeIndex)
    start, end = rule.bins(rule.clock(rows.times))
    length = micros(rule.moved(rows.times, end)) - micros(rule.moved(rows.times, start))
    bin_of_row, firsts = number_pairs(rows.series, start)
    sizes = np.bincount(bin_of_row)
    time_of_week = start[firsts] % WEEK if rule.span else np.zeros_like(firsts)
    series = rows.series[firsts]
    expected = _expected_rows(series, time_of_week, sizes, length[firsts])
    if (sizes < expected).any():
        expected = np.round(expected * _share_in_force(series, start[firsts], sizes / expected))
    expected = expected[:, None].clip(min=1)

    values = rows.values.copy()
    channels = values[:, : len(rows.channels)]
    is_judged = ~np.isnan(channels) & of_channels(rows)[:, None]
    present = pd.DataFrame(is_judged).groupby(bin_of_row).sum().to_numpy()
    lacking = np.maximum(expected, sizes[:, None]) - present
    if absent_are_zero:
        lacking = sizes[:, None] - present
        if rule.how == "mean":
            share_with_rows = np.minimum(sizes[:, None] / expected, 1)
            channels *= np.where(is_judged, share_with_rows[bin_of_row], 1)

    has_loss = (present > 0) & (lacking > 0)
    whole_share = 1 - has_loss.sum() / max(np.count_nonzero(present), 1)
    is_long = rule.months or rule.span >= WEEK
    is_routine = whole_share < (_MOSTLY_WHOLE_OF_LONG_BINS if is_long else _MOSTLY_WHOLE)
    is_short = has_loss
    if is_routine or not rule.adds_up:
        is_slight = lacking <= np.maximum(_TOLERATED_ROWS, _TOLERATED_SHARE * expected)
        is_short = has_loss & ~(is_slight & (lacking < present))

    if is_short.any():
        latest = firsts[is_short.any(1)]
        latest_start = rule.moved(rows.times[latest], start[latest]).max()
        log.warning("some bins lack rows, and are gaps; the latest is from %s", latest_start)
        channels[is_short[bin_of_row]] = np.nan
    if rule.adds_up and (tolerated := np.count_nonzero(has_loss & ~is_short)):
        log.warning("%s sums lack a few of their readings, and are kept", f"{tolerated:,}")
    return replace(rows, values=values)


def _expected_rows(
    series: Integers, time_of_week: Integers, sizes: Integers, length: Integers
) -> Floats:
    """Return how many rows each bin should have: as many as its series usually has at that time."""
    # Months and the days of clock changes differ in length, so the rate counts too.
    bins = pd.DataFrame({"size": sizes.astype(float), "rate": sizes / length})
    alike = bins.groupby([series, time_of_week])
    usual = alike.transform("median")
    are_too_few = alike["size"].transform("size") < _FEWEST_BINS
    usual[are_too_few] = bins.groupby(series).transform("median")
    # The small addition keeps a product that should be whole from being rounded down.
    at_usual_rate = np.floor(usual["rate"].to_numpy() * length + 1e-6)
    return np.asarray(np.clip(at_usual_rate, 1, np.floor(usual["size"].to_numpy())))


def _share_in_force(series: Integers, start: Integers, shares: Floats) -> Floats:
    """Return the share of its usual rows that a series has around each bin, and at most 1.

    It is lower where a logger ran at a slower pace, or a shop kept its winter hours.
    """
    order = np.lexsort((start, series))
    in_order = pd.DataFrame({"series": series[order], "share": shares[order]}, index=order)
    around = in_order.rolling(_BINS_OF_A_SCHEDULE, center=True)
    is_one_series = around["series"].min() == around["series"].max()
    share = around["share"].median().where(is_one_series)
    # The bins at either end of a series take the share of the nearest whole span.
    share = share.groupby(in_order["series"]).ffill()
    share = share.groupby(in_order["series"]).bfill()
    return share.fillna(1).clip(upper=1).sort_index().to_numpy()
