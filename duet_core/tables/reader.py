"""The one table reader: source -> cells -> rows -> a Table on a regular grid."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import pandas as pd

from duet_core.data.limits import SENTINEL_ADVICE, sentinels
from duet_core.data.names import match_key
from duet_core.data.schema import Schema
from duet_core.data.windows import carry_forward
from duet_core.errors import DataError
from duet_core.logs import log
from duet_core.table_options import TableOptions, checked
from duet_core.tables.columns.rows import Rows, read_rows
from duet_core.tables.context import ReadContext
from duet_core.tables.files.sources import Source
from duet_core.tables.future import local_clock
from duet_core.tables.grid.gaps import closed_times
from duet_core.tables.grid.placement import check_frequency, find_axis, place_on_grid
from duet_core.tables.grid.resampling import Rule, resample
from duet_core.tables.grid.table import ABSENT, DUPLICATE, EMPTY, OK, Table
from duet_core.tables.grid.timeaxis import WEEK


def read_table(
    source: Source,
    options: TableOptions | None = None,
    schema: Schema | None = None,
    known: Sequence[str] = (),
) -> Table:
    """Read a source into a table.

    With a model's `schema`, its columns are picked out by name. Without one, `known` names the
    known columns.
    """
    context = ReadContext(checked(options), schema, tuple(known))
    options = context.options
    rule = Rule.parse(options.resample) if options.resample else None
    rows, sentinel = _without_sentinels(read_rows(source, context), context)
    if rule is not None and not context.given.resample and rule.is_finer_than(rows):
        rule = None  # so that its frequency is refused, and no bins are made up
    is_regular = False
    if rule is not None and (rows.times is not None or context.given.resample):
        if sentinel and rule.how:  # no bin may lose a value by a guess
            raise DataError(f"{sentinel}. Otherwise name it with --missing")
        rows, is_regular = resample(rows, rule, options)
    rows = rows.pivoted()
    axis, ticks = find_axis(rows, context, rule)
    grid = place_on_grid(rows, axis, ticks, options)
    check_frequency(axis, context)
    table = Table(
        **grid._asdict(),
        axis=axis,
        channels=rows.channels,
        known=rows.known,
        entities=rows.entities,
        time_source=rows.time_source,
        typed=rows.typed,
        context=context,
        sentinel=sentinel,
        ignored_ends=_last_times(rows) if options.ignore_time and rows.known else None,
    )
    _match_percentages(table)
    if table.faults is None:
        return table
    if table.known or not options.fill:
        table = _without_trailing_rows(table, as_future=bool(table.known))
    if rule is not None and rule.how == "sum":
        _zero_empty_bins(table, is_regular)
    return _filled(table) if options.fill else table


def _without_sentinels(rows: Rows, context: ReadContext) -> tuple[Rows, str | None]:
    """Empty each cell that stands for a missing value, and describe the first."""
    learned = context.schema.ranges if context.schema else None
    if rows.column is None:
        found = sentinels(rows.values, learned)
    else:
        found = np.zeros(rows.values.shape, bool)
        for column, own in pd.Series(rows.column).groupby(rows.column).indices.items():
            found[own] = sentinels(rows.values[own], learned and [learned[cast(int, column)]])
    if not found.any():
        return rows, None
    row, at = np.argwhere(found)[0]
    names = [*rows.channels, *(one.name for one in rows.known)]
    name = names[at if rows.column is None else rows.column[row]]
    first = f"{name!r} has {rows.values[row, at]:.10g} on {rows.lines.name} {rows.lines[row]}"
    log.warning("%s; such cells are gaps (%s in all)", first, f"{found.sum():,}")
    return replace(rows, values=np.where(found, np.nan, rows.values)), f"{first}. {SENTINEL_ADVICE}"


def _match_percentages(table: Table) -> None:
    """Bring percentages to the units of training: a CSV shows 50%, where a workbook holds 0.5."""
    context, schema = table.context, table.context.schema
    then, now = context.remembered.percent, context.found.get("percent", ())
    if schema is None or schema.ranges is None or not (then or now):
        return
    for name, column, seen in zip(table.columns, table.cells.T, schema.ranges, strict=True):
        own = {match_key(name), match_key(schema.value_column or name)}
        had_sign, has_sign = (bool(own & set(map(match_key, one))) for one in (then, now))
        size, largest = np.nanmax(np.abs(column), initial=0), max(-seen.low, seen.high)
        if had_sign and not has_sign and 0 < size < min(seen.small, largest / 20):
            factor = 100.0
        elif has_sign and not had_sign and size > 10 * largest:
            factor = 0.01
        else:
            continue
        log.warning("multiplied %r by %g, to give its percentages as training did", name, factor)
        column *= factor


def _last_times(rows: Rows) -> pd.Series | None:
    if rows.times is None:
        return None
    valued = rows.has_value
    return pd.Series(rows.times[valued]).groupby(rows.entity[valued]).max()


def _without_trailing_rows(table: Table, as_future: bool) -> Table:
    """Rows after an entity's last value lie ahead, and are no part of its history."""
    assert table.faults is not None
    faults = table.faults[:, : len(table.channels)]
    has_value = ((faults != EMPTY) & (faults != ABSENT)).any(1)
    lengths = np.diff(table.offsets)
    count_to_here = np.arange(1, len(faults) + 1) - table.offsets[table.entity_of_row]
    ends = np.maximum.reduceat(count_to_here * has_value, table.offsets[:-1])
    ends = np.where(ends == 0, lengths, ends)  # an entity with no value at all is one long gap
    if (ends == lengths).all():
        return table
    history, ahead = table.stretch(np.zeros_like(ends), ends), table.stretch(ends, lengths)
    log.log(
        logging.INFO if as_future else logging.WARNING,
        "%s the last %s rows%s, from %s on, which hold no channel's value",
        "took as the future" if as_future else "left out",
        f"{len(ahead.cells):,}",
        table.in_entities(np.flatnonzero(ends < lengths)),
        table.axis.describe(ahead.ticks.min()),
    )
    return replace(history, ahead=ahead)


def _zero_empty_bins(table: Table, is_regular: bool) -> None:
    """No event in a bin is a sum of zero. Of regular rows, that holds only at closed times."""
    assert table.faults is not None
    faults = table.faults[:, : len(table.channels)]
    empty = faults == ABSENT
    if is_regular:
        times = local_clock(table, table.ticks, None).view(np.int64)
        phase = table.ticks % 12 if table.axis.unit == "month" else times % WEEK
        alike = pd.DataFrame(empty).groupby([table.entity_of_row, phase])
        empty &= (alike.transform("sum") > np.maximum(alike.transform("count") / 2, 1)).to_numpy()
    if empty.any():
        log.info("%s bins have no row, so their sum is 0", f"{empty.any(1).sum():,}")
        table.values[empty], faults[empty] = 0, OK


def _filled(table: Table) -> Table:
    """Fill gaps from the last earlier value of the same entity, so that no later row leaks."""
    filled = carry_forward(table.cells, table.offsets[:-1][np.diff(table.offsets) > 0])
    filled[table.faults == DUPLICATE] = np.nan
    counts = (np.isnan(table.cells) & ~np.isnan(filled)).sum(0)
    if counts.any():
        closed = closed_times(table)
        log.warning(
            "filled %s cells with the last earlier value (most in %r: %s)%s",
            *(f"{counts.sum():,}", table.columns[counts.argmax()], f"{counts.max():,}"),
            f". {closed}, and those were made up too; --ignore-time skips them" if closed else "",
        )
    return replace(table, cells=filled)
