"""Choosing a table's rows by their time."""

import numpy as np
import pandas as pd

from duet_core.data.arrays import Booleans, Integers
from duet_core.errors import ConfigError
from duet_core.messages import option
from duet_core.table_options import TableOptions
from duet_core.tables.context import ReadContext
from duet_core.tables.grid.table import Table
from duet_core.tables.values.cells import Column
from duet_core.tables.values.dates import to_timestamps
from duet_core.tables.values.number_text import looks_like_number
from duet_core.tables.values.numbers import to_numbers
from duet_core.tables.values.numeric_times import compact_format


def at_or_before(table: Table, ticks: Integers, time: str) -> Booleans:
    """Mark the ticks that are no later than an ISO 8601 time."""
    times, limit = _comparable(table, ticks, pd.Timestamp(time))
    return np.asarray(times <= limit)


def rows_from(table: Table, time: object) -> Booleans:
    """Mark the rows at or after `time`, which may be spelled in any way that a cell may."""
    name = option("from_time")
    cell = Column(name, np.array([str(time)], object), pd.RangeIndex(1, 2, name="value"))
    if table.axis.frequency is None:
        if not looks_like_number(str(time)):
            raise ConfigError(f"this table has no dates, so {name} takes a step; got {time!r}")
        first = to_numbers([cell], ReadContext(TableOptions()), None)[0, 0]
        return np.asarray(table.axis.times(table.ticks) >= first)
    moments = to_timestamps(cell, table.context, compact_format(cell, dates_expected=True))
    if moments.hasnans:
        raise ConfigError(
            f"{name} takes a time such as 2024-01-31 or '2024-01-31 13:00'; got {time!r}"
        )
    times, limit = _comparable(table, table.ticks, moments[0])
    return np.asarray(times >= limit)


def _comparable(
    table: Table, ticks: Integers, other: pd.Timestamp
) -> tuple[pd.DatetimeIndex, pd.Timestamp]:
    """Return both as instants or, where one has no zone, both on the wall clock."""
    times = pd.DatetimeIndex(table.axis.times(ticks))
    if times.tz is None or other.tz is None:
        return times.tz_localize(None), other.tz_localize(None)
    return times, other
