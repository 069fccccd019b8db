"""Cutting a table into windows around its gaps: all of a part's, or each entity's latest."""

from dataclasses import replace

import numpy as np

from duet_core.data.arrays import Booleans, Integers
from duet_core.data.schema import Part, Split
from duet_core.data.windows import FEWEST_ROWS, Windows, touching
from duet_core.errors import DataError
from duet_core.logs import log
from duet_core.messages import listing, option
from duet_core.tables.future import known_values
from duet_core.tables.grid.gaps import advice_on_skipping, gap_message, has_repeats
from duet_core.tables.grid.table import OK, RowPlaces, Table

# A history with more of its rows filled in than this gets a warning.
_MUCH_FILLING = 0.25


def windows_in(table: Table, lookback: int, horizon: int, split: Split, part: Part) -> Windows:
    """Return every window whose future lies in `part`. Its history may come from earlier rows."""
    return windows_over(table, lookback, horizon, table.rows_in(split, part), part)


def windows_over(
    table: Table, lookback: int, horizon: int, inside: Booleans, part: Part
) -> Windows:
    """Return every window whose future lies in the rows `inside`, which messages call `part`.

    Raises `DataError` for a window that touches a gap, unless the options let it be left out.
    """
    length = lookback + horizon
    count = max(len(table.cells) - length + 1, 0)
    # These count from a window's first row. With no horizon, its last row stands for its future.
    last = length - 1
    first_ahead = min(lookback, last)
    is_start = inside[first_ahead : first_ahead + count] & inside[last : last + count]
    is_start &= table.entity_of_row[:count] == table.entity_of_row[last : last + count]
    starts: Integers = np.flatnonzero(is_start)

    if not count:
        _check_not_shortened_by_repeats(table)
    starts = _without_gaps(table, starts, length, part)
    if table.raw_windows and table.faults is not None:
        starts = _with_enough_readings(table, starts, lookback, horizon)
    windows = _windows(table, starts, lookback, horizon)
    return replace(windows, known=known_values(table))


def _check_not_shortened_by_repeats(table: Table) -> None:
    """Name the repeated times of a table that has no window, since they are why it is so short."""
    # One window spans the whole table.
    starts = np.zeros(1, np.int64)
    if has_repeats(table, starts, len(table.cells)):
        raise DataError(gap_message(table, starts, len(table.cells), "some"))


def _without_gaps(table: Table, starts: Integers, length: int, part: Part) -> Integers:
    """Leave out the windows that touch a gap, or refuse them."""
    is_broken = table.touch_gaps(starts, length)
    if not is_broken.any():
        return starts
    options = table.options
    broken = starts[is_broken]
    # After `fill`, the gaps left are repeated times, which the user must settle, and the rows
    # before a series' first value, which nothing can fill.
    may_skip = options.skip_invalid or (options.fill and not has_repeats(table, broken, length))
    # A pretrained model's window is so long that all may touch a gap, and it works untrained.
    may_lose_all = table.raw_windows and part in ("train", "validation")
    if not may_skip or (is_broken.all() and not may_lose_all):
        raise DataError(gap_message(table, broken, length, "all" if is_broken.all() else "some"))
    log.warning(
        "left out %s of %s windows%s, which touch a gap%s",
        f"{len(broken):,}",
        f"{len(starts):,}",
        "" if part == "all" else f" ({part})",
        table.in_entities(np.unique(table.entity_of_row[broken])),
    )
    return starts[~is_broken]


def _with_enough_readings(table: Table, starts: Integers, lookback: int, horizon: int) -> Integers:
    """Keep the raw windows that have something to forecast from, and something to compare with."""
    has_reading = np.asarray(~np.isnan(table.values).all(1))
    readings_before = np.concatenate([[0], np.cumsum(has_reading)])
    origins = starts + lookback
    is_kept = readings_before[origins] - readings_before[starts] >= min(FEWEST_ROWS, lookback)
    if horizon:
        is_kept &= readings_before[origins + horizon] > readings_before[origins]
    if horizon and table.known:
        lacks_known = touching(np.asarray(np.isnan(table.known_cells).any(1)), origins, horizon)
        if lost := np.count_nonzero(is_kept & lacks_known):
            log.info("left out %s windows whose future lacks a known value", f"{lost:,}")
        is_kept &= ~lacks_known
    return np.asarray(starts[is_kept])


def _windows(table: Table, starts: Integers, lookback: int, horizon: int) -> Windows:
    return Windows(
        table.values,
        starts,
        lookback,
        horizon,
        observed=table.observed,
        places=RowPlaces(table),
        entity=None if table.entities is None else table.entity_of_row,
        padding=None if table.raw_windows else table.is_padding,
        season=table.padding_season or table.axis.season or 1,
    )


def latest_windows(
    table: Table, lookback: int, *, horizon: int | None = None, season: int | None = None
) -> Windows:
    """Return the window of each entity's last rows. `Windows.entities` says whose each is.

    A series whose last reading is over `horizon` steps old is named. `season` is the seasonal
    head's, by which a short history is padded for a model that cannot take NaN.

    Raises `DataError` for an entity that is too short or has a gap, unless it may be skipped.
    """
    table = _long_enough(table, lookback, season)
    starts = table.offsets[1:] - lookback
    is_invalid = table.lengths < lookback
    if table.gaps is not None:
        is_long_enough = ~is_invalid
        is_invalid[is_long_enough] = table.touch_gaps(starts[is_long_enough], lookback)
    if is_invalid.any():
        _skip_or_refuse(table, lookback, is_invalid)
    windows = _windows(table, starts[~is_invalid], lookback, 0)
    if not table.raw_windows:
        _note_filled_histories(table, windows)
    elif table.faults is not None:
        _note_stale_series(table, windows, horizon or lookback)
    return windows


def _long_enough(table: Table, lookback: int, season: int | None) -> Table:
    """Extend each entity that is shorter than the lookback, if the model takes such entities."""
    if not table.context.takes_short_entities:
        return table
    starts = table.history_starts
    if starts.any():
        log.info("left out up to %d first rows, which have a gap", starts.max())
    is_short = (table.lengths - starts < lookback) & (table.lengths > 0)
    if not is_short.any():
        return table
    if not table.raw_windows and season is None:
        # Only the seasonal head was trained to expect padding.
        log.warning(
            "the history%s has fewer than %d rows, so it is padded, and its intervals are wider",
            table.in_entities(np.flatnonzero(is_short)),
            lookback,
        )
    # Padding copies the table, so it is first cut to the rows that the windows read.
    starts = np.maximum(starts, table.lengths - lookback)
    if starts.any():
        table = table.between(starts, table.lengths, beyond=OK)
    return table.padded(np.where(is_short, lookback - table.lengths, 0), season)


def _skip_or_refuse(table: Table, lookback: int, is_invalid: Booleans) -> None:
    """Name each entity that has no usable window, in a warning or in an error."""
    invalid = np.flatnonzero(is_invalid).tolist()
    if table.options.skip_invalid and not is_invalid.all():
        for entity in invalid:
            log.warning("skipped: %s", _why_invalid(table, entity, lookback))
        return
    message = _why_invalid(table, invalid[0], lookback)
    if not is_invalid.all():
        message += f". {advice_on_skipping(table)}"
    if table.lengths[invalid[0]] < lookback and not table.context.takes_short_entities:
        message += f". {option('pad', True)} forecasts from fewer rows"
    raise DataError(message)


def _why_invalid(table: Table, entity: int, lookback: int) -> str:
    rows = table.lengths[entity]
    if rows >= lookback:
        return gap_message(table.entity(entity), np.array([rows - lookback]), lookback, "latest")
    name = "the table" if table.ids is None else f"entity {table.ids[entity]!r}"
    return f"{name} has {rows:,} rows, and the model needs {lookback:,}"


def _note_filled_histories(table: Table, windows: Windows) -> None:
    if table.faults is None:
        return
    observed = windows.history_observed()
    if observed is None:
        return
    filled_rows = windows.real_rows()[:, None] - observed.sum(1)
    if filled_rows.max() > _MUCH_FILLING * windows.lookback:
        window, channel = np.unravel_index(filled_rows.argmax(), filled_rows.shape)
        log.warning(
            "%d of the last %d rows of %r%s are filled in; its forecast rests on little data",
            filled_rows.max(),
            windows.lookback,
            table.channels[channel],
            table.in_entities(windows.entities()[[window]]),
        )


def _note_stale_series(table: Table, windows: Windows, horizon: int) -> None:
    """Name the series whose last reading is over a horizon old, and those that have none."""
    recent_rows = min(horizon + 1, windows.lookback)
    is_stale = np.asarray(np.isnan(windows.with_lookback(recent_rows).past()).all(1))
    if not is_stale.any():
        return
    stale_windows = np.flatnonzero(is_stale.any(1))
    is_dead = np.zeros(is_stale.shape, bool)
    is_dead[stale_windows] = np.isnan(windows[stale_windows].past()).all(1)
    if is_dead.all():
        raise DataError(f"the last {windows.lookback:,} rows hold no reading to forecast from")

    def warn(is_meant: Booleans, problem: str) -> None:
        if is_meant.any():
            names = listing(np.array(table.channels)[is_meant.any(0)])
            where = table.in_entities(windows.entities()[is_meant.any(1)])
            log.warning("%s%s %s", names, where, problem)

    warn(is_stale & ~is_dead, f"has had no reading for over {horizon:,} steps")
    warn(is_dead, f"has no reading in its last {windows.lookback:,} rows, and so no forecast")
