"""Tables with a row for each series and a column for each time, turned into long ones."""

import logging
import re
from dataclasses import replace

import numpy as np
import pandas as pd

from duet_core.data.names import match_key
from duet_core.errors import DataError, listing
from duet_core.table_options import TIME_WORDS
from duet_core.tables.columns.layout import id_columns, is_filler, without
from duet_core.tables.context import ReadContext
from duet_core.tables.values.cells import Cells, Column
from duet_core.tables.values.dates import TIME_NAMES, holds_dates, looks_like_date, to_timestamps
from duet_core.tables.values.numbers import holds_words

log = logging.getLogger(__name__)

_NUMBERED = re.compile(r"(\D*?)[ _]?(\d+)")  # d_1, Week 12, 2019
_OF_TIME = {"", "d", "day", "t", "w", "wk", "week", "m", "month", "step", "period", "time", "year"}
_FEWEST = 4  # columns that show a pattern


def melt_if_across(cells: Cells, context: ReadContext) -> tuple[Cells, ReadContext]:
    """Turn a table whose times run across into a long one. A doubtful case is an error."""
    given, schema = context.given.times_across, context.schema
    if not given and schema and schema.named:
        has_channels = {match_key(name) for name in schema.channels} <= {
            c.key for c in cells.columns
        }
        if has_channels or schema.series_column:
            return cells, context
    timed, times = _timed_columns(cells, context)
    labels = without(cells.columns, timed)
    if given and not (len(timed) > 1 and labels):
        raise DataError(
            "--times-across needs a column of names, and columns named by dates or by numbers "
            f"such as d_1; found {listing(cells.names)}"
        )
    if not given:
        if len(timed) < _FEWEST or not labels or any(map(_is_time, labels)):
            return cells, context
        if not context.remembered.times_across:
            _refuse_if_likely(timed, labels, context)
            return cells, context
    return _melted(cells, timed, times, context)


def _is_time(column: Column) -> bool:
    return column.key in TIME_NAMES or holds_dates(column)


def _timed_columns(cells: Cells, context: ReadContext) -> tuple[list[Column], Column]:
    """The columns whose names are times, and those times."""
    names = pd.Series(cells.names, dtype="string[pyarrow]")
    form = context.given.time_format or context.remembered.time_format
    is_time = np.array([looks_like_date(name) for name in cells.names])
    times_across = context.given.times_across or context.remembered.times_across
    if times_across and form and form not in TIME_WORDS:
        is_time |= to_timestamps(Column("", names, names.index), context, form).notna()
    title = "date"
    if is_time.sum() < 2:
        parts = names.str.extract(f"^{_NUMBERED.pattern}$")
        prefixes = parts[0].dropna()
        is_time = (
            (parts[0] == (prefixes.mode()[0] if len(prefixes) else "")).fillna(False).to_numpy(bool)
        )
        title, names = "step", parts[1]
    timed = [column for column, chosen in zip(cells.columns, is_time, strict=True) if chosen]
    return timed, Column(title, names[is_time], names.index[is_time])


def _refuse_if_likely(timed: list[Column], labels: list[Column], context: ReadContext) -> None:
    options = context.options
    if options.columns or options.time_column:
        return
    if not looks_like_date(timed[0].name):
        # Numbered sensors look the same, but no column then gives each row a name of its own.
        names_rows = [one for one in labels if holds_words(one, options) and one.text.is_unique]
        prefix = _NUMBERED.sub(r"\1", timed[0].name).lower()
        excluded = {match_key(name) for name in options.exclude or ()}
        is_read = any(column.key not in excluded for column in names_rows)
        if not (is_read or (names_rows and prefix in _OF_TIME and len(timed) >= 12)):
            return
    raise DataError(
        f"the columns {timed[0].name!r} to {timed[-1].name!r} seem to be times, with a row for "
        "each series. If so, pass --times-across. If they are channels, name them with --columns"
    )


def _melted(
    cells: Cells, timed: list[Column], times: Column, context: ReadContext
) -> tuple[Cells, ReadContext]:
    options = context.options
    ids = id_columns(cells, context)
    excluded = {match_key(name) for name in options.exclude or ()}
    labels = [one for one in without(cells.columns, [*timed, *ids]) if one.key not in excluded]
    if len(labels) > 1:
        labels = [one for one in labels if not is_filler(one)]
    series = next((one for one in labels if _tell_rows_apart([*ids, one])), None)
    if ids and _tell_rows_apart(ids):
        series = None  # a panel of one channel
    elif series is None:
        raise DataError(
            f"no column among {listing(one.name for one in labels)} gives each row a name of its "
            "own. Name those that do so together with --id-column"
        )
    if unread := without(labels, [series]):
        log.info("left out %s, which only describe the rows", listing(one.name for one in unread))

    rows = np.tile(np.arange(len(cells.lines)), len(timed))
    lines = cells.lines[rows]
    columns = [one.take(rows, lines) for one in (*ids, *filter(None, [series]))]
    time = times.take(np.repeat(np.arange(len(timed)), len(cells.lines)), lines)
    cells_in_turn = pd.concat([pd.Series(one.values) for one in timed], ignore_index=True)
    given = replace(
        context.given,
        time_column=time.name,
        series_column=series.name if series else None,
        value_column="value" if series else None,
        exclude=[
            name
            for name in options.exclude or ()
            if match_key(name) not in map(match_key, cells.names)
        ],
    )
    long = Cells([*columns, time, Column("value", cells_in_turn, lines)], lines, cells.delimiter)
    return long, replace(context, given=given)


def _tell_rows_apart(columns: list[Column]) -> bool:
    return not pd.DataFrame(dict(enumerate(one.text for one in columns))).duplicated().any()
