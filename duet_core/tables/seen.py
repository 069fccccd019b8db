"""Which times a model has seen, so that a score on them is never taken for a test."""

import numpy as np
import pandas as pd
from msgspec.structs import replace

from duet_core.data.arrays import Booleans, Integers
from duet_core.data.schema import Schema
from duet_core.data.splits import Part
from duet_core.tables.table import Table


def with_seen_times(schema: Schema, table: Table, earlier: Schema | None) -> Schema:
    """`schema`, with the ends of its parts. `earlier` is that of a model that is trained on."""
    if table.axis.frequency is None or (earlier and earlier.validation_end is None):
        return schema

    def end_of(part: Part, before: str | None) -> str:
        last = table.ticks[table.rows_in(schema.split, part)].max(keepdims=True)
        if before is not None and at_or_before(table, last, before).all():
            return before
        return str(table.axis.times(last)[0].isoformat())

    return replace(
        schema,
        training_end=end_of("train", earlier.training_end if earlier else None),
        validation_end=end_of("validation", earlier.validation_end if earlier else None),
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
