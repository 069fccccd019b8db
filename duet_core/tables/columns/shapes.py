"""Reading the values of a wide table and of a long one. The rows get their times later."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from duet_core.data.arrays import Floats, Integers
from duet_core.data.known import Feature
from duet_core.data.names import locate, match_key
from duet_core.errors import DataError
from duet_core.logs import log
from duet_core.messages import listing, option
from duet_core.tables.columns.channels import choose_channels, row_counters
from duet_core.tables.columns.entities import number_series
from duet_core.tables.columns.known import category_positions, known_features
from duet_core.tables.columns.layout import Layout
from duet_core.tables.columns.rows import Rows
from duet_core.tables.context import ReadContext
from duet_core.tables.values.cells import Cells, Column
from duet_core.tables.values.numbers import to_numbers

# This names the one channel of a table whose rows are counted.
_COUNT = "count"


def read_wide(
    cells: Cells, layout: Layout, entity: Integers, context: ReadContext, with_channels: bool
) -> Rows:
    """Read a table that has a column for each channel."""
    columns = layout.rest if with_channels else _with_static_columns(layout.rest, cells, context)
    names = [column.name for column in columns]
    known_columns = [columns[place] for place in locate(context.known, names, "known column")]
    channels: tuple[str, ...] = ()
    channel_columns: list[Column] = []
    if with_channels and context.counts_rows:
        channels = context.schema.channels if context.schema else (_COUNT,)
        channel_columns = [Column(name, np.ones(len(entity)), cells.lines) for name in channels]
    elif with_channels:
        places, channels = choose_channels(names, context)
        channel_columns = [columns[place] for place in places]
    features = known_features(known_columns, context)
    values = _read_values(channel_columns, known_columns, features, context, cells.delimiter)
    rows = Rows(values, None, entity, cells.lines, channels, features)
    channels_are_named = context.schema is not None or context.options.columns
    return rows if channels_are_named else _without_row_counters(rows, layout, context)


def _without_row_counters(rows: Rows, layout: Layout, context: ReadContext) -> Rows:
    if len(rows.channels) < 2:
        return rows
    counters = row_counters(rows.values[:, : len(rows.channels)], rows.entity)
    if not counters or len(counters) == len(rows.channels):
        return rows
    names = [rows.channels[place] for place in counters]
    for name, place in zip(names, counters, strict=True):
        counts_down = (np.diff(rows.values[:, place]) < 0).mean() > 0.5
        if counts_down and layout.time is None and not context.options.ignore_time:
            raise DataError(
                f"column {name!r} counts down, so the newest row may come first. If it is the "
                f"time, pass {option('time_column', name)}; if the first row is the oldest, pass "
                f"{option('ignore_time', True)}"
            )
    log.warning(
        "left out %s, which only counts rows; %s keeps it", listing(names), option("columns")
    )
    channels = tuple(name for name in rows.channels if name not in names)
    return replace(rows, channels=channels, values=np.delete(rows.values, counters, axis=1))


def read_long(
    cells: Cells, layout: Layout, entity: Integers, context: ReadContext, with_channels: bool
) -> tuple[Rows, Integers, Integers]:
    """Read a table that has a row for each value.

    A known value is one of its series, or has a column of its own. Besides the rows, return the
    source row of each, and the number of each source row's series.
    """
    assert layout.series is not None
    assert layout.value is not None
    series, labels = number_series(layout, context)
    columns = layout.rest
    channel_places: list[int] = []
    channels: tuple[str, ...] = ()
    if with_channels:
        channel_places, channels = choose_channels(labels, context, layout.series.name)
    else:
        columns = _with_static_columns(columns, cells, context, labels)

    # A place counts through the series first, and then through the other columns.
    names = [*labels, *(column.name for column in columns)]
    known_places = locate(context.known, names, "known column")
    read_places = [*channel_places, *known_places]
    column_of_place = np.full(len(names), -1)
    column_of_place[read_places] = np.arange(len(read_places))

    column_of_row = column_of_place[series]
    source_rows = np.flatnonzero(column_of_row >= 0)
    value_column = layout.value
    if len(source_rows) < len(series):
        value_column = value_column.take(source_rows, cells.lines[source_rows])
        column_of_row = column_of_row[source_rows]
    if context.counts_rows and len(read_places) == len(channels):
        values: Floats = np.ones((len(source_rows), 1))
    else:
        values = to_numbers([value_column], context, cells.delimiter)
        if context.counts_rows:
            values[column_of_row < len(channels)] = 1

    known_columns = [
        value_column.with_name(labels[place])
        if place < len(labels)
        else columns[place - len(labels)]
        for place in known_places
    ]
    features = known_features(known_columns, context)
    for place, column, feature in zip(known_places, known_columns, features, strict=True):
        if place >= len(labels):
            # Each cell of a known column becomes a further row of the long table.
            known_values = _read_values([], [column], [feature], context, cells.delimiter)
            values = np.concatenate([values, known_values])
            source_rows = np.append(source_rows, np.arange(len(series)))
            column_of_row = np.append(column_of_row, np.full(len(series), column_of_place[place]))
    lines = cells.lines[source_rows]
    rows = Rows(values, column_of_row, entity[source_rows], lines, channels, features)
    return rows, source_rows, series


def _with_static_columns(
    columns: list[Column], cells: Cells, context: ReadContext, series: Sequence[str] = ()
) -> list[Column]:
    """Add an empty column for each static known value that the future's rows leave out."""
    present = {column.key for column in columns}.union(map(match_key, series))
    features = context.schema.known if context.schema else ()
    absent = [
        Column(feature.name, np.full(len(cells.lines), "", object), cells.lines)
        for feature in features
        if feature.static and match_key(feature.name) not in present
    ]
    return [*columns, *absent]


def _read_values(
    channel_columns: list[Column],
    known_columns: list[Column],
    features: Sequence[Feature],
    context: ReadContext,
    delimiter: str | None,
) -> Floats:
    """Return `[rows, channels + known columns]`, in which a category is its position."""
    columns = [*channel_columns, *known_columns]
    for place, feature in enumerate(features, start=len(channel_columns)):
        if feature.kind == "category":
            positions = category_positions(columns[place], feature, context.options)
            columns[place] = columns[place].with_values(positions)
    values = to_numbers(columns, context, delimiter)
    if context.options.missing_texts:
        # A position is no reading, so it stays even if its number is one of the missing values.
        for place, feature in enumerate(features, start=len(channel_columns)):
            if feature.kind == "category":
                values[:, place] = columns[place].values
    return values
