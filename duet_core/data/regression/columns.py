"""The columns that a regression may have, each of which is made from one known value."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from duet_core.data.arrays import Floats
from duet_core.data.known import Feature
from duet_core.data.limits import MARGIN, rounded_outward
from duet_core.data.regression.rows import FAR, Rows, group_means

# A number has so many columns: itself, and two bends.
COLUMNS_OF_A_NUMBER = 3
# A number may bend at this many standard deviations above its mean, and as many below.
_BEND = 0.5
# A bend needs two values on each side, or it only repeats the number. This count allows for both.
_FEWEST_VALUES_TO_BEND = 5
# A column stays if its coefficient lies this many standard errors from zero. A number that the
# user named needs little evidence. A bend or a category is one of many, so it needs more.
_EVIDENCE_FOR_A_NUMBER = 1.0
_EVIDENCE_FOR_A_CATEGORY = 2.5
_EVIDENCE_FOR_THE_CALENDAR = 4.0
# A number lingers over these shares of a season, as the day's heat does in a building's walls.
_LINGERING_SHARES = (1 / 12, 1 / 6, 1 / 3, 2 / 3)


class Column(NamedTuple):
    """One candidate column, with the bounds that `StoredRegression` describes."""

    feature: int
    low: float
    high: float
    evidence_needed: float
    is_flag: bool = False  # It has two values, and so may tell two types of day apart.
    lags: tuple[int, ...] = ()  # It reads the mean of its number now and so many rows ago.

    @property
    def is_graded(self) -> bool:
        """Whether it reads a number with more than two values."""
        return self.low != self.high and not self.is_flag

    def of(self, rows: Rows) -> Floats:
        """Return the column's value in each row."""
        values = rows.known[:, self.feature]
        if self.low == self.high:
            return np.asarray(values == self.low, float)
        return np.clip(_lingering(values, rows, self.lags), self.low, self.high)


def _lingering(values: Floats, rows: Rows, lags: Sequence[int]) -> Floats:
    """Average each value with those at these lags that its entity has."""
    total = values.copy()
    count = np.ones(len(values))
    for lag in lags:
        is_there = np.isfinite(values[:-lag]) & (rows.entity[:-lag] == rows.entity[lag:])
        total[lag:] += np.where(is_there, values[:-lag], 0)
        count[lag:] += is_there
    return total / count


def design_of(rows: Rows, columns: Sequence[Column]) -> Floats:
    """Return the columns' values, `[columns, rows]`."""
    return np.nan_to_num(np.stack([column.of(rows) for column in columns]))


def candidates(rows: Rows, features: Sequence[Feature], all_known: Floats) -> list[Column]:
    """List each number with its bends, and each category, wherever the rows vary in them.

    `all_known` is raw, and has the rows outside the sample too. A number's bounds come from it,
    or the number would have no effect beyond the sample's range.
    """
    columns = []
    for index, feature in enumerate(features):
        values = rows.known[:, index]
        seen = np.unique(values[np.isfinite(values)])
        if len(seen) < 2:
            continue
        if feature.categories:
            columns += _of_category(index, feature, seen, _usual_category(values, rows.values))
        else:
            columns += _of_number(index, seen, *_bounds(all_known[:, index], feature))
    return [column for column in columns if _varies_within_a_group(column, rows)]


def _varies_within_a_group(column: Column, rows: Rows) -> bool:
    """Tell whether a column says more than the phase does, as the hour of the day does not."""
    has_known = np.isfinite(rows.known[:, column.feature])
    values = np.nan_to_num(column.of(rows))
    usual = group_means(values, has_known, rows.group)
    return not np.allclose(values[has_known], usual[has_known])


def lingering_twins(columns: Sequence[Column], season: int) -> list[Column]:
    """Return a column that lingers for each of these that reads a number with many values."""
    # In a short season the lags are one, two, three and four rows.
    lags = tuple(
        max(round(share * season), least) for least, share in enumerate(_LINGERING_SHARES, 1)
    )
    return [
        column._replace(lags=lags, evidence_needed=_EVIDENCE_FOR_A_CATEGORY)
        for column in columns
        if column.is_graded
    ]


def _of_category(index: int, feature: Feature, seen: Floats, usual: float) -> list[Column]:
    # The head follows the week by itself, so a weekday is no type of day.
    is_plain_calendar = feature.kind == "calendar" and "holiday" not in feature.name
    needed = _EVIDENCE_FOR_THE_CALENDAR if is_plain_calendar else _EVIDENCE_FOR_A_CATEGORY
    return [
        Column(index, place, place, needed, is_flag=not is_plain_calendar)
        for place in seen
        if place != usual
    ]


def _of_number(index: int, seen: Floats, low: float, high: float) -> list[Column]:
    columns = [Column(index, low, high, _EVIDENCE_FOR_A_NUMBER, is_flag=len(seen) == 2)]
    if len(seen) < _FEWEST_VALUES_TO_BEND:
        return columns
    if seen[1] < _BEND < seen[-2]:
        columns.append(Column(index, _BEND, high, _EVIDENCE_FOR_A_CATEGORY))
    if seen[1] < -_BEND < seen[-2]:
        columns.append(Column(index, low, -_BEND, _EVIDENCE_FOR_A_CATEGORY))
    return columns


def _bounds(raw: Floats, feature: Feature) -> tuple[float, float]:
    """Return a number's scaled bounds, which lie a margin beyond its raw values."""
    finite = raw[np.isfinite(raw)]
    # An exported file holds these bounds, so they are rounded and show no cell.
    raw_ends = rounded_outward(float(finite.min()), float(finite.max()))
    least, most = (np.array(raw_ends) - feature.mean) / feature.std
    margin = MARGIN * (most - least)
    return least - margin, most + margin


def _usual_category(categories: Floats, values: Floats) -> float:
    """Return the category that the others are measured from, which is that of the middle row.

    The rows are ranked by their category's mean value. So the others have small effects, unless
    they really differ from most.
    """
    is_known = np.isfinite(categories)
    places = categories[is_known].astype(np.int64)
    sizes = np.minimum(np.abs(np.nan_to_num(values[is_known], nan=1)), FAR).mean(1)
    ranked = np.lexsort([places, group_means(sizes, np.ones(len(places)), places)])
    return float(places[ranked[len(ranked) // 2]])
