"""The regression of each channel on the known values, over a table's whole history.

A model stores its result, and each window's own regression shrinks towards it. A backtest on the
newest rows decides whether effects add or follow the season's shape, and whether they help at all.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from duet_core.data.arrays import Booleans, Floats, Integers
from duet_core.data.known import Feature
from duet_core.data.limits import MARGIN, rounded_outward
from duet_core.head_config import RegressionConfig

# A window's regression has at most so many columns, since its cost grows with their square. Past
# this bound the weakest are left out, and only training can learn them.
MAX_COLUMNS = 24

# The fit reads about so many of the newest rows, from a sample of the entities if there are more.
_MOST_ROWS = 20_000
# With many channels and columns it reads fewer, so that their product stays near this.
_MOST_CELLS = 600_000
_FEWEST_ROWS = 1000
# Rows are compared with others at their phase. Below so many rows a phase, on average, most have
# no other and would show no effect at all, so the season is ignored.
_FEWEST_ROWS_A_PHASE = 1.5
# A number has so many columns: itself, and two bends.
_COLUMNS_OF_A_NUMBER = 3
# A number may bend at this many standard deviations above its mean, and as many below.
_BEND = 0.5
# A bend needs two values on each side, or it only repeats the number. This count allows for both.
_FEWEST_VALUES_TO_BEND = 5
# A column stays if its coefficient lies this many standard errors from zero. A number that the
# user named needs little evidence. A bend or a category is one of many, so it needs more.
_EVIDENCE_FOR_A_NUMBER = 1.0
_EVIDENCE_FOR_A_CATEGORY = 2.5
_EVIDENCE_FOR_THE_CALENDAR = 4.0
# The ridge adds this share of each column's information. It only keeps like columns apart.
_RIDGE = 0.01
# Each pass counts a row the less, the further beyond so many usual errors it lay in the last one.
_PASSES = 4
_USUAL_ERRORS = 2.0
# A reading or an error counts as at most this many times the usual one.
_FAR = 8.0
# The newest rows, this share of each entity's, test whether the older rows' effects hold.
_TESTED = 0.25
# The known values are dropped if they raise the error of those rows by more than this factor.
_MOST_HARM = 1.02
# Even then, a channel keeps its effects if they bring its error under this share, which chance
# seldom does. Otherwise one stuck sensor would cost every other channel its known values.
_CLEAR_HELP = 0.9
# This keeps divisions and logarithms finite. It is far below any error, in shares of a level.
_TINY = 1e-12


class StoredRegression(NamedTuple):
    """The columns of a model's regression, and their coefficients on the whole history."""

    selector: Floats  # [features, columns]: a 1 marks the known value that each column reads
    low: Floats  # [columns]: a column is its scaled known value, clamped between these bounds
    high: Floats  # [columns]: where both are equal, the column is 1 at that category, and else 0
    stored: Floats  # [channels, columns], as shares of a window's mean absolute value
    proportional: Floats  # [channels, 1]: 1 where effects follow the season's shape, and else 0

    @property
    def columns(self) -> int:
        return len(self.low)


class _Column(NamedTuple):
    """One candidate column, with the bounds that `StoredRegression` describes."""

    feature: int
    low: float
    high: float
    evidence_needed: float

    def of(self, known: Floats) -> Floats:
        """Return the column's value in each row of scaled `[rows, features]`."""
        values = known[:, self.feature]
        if self.low == self.high:
            return np.asarray(values == self.low, float)
        return np.clip(values, self.low, self.high)


class _Rows(NamedTuple):
    """Rows of several entities, cut into stretches as long as a window."""

    values: Floats  # [rows, channels], in shares of their stretch's level; NaN where absent
    known: Floats  # [rows, features], scaled; NaN throughout a row that lacks any
    group: Integers  # [rows]: the rows of one phase in one stretch share a number
    entity: Integers  # [rows]
    is_tested: Booleans  # [rows]: it is among the newest of its entity
    season: int  # It is 1 where the rows are too few to use the table's.


class _Fit(NamedTuple):
    """The regression of one channel."""

    coefficients: Floats  # [columns]
    evidence: Floats  # [columns]: how many standard errors each coefficient lies from zero
    effects: Floats  # [rows]


def fit_regression(
    values: Floats,
    known: Floats,
    offsets: Integers,
    features: Sequence[Feature],
    *,
    season: int,
    lookback: int,
) -> StoredRegression:
    """Choose the columns and the form, and fit them. The result may have no columns.

    `values` is raw `[rows, channels]` with NaN where absent, and `known` is raw `[rows, features]`.
    Entity `i` has the consecutive rows from `offsets[i]` to `offsets[i + 1]`.
    """
    channels = values.shape[1]
    most_columns = sum(len(feature.categories) or _COLUMNS_OF_A_NUMBER for feature in features)
    most_rows = int(np.clip(_MOST_CELLS // (channels * most_columns), _FEWEST_ROWS, _MOST_ROWS))
    rows = _sampled(values, known, offsets, season, lookback, most_rows)
    mean = np.array([feature.mean for feature in features])
    std = np.array([feature.std for feature in features])
    rows = rows._replace(known=(rows.known - mean) / std)

    columns = _candidates(rows, features, known)
    proportions: Floats = np.zeros(channels)
    if columns and rows.season > 1:
        proportions = _best_proportions(rows, _design(rows, columns))
    if columns:
        columns = _with_clear_effects(rows, columns, proportions)
    stored = np.zeros((channels, 0))
    if columns:
        design = _design(rows, columns)
        keeps_effects = _keeps_effects(_backtests(rows, design, proportions))
        if keeps_effects.any():
            stored = np.array([_shrunk(fit) for fit in _fits(rows, design, proportions)])
            stored[~keeps_effects] = 0
        else:
            columns = []

    selector = np.zeros((len(features), len(columns)))
    selector[[column.feature for column in columns], range(len(columns))] = 1
    return StoredRegression(
        selector=selector,
        low=np.array([column.low for column in columns]),
        high=np.array([column.high for column in columns]),
        stored=stored,
        proportional=proportions[:, None],
    )


def _sampled(
    values: Floats, known: Floats, offsets: Integers, season: int, lookback: int, most_rows: int
) -> _Rows:
    """Return the newest rows of evenly spaced entities, with each stretch in its own units."""
    lengths = np.minimum(np.diff(offsets), most_rows)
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

    group = _numbered(stretch * season + age % season)
    if len(group) < _FEWEST_ROWS_A_PHASE * (group.max() + 1):
        group = stretch
        season = 1
    return _Rows(
        values=sampled,
        known=np.where(has_known, sampled_known, np.nan),
        group=group,
        entity=entity,
        is_tested=age < _TESTED * lengths[entity],
        season=season,
    )


def _numbered(labels: Integers) -> Integers:
    """Replace the labels by 0, 1, 2 and so on, in their order."""
    return np.unique(labels, return_inverse=True)[1]


def _levels(series: Floats, stretch: Integers) -> Floats:
    """Return the mean absolute value of each row's stretch, or NaN where that is zero.

    As in a window, a far reading counts only as a fairly far one.
    """
    is_seen = np.isfinite(series)
    sizes = np.where(is_seen, np.abs(series), 0)
    is_nonzero = sizes > 0
    log_sizes = np.log(np.where(is_nonzero, sizes, 1))
    typical = np.exp(_group_means(log_sizes, is_nonzero, stretch))
    levels = _group_means(np.minimum(sizes, _FAR * typical), is_seen, stretch)
    return np.where(levels > 0, levels, np.nan)


def _group_means(series: Floats, weights: Floats | Booleans, group: Integers) -> Floats:
    """Return the weighted mean of each row's group, or the mean of its marked rows."""
    totals = np.bincount(group, series * weights)
    return np.asarray((totals / (np.bincount(group, weights) + _TINY))[group])


def _candidates(rows: _Rows, features: Sequence[Feature], all_known: Floats) -> list[_Column]:
    """List each number with its bends, and each category, wherever the rows vary in them.

    `all_known` is raw, and has the rows outside the sample too. A number's bounds come from it,
    or the number would have no effect beyond the sample's range.
    """
    known = rows.known
    columns = []
    for index, feature in enumerate(features):
        seen = np.unique(known[np.isfinite(known[:, index]), index])
        if len(seen) < 2:
            continue
        if feature.categories:
            is_calendar = feature.kind == "calendar" and "holiday" not in feature.name
            needed = _EVIDENCE_FOR_THE_CALENDAR if is_calendar else _EVIDENCE_FOR_A_CATEGORY
            usual = _usual_category(known[:, index], rows.values)
            columns += [_Column(index, place, place, needed) for place in seen if place != usual]
            continue
        low, high = _bounds(all_known[:, index], feature)
        columns.append(_Column(index, low, high, _EVIDENCE_FOR_A_NUMBER))
        if len(seen) < _FEWEST_VALUES_TO_BEND:
            continue
        if seen[1] < _BEND < seen[-2]:
            columns.append(_Column(index, _BEND, high, _EVIDENCE_FOR_A_CATEGORY))
        if seen[1] < -_BEND < seen[-2]:
            columns.append(_Column(index, low, -_BEND, _EVIDENCE_FOR_A_CATEGORY))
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
    sizes = np.minimum(np.abs(np.nan_to_num(values[is_known], nan=1)), _FAR).mean(1)
    ranked = np.lexsort([places, _group_means(sizes, np.ones(len(places)), places)])
    return float(places[ranked[len(ranked) // 2]])


def _design(rows: _Rows, columns: Sequence[_Column]) -> Floats:
    """Return the columns' values, `[columns, rows]`."""
    return np.nan_to_num(np.stack([column.of(rows.known) for column in columns]))


def _best_proportions(rows: _Rows, design: Floats) -> Floats:
    """Return 1 for each channel whose effects follow the season's shape, and 0 where they add."""
    channels = rows.values.shape[1]
    if_added = _backtests(rows, design, np.zeros(channels))
    if_proportional = _backtests(rows, design, np.ones(channels))
    return np.where(if_proportional < if_added, 1.0, 0.0)


def _with_clear_effects(
    rows: _Rows, columns: Sequence[_Column], proportions: Floats
) -> list[_Column]:
    """Keep the columns that have enough evidence in some channel, up to the bound."""
    evidence = np.array([fit.evidence for fit in _fits(rows, _design(rows, columns), proportions)])
    strength = evidence.max(0) / [column.evidence_needed for column in columns]
    strongest = np.argsort(-strength, kind="stable")[:MAX_COLUMNS]
    return [columns[index] for index in sorted(strongest) if strength[index] >= 1]


def _keeps_effects(error_ratios: Floats) -> Booleans:
    """Mark the channels that keep their stored effects, by what `_backtests` has found."""
    if error_ratios.mean() <= _MOST_HARM:
        return np.ones(len(error_ratios), bool)
    return error_ratios < _CLEAR_HELP


def _shrunk(fit: _Fit) -> Floats:
    """Shrink weak coefficients to zero, as a column may be there for another channel's sake."""
    return np.asarray(fit.coefficients * np.clip(1 - 1 / (fit.evidence**2 + _TINY), 0, 1))


def _fits(rows: _Rows, design: Floats, proportions: Floats) -> list[_Fit]:
    """Fit each channel on all of the rows."""
    every_row = np.ones(len(rows.values), bool)
    channels = zip(rows.values.T, proportions, strict=True)
    return [_fit(rows, series, design, proportion, every_row) for series, proportion in channels]


def _fit(
    rows: _Rows, series: Floats, design: Floats, proportion: float, is_learned: Booleans
) -> _Fit:
    """Fit each learned row less most of the row before, as a window's regression does.

    With a `proportion` of 1, each column is multiplied by the usual size of its row's phase.
    """
    persistence = RegressionConfig().persistence
    sizes = np.minimum(np.abs(np.nan_to_num(series)), _FAR)
    phase_sizes = _group_means(sizes, np.isfinite(series), rows.group)
    design = design * (1 + proportion * (phase_sizes - 1))

    target = series[1:] - persistence * series[:-1]
    is_pair = np.isfinite(target) & (rows.entity[1:] == rows.entity[:-1]) & is_learned[1:]
    if not is_pair.any():
        return _Fit(np.zeros(len(design)), np.zeros(len(design)), np.zeros(len(series)))
    changes = design[:, 1:] - persistence * design[:, :-1]
    coefficients, evidence = _robust_fit(
        changes[:, is_pair], target[is_pair], rows.group[1:][is_pair]
    )
    return _Fit(coefficients, evidence, coefficients @ design)


def _robust_fit(design: Floats, target: Floats, group: Integers) -> tuple[Floats, Floats]:
    """Return the coefficients and their evidence, by reweighted least squares within groups."""
    # The first weights come from the target alone, so that no outlier steers even the first pass.
    errors = target - np.median(target)
    for _ in range(_PASSES):
        weights = 1 / np.hypot(1, errors / (_USUAL_ERRORS * _usual_size(errors)))
        centred = np.stack([row - _group_means(row, weights, group) for row in design])
        centred_target = target - _group_means(target, weights, group)
        weighted = centred * weights
        gram = weighted @ centred.T
        information = np.diag(gram) + _TINY * len(target)
        ridge = np.diag(_RIDGE * information)
        coefficients = np.linalg.solve(gram + ridge, weighted @ centred_target)
        errors = centred_target - coefficients @ centred

    # This ignores how far columns repeat each other, or two like ones would both be dropped.
    variance = np.mean((errors * weights) ** 2) * (centred**2).sum(1) / information**2
    return coefficients, np.abs(coefficients) / np.sqrt(variance + _TINY)


def _usual_size(errors: Floats) -> float:
    """Return the median size of the errors that are not zero, as most of a sparse series' are."""
    sizes = np.abs(errors)
    return float(np.median(sizes[sizes > _TINY])) if (sizes > _TINY).any() else _TINY


def _backtests(rows: _Rows, design: Floats, proportions: Floats) -> Floats:
    """Return each channel's error with the older rows' effects taken out, over its error without.

    Both are measured on the newest rows, so a ratio under 1 means that the known values help.
    """
    ratios = []
    for series, proportion in zip(rows.values.T, proportions, strict=True):
        effects = _fit(rows, series, design, proportion, ~rows.is_tested).effects
        ratios.append(_tested_error(rows, series - effects) / _tested_error(rows, series))
    return np.array(ratios)


def _tested_error(rows: _Rows, series: Floats) -> float:
    """Return the error of a simple forecast of the newest rows, a few steps and a season ahead.

    It predicts the phase's mean, plus the share of the last surprise that usually lasts so long.
    """
    # An outlier that nothing explains must not drown the other rows' errors.
    series = np.clip(series, -_FAR, _FAR)
    surprises = series - _group_means(np.nan_to_num(series), np.isfinite(series), rows.group)
    error = _TINY
    for ahead in (max(rows.season // 3, 2), max(rows.season, 4)):
        is_pair = np.isfinite(surprises[ahead:] + surprises[:-ahead])
        is_pair &= rows.is_tested[ahead:] & (rows.entity[ahead:] == rows.entity[:-ahead])
        later = surprises[ahead:][is_pair]
        earlier = surprises[:-ahead][is_pair]
        lasting = np.clip(later @ earlier / (earlier @ earlier + _TINY), 0, 1)
        error += np.abs(later - lasting * earlier).sum()
    return error
