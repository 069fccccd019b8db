"""Deciding which columns hold the time, the ids and the values."""

import csv
import re
from dataclasses import dataclass

import numpy as np

from duet_core.data.names import locate, match_key
from duet_core.logs import log
from duet_core.table_options import USUAL_IDS
from duet_core.tables.columns.time_parts import TimeColumns
from duet_core.tables.columns.time_search import (
    find_time_by_values,
    find_time_column,
    with_its_parts,
)
from duet_core.tables.context import ReadContext
from duet_core.tables.values.cells import Cells, Column, without

# These name the series and the values of a long table, in the TFB benchmark and at Nixtla.
_USUAL_LONG_FORMS = (("cols", "data"), ("unique id", "y"))

# pandas and Arrow give such names to an index that they save, or to a column without one.
_NAME_OF_NO_COLUMN = re.compile(r"|unnamed: \d+(\.\d+)?|index|index level 0")


@dataclass(frozen=True)
class Layout:
    """The role of each column. Only a long table has `series` and `value`."""

    time: TimeColumns | None
    ids: list[Column]  # These name a panel's entities.
    series: Column | None  # This names the channel that each row's value belongs to.
    value: Column | None
    rest: list[Column]  # These may be channels, known columns, or of no use.

    @property
    def labels(self) -> list[Column]:
        """The columns that together tell the table's series apart."""
        return self.ids if self.series is None else [*self.ids, self.series]


def find_layout(cells: Cells, context: ReadContext) -> Layout:
    """Work out each column's role, from the options, the model's memory and the cells."""
    options = context.options
    schema = context.schema
    ids = id_columns(cells, context)
    series, value = _long_form(cells, context, ids)
    labels = ids if series is None else [*ids, series]
    free = without(cells.columns, [*labels, value])

    channels = schema.channels if schema and schema.named else options.columns or ()
    wanted = {match_key(name) for name in (*channels, *context.known)}
    spoken_for = wanted.union(map(match_key, options.exclude or ()))
    candidates = [column for column in free if column.key not in spoken_for]
    if options.time_column is None:
        main = find_time_column(candidates, context)
    else:
        main = cells.named(options.time_column)
    has_values_to_spare = len(free) > 1 or value is not None
    if main is None and candidates and has_values_to_spare:
        main = find_time_by_values(candidates, free[0], labels)

    time = None
    if main is not None:
        time = with_its_parts(main, candidates, labels)
        free = without(free, time.all)
    rest = [column for column in free if column.key in wanted or not is_filler(column)]
    return Layout(time, ids, series, value, rest)


def id_columns(cells: Cells, context: ReadContext) -> list[Column]:
    """Return the id columns that were named, or else those that the model remembers."""
    given = context.options.id_column
    if given is USUAL_IDS:
        return [column for column in cells.columns if column.key in USUAL_IDS]
    if isinstance(given, str):
        # Commas separate several names, unless one column has that very name.
        is_one_name = cells.get(given) is not None
        given = [given] if is_one_name else next(csv.reader([given], skipinitialspace=True))
    if given:
        return [cells.columns[place] for place in locate(given, cells.names)]
    remembered = context.schema.id_columns if context.schema else ()
    return [column for name in remembered if (column := cells.get(name))]


def _long_form(
    cells: Cells, context: ReadContext, ids: list[Column]
) -> tuple[Column, Column] | tuple[None, None]:
    """Return the columns of a long table's series and values, or None twice for a wide table."""
    options = context.options
    schema = context.schema
    if options.series_column is not None and options.value_column is not None:
        return cells.named(options.series_column), cells.named(options.value_column)
    remembered = [(schema.series_column, schema.value_column)] if schema else []
    for series_name, value_name in [*remembered, *_USUAL_LONG_FORMS]:
        series = cells.get(series_name) if series_name else None
        if series and (value := cells.get(value_name)):
            # Where the series are a panel's entities, the values are its one channel.
            return (None, None) if series in ids else (series, value)
    return None, None


def is_filler(column: Column) -> bool:
    """Tell whether a column is a saved index, or an empty one from a trailing delimiter."""
    if not _NAME_OF_NO_COLUMN.fullmatch(column.key):
        return False
    filled = column.text[column.text != ""]
    if filled.empty:
        return True
    if not filled.str.fullmatch(r"\d+").all():
        return False
    # "Index" can also be a price index, so a column of that name must count rows as well.
    if column.key == "index" and (np.abs(np.diff(filled.astype(float))) != 1).any():
        return False
    log.info("left out the saved row index (column %r)", column.name)
    return True
