"""A source's rows with their meaning: entity, time and values. They lie on no grid yet."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from duet_core.data.arrays import Booleans, Floats, Integers
from duet_core.data.known import Feature, from_columns
from duet_core.data.names import locate, match_key
from duet_core.data.schema import Schema
from duet_core.errors import DataError
from duet_core.logs import log
from duet_core.messages import listing
from duet_core.tables.columns.channels import (
    category_indices,
    choose_channels,
    discover,
    row_counters,
    without_constant_text,
)
from duet_core.tables.columns.entities import Entities, number_entities, number_series
from duet_core.tables.columns.layout import Layout, find_layout, melt_if_across
from duet_core.tables.columns.timecolumn import Times, coarser_periods, read_times
from duet_core.tables.context import ReadContext
from duet_core.tables.files.sources import Source, read_cells
from duet_core.tables.values.cells import Cells, Column
from duet_core.tables.values.numbers import to_numbers
from duet_core.tables.values.zones import in_zone


@dataclass(frozen=True)
class Rows:
    """A table's rows as numbers: channels, then known values. A long table has one cell a row."""

    values: Floats  # [rows, columns], or [rows, 1] beside `column`
    column: Integers | None
    entity: Integers
    lines: "pd.Index[Any]"
    channels: tuple[str, ...]
    known: tuple[Feature, ...]
    times: Times | None = None
    entities: Entities | None = None
    time_source: Column | None = None  # under the name to give back
    typed: bool = False  # whether the source's cells have types of their own
    given: Booleans | None = None  # after a pivot, which cells had a row of the source

    @property
    def width(self) -> int:
        return len(self.channels) + len(self.known)

    @property
    def series(self) -> Integers:
        """A label for each row's series, within which no time should repeat."""
        return self.entity if self.column is None else self.entity * self.width + self.column

    @property
    def has_value(self) -> Booleans:
        if self.column is None:
            return np.asarray(~np.isnan(self.values[:, : len(self.channels)]).all(1))
        return np.asarray((self.column < len(self.channels)) & ~np.isnan(self.values[:, 0]))

    def take(self, which: Booleans | Integers) -> "Rows":
        names = ("values", "column", "entity", "lines", "times", "given")
        parts = {name: getattr(self, name) for name in names}
        return replace(self, **{name: one[which] for name, one in parts.items() if one is not None})

    def pivoted(self) -> "Rows":
        """Return a long table as a wide one. A repeated time keeps a row for each repeat.

        This comes after any resampling, since a list of events would be nearly empty if wide.
        """
        if self.column is None:
            return self
        time = 0 if self.times is None else pd.factorize(self.times)[0]
        cells = pd.DataFrame({"entity": self.entity, "time": time, "column": self.column})
        keep = np.ones(len(cells), bool)
        if self.times is not None:  # a known column repeats its value beside every series
            is_known = self.column >= len(self.channels)
            keep = ~(is_known & cells.assign(value=self.values[:, 0]).duplicated().to_numpy())
        rows, cells = self.take(keep), cells[keep]
        assert rows.column is not None
        repeat = cells.groupby(["entity", "time", "column"]).cumcount().to_numpy()
        differs = (rows.column >= len(self.channels)) & (repeat > 0)
        if self.times is not None and differs.any():
            at = int(differs.argmax())
            raise DataError(
                f"the known column {self.known[rows.column[at] - len(self.channels)].name!r} has "
                f"two values for one time ({rows.lines.name} {rows.lines[at]}). Keep one or, if "
                "each series has its own, read the table as a panel with --id-column"
            )
        row = cells.groupby(["entity", "time", repeat], sort=False).ngroup().to_numpy()
        firsts = np.unique(row, return_index=True)[1]
        values = np.full((len(firsts), self.width), np.nan)
        given = np.zeros(values.shape, bool)
        values[row, rows.column], given[row, rows.column] = rows.values[:, 0], True
        return replace(rows.take(firsts), values=values, column=None, given=given)


def read_rows(source: Source, context: ReadContext, with_channels: bool = True) -> Rows:
    """Read a source as far as its rows. The future's rows have no channels."""
    cells = read_cells(source, context)
    cells, context = melt_if_across(_without_blank_rows(cells, at_the_ends=True), context)
    fewer = _without_blank_rows(cells, at_the_ends=False)
    layout = find_layout(fewer, context)
    if layout.time and (coarser := coarser_periods(layout.time)) is not None:
        cells = fewer.take(~coarser)
        for label in filter(None, [*layout.ids, layout.series]):
            if lost := {*label.text} - {*label.text[~coarser]}:
                raise DataError(f"{listing(lost)} has coarser periods than others; split the table")
    elif layout.time or layout.ids or layout.series:  # otherwise a blank row may be a missing step
        cells = fewer
    if cells is not fewer:
        layout = find_layout(cells, context)
    if not len(cells.lines):
        raise DataError("the table has no rows of data")

    typed, schema = cells.delimiter is None, context.schema
    absent = absent_ids(schema, [one.name for one in layout.ids]) if with_channels else None
    if absent and (context.options.resample or context.options.duplicates):
        raise DataError(f"the rows of all entities would be merged. {absent}")
    entity: Integers = np.zeros(len(cells.lines), np.int64)
    entities = None
    if layout.ids:
        remembered = schema.id_columns if schema else ()
        names = [_spelling(one.name, remembered, "id") for one in layout.ids]
        entity, entities = number_entities(layout.ids, names, typed)
    if schema is None:
        layout = _for_training(cells, layout, entity, context)
    if layout.series is None:
        rows, source_row = _wide(cells, layout, entity, context, with_channels), None
    else:
        rows, source_row = _long(cells, layout, entity, context, with_channels)
    rows = replace(rows, entities=entities, typed=typed)
    return _with_times(rows, source_row, layout, context, cells.delimiter)


def absent_ids(schema: Schema | None, present: Sequence[str]) -> str | None:
    """Say which of the model's id columns a table lacks, unless it has as many others."""
    if schema is None or len(present) >= len(schema.id_columns):
        return None
    absent = [name for name in schema.id_columns if match_key(name) not in map(match_key, present)]
    return (
        f"The model tells entities apart by {listing(absent)}, which this table lacks. Add that "
        "column, or name the one that takes its place with --id-column"
    )


def _without_blank_rows(cells: Cells, at_the_ends: bool) -> Cells:
    if cells.delimiter is None:
        return cells
    blank = np.ones(len(cells.lines), bool)
    for column in cells.columns:
        blank &= (column.text == "").to_numpy(bool)
        if not blank.any():
            return cells
    if at_the_ends:
        blank = np.logical_and.accumulate(blank) | np.logical_and.accumulate(blank[::-1])[::-1]
    return cells.take(~blank) if blank.any() else cells


def _spelling(name: str, remembered: tuple[str | None, ...], unnamed: str) -> str:
    alike = (one for one in remembered if one and match_key(name) in (match_key(one), ""))
    return next(alike, name or unnamed)


def _for_training(cells: Cells, layout: Layout, entity: Integers, context: ReadContext) -> Layout:
    """A model finds its columns by name. A first reading has to account for every one."""
    options = context.options
    if options.exclude:  # a mistyped name would leave its column in
        labels = [] if layout.series is None else layout.series.text.unique().tolist()
        locate(options.exclude, [*cells.names, *labels])
    rest = layout.rest if options.columns else without_constant_text(layout.rest, entity, context)
    named = {match_key(name) for name in (*(options.exclude or ()), *context.known)}
    if layout.series and (unread := [one.name for one in rest if one.key not in named]):
        raise DataError(
            f"this long table has a further column, {unread[0]!r}. Leave it out with --exclude, "
            f"name it with --known, or read the table as a panel with --id-column "
            f"{layout.series.name!r}"
        )
    return replace(layout, rest=rest)


def _features(columns: list[Column], context: ReadContext) -> tuple[Feature, ...]:
    if context.schema is None:
        return tuple(discover(column, context.options) for column in columns)
    return tuple(from_columns(context.schema.known))


def _read_values(
    columns: list[Column],
    features: tuple[Feature, ...],
    context: ReadContext,
    delimiter: str | None,
) -> Floats:
    """The last columns are those of the `features`."""
    first_known, options = len(columns) - len(features), context.options
    categories = {at: one for at, one in enumerate(features, first_known) if one.kind == "category"}
    if not categories:
        return to_numbers(columns, context, delimiter)
    values = np.empty((len(columns[0].lines), len(columns)))
    if numbers := [index for index in range(len(columns)) if index not in categories]:
        values[:, numbers] = to_numbers([columns[index] for index in numbers], context, delimiter)
    for index, feature in categories.items():
        values[:, index] = category_indices(columns[index], feature, options)
    return values


def _with_static_columns(
    layout: Layout, cells: Cells, context: ReadContext, series: Sequence[str] = ()
) -> Layout:
    """Add an empty column for each static one that the future's rows leave out."""
    present = {match_key(name) for name in (*series, *(one.name for one in layout.rest))}
    features = context.schema.known if context.schema else ()
    absent = [one.name for one in features if one.static and match_key(one.name) not in present]
    empty = np.full(len(cells.lines), "", object)
    added = [Column(name, empty, cells.lines) for name in absent]
    return replace(layout, rest=[*layout.rest, *added])


def _wide(
    cells: Cells, layout: Layout, entity: Integers, context: ReadContext, with_channels: bool
) -> Rows:
    if not with_channels:
        layout = _with_static_columns(layout, cells, context)
    present = [column.name for column in layout.rest]
    known = [layout.rest[index] for index in locate(context.known, present, "known column")]
    places, channels = choose_channels(present, context) if with_channels else ([], ())
    features = _features(known, context)
    columns = [layout.rest[index] for index in places]
    values = _read_values([*columns, *known], features, context, cells.delimiter)
    if context.schema is None and not context.options.columns:
        counters = row_counters(values[:, : len(channels)], entity)
        if counters and len(counters) < len(channels):
            names = [channels[index] for index in counters]
            log.warning("left out %s, which only counts rows; --columns keeps it", listing(names))
            channels = tuple(name for name in channels if name not in names)
            values = np.delete(values, counters, axis=1)
    return Rows(values, None, entity, cells.lines, channels, features)


def _long(
    cells: Cells, layout: Layout, entity: Integers, context: ReadContext, with_channels: bool
) -> tuple[Rows, Integers]:
    """Also each cell's row in the source. A known value is a series, or has a column of its own."""
    assert layout.series is not None
    assert layout.value is not None
    series, labels = number_series(layout.series)
    value, series_name = layout.value, layout.series.name
    if not with_channels:
        layout = _with_static_columns(layout, cells, context, labels)
    places, channels = choose_channels(labels, context, series_name) if with_channels else ([], ())
    known_at = locate(context.known, [*labels, *(one.name for one in layout.rest)], "known column")
    column_of = np.full(len(labels) + len(layout.rest), -1)
    column_of[[*places, *known_at]] = np.arange(len(places) + len(known_at))

    used = np.flatnonzero(column_of[series] >= 0)
    value = value.take(used, cells.lines[used])
    parts = [(used, column_of[series[used]], _read_values([value], (), context, cells.delimiter))]
    sources = [
        layout.rest[at - len(labels)] if at >= len(labels) else replace(value, name=labels[at])
        for at in known_at
    ]
    features = _features(sources, context)
    every_row = np.arange(len(series))
    for at, source, feature in zip(known_at, sources, features, strict=True):
        if at >= len(labels):
            cells_of = _read_values([source], (feature,), context, cells.delimiter)
            parts.append((every_row, np.full(len(series), column_of[at]), cells_of))
    source_row, column, values = (np.concatenate(one) for one in zip(*parts, strict=True))
    rows = Rows(values, column, entity[source_row], cells.lines[source_row], channels, features)
    return rows, source_row


def _with_times(
    rows: Rows,
    source_row: Integers | None,
    layout: Layout,
    context: ReadContext,
    delimiter: str | None,
) -> Rows:
    if layout.time is None:
        if context.schema is None and not rows.typed:
            log.info("no column holds times, so the first row is taken to be the oldest")
        return rows
    options, schema = context.options, context.schema
    name = _spelling(layout.time.main.name, (schema.time_column,) if schema else (), "time")
    rows = replace(rows, time_source=replace(layout.time.main, name=name))
    try:
        times = read_times(layout.time, context, delimiter)
    except DataError:
        if not options.ignore_time:
            raise
        log.warning("the times cannot be read, so the first row is taken to be the oldest")
        return rows
    if options.timezone and isinstance(times, pd.DatetimeIndex):
        return _localised(rows, times, source_row, layout, options.timezone)
    return replace(rows, times=times if source_row is None else times[source_row])


def _localised(
    rows: Rows, times: pd.DatetimeIndex, source_row: Integers | None, layout: Layout, zone: str
) -> Rows:
    labels = [*layout.ids, *filter(None, [layout.series])]
    series = rows.entity
    if source_row is not None:
        series = number_entities(labels, [one.name for one in labels], typed=True)[0]
    local = in_zone(times, zone, series)
    if source_row is not None:
        local, times = local[source_row], times[source_row]
    rows, skipped = replace(rows, times=local), np.asarray(local.isna())
    if not skipped.any():
        return rows
    if (held := skipped & ~np.isnan(rows.values).all(1)).any():
        raise DataError(
            f"{times[held][0]} does not exist in {zone}, whose clocks skip it. If these times "
            "ignore daylight saving, pass their fixed offset, as in --timezone UTC+01:00"
        )
    log.warning("left out the empty row at %s, which %s skips", times[skipped][0], zone)
    return rows.take(~skipped)
