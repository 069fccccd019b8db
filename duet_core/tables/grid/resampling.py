"""The option `resample`: moving each time to the nearest step, or gathering rows into bins."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from duet_core.data.arrays import Booleans, Floats, Integers
from duet_core.data.known import NO_EVENT
from duet_core.errors import DataError
from duet_core.logs import log
from duet_core.messages import option
from duet_core.table_options import Duplicates, RowKind
from duet_core.tables.columns.rows import Rows
from duet_core.tables.context import ReadContext
from duet_core.tables.grid.copies import check_no_copies
from duet_core.tables.grid.partial_bins import without_partial_ends, without_short_bins
from duet_core.tables.grid.row_kind import kind_of_rows, of_channels, without_rising_numbers
from duet_core.tables.grid.rule import Rule
from duet_core.tables.grid.runs import number_pairs
from duet_core.tables.values.zones import micros


@dataclass(frozen=True)
class Bins:
    """What the later stages need to know of gathered rows, to tell a zero from a gap."""

    rule: Rule
    kind: RowKind
    rows: Rows  # one for each bin that has any, before a long table is made wide
    sizes: Integers  # how many of the source's rows each of those gathers
    cut_off: Integers  # the entities whose last bin was unfinished

    @property
    def are_sums_of_events(self) -> bool:
        """Whether a bin with no row is worth zero, as a rule."""
        return self.rule.adds_up and self.kind == "events"


def snap(rows: Rows, rule: Rule) -> Rows:
    """Move each row to the nearest step."""
    times = _dates(rows)
    clock = rule.clock(times)
    start, end = rule.bins(clock)
    nearest = np.where(clock - start <= end - clock, start, end)
    return replace(rows, times=rule.moved(times, nearest))


def gather(rows: Rows, rule: Rule, context: ReadContext, sentinel: str | None) -> tuple[Rows, Bins]:
    """Make one row of each bin of a history, and leave out or empty the bins that are not whole.

    `sentinel` describes a cell that was emptied because it seemed to stand for a missing value.
    """
    _dates(rows)
    options = context.options
    kind = kind_of_rows(rows, rule, context)
    # A reading that is lost shows as a gap, but an event that is lost only makes a sum smaller.
    would_show = context.raw_windows and (kind == "readings" or not rule.adds_up)
    if sentinel and not would_show:
        raise DataError(
            f"{sentinel}. No bin may lose a value by a guess, so otherwise name it with "
            f"{option('missing')}"
        )
    if rule.how == "sum":
        rows = without_rising_numbers(rows, rule, kind, context)

    if options.duplicates:
        rows = _one_row_for_each_time(rows, options.duplicates)
    elif kind == "readings" and rule.adds_up:
        _check_no_repeats(rows)
    elif kind == "readings" and rule.how == "mean":
        # A repeated reading must not weigh twice.
        rows = _one_row_for_each_time(rows, "mean")
    elif rule.adds_up:
        check_no_copies(rows, context)

    # With `fill_zero`, an entity whose rows stop early has zeros for the rest of its bin.
    rows, cut_off = without_partial_ends(rows, rule, of_each_entity=not options.fill_zero)
    if not len(rows.entity):
        raise DataError(
            f"the table does not fill one bin of {option('resample')}; choose a shorter step"
        )
    if kind == "readings" and rule.how != "last":
        rows = without_short_bins(rows, rule, absent_are_zero=bool(options.fill_zero))
    elif rule.adds_up:
        _note_empty_events(rows)
    binned, sizes = _one_row_for_each_bin(rows, rule)
    return binned, Bins(rule, kind, binned, sizes, cut_off)


def resample_future(rows: Rows, rule: Rule) -> Rows:
    """Bring the future's known values to the history's step. Any part of a bin will do for them."""
    if not rule.gathers:
        return snap(rows, rule)
    binned, _ = _one_row_for_each_bin(rows, rule)
    return binned


def _dates(rows: Rows) -> pd.DatetimeIndex:
    if not isinstance(rows.times, pd.DatetimeIndex):
        raise DataError(
            f"{option('resample')} needs a column of dates; name it with {option('time_column')}"
        )
    return rows.times


def _repeats(rows: Rows) -> Booleans:
    """Mark each row whose series has had its time before."""
    keys = pd.DataFrame({"series": rows.series, "time": micros(_dates(rows))})
    return keys.duplicated().to_numpy()


def _check_no_repeats(rows: Rows) -> None:
    is_repeat = _repeats(rows) & of_channels(rows)
    if is_repeat.any():
        row = int(is_repeat.argmax())
        raise DataError(
            f"{_dates(rows)[row]} is given more than once ({rows.lines.name} {rows.lines[row]}), "
            "and would be summed twice. If exports overlap, keep the latest value with "
            f"{option('duplicates', 'last')}. If every row counts, pass "
            f"{option('rows_are', 'events')}. If clocks went back, name them with "
            f"{option('timezone')}"
        )


def _one_row_for_each_time(rows: Rows, which: Duplicates) -> Rows:
    is_repeat = _repeats(rows)
    if not is_repeat.any():
        return rows
    by_time = pd.DataFrame(rows.values).groupby([rows.series, micros(_dates(rows))])
    values = by_time.transform(which).to_numpy()
    is_category = _of_each_cell(rows, _are_categories(rows))
    if which == "mean" and is_category.any():
        # Categories have no mean.
        values = np.where(is_category, by_time.transform("last").to_numpy(), values)
    return replace(rows, values=values).take(~is_repeat)


def _note_empty_events(rows: Rows) -> None:
    """Say if events have empty cells, unless they are only the future's rows."""
    if not rows.has_value.any():
        return
    time = micros(_dates(rows))
    is_past = of_channels(rows) & (time <= time[rows.has_value].max())
    if empty := np.count_nonzero(np.isnan(rows.values[is_past, : len(rows.channels)])):
        log.warning("%s cells are empty, so their bins' sums lack them", f"{empty:,}")


def _are_categories(rows: Rows) -> Booleans:
    """Mark the columns that hold categories."""
    of_known = [feature.kind == "category" for feature in rows.known]
    return np.array([False] * len(rows.channels) + of_known)


def _of_each_cell(rows: Rows, of_column: NDArray[Any]) -> NDArray[Any]:
    """Spread a fact about each column so that it lines up with `rows.values`."""
    return of_column if rows.column is None else of_column[rows.column, None]


def _one_row_for_each_bin(rows: Rows, rule: Rule) -> tuple[Rows, Integers]:
    """Gather the rows of each bin, and count them. A known number is averaged, and never summed."""
    rows = rows.take(np.argsort(micros(_dates(rows)), kind="stable"))
    times = _dates(rows)
    start, _ = rule.bins(rule.clock(times))
    rows = replace(rows, times=rule.moved(times, start))
    bin_of_row, firsts = number_pairs(rows.series, start)
    binned = rows.take(firsts)

    by_bin = pd.DataFrame(rows.values).groupby(bin_of_row)
    values = by_bin.agg("last" if rule.how == "last" else "mean").to_numpy(copy=True)
    if rule.adds_up:
        is_channel = _of_each_cell(binned, np.arange(rows.width) < len(rows.channels))
        values = np.where(is_channel, by_bin.sum(min_count=1).to_numpy(), values)
    if _are_categories(rows).any():
        is_category = _of_each_cell(binned, _are_categories(rows))
        values = np.where(is_category, _categories_of_bins(rows, binned, bin_of_row), values)
    return replace(binned, values=values), np.bincount(bin_of_row)


def _categories_of_bins(rows: Rows, binned: Rows, bin_of_row: Integers) -> Floats:
    """Return each bin's last category. An event, such as a fair, wins over the days without one."""
    no_event = np.full(rows.width, np.nan)
    for column, feature in enumerate(rows.known, len(rows.channels)):
        if NO_EVENT in feature.categories:
            no_event[column] = feature.categories.index(NO_EVENT)
    is_no_event = rows.values == _of_each_cell(rows, no_event)
    by_bin = pd.DataFrame(np.where(is_no_event, np.nan, rows.values)).groupby(bin_of_row)

    is_mixed = _of_each_cell(binned, _are_categories(rows)) & (by_bin.nunique().to_numpy() > 1)
    if mixed := np.count_nonzero(is_mixed):
        log.warning("%s bins hold several categories, and keep only the last", f"{mixed:,}")
    last = by_bin.last().to_numpy()
    had_no_event = pd.DataFrame(is_no_event).groupby(bin_of_row).any().to_numpy()
    return np.where(np.isnan(last) & had_no_event, _of_each_cell(binned, no_event), last)
