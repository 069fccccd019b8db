"""The regression of each channel on the known values, over a table's whole history.

A model stores its result, and each window's own regression shrinks towards it. It also decides
which columns that regression has: those with a clear effect, if they help on later rows.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from duet_core.data.arrays import Floats, Integers
from duet_core.data.known import Feature
from duet_core.data.limits import MARGIN
from duet_core.head_config import RegressionConfig

# A window's regression has at most so many columns, since its cost grows with their square. Past
# this bound the weakest are left out, and only training can learn them.
MAX_COLUMNS = 24

# The fit reads about so many of the newest rows, from a sample of the entities if there are more.
_MOST_ROWS = 40_000
_MOST_ROWS_OF_AN_ENTITY = 20_000
# With many candidate columns or channels it reads fewer rows, to hold this many values.
_MOST_VALUES = 4_000_000
# A number may bend at this many standard deviations above its mean, and as many below.
_BEND = 0.5
# A column stays if its coefficient lies this many standard errors from zero. A number that the
# user named needs little evidence. A bend or a category is one of many, so it needs more.
_EVIDENCE_FOR_A_NUMBER = 1.0
_EVIDENCE_FOR_A_CATEGORY = 2.5
_EVIDENCE_FOR_THE_CALENDAR = 4.0
# The ridge adds this share of each column's information. It only keeps like columns apart.
_RIDGE = 0.01
# Each pass counts a row the less, the further it lay from the last pass's fit.
_PASSES = 4
_USUAL_ERRORS = 2.0
# The newest rows, this share of each entity's, test whether the older rows' effects hold.
_TESTED = 0.25
# The known values are dropped if they raise the error of those rows by more than this factor.
_MOST_HARM = 1.02
# A reading counts in its stretch's level as at most this many times the geometric mean.
_FAR_READING = 8.0
_TINY = 1e-12


class StoredRegression(NamedTuple):
    """The columns of a model's regression, and their coefficients on the whole history."""

    selector: Floats  # [features, columns]: a 1 marks the known value that each column reads
    low: Floats  # [columns]: a column is its scaled known value, clamped between these bounds
    high: Floats  # [columns]: where both are equal, the column is 1 at that category, and else 0
    stored: Floats  # [channels, columns], as shares of a window's mean absolute value

    @property
    def columns(self) -> int:
        return len(self.low)


class _Column(NamedTuple):
    feature: int
    low: float
    high: float
    evidence_needed: float

    def of(self, known: Floats) -> Floats:
        values = known[:, self.feature]
        if self.low == self.high:
            return np.asarray(values == self.low, float)
        return np.clip(values, self.low, self.high)


class _Rows(NamedTuple):
    """Rows of several entities, cut into stretches as long as a window."""

    values: Floats  # [rows, channels], in shares of their stretch's level; NaN where absent
    known: Floats  # [rows, features]
    group: Integers  # [rows]: the rows of one phase in one stretch share a number
    is_tested: Floats  # [rows]: 1 in the newest rows of each entity, and else 0


def fit_regression(
    values: Floats,
    known: Floats,
    offsets: Integers,
    features: Sequence[Feature],
    *,
    season: int,
    lookback: int,
) -> StoredRegression:
    """Choose the columns, and fit them.

    `values` is raw `[rows, channels]` with NaN where absent, and `known` is raw `[rows, features]`.
    Entity `i` has the consecutive rows from `offsets[i]` to `offsets[i + 1]`.
    """
    width = values.shape[1] + sum(len(feature.categories) or 3 for feature in features)
    rows = _sampled(
        values, known, offsets, season, lookback, min(_MOST_ROWS, _MOST_VALUES // width)
    )
    mean = np.array([feature.mean for feature in features])
    std = np.array([feature.std for feature in features])
    rows = rows._replace(known=(rows.known - mean) / std)

    columns = _candidates(rows.known, features)
    if columns:
        _, evidence = _fit_channels(rows, columns)
        strength = evidence.max(0) / [column.evidence_needed for column in columns]
        strongest = np.argsort(-strength, kind="stable")[:MAX_COLUMNS]
        columns = [columns[index] for index in sorted(strongest) if strength[index] >= 1]
    if columns and _harms_later_rows(rows, columns):
        columns = []

    selector = np.zeros((len(features), len(columns)))
    selector[[column.feature for column in columns], range(len(columns))] = 1
    stored = np.zeros((values.shape[1], 0))
    if columns:
        coefficients, evidence = _fit_channels(rows, columns)
        # A column may be there for another channel's sake, so weak effects shrink to zero.
        stored = coefficients * np.clip(1 - 1 / (evidence**2 + _TINY), 0, 1)
    low = np.array([column.low for column in columns])
    high = np.array([column.high for column in columns])
    return StoredRegression(selector, low, high, stored)


def _sampled(
    values: Floats, known: Floats, offsets: Integers, season: int, lookback: int, most_rows: int
) -> _Rows:
    """Return the newest rows of evenly spaced entities, with each stretch in its own units."""
    lengths = np.minimum(np.diff(offsets), min(_MOST_ROWS_OF_AN_ENTITY, most_rows))
    every = max(int(lengths.sum()) // most_rows, 1)
    lengths = lengths[::every]
    ends = offsets[1:][::every]
    entity = np.repeat(np.arange(len(lengths)), lengths)
    age = np.cumsum(lengths)[entity] - 1 - np.arange(len(entity))
    chosen = ends[entity] - 1 - age

    # The oldest rows of an entity join the stretch after them, so that no stretch is short.
    last_stretch = np.maximum(lengths // lookback - 1, 0)
    stretch = _numbered(entity * most_rows + np.minimum(age // lookback, last_stretch[entity]))
    sampled_known = known[chosen].astype(float)
    has_known = np.isfinite(sampled_known).all(1, keepdims=True)
    sampled = np.where(has_known, values[chosen].astype(float), np.nan)
    for channel in sampled.T:
        channel /= _levels(channel, stretch)
    return _Rows(
        values=sampled,
        known=np.where(has_known, sampled_known, np.nan),
        group=_numbered(stretch * season + age % season),
        is_tested=np.asarray(age < _TESTED * lengths[entity], float),
    )


def _numbered(labels: Integers) -> Integers:
    return np.unique(labels, return_inverse=True)[1]


def _levels(series: Floats, stretch: Integers) -> Floats:
    """Return the mean absolute value of each row's stretch, or NaN where that is zero.

    As in a window, a far reading counts only as a fairly far one.
    """
    is_seen = np.isfinite(series)
    sizes = np.where(is_seen, np.abs(series), 0)
    is_nonzero = sizes > 0
    typical = np.exp(_group_means(np.log(sizes + ~is_nonzero), is_nonzero * 1.0, stretch))
    levels = _group_means(np.minimum(sizes, _FAR_READING * typical), is_seen * 1.0, stretch)
    return np.where(levels > 0, levels, np.nan)


def _group_means(series: Floats, weights: Floats, group: Integers) -> Floats:
    """Return the weighted mean of each row's group."""
    totals = np.bincount(group, series * weights)
    return np.asarray((totals / (np.bincount(group, weights) + _TINY))[group])


def _candidates(known: Floats, features: Sequence[Feature]) -> list[_Column]:
    """List each number with its bends, and each category, wherever the rows vary in them."""
    columns = []
    for index, feature in enumerate(features):
        seen = np.unique(known[np.isfinite(known[:, index]), index])
        if len(seen) < 2:
            continue
        if feature.categories:
            is_calendar = feature.kind == "calendar" and "holiday" not in feature.name
            needed = _EVIDENCE_FOR_THE_CALENDAR if is_calendar else _EVIDENCE_FOR_A_CATEGORY
            # The commonest category is the one that the others are measured from.
            commonest = max(
                seen, key=lambda category: np.count_nonzero(known[:, index] == category)
            )
            columns += [
                _Column(index, place, place, needed) for place in seen if place != commonest
            ]
            continue
        margin = MARGIN * (seen[-1] - seen[0])
        low = seen[0] - margin
        high = seen[-1] + margin
        columns.append(_Column(index, low, high, _EVIDENCE_FOR_A_NUMBER))
        # A bend needs several values on each side, or it only repeats the number.
        if len(seen) > 4 and seen[1] < _BEND < seen[-2]:
            columns.append(_Column(index, _BEND, high, _EVIDENCE_FOR_A_CATEGORY))
        if len(seen) > 4 and seen[1] < -_BEND < seen[-2]:
            columns.append(_Column(index, low, -_BEND, _EVIDENCE_FOR_A_CATEGORY))
    return columns


class _Problem(NamedTuple):
    """One channel's regression, on each row less most of the row before."""

    design: Floats  # [columns, rows]
    target: Floats  # [rows]
    is_usable: Floats  # [rows]: 1 where both rows have a reading, and else 0
    group: Integers


def _problems(rows: _Rows, columns: Sequence[_Column]) -> list[_Problem]:
    persistence = RegressionConfig().persistence
    design = np.nan_to_num(np.stack([column.of(rows.known) for column in columns]))
    design = design[:, 1:] - persistence * design[:, :-1]
    problems = []
    for series in rows.values.T:
        target = series[1:] - persistence * series[:-1]
        # An entity's first row follows another entity's newest one.
        is_usable = np.isfinite(target) & (rows.is_tested[1:] >= rows.is_tested[:-1])
        problems.append(_Problem(design, np.nan_to_num(target), is_usable * 1.0, rows.group[1:]))
    return problems


def _fit_channels(rows: _Rows, columns: Sequence[_Column]) -> tuple[Floats, Floats]:
    """Return each channel's coefficients, and how many standard errors each lies from zero."""
    fits = [_fit(problem, problem.is_usable) for problem in _problems(rows, columns)]
    coefficients, evidence = zip(*fits, strict=True)
    return np.array(coefficients), np.array(evidence)


def _fit(problem: _Problem, counted: Floats) -> tuple[Floats, Floats]:
    """Fit the `counted` rows by reweighted least squares, with a mean for each group."""
    if not counted.any():
        return np.zeros(len(problem.design)), np.zeros(len(problem.design))
    # The first weights come from the target alone, so that no outlier steers even the first pass.
    errors = problem.target - _median(problem.target, counted)
    for _ in range(_PASSES):
        weights = counted / np.hypot(1, errors / (_USUAL_ERRORS * _usual_size(errors, counted)))
        design = np.stack(
            [row - _group_means(row, weights, problem.group) for row in problem.design]
        )
        target = problem.target - _group_means(problem.target, weights, problem.group)
        weighted = design * weights
        gram = weighted @ design.T
        information = np.diag(gram) + _TINY * len(target)
        coefficients = np.linalg.solve(gram + np.diag(_RIDGE * information), weighted @ target)
        errors = target - coefficients @ design

    # Each coefficient's variance allows for columns that nearly repeat each other only in part,
    # so that two such columns are not both dropped.
    bounded_errors = errors * weights
    variance = (design**2 @ counted) * np.mean(bounded_errors[counted > 0] ** 2) / information**2
    return coefficients, np.abs(coefficients) / np.sqrt(variance + _TINY)


def _median(series: Floats, counted: Floats) -> float:
    return float(np.median(series[counted > 0])) if counted.any() else 0.0


def _usual_size(errors: Floats, counted: Floats) -> float:
    """Return the median size of the errors that are not zero, as most of a sparse series' are."""
    sizes = np.abs(errors)
    return _median(sizes, counted * (sizes > _TINY)) + _TINY


def _harms_later_rows(rows: _Rows, columns: Sequence[_Column]) -> bool:
    """Tell whether the effects in the older rows make the newest rows harder to explain."""
    with_effects = 0.0
    without_effects = 0.0
    for problem in _problems(rows, columns):
        tested = problem.is_usable * rows.is_tested[1:]
        older = problem.is_usable - tested
        if not (older.any() and tested.any()):
            continue
        coefficients, _ = _fit(problem, older)
        plain = _tested_error(problem.target, problem, tested)
        with_effects += (
            _tested_error(problem.target - coefficients @ problem.design, problem, tested) / plain
        )
        without_effects += 1
    return with_effects > _MOST_HARM * without_effects


def _tested_error(target: Floats, problem: _Problem, tested: Floats) -> float:
    errors = target - _group_means(target, problem.is_usable, problem.group)
    return float(np.abs(errors) @ tested) + _TINY
