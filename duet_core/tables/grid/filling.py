"""What stands in a cell that has no reading: a zero, the last earlier value, or NaN."""

from dataclasses import replace

import numpy as np
import pandas as pd

from duet_core.data.arrays import Booleans, Floats, Integers
from duet_core.data.padding import carry_forward
from duet_core.logs import log
from duet_core.messages import option
from duet_core.tables.grid.gaps import closed_times
from duet_core.tables.grid.resampling import Bins
from duet_core.tables.grid.table import ABSENT, DUPLICATE, EMPTY, OK, Table
from duet_core.tables.grid.timeaxis import DAY, WEEK
from duet_core.tables.values.zones import local_times

# Events that come at random leave a silence which would usually hold n of them with a chance of
# exp(-n). It is a gap if the whole table would hold one like it this seldom.
_CHANCE_OF_A_FALSE_GAP = 1e-3

# A silence is a series' habit once it has had this many that are at least half as long.
_SILENCES_OF_A_HABIT = 3

# If the whole table is silent for whole days, and no longer than this, it was closed for a holiday.
_LONGEST_HOLIDAY = 2 * DAY

_MONTHS_IN_A_YEAR = 12


def with_gaps_handled(table: Table, bins: Bins | None) -> Table:
    """Put zeros and earlier values where the options, or the kind of rows, say that they belong."""
    if table.faults is None:
        return table
    options = table.options
    is_absent = table.faults[:, : len(table.channels)] == ABSENT
    if options.fill_zero:
        table = _with_zeros(table, is_absent, "%s absent rows count as 0")
    elif bins is not None and bins.rule.adds_up and table.axis.frequency and is_absent.any():
        if bins.kind == "events":
            is_zero = is_absent & ~_unusual_silences(table, bins, is_absent)
        else:
            is_zero = is_absent & _usually_closed(table, is_absent)
        table = _with_zeros(table, is_zero, "%s bins have no row, so their sum is 0")

    if options.fill and not table.raw_windows:
        return _carried_forward(table)
    if table.known and (options.fill or options.fill_zero):
        table = _with_known_values_in_absent_rows(table)
    if table.raw_windows:
        _note_unknown_cells(table)
    return table


def as_filled_and_padded(table: Table) -> Table:
    """Return a table of raw windows as a model that cannot take NaN would have read it."""
    given = replace(table.context.given, pad=True)
    table = replace(table, context=replace(table.context, given=given, raw_windows=False))
    if not table.options.fill or table.faults is None:
        return table
    return replace(table, cells=_filled_cells(table))


def _with_zeros(table: Table, is_zero: Booleans, note: str) -> Table:
    """Make these cells of the channels into readings of zero."""
    assert table.faults is not None
    if not is_zero.any():
        return table
    log.info(note, f"{np.count_nonzero(is_zero.any(1)):,}")
    table.values[is_zero] = 0
    table.faults[:, : len(table.channels)][is_zero] = OK
    return replace(table, faults=table.faults if table.faults.any() else None)


def _calendar_clock(table: Table) -> tuple[Integers, int]:
    """Return each row's local time and the length of a week, or its month and that of a year."""
    if table.axis.unit == "month":
        return table.ticks, _MONTHS_IN_A_YEAR
    times = pd.DatetimeIndex(table.axis.times(table.ticks))
    return local_times(times).view(np.int64), WEEK


def _usually_closed(table: Table, is_absent: Booleans) -> Booleans:
    """Mark the cells whose series has no row at that time in most weeks, and in at least two.

    A week with no row at all is an outage, and does not count. Monthly rows go by years.
    """
    clock, week = _calendar_clock(table)
    entity = table.entity_of_row
    week_of_row = (clock - clock[table.offsets[entity]]) // week

    def count(marks: Booleans, group: Integers) -> Integers:
        return np.asarray(pd.DataFrame(marks).groupby([entity, group]).transform("sum"))

    in_open_week = count(~is_absent, week_of_row) > 0
    absences = count(in_open_week & is_absent, clock % week)
    open_weeks = count(in_open_week, clock % week)
    is_closed = (absences >= 2) & (2 * absences > open_weeks)
    # A long table's series may begin later than its entity, and was not closed until then.
    return np.asarray(is_closed & (in_open_week | table.has_begun()))


def _unusual_silences(table: Table, bins: Bins, is_absent: Booleans) -> Booleans:
    """Mark the empty bins of events that lie in a silence far beyond their series' habit."""
    counts = pd.DataFrame(_events_in_cells(table, bins))
    clock, week = _calendar_clock(table)
    alike = counts.groupby([table.entity_of_row, clock % week])
    is_holiday = _is_holiday(table, clock, is_absent)
    events_if_open = alike.transform("median").to_numpy()
    usual_events = np.where(is_holiday[:, None], 0, events_if_open)
    fewest_missed = np.log(is_absent.size / _CHANCE_OF_A_FALSE_GAP)

    is_unusual = np.zeros(is_absent.shape, bool)
    # A long table's series may begin later than its entity.
    is_silent = is_absent & table.has_begun()
    for channel in np.flatnonzero(is_silent.any(0)):
        rows = np.flatnonzero(is_silent[:, channel])
        entity = table.entity_of_row[rows]
        # A silence is a run of one entity's rows. The prepended numbers make the first begin one.
        begins = (np.diff(rows, prepend=-2) > 1) | (np.diff(entity, prepend=-1) > 0)
        silence_of_row = np.cumsum(begins) - 1
        missed = pd.Series(np.bincount(silence_of_row, usual_events[rows, channel]))
        rank = missed.groupby(entity[begins]).rank(method="first", ascending=False)
        habit = missed.where(rank == _SILENCES_OF_A_HABIT, 0)
        habit = habit.groupby(entity[begins]).transform("max")
        is_gap = (missed >= fewest_missed) & (missed > 2 * habit)
        is_unusual[rows, channel] = is_gap.to_numpy()[silence_of_row]

    if is_unusual.any():
        rows = np.flatnonzero(is_unusual.any(1))
        log.warning(
            "the rows%s fall silent for far longer than is their habit, last at %s, so that is a "
            "gap; %s counts it as 0",
            table.in_entities(np.unique(table.entity_of_row[rows])),
            table.axis.describe(table.ticks[rows].max()),
            option("fill_zero", True),
        )
    is_closed = is_holiday & ~is_unusual.any(1) & events_if_open.any(1)
    if events_if_open[is_closed].sum() >= fewest_missed:
        log.warning(
            "whole days without a row count as holidays with a sum of 0, last at %s. If their rows "
            "were lost, give each of their bins a row with an empty value",
            table.axis.describe(table.ticks[is_closed].max()),
        )
    return is_unusual


def _events_in_cells(table: Table, bins: Bins) -> Floats:
    """Count the source's rows behind each cell of the channels."""
    binned = bins.rows
    assert isinstance(binned.times, pd.DatetimeIndex)
    within = (table.axis.ticks(binned.times) - table.first_ticks[binned.entity]) // table.axis.step
    is_past = (within < table.lengths[binned.entity]) & binned.has_value
    rows = (table.offsets[binned.entity] + within)[is_past]
    counts = np.zeros(table.values.shape)
    if binned.column is None:
        counts[rows] = bins.sizes[is_past, None]
    else:
        counts[rows, binned.column[is_past]] = bins.sizes[is_past]
    return counts


def _is_holiday(table: Table, clock: Integers, is_absent: Booleans) -> Booleans:
    """Mark the rows on one or two whole days, by the local `clock`, when no entity has a row."""
    if table.axis.unit == "month":
        return np.zeros(len(is_absent), bool)
    day_of_row, _ = pd.factorize(clock // DAY, sort=True)
    is_open = np.bincount(day_of_row, ~is_absent.all(1)) > 0
    # Each closed day shares its number with the last open one.
    silence = np.cumsum(is_open)
    days_closed = np.bincount(silence, ~is_open)[silence]
    step = table.axis.step if table.axis.unit == "time" else table.axis.step * DAY
    is_short = days_closed * max(step, DAY) <= _LONGEST_HOLIDAY
    return np.asarray((~is_open & is_short)[day_of_row])


def _last_earlier_values(table: Table, cells: Floats) -> Floats:
    """Fill each NaN from its own entity's past, so that no later row leaks into a forecast."""
    return carry_forward(cells, table.offsets[:-1][table.lengths > 0])


def _filled_cells(table: Table) -> Floats:
    filled = _last_earlier_values(table, table.cells)
    # A repeated time is no gap to fill, but a choice for the user.
    filled[table.faults == DUPLICATE] = np.nan
    return filled


def _carried_forward(table: Table) -> Table:
    """Fill gaps with the last earlier value, for a model that cannot take NaN."""
    if table.faults is None:
        return table
    filled = _filled_cells(table)
    counts = (np.isnan(table.cells) & ~np.isnan(filled)).sum(0)
    if counts.any():
        where = _most_in(table, counts)
        note = f"filled {counts.sum():,} cells with the last earlier value ({where})"
        if closed := closed_times(table):
            note += f". {closed}, and those were made up too; "
            note += f"{option('ignore_time', True)} skips them"
        log.warning("%s", note)
    return replace(table, cells=filled)


def _with_known_values_in_absent_rows(table: Table) -> Table:
    """Carry known values into the rows that the source lacks, so that windows can span those."""
    if table.faults is None:
        return table
    is_absent = table.faults[:, len(table.channels) :] == ABSENT
    if is_absent.any():
        carried = _last_earlier_values(table, table.known_cells)
        np.copyto(table.known_cells, carried, where=is_absent)
    # A new table forgets what the old one had worked out from its cells.
    return replace(table)


def _note_unknown_cells(table: Table) -> None:
    """Count the cells that go to the model as NaN."""
    if table.faults is None:
        return
    if table.options.fill:
        is_unknown = np.isnan(table.cells) & (table.faults != DUPLICATE)
    elif table.options.skip_invalid:
        return
    else:
        is_unknown = table.faults == EMPTY
    counts = is_unknown.sum(0)
    if counts.any():
        log.warning(
            "%s cells have no value (%s), and the model forecasts without them",
            f"{counts.sum():,}",
            _most_in(table, counts),
        )


def _most_in(table: Table, counts: Integers) -> str:
    return f"most in {table.columns[counts.argmax()]!r}: {counts.max():,}"
