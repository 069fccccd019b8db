"""Choosing rows by their time, and cutting a table into windows around its gaps."""

import logging
from dataclasses import replace

import numpy as np
import pandas as pd

from duet_core.data.arrays import Booleans, Integers
from duet_core.data.schema import Part, Split
from duet_core.data.windows import Windows
from duet_core.errors import ConfigError, DataError
from duet_core.logs import log
from duet_core.table_options import TableOptions
from duet_core.tables.columns.timecolumn import compact_format
from duet_core.tables.context import ReadContext
from duet_core.tables.future import known_values
from duet_core.tables.grid.gaps import gap_message, has_repeats
from duet_core.tables.grid.table import RowPlaces, Table
from duet_core.tables.values.cells import Column
from duet_core.tables.values.dates import to_timestamps
from duet_core.tables.values.numbers import looks_like_number, to_numbers


def windows_in(table: Table, lookback: int, horizon: int, split: Split, part: Part) -> Windows:
    """Every window whose future lies in `part`. Its history may come from earlier rows."""
    return windows_over(table, lookback, horizon, table.rows_in(split, part), part)


def windows_over(
    table: Table, lookback: int, horizon: int, inside: Booleans, part: Part
) -> Windows:
    """Every window whose future lies in the rows `inside`, which messages call `part`."""
    length = lookback + horizon
    starts = np.arange(max(len(table.values) - length + 1, 0))
    ends = starts + length - 1
    one_entity = table.entity_of_row[starts] == table.entity_of_row[ends]
    firsts = np.minimum(starts + lookback, ends)  # with no horizon, the last row of history
    starts = starts[one_entity & inside[firsts] & inside[ends]]

    broken, whole = table.touch_gaps(starts, length), (np.zeros(1, np.int64), len(table.cells))
    if len(table.cells) < length and table.faults is not None and has_repeats(table, *whole):
        raise DataError(gap_message(table, *whole, False))  # which is why the rows are so few
    if broken.any():
        # A series that starts late has nothing to fill from; --fill accepts losing its start.
        unfillable = table.options.fill and not has_repeats(table, starts[broken], length)
        if broken.all() or not (table.options.skip_invalid or unfillable):
            raise DataError(gap_message(table, starts[broken], length, bool(broken.all())))
        log.warning(
            "left out %s of %s windows%s, which touch a gap%s",
            *(f"{broken.sum():,}", f"{len(starts):,}", "" if part == "all" else f" ({part})"),
            table.in_entities(np.unique(table.entity_of_row[starts[broken]])),
        )
    windows = _windows(table, starts[~broken], lookback, horizon)
    entity = None if table.entities is None else table.entity_of_row
    return replace(windows, known=known_values(table), entity=entity)


def _windows(table: Table, starts: Integers, lookback: int, horizon: int) -> Windows:
    windows = Windows(table.values, starts, lookback, horizon, table.observed, RowPlaces(table))
    return replace(windows, padding=table.is_padding, season=table.axis.season or 1)


def pad_short_entities(table: Table, lookback: int, is_usual: bool = False) -> Table:
    """With --pad, extend each entity that is shorter than the lookback. Name it unless usual."""
    if table.options.pad and not table.complete[table.offsets[:-1]].all():  # nothing can fill those
        late = np.array([one.argmax() for one in np.split(table.complete, table.offsets[1:-1])])
        log.info("left out up to %d first rows, which have a gap", late.max())
        table = table.stretch(late, np.diff(table.offsets))
    missing = lookback - np.diff(table.offsets)
    if not (table.options.pad and (missing > 0).any()):
        return table
    log.log(
        logging.DEBUG if is_usual else logging.WARNING,
        "the history%s has fewer than %d rows, so it is padded, and its intervals are wider",
        *(table.in_entities(np.flatnonzero(missing > 0)), lookback),
    )
    return table.padded(missing)


def latest_windows(table: Table, lookback: int) -> Windows:
    lengths = np.diff(table.offsets)
    starts = table.offsets[1:] - lookback
    short = lengths < lookback
    invalid = short.copy()
    invalid[~short] = table.touch_gaps(starts[~short], lookback)

    def reason(entity: int) -> str:
        if not short[entity]:
            start = np.array([lengths[entity] - lookback])
            return gap_message(table.entity(entity), start, lookback, None)
        name = "the table" if table.ids is None else f"entity {table.ids[entity]!r}"
        return f"{name} has {lengths[entity]:,} rows, and the model needs {lookback:,}"

    if invalid.all() or (invalid.any() and not table.options.skip_invalid):
        hint = "" if invalid.all() else ". To forecast the other entities, pass --skip-invalid"
        hint += ". --pad forecasts from fewer rows" if short[invalid.argmax()] else ""
        raise DataError(reason(int(invalid.argmax())) + hint)
    for entity in np.flatnonzero(invalid):
        log.warning("skipped: %s", reason(int(entity)))
    windows = _windows(table, starts[~invalid], lookback, 0)
    _note_filled_histories(table, windows)
    return windows


def _note_filled_histories(table: Table, windows: Windows) -> None:
    observed = windows.history_observed()
    if observed is None:
        return
    invented = windows.real_rows()[:, None] - observed.sum(1)
    if invented.max() > windows.lookback / 4:
        window, channel = np.unravel_index(invented.argmax(), invented.shape)
        log.warning(
            "%d of the last %d rows of %r%s are filled in; its forecast rests on little data",
            *(invented.max(), windows.lookback, table.channels[channel]),
            table.in_entities(table.entity_of_row[windows.starts[[window]]]),
        )


def at_or_before(table: Table, ticks: Integers, time: str) -> Booleans:
    """Mark the ticks that are no later than an ISO 8601 time."""
    times, limit = _comparable(table, ticks, time)
    return np.asarray(times <= limit)


def _comparable(table: Table, ticks: Integers, time: str) -> tuple[pd.DatetimeIndex, pd.Timestamp]:
    """Both as instants or, where one has no zone, both on the wall clock."""
    times, other = pd.DatetimeIndex(table.axis.times(ticks)), pd.Timestamp(time)
    if times.tz is None or other.tz is None:
        return times.tz_localize(None), other.tz_localize(None)
    return times, other


def rows_from(table: Table, time: object) -> Booleans:
    """The rows at or after `time`, which is spelled as a cell of the table may be."""
    cell = Column("--from", np.array([str(time)], object), pd.RangeIndex(1, 2, name="value"))
    if table.axis.frequency is None:
        if not looks_like_number(str(time)):
            raise ConfigError(f"this table has no dates, so --from takes a step; got {time!r}")
        first = to_numbers([cell], ReadContext(TableOptions()), None)[0, 0]
        return np.asarray(table.axis.times(table.ticks) >= first)
    form = compact_format(cell, dates_expected=True)
    moments = to_timestamps(cell, table.context, form)
    if moments.hasnans:
        raise ConfigError(
            f"--from takes a time such as 2024-01-31 or '2024-01-31 13:00'; got {time!r}"
        )
    times, limit = _comparable(table, table.ticks, moments[0].isoformat())
    return np.asarray(times >= limit)
