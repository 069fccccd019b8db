"""The one table reader: any source, any layout, onto a regular grid."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from duet_core.config import MAX_CHANNELS
from duet_core.data.arrays import Floats, Integers
from duet_core.data.names import locate, loose, tidy
from duet_core.data.schema import Schema
from duet_core.errors import DataError, listing
from duet_core.tables.grid import carry_forward, place_on_grid
from duet_core.tables.layout import Layout, find_layout
from duet_core.tables.numbers import as_text, to_numbers
from duet_core.tables.options import TableOptions, checked
from duet_core.tables.sources import Cells, Source, read_cells
from duet_core.tables.table import Table
from duet_core.tables.timecolumn import read_times

log = logging.getLogger(__name__)


def read_table(
    source: Source, options: TableOptions | None = None, schema: Schema | None = None
) -> Table:
    """Read `source`. With a model's `schema`, its channels are picked out by name."""
    options = checked(options)
    if schema and schema.ignore_time:
        options = replace(options, ignore_time=True)
    cells = read_cells(source, options)
    layout = find_layout(cells.frame, options, schema)
    frame = _without_blank_rows(cells, layout)
    if frame.empty:
        raise DataError("the table has no rows of data")

    if schema is None:  # a mistyped name would leave its column in
        labels_present = (
            [] if layout.series is None else as_text(frame.iloc[:, layout.series]).unique()
        )
        locate(options.exclude or (), [str(name) for name in (*frame.columns, *labels_present)])

    values: Floats
    if layout.series is None:
        present = [str(frame.columns[index]) for index in layout.values]
        picked, channels = _choose_channels(present, options, schema)
        columns = frame.iloc[:, [layout.values[index] for index in picked]]
        values, channel = to_numbers(columns, options.decimal, cells.delimiter), None
    else:
        series, labels = _labels(frame.iloc[:, layout.series], keep_order=True)
        picked, channels = _choose_channels([str(label) for label in labels], options, schema)
        channel = pd.Index(picked).get_indexer(pd.Index(series))
        frame, channel = frame[channel >= 0], channel[channel >= 0]
        values = to_numbers(frame.iloc[:, layout.values], options.decimal, cells.delimiter)

    entity: Integers = np.zeros(len(frame), np.int64)
    ids = None
    if layout.entity is not None:
        entity, ids = _labels(frame.iloc[:, layout.entity], keep_order=False)
    expected = schema.frequency if schema else None
    axis, ticks = read_times(
        Cells(frame, cells.delimiter), layout, options, entity, channel, expected
    )

    grid = place_on_grid(values, entity, ticks, channel, len(channels), axis, options.duplicates)
    table = Table(
        *grid,
        axis=axis,
        channels=channels,
        ids=ids,
        time_column=_spelling(frame, layout.time, schema.time_column if schema else None, "time"),
        id_column=_spelling(frame, layout.entity, schema.id_column if schema else None, "id"),
        options=options,
    )
    return replace(table, values=carry_forward(table)) if options.fill else table


def _without_blank_rows(cells: Cells, layout: Layout) -> pd.DataFrame:
    frame = cells.frame
    if cells.delimiter is None:
        return frame
    blank = np.ones(len(frame), bool)
    for _, column in frame.items():
        blank[blank] = as_text(column[blank]) == ""
        if not blank.any():
            return frame
    if layout.time is None and layout.entity is None and layout.series is None:
        # Without times, a blank row between others may be a missing step: keep it as a gap.
        blank &= np.logical_and.accumulate(blank) | np.logical_and.accumulate(blank[::-1])[::-1]
    return frame[~blank]


def _labels(column: pd.Series, keep_order: bool) -> tuple[Integers, "pd.Index[Any]"]:
    """Number the distinct labels, in an order that shuffling the rows does not change."""
    text = as_text(column)
    if (empty := text == "").any():
        raise DataError(f"column {column.name!r} is empty on {column.index.name} {empty.idxmax()}")
    if pd.api.types.is_numeric_dtype(column):
        codes, labels = pd.factorize(column)
    else:
        codes, spellings = pd.factorize(text)
        merged, labels = pd.factorize(pd.Index([tidy(one) for one in spellings]))
        codes = merged[codes]
    # Series that come in blocks or in strict rotation have an order of their own, as in TFB.
    in_blocks = (np.diff(codes) >= 0).all()
    if keep_order and (in_blocks or (codes == np.arange(len(codes)) % len(labels)).all()):
        return codes, labels
    order = labels.argsort()
    return order.argsort()[codes], labels[order]


def _choose_channels(
    present: Sequence[str], options: TableOptions, schema: Schema | None
) -> tuple[list[int], tuple[str, ...]]:
    excluded = {loose(name) for name in options.exclude or ()}
    if schema and schema.named:
        if options.columns and {*map(loose, options.columns)} != {*map(loose, schema.channels)}:
            raise DataError(
                f"the model reads exactly {listing(schema.channels)}, so --columns cannot choose "
                "others. To report only some of them, use --target"
            )
        if needed := [name for name in schema.channels if loose(name) in excluded]:
            raise DataError(
                f"the model reads {listing(needed)}, so --exclude cannot leave that out. To report "
                "only some channels, use --target"
            )
        return locate(schema.channels, present, "channel"), schema.channels

    picked = list(range(len(present)))
    if options.columns:
        picked = locate(options.columns, present, "channel")
    picked = [index for index in picked if loose(present[index]) not in excluded]
    names = tuple(present[index] for index in picked)
    if not names:
        raise DataError("the table has no column of values besides its time and id")
    if len(names) > MAX_CHANNELS:
        raise DataError(f"the table has {len(names):,} channels; the limit is {MAX_CHANNELS:,}")
    if "" in names:
        raise DataError("a column of values has no name. Name it, or choose others with --columns")
    if repeated := pd.Index(names)[pd.Index(names).duplicated()].tolist():
        raise DataError(f"more than one column is named {listing(repeated)}; rename them")
    if schema:
        if len(names) != len(schema.channels):
            raise DataError(
                f"the model has {len(schema.channels)} unnamed channels and the table has "
                f"{len(names)} ({listing(names)}). Choose them, in order, with --columns"
            )
        log.warning("the model has no channel names; took %s in that order", listing(names))
    return picked, names


def _spelling(
    frame: pd.DataFrame, column: int | None, remembered: str | None, unnamed: str
) -> str | None:
    if column is None:
        return None
    name = str(frame.columns[column])
    if remembered and loose(name) in (loose(remembered), ""):
        return remembered
    return name or unnamed
