"""Reading a source as far as its rows, by giving each column its meaning."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from duet_core.data.arrays import Booleans, Integers
from duet_core.data.names import locate, match_key
from duet_core.errors import DataError
from duet_core.logs import log
from duet_core.messages import listing, option
from duet_core.tables.columns.across import melt_if_across
from duet_core.tables.columns.channels import without_constant_text
from duet_core.tables.columns.entities import absent_ids, number_entities
from duet_core.tables.columns.layout import Layout, find_layout
from duet_core.tables.columns.percentages import match_percentages
from duet_core.tables.columns.rows import Rows
from duet_core.tables.columns.shapes import read_long, read_wide
from duet_core.tables.columns.time_parts import with_every_year
from duet_core.tables.columns.timecolumn import Times, coarser_periods, read_times
from duet_core.tables.context import ReadContext
from duet_core.tables.files.sources import Source, read_cells
from duet_core.tables.values.cells import Cells
from duet_core.tables.values.zones import in_zone


def read_rows(source: Source, context: ReadContext, with_channels: bool = True) -> Rows:
    """Read a source's entities, times and values. The future's rows are read without channels.

    Raises `DataError` if the source cannot be read, or could be read in two ways.
    """
    cells = _without_blank_ends(read_cells(source, context))
    cells, context = melt_if_across(cells, context)
    cells, layout = _rows_of_data(cells, context)
    if with_channels:
        _check_entities_stay_apart(layout, context)

    schema = context.schema
    typed = cells.delimiter is None
    if layout.ids:
        remembered = schema.id_columns if schema else ()
        names = [_name_to_give_back(column.name, remembered, "id") for column in layout.ids]
        entity, entities = number_entities(layout, names, typed, context)
    else:
        entity = np.zeros(len(cells.lines), np.int64)
        entities = None
    if schema is None:
        layout = _for_training(cells, layout, entity, len(entities) if entities else 1, context)

    source_rows = None
    series = entity
    if layout.series is None:
        rows = read_wide(cells, layout, entity, context, with_channels)
    else:
        rows, source_rows, labels = read_long(cells, layout, entity, context, with_channels)
        series = entity * (labels.max() + 1) + labels
    match_percentages(rows, layout.value.name if layout.value else None, context)

    times = _read_times_if_any(layout, context, cells.delimiter)
    time_source = None
    if layout.time is not None:
        main = layout.time.main
        remembered_time = [schema.time_column] if schema else []
        time_source = main.with_name(_name_to_give_back(main.name, remembered_time, "time"))
    rows = replace(rows, entities=entities, typed=typed, time_source=time_source, times=times)
    return _with_times_placed(rows, source_rows, series, context.options.timezone)


def _blank_rows(cells: Cells) -> Booleans | None:
    """Mark the rows of a text file in which every cell is empty, if there are any."""
    if cells.delimiter is None:
        return None
    is_blank = np.ones(len(cells.lines), bool)
    for column in cells.columns:
        is_blank &= (column.text == "").to_numpy(bool)
        if not is_blank.any():
            return None
    return is_blank


def _without_blank_ends(cells: Cells) -> Cells:
    is_blank = _blank_rows(cells)
    if is_blank is None:
        return cells
    leads = np.logical_and.accumulate(is_blank)
    trails = np.logical_and.accumulate(is_blank[::-1])[::-1]
    return cells.take(~(leads | trails))


def _rows_of_data(all_cells: Cells, context: ReadContext) -> tuple[Cells, Layout]:
    """Find the layout, and leave out the rows that are no part of the series."""
    is_blank = _blank_rows(all_cells)
    cells = all_cells if is_blank is None else all_cells.take(~is_blank)
    layout = find_layout(cells, context)
    if not len(cells.lines):
        raise DataError("the table has no rows of data")
    if layout.time is None:
        if is_blank is not None and not layout.labels:
            # With nothing else to place the rows, a blank one may be a step without values.
            return all_cells, find_layout(all_cells, context)
        return cells, layout

    if (completed := with_every_year(layout.time)) is not None:
        cells = cells.replacing(layout.time.main, completed)
        layout = replace(layout, time=replace(layout.time, main=completed))
    assert layout.time is not None
    is_coarser = coarser_periods(layout.time)
    if is_coarser is None:
        return cells, layout
    for column in layout.labels:
        if lost := set(column.text) - set(column.text[~is_coarser]):
            raise DataError(
                f"{listing(sorted(lost))} has coarser periods than others; split the table"
            )
    cells = cells.take(~is_coarser)
    return cells, find_layout(cells, context)


def _check_entities_stay_apart(layout: Layout, context: ReadContext) -> None:
    """Refuse a table that lacks the model's id, if an option would hide its repeated times."""
    if not (context.options.resample or context.options.duplicates):
        return
    if advice := absent_ids(context.schema, [column.name for column in layout.ids]):
        raise DataError(f"the rows of all entities would be merged. {advice}")


def _name_to_give_back(name: str, remembered: Sequence[str | None], if_unnamed: str) -> str:
    """Return the model's spelling of a column's name, if the name matches it or is empty."""
    for spelling in remembered:
        if spelling and match_key(name) in (match_key(spelling), ""):
            return spelling
    return name or if_unnamed


def _for_training(
    cells: Cells, layout: Layout, entity: Integers, entity_count: int, context: ReadContext
) -> Layout:
    """Account for every column, which a model need not do, since it finds its own by name."""
    options = context.options
    if options.exclude:
        # This refuses a mistyped name, which would leave its column in.
        series = [] if layout.series is None else layout.series.text.unique().tolist()
        locate(options.exclude, [*cells.names, *series])
    if layout.time is not None and layout.time.restating:
        names = listing(column.name for column in layout.time.restating)
        log.info("left out %s, which repeat the dates; %s keeps them", names, option("columns"))
    if context.counts_rows:
        # No column but the known ones is read.
        return layout
    rest = layout.rest
    if not options.columns:
        rest = without_constant_text(rest, entity, entity_count, context)
    named = set(map(match_key, (*(options.exclude or ()), *context.known)))
    unread = [column.name for column in rest if column.key not in named]
    if layout.series is not None and unread:
        raise DataError(
            f"this long table has a further column, {unread[0]!r}. Leave it out with "
            f"{option('exclude')}, name it with {option('known')}, or read the table as a panel "
            f"with {option('id_column', layout.series.name)}"
        )
    return replace(layout, rest=rest)


def _read_times_if_any(layout: Layout, context: ReadContext, delimiter: str | None) -> Times | None:
    if layout.time is None:
        if context.schema is None and delimiter is not None:
            log.info("no column holds times, so the first row is taken to be the oldest")
        return None
    try:
        return read_times(layout.time, context, delimiter)
    except DataError:
        if not context.options.ignore_time:
            raise
        log.warning("the times cannot be read, so the first row is taken to be the oldest")
        return None


def _with_times_placed(
    rows: Rows, source_rows: Integers | None, series: Integers, zone: str | None
) -> Rows:
    """Place the source's times in their zone, and give each row of a long table its own.

    `series` labels the series of each of the source's rows.
    """
    if rows.times is None:
        return rows
    if not zone or not isinstance(rows.times, pd.DatetimeIndex):
        return rows if source_rows is None else replace(rows, times=rows.times[source_rows])
    written = rows.times
    local = in_zone(written, zone, series)
    if source_rows is not None:
        written = written[source_rows]
        local = local[source_rows]
    rows = replace(rows, times=local)
    if not local.hasnans:
        return rows

    # Some exports keep an empty row for the hour that clocks skip in spring.
    is_skipped = np.asarray(local.isna())
    has_values = is_skipped & ~np.isnan(rows.values).all(axis=1)
    if has_values.any():
        raise DataError(
            f"{written[has_values][0]} does not exist in {zone}, whose clocks skip it. If these "
            "times ignore daylight saving, pass their fixed offset, as in "
            f"{option('timezone', 'UTC+01:00')}"
        )
    log.warning("left out the empty row at %s, which %s skips", written[is_skipped][0], zone)
    return rows.take(~is_skipped)
