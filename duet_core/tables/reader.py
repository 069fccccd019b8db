"""The one table reader. It turns a source into cells, those into rows, and those into a `Table`."""

from collections.abc import Sequence

import pandas as pd

from duet_core.data.schema import Schema
from duet_core.errors import ConfigError
from duet_core.messages import option
from duet_core.table_options import TableOptions, merge_options
from duet_core.tables.columns.meaning import read_rows
from duet_core.tables.columns.rows import Rows
from duet_core.tables.columns.sentinels import without_sentinels
from duet_core.tables.context import ReadContext
from duet_core.tables.files.sources import Source
from duet_core.tables.grid.ends import with_settled_ends
from duet_core.tables.grid.filling import with_gaps_handled
from duet_core.tables.grid.frequency import check_frequency, find_axis
from duet_core.tables.grid.placement import place_on_grid
from duet_core.tables.grid.resampling import gather, snap
from duet_core.tables.grid.rule import Rule
from duet_core.tables.grid.table import Table


def read_table(
    source: Source,
    options: TableOptions | None = None,
    schema: Schema | None = None,
    known: Sequence[str] = (),
    *,
    raw_windows: bool = False,
) -> Table:
    """Read a file or a frame, and lay its rows on a regular time grid.

    With a model's `schema`, the model's columns are picked out by name. Without one, `known` names
    the known columns. `raw_windows` says that the model takes NaN for an absent cell, so that no
    value is made up for it.

    Raises `DataError` if the table cannot be read, or could be read in two ways. A gap is no error
    here, but only in a window that touches it.
    """
    context = ReadContext(merge_options(options, {}), schema, tuple(known), raw_windows)
    rule = _parse_rule(context)
    rows, sentinel = without_sentinels(read_rows(source, context), context)
    _check_options_apply(rows, context)
    if rule is not None and not _applies(rule, rows, context):
        rule = None

    bins = None
    if rule is not None and rule.gathers:
        rows, bins = gather(rows, rule, context, sentinel)
    elif rule is not None:
        rows = snap(rows, rule)

    rows = rows.pivoted()
    axis, ticks = find_axis(rows, context, rule)
    table = place_on_grid(rows, axis, ticks, context, sentinel)
    check_frequency(axis, context)
    table = with_settled_ends(table, bins)
    return with_gaps_handled(table, bins)


def _parse_rule(context: ReadContext) -> Rule | None:
    """Return the rule of `resample`, and refuse a `rows_are` that it would have to ignore."""
    text = context.options.resample
    rule = None if text is None else Rule.parse(text)
    rows_are = context.given.rows_are
    if rows_are and not (rule and rule.gathers):
        raise ConfigError(
            f"{option('rows_are')} says how rows are gathered into bins, so it needs a rule such "
            f"as {option('resample', 'D:sum')}"
        )
    if rows_are == "readings" and context.counts_rows:
        raise ConfigError(f"rows that are counted are events; leave out {option('rows_are')}")
    return rule


def _check_options_apply(rows: Rows, context: ReadContext) -> None:
    """Refuse a given option that this kind of table would have to ignore."""
    given = context.given
    if rows.typed:
        # The future's known values may come as text, and are read with the same two options.
        of_text = () if rows.known else ("delimiter", "encoding")
        for name in ("sheet", "header_row", *of_text):
            if getattr(given, name) is not None:
                raise ConfigError(
                    f"{option(name)} is for reading text or a workbook, and this table is a frame "
                    "or a Parquet file; leave it out"
                )
    has_dates = isinstance(rows.times, pd.DatetimeIndex)
    if given.timezone and not (has_dates or context.options.ignore_time):
        raise ConfigError(f"{option('timezone')} needs dates, and this table has none")


def _applies(rule: Rule, rows: Rows, context: ReadContext) -> bool:
    """Tell whether to resample. A remembered rule leaves alone a table that it does not suit."""
    if context.given.resample:
        return True
    # A coarser table is then refused for its frequency, and no bins are made up.
    return rows.times is not None and not rule.is_finer_than(rows)
