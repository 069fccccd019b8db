"""Warning of values that lie far from the rest of their channel, such as -9999."""

import logging

import numpy as np

from duet_core.data.arrays import Floats
from duet_core.data.splits import Split
from duet_core.tables import Table

log = logging.getLogger(__name__)

_FEWEST_DISTINCT = 8  # flags and small counts have no bulk to lie far from
# How many widths of the bulk away a value must be, if it stands once and if it repeats.
_FAR, _FAR_IF_REPEATED = 20, 2
_MOST_NOTES = 5


def note_far_values(table: Table, split: Split) -> None:
    """Warn of any value in the training or validation part that may be a sentinel."""
    rows = np.flatnonzero(table.rows_in(split, "train") | table.rows_in(split, "validation"))
    found, cells = [], table.measured[rows]
    categories = {feature.name for feature in table.known if feature.kind == "category"}
    for index, name in enumerate(table.columns):
        if name in categories:
            continue
        column = cells[:, index]
        if (value := _far_value(column)) is not None:
            found.append((name, value, rows[column == value]))
    for name, value, where in found[:_MOST_NOTES]:
        log.warning(
            "%s %r has %.10g at %s%s, far from its other values. If that stands for a missing "
            "value, pass --missing %.10g",
            "channel" if name in table.channels else "known column",
            *(name, value, table.place(where[0])),
            f" and {len(where) - 1:,} more times" if len(where) > 1 else "",
            value,
        )
    if rest := found[_MOST_NOTES:]:
        log.warning("%d more columns have such a value", len(rest))


def _far_value(column: Floats) -> float | None:
    distinct, counts = np.unique(column[~np.isnan(column)], return_counts=True)
    if len(distinct) < _FEWEST_DISTINCT:
        return None
    # Of the distinct values, so that a sentinel stays outside however often it repeats.
    trimmed = max(len(distinct) // 20, 1)
    low, high = distinct[trimmed], distinct[-1 - trimmed]
    for end, neighbour, edge in ((0, 1, low), (-1, -2, high)):
        value, gap = distinct[end], abs(distinct[end] - distinct[neighbour])
        alone_below_zero = end == 0 and value <= -1 and distinct[neighbour] >= 0
        stands_apart = gap > _FAR_IF_REPEATED * (high - low) or (alone_below_zero and gap > 50)
        # Zero is what a closed shop sells, however far that is from its usual day.
        if value != 0 and counts[end] > 1 and stands_apart:
            return float(value)
        if value != 0 and abs(value - edge) > _FAR * (high - low):
            return float(value)
    return None
