"""Sentinels: the codes, such as -9999, that loggers and archives write for no reading."""

from dataclasses import replace

import numpy as np

from duet_core.data.arrays import Booleans, Floats, Integers
from duet_core.data.limits import is_code, sentinels
from duet_core.data.schema import Range
from duet_core.errors import DataError
from duet_core.logs import log
from duet_core.messages import option
from duet_core.tables.columns.rows import Rows
from duet_core.tables.context import ReadContext
from duet_core.tables.values.cells import first_marked
from duet_core.tables.values.numbers import equals_as_stored, numbers_among

# Past this, a float's digits as an integer are not those that were written.
_LARGEST_EXACT_INTEGER = 2**53


def without_sentinels(rows: Rows, context: ReadContext) -> tuple[Rows, str | None]:
    """Empty each cell that stands for a missing value, and describe the first for later messages.

    A sentinel is a usual code that lies far outside its column's other values. Raises `DataError`
    for a series that has no other values to judge it by, since its code may be a fixed amount.
    """
    suspects = _columns_that_end_in_a_code(rows)
    if not len(suspects):
        return rows, None
    ranges = context.schema.ranges if context.schema else None
    real_values = numbers_among(context.options.real_texts, context.options.decimal or ".")
    is_sentinel = np.zeros(rows.values.shape, bool)
    for column in suspects.tolist():
        row_index, place = rows.cells_of(column)
        values = rows.values[row_index, place]
        learned = ranges[column] if ranges else None
        # A value beyond float32 is a gap already, and gets a message of its own.
        holds_code = is_code(values) & (np.abs(values) <= np.finfo(np.float32).max)
        for number in real_values:
            holds_code &= ~equals_as_stored(values, number)
        is_far = sentinels(values[:, None], [learned] if learned else None)[:, 0] & holds_code
        is_in_doubt = _in_doubt(values, rows.entity[row_index], holds_code, is_far, learned)
        if is_in_doubt.any():
            row = np.arange(len(rows.entity))[row_index][first_marked(is_in_doubt)]
            raise _doubt(rows, row, column, context)
        is_sentinel[row_index, place] = is_far
    if not is_sentinel.any():
        return rows, None

    row, place = np.argwhere(is_sentinel)[0].tolist()
    name = rows.column_names[place if rows.column is None else rows.column[row]]
    code = _as_typed(rows.values[row, place])
    first = f"{name!r} has {code} on {rows.lines.name} {rows.lines[row]}"
    advice = f"if it is real, pass {option('real', code)}"
    log.warning("%s; such cells are gaps (%s in all); %s", first, f"{is_sentinel.sum():,}", advice)
    emptied = replace(rows, values=np.where(is_sentinel, np.nan, rows.values))
    return emptied, f"{first}. It seems to stand for a missing value; {advice}"


def _columns_that_end_in_a_code(rows: Rows) -> Integers:
    """Return the columns whose lowest or highest value is a code. No other can hold a sentinel."""
    if rows.column is None:
        extremes = np.array([np.fmin.reduce(rows.values), np.fmax.reduce(rows.values)])
    else:
        extremes = np.full((2, rows.width), np.nan)
        np.fmin.at(extremes[0], rows.column, rows.values[:, 0])
        np.fmax.at(extremes[1], rows.column, rows.values[:, 0])
    return np.flatnonzero(is_code(extremes).any(axis=0))


def _in_doubt(
    values: Floats, entity: Integers, holds_code: Booleans, is_far: Booleans, learned: Range | None
) -> Booleans:
    """Mark the codes in one column that may as well be real. All arrays are `[cells]`."""
    is_reading = ~holds_code & np.isfinite(values)
    low = np.min(values, where=is_reading, initial=learned.low if learned else np.inf)
    high = np.max(values, where=is_reading, initial=learned.high if learned else -np.inf)
    # A model's range comes from float32, so the codes are compared as such.
    with np.errstate(over="ignore"):
        rounded = values.astype(np.float32)
        is_outside = holds_code & ((rounded < np.float32(low)) | (rounded > np.float32(high)))
    entity_count = entity.max() + 1
    readings = np.bincount(entity[is_reading], minlength=entity_count)
    nonzero_readings = np.bincount(entity[is_reading & (values != 0)], minlength=entity_count)
    stands_alone = is_outside & (readings == 0)[entity]
    # An item with a fixed price takes in that amount or nothing.
    stands_beside_zeros = is_far & (values > 0) & (nonzero_readings == 0)[entity]
    return np.asarray(stands_alone | stands_beside_zeros)


def _doubt(rows: Rows, row: int, column: int, context: ReadContext) -> DataError:
    """Return the error for a code that may be real, with a way on for each answer."""
    name = rows.column_names[column]
    value = rows.values[row, column if rows.column is None else 0]
    code = _as_typed(value)
    where = "" if rows.entities is None else f" in {rows.entities.names[rows.entity[row]]!r}"
    if_missing = option("missing", code)
    column_values = rows.values[rows.cells_of(column)]
    is_whole_column = (np.isnan(column_values) | (column_values == value)).all()
    is_channel = column < len(rows.channels)
    can_be_left_out = context.schema is None and is_channel and len(rows.channels) > 1
    if is_whole_column and can_be_left_out:
        if_missing = option("exclude", [*(context.options.exclude or ()), name])
    elif not is_whole_column and not context.options.skip_invalid:
        if_missing += f" and {option('skip_invalid', True)}"
    return DataError(
        f"{name!r}{where} has {code} on {rows.lines.name} {rows.lines[row]}, and no other reading "
        f"to judge it by. That is a usual code for a missing value. If it is one here, pass "
        f"{if_missing}; if it is real, pass {option('real', code)}"
    )


def _as_typed(code: float) -> int | float:
    """Return a code as a user would type it, also where its source stored it as float32."""
    if float(code).is_integer() and abs(code) <= _LARGEST_EXACT_INTEGER:
        return int(code)
    return float(str(np.float32(code))) if np.float32(code) == code else float(code)
