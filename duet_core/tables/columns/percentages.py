"""Percentages that have their sign in this table and lacked it in training, or the reverse.

A cell of 40% is read as 40. Without its sign, it is 40 in a CSV file, but 0.4 in a workbook.
"""

import numpy as np

from duet_core.data.names import match_key
from duet_core.errors import DataError
from duet_core.logs import log
from duet_core.messages import option
from duet_core.tables.columns.rows import Rows
from duet_core.tables.context import ReadContext

_POINTS_PER_WHOLE = 100

# The two readings differ a hundredfold, so at this ratio they are equally far from the other table.
_RATIO_BETWEEN_READINGS = 10


def match_percentages(rows: Rows, value_column: str | None, context: ReadContext) -> None:
    """Bring percentages to the model's units, in place, as the `percent_as` option says.

    `value_column` names a long table's values. Raises `DataError` if the numbers without a sign
    may be fractions, and the option is not given.
    """
    schema = context.schema
    signed_then = set(map(match_key, context.remembered.percent))
    signed_now = set(map(match_key, context.found.percent or ()))
    if schema is None or not (signed_then or signed_now):
        return
    names = [*schema.channels, *(feature.name for feature in schema.known)]
    ranges = dict(zip(names, schema.ranges or (), strict=False))
    # Every channel of a long table has the sign of its column of values, which has another name.
    if signed_then.difference(map(match_key, names)):
        signed_then.update(map(match_key, schema.channels))
    if value_column and match_key(value_column) in signed_now:
        signed_now.update(map(match_key, rows.channels))
    for place, name in enumerate(rows.column_names):
        had_sign = match_key(name) in signed_then
        has_sign = match_key(name) in signed_now
        if had_sign == has_sign:
            continue
        cells = rows.cells_of(place)
        if context.options.percent_as == "fractions":
            rows.values[cells] *= _POINTS_PER_WHOLE if had_sign else 1 / _POINTS_PER_WHOLE
            log.info("converted the percentages of %r to the units of training", name)
        elif context.options.percent_as is None and name in ranges:
            size_now = float(np.nanmax(np.abs(rows.values[cells]), initial=0))
            size_then = max(-ranges[name].low, ranges[name].high)
            _check_not_fractions(name, had_sign, size_then, size_now)
    # The values are in the model's units now, so a model that learns from them remembers those.
    context.found.percent = None


def _check_not_fractions(name: str, had_sign: bool, size_then: float, size_now: float) -> None:
    """Refuse unless the numbers without a sign are too large to be fractions.

    Each size is the largest magnitude in the column.
    """
    if size_now == 0:
        # Zeros are the same under both readings.
        return
    plain_size = size_now if had_sign else size_then
    signed_size = size_then if had_sign else size_now
    if plain_size > 1 and plain_size > signed_size / _RATIO_BETWEEN_READINGS:
        return
    if had_sign:
        problem = f"had percent signs in training, and here it has numbers up to {size_now:.3g}"
    else:
        problem = f"has percent signs here, and in training it had numbers up to {size_then:.3g}"
    raise DataError(
        f"{name!r} {problem} without one. If 40% is written there as 0.4, pass "
        f"{option('percent_as', 'fractions')}; if as 40, pass {option('percent_as', 'points')}"
    )
