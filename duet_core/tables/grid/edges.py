"""The edges of a resampled table: bins that are not whole, and entities that have gone quiet."""

import logging
from dataclasses import replace

import numpy as np
import pandas as pd

from duet_core.data.arrays import Booleans, Integers
from duet_core.errors import listing
from duet_core.tables.columns.rows import Rows
from duet_core.tables.grid.timeaxis import DAY
from duet_core.tables.values.zones import micros

log = logging.getLogger(__name__)

_FEWEST_BINS = 3  # that show how a bin usually begins and ends
_QUIET_BINS = 28  # a silence this long, or twice an entity's longest, is not yet a withdrawal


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
        alike = others.groupby(bins["end"] % (7 * DAY))
        own = 2 * alike.transform("max") - alike.transform("median")
        limit = own.where(
            alike.transform("count") >= _FEWEST_BINS, 2 * others.max() - others.median()
        )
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
