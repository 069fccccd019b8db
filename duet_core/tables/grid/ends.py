"""Where each entity's history ends, which is the time that its forecast starts from."""

from dataclasses import replace

import numpy as np

from duet_core.data.arrays import Booleans, Integers
from duet_core.logs import log
from duet_core.messages import listing
from duet_core.tables.grid.resampling import Bins
from duet_core.tables.grid.runs import counting_from
from duet_core.tables.grid.table import ABSENT, EMPTY, MOST_ENTITIES_NAMED, Table

# An entity is still live after a silence of so many steps, which are four weeks of daily rows, or
# of twice its longest earlier one. After that it is taken to be withdrawn.
_LONGEST_LIVE_SILENCE = 28


def with_settled_ends(table: Table, bins: Bins | None) -> Table:
    """End each history at its last value, or run it on to the table's last time.

    Any later rows hold no channel's value. They become `table.ahead`, and give the known values of
    the future.
    """
    if table.faults is None and (table.last_ticks == table.last_ticks[0]).all():
        return table
    has_value = _has_value(table)
    value_ends = _value_ends(table, has_value)
    # An entity with no value at all is one long gap.
    ends = np.where(value_ends == 0, table.lengths, value_ends)
    if table.options.fill and not table.known:
        ends = table.lengths
    if table.axis.unit != "row" and value_ends.any():
        ends = _run_on(table, bins, has_value, value_ends, ends)
    if (ends == table.lengths).all():
        return table

    history = table.between(np.zeros_like(ends), ends)
    has_later_rows = ends < table.lengths
    if not has_later_rows.any():
        return history
    ahead = table.between(ends, np.maximum(table.lengths, ends))
    note = log.info if table.known else log.warning
    note(
        "%s the last %s rows%s, from %s on, which hold no channel's value",
        "took as the future" if table.known else "left out",
        f"{len(ahead.cells):,}",
        table.in_entities(np.flatnonzero(has_later_rows)),
        table.axis.describe(ahead.first_ticks[has_later_rows].min()),
    )
    return replace(history, ahead=ahead)


def _has_value(table: Table) -> Booleans:
    """Mark the rows in which the source gave some channel a value, even a faulty one."""
    if table.faults is None:
        return np.ones(len(table.cells), bool)
    faults = table.faults[:, : len(table.channels)]
    return np.asarray(((faults != EMPTY) & (faults != ABSENT)).any(1))


def _value_ends(table: Table, has_value: Booleans) -> Integers:
    """Count each entity's rows up to its last value."""
    if has_value.take(table.offsets[1:] - 1).all():
        return table.lengths
    rows_so_far = counting_from(np.ones_like(table.lengths), table.lengths)
    rows_so_far[~has_value] = 0
    return table.in_each_entity(np.maximum, rows_so_far)


def _run_on(
    table: Table, bins: Bins | None, has_value: Booleans, value_ends: Integers, ends: Integers
) -> Integers:
    """Move ends to the table's last time, where it is settled what the rows between are worth.

    All ends count an entity's rows: `value_ends` up to its last value, and `ends` up to where its
    history would stop otherwise.
    """
    options = table.options
    last_tick = (table.first_ticks + (ends - 1) * table.axis.step)[value_ends > 0].max()
    shared_ends = (last_tick - table.first_ticks) // table.axis.step + 1
    is_behind = (value_ends > 0) & (ends < shared_ends)
    if not is_behind.any():
        return ends
    if options.fill_zero:
        return np.where(is_behind, shared_ends, ends)

    # An empty bin has no known values, so only `fill` can carry those on.
    has_zeros = bins is not None and bins.are_sums_of_events and not table.known
    # Empty cells need no flag for a model that takes NaN. Beside known columns they are the future.
    keeps_empty_rows = table.raw_windows and not table.known and not options.skip_invalid
    if not (options.fill or has_zeros or keeps_empty_rows):
        return ends

    is_live = _is_live(table, has_value, silences=shared_ends - value_ends)
    runs_on = is_behind & is_live
    if not options.fill:
        may_run_on = np.zeros(len(ends), bool)
        if keeps_empty_rows:
            may_run_on |= table.lengths >= shared_ends
        if has_zeros and bins is not None:
            may_run_on |= ends == table.lengths
            may_run_on[bins.cut_off] = False
        runs_on &= may_run_on
    if options.fill or has_zeros:
        _note(table, runs_on, "are taken as quiet until then")
        _note(table, is_behind & ~runs_on, "are taken as ended at their last rows")
    return np.where(runs_on, shared_ends, ends)


def _is_live(table: Table, has_value: Booleans, silences: Integers) -> Booleans:
    """Mark the entities whose last silence, in steps, is too short to be a withdrawal."""
    is_live = silences <= _LONGEST_LIVE_SILENCE
    for entity in np.flatnonzero(~is_live):
        rows = np.flatnonzero(has_value[table.offsets[entity] : table.offsets[entity + 1]])
        is_live[entity] = silences[entity] <= 2 * np.diff(rows).max(initial=0)
    return is_live


def _note(table: Table, is_meant: Booleans, outcome: str) -> None:
    if table.ids is not None and is_meant.any():
        names = listing(table.ids[is_meant], MOST_ENTITIES_NAMED)
        log.warning("%s have no rows at the table's end, and %s", names, outcome)
