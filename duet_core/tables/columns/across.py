"""Tables whose times run across, with a row for each series and a column for each time."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from duet_core.data.names import match_key
from duet_core.errors import DataError
from duet_core.logs import log
from duet_core.messages import listing, option
from duet_core.tables.columns.layout import id_columns, is_filler
from duet_core.tables.context import ReadContext
from duet_core.tables.values.cells import Cells, Column, without
from duet_core.tables.values.date_text import holds_dates, is_typed_time, looks_like_date
from duet_core.tables.values.dates import FORMATS_OF_NUMBERS, to_timestamps
from duet_core.tables.values.numbers import holds_words
from duet_core.tables.values.time_names import TIME_NAMES

# The groups are the prefix and the number of a name such as d_1, Week 12 or 2019 [YR2019].
_NUMBERED_NAME = re.compile(r"^(\D*?)[ _]?(\d+)(?: \[\w+\])?$")
_PREFIXES_OF_TIME = frozenset(
    {"", "d", "day", "t", "w", "wk", "week", "m", "month", "step", "period", "time", "year"}
)

# Fewer columns than this show no pattern in their names.
_FEWEST_TIMES = 4

# Where the rows' names are excluded, it takes a year of months to doubt that these are channels.
_FEWEST_TIMES_WITHOUT_NAMES = 12


def melt_if_across(cells: Cells, context: ReadContext) -> tuple[Cells, ReadContext]:
    """Turn a table whose times run across into a long one, with the options that read it.

    Any other table comes back as it is. Raises `DataError` if the times seem to run across, and
    neither an option nor the model says so.
    """
    if context.given.times_across:
        timed, times = _timed_columns(cells, context)
        if len(timed) < 2 or len(timed) == len(cells.columns):
            raise DataError(
                f"{option('times_across', True)} needs a column of names, and columns named by "
                f"dates or by numbers such as d_1; found {listing(cells.names)}"
            )
        return _melted(cells, timed, times, context)

    is_turned_off = context.given.times_across is False
    if is_turned_off or len(cells.columns) <= _FEWEST_TIMES or _plainly_runs_down(cells, context):
        return cells, context
    timed, times = _timed_columns(cells, context)
    others = without(cells.columns, timed)
    has_time_column = any(column.key in TIME_NAMES or holds_dates(column) for column in others)
    if len(timed) < _FEWEST_TIMES or not others or has_time_column:
        return cells, context
    if context.remembered.times_across:
        return _melted(cells, timed, times, context)
    if _seem_to_be_times(timed, others, context):
        raise DataError(
            f"the columns {timed[0].name!r} to {timed[-1].name!r} seem to be times, with a row "
            f"for each series. If so, pass {option('times_across', True)}. If they are channels, "
            f"name them with {option('columns')}"
        )
    return cells, context


def _plainly_runs_down(cells: Cells, context: ReadContext) -> bool:
    """Tell whether the table has what the model reads, or starts with a column of timestamps."""
    schema = context.schema
    if schema is None or not schema.named:
        return is_typed_time(cells.columns[0])
    keys = {column.key for column in cells.columns}
    return bool(schema.series_column) or keys.issuperset(map(match_key, schema.channels))


def _timed_columns(cells: Cells, context: ReadContext) -> tuple[list[Column], Column]:
    """Return the columns whose names are times, and one column that holds those times."""
    names = pd.Series(cells.names, dtype="string[pyarrow]")
    is_time = np.array([looks_like_date(name) for name in cells.names])
    form = context.given.time_format or context.remembered.time_format
    is_expected = context.given.times_across or context.remembered.times_across
    if is_expected and form and form not in FORMATS_OF_NUMBERS:
        is_time |= to_timestamps(Column("", names, names.index), context, form).notna()
    if is_time.sum() > 1:
        times = Column("date", names[is_time], names.index[is_time])
    else:
        parts = names.str.extract(_NUMBERED_NAME.pattern)
        prefixes = parts[0].dropna()
        commonest_prefix = prefixes.mode()[0] if len(prefixes) else ""
        is_time = (parts[0] == commonest_prefix).fillna(False).to_numpy(bool)
        times = Column("step", parts[1][is_time], names.index[is_time])
    return [cells.columns[place] for place in np.flatnonzero(is_time)], times


def _seem_to_be_times(timed: list[Column], others: list[Column], context: ReadContext) -> bool:
    options = context.options
    if options.columns or options.time_column:
        return False
    if looks_like_date(timed[0].name):
        return True
    # Numbered sensors have such names too, but then no column gives each row a name of its own.
    naming = [column for column in others if holds_words(column, options) and column.text.is_unique]
    if not naming:
        return False
    if _not_excluded(naming, context):
        return True
    prefix = _NUMBERED_NAME.sub(r"\1", timed[0].name).lower()
    return prefix in _PREFIXES_OF_TIME and len(timed) >= _FEWEST_TIMES_WITHOUT_NAMES


def _not_excluded(columns: list[Column], context: ReadContext) -> list[Column]:
    excluded = set(map(match_key, context.options.exclude or ()))
    return [column for column in columns if column.key not in excluded]


def _melted(
    cells: Cells, timed: list[Column], times: Column, context: ReadContext
) -> tuple[Cells, ReadContext]:
    ids = id_columns(cells, context)
    series = _series_column(without(cells.columns, [*timed, *ids]), ids, context)
    labels = ids if series is None else [*ids, series]

    # The long table has all the rows at the first time, then all at the second, and so on.
    row_count = len(cells.lines)
    source_rows = np.tile(np.arange(row_count), len(timed))
    lines = cells.lines[source_rows]
    columns = [label.take(source_rows, lines) for label in labels]
    columns.append(times.take(np.repeat(np.arange(len(timed)), row_count), lines))
    values = pd.concat([pd.Series(column.values) for column in timed], ignore_index=True)
    columns.append(Column("value", values, lines))

    # The excluded columns are gone. Any other excluded name is that of a series.
    excluded_series = [name for name in context.options.exclude or () if cells.get(name) is None]
    options = replace(
        context.given,
        time_column=times.name,
        series_column=series.name if series else None,
        value_column="value" if series else None,
        exclude=excluded_series,
    )
    return Cells(columns, lines, cells.delimiter), replace(context, given=options)


def _series_column(others: list[Column], ids: list[Column], context: ReadContext) -> Column | None:
    """Return the column that names each row's channel, or None for a panel of one channel."""
    candidates = _not_excluded(others, context)
    if len(candidates) > 1:
        candidates = [column for column in candidates if not is_filler(column)]
    series = None
    if not ids or not _tell_rows_apart(ids):
        series = next((column for column in candidates if _tell_rows_apart([*ids, column])), None)
        if series is None:
            raise DataError(
                f"no column among {listing(column.name for column in candidates)} gives each row "
                f"a name of its own. Name those that do so together with {option('id_column')}"
            )
    if unread := [column.name for column in without(candidates, [series])]:
        log.info("left out %s, which only describe the rows", listing(unread))
    return series


def _tell_rows_apart(columns: list[Column]) -> bool:
    keys = pd.DataFrame({place: column.text for place, column in enumerate(columns)})
    return not keys.duplicated().any()
