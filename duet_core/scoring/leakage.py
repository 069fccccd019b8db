"""Which times a model has seen, so that a score on them is never taken for a test."""

import logging

import numpy as np
import pandas as pd
from msgspec.structs import replace

from duet_core.data.arrays import Booleans, Integers
from duet_core.data.schema import Schema
from duet_core.data.splits import Part, Split
from duet_core.errors import ConfigError
from duet_core.tables.grid.table import Table
from duet_core.tables.options import TableOptions
from duet_core.tables.values.cells import Column
from duet_core.tables.values.dates import to_timestamps
from duet_core.tables.values.numbers import looks_like_number, to_numbers
from duet_core.tables.values.numeric_times import compact_format

log = logging.getLogger(__name__)


def with_seen_times(schema: Schema, table: Table, earlier: Schema | None) -> Schema:
    """`schema`, with the ends of its parts. `earlier` is that of a model that is trained on."""
    if table.axis.frequency is None or (earlier and earlier.validation_end is None):
        return schema

    def end_of(part: Part, before: str | None) -> str:
        _, stop = schema.split.bounds(table.steps, part)
        last = table.ticks[table.step_of_row < stop].max(keepdims=True)
        if before is not None and at_or_before(table, last, before).all():
            return before
        return str(table.axis.times(last)[0].isoformat())

    return replace(
        schema,
        training_end=end_of("train", earlier.training_end if earlier else None),
        validation_end=end_of("validation", earlier.validation_end if earlier else None),
    )


def note_seen_validation(table: Table, split: Split, earlier: Schema, whose: str) -> None:
    validation, end = table.ticks[table.rows_in(split, "validation")], earlier.training_end
    if end and table.axis.frequency and at_or_before(table, validation, end).any():
        log.warning(
            "%s was trained on rows of the validation part, up to %s, which flatters its scores "
            "and narrows the intervals there; --split moves that part",
            *(whose, end),
        )


def at_or_before(table: Table, ticks: Integers, time: str) -> Booleans:
    times, limit = comparable(table, ticks, time)
    return np.asarray(times <= limit)


def comparable(table: Table, ticks: Integers, time: str) -> tuple[pd.DatetimeIndex, pd.Timestamp]:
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
        first = to_numbers([cell], TableOptions(), None)[0, 0]
        return np.asarray(table.axis.times(table.ticks) >= first)
    form = compact_format(cell, dates_expected=True)
    moments = to_timestamps(cell, table.options, form)
    if moments.hasnans:
        raise ConfigError(
            f"--from takes a time such as 2024-01-31 or '2024-01-31 13:00'; got {time!r}"
        )
    times, limit = comparable(table, table.ticks, moments[0].isoformat())
    return np.asarray(times >= limit)
