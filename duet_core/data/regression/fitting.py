"""A robust fit of each channel on given columns, and a backtest of it on the newest rows."""

from typing import NamedTuple

import numpy as np

from duet_core.data.arrays import Booleans, Floats, Integers
from duet_core.data.regression.rows import FAR, TINY, Rows, group_means
from duet_core.head_config import RegressionConfig

# The ridge adds this share of each column's information. It only keeps like columns apart.
_RIDGE = 0.01
# Each pass counts a row the less, the further beyond so many usual errors it lay in the last one.
_PASSES = 4
_USUAL_ERRORS = 2.0
# An error under this share of the level is rounding, so a stuck channel favours no form.
_NO_ERROR = 1e-6


class Fit(NamedTuple):
    """The regression of one channel."""

    coefficients: Floats  # [columns]
    evidence: Floats  # [columns]: how many standard errors each coefficient lies from zero
    effects: Floats  # [rows]

    @property
    def shrunk(self) -> Floats:
        """The coefficients with weak ones at zero, as a column may serve another channel."""
        return np.asarray(self.coefficients * np.clip(1 - 1 / (self.evidence**2 + TINY), 0, 1))


def fit_channels(rows: Rows, design: Floats, proportions: Floats) -> list[Fit]:
    """Fit each channel on all of the rows."""
    every_row = np.ones(len(rows.values), bool)
    channels = zip(rows.values.T, proportions, strict=True)
    return [_fit(rows, series, design, proportion, every_row) for series, proportion in channels]


def _fit(
    rows: Rows, series: Floats, design: Floats, proportion: float, is_learned: Booleans
) -> Fit:
    """Fit each learned row less most of the row before, as a window's regression does.

    With a `proportion` of 1, each column is multiplied by the usual size of its row's phase.
    """
    persistence = RegressionConfig().persistence
    sizes = np.minimum(np.abs(np.nan_to_num(series)), FAR)
    phase_sizes = group_means(sizes, np.isfinite(series), rows.group)

    target = series[1:] - persistence * series[:-1]
    is_pair = np.isfinite(target) & (rows.entity[1:] == rows.entity[:-1]) & is_learned[1:]
    if not is_pair.any():
        return Fit(np.zeros(len(design)), np.zeros(len(design)), np.zeros(len(series)))
    # A column that never moves must be zero, or the shape alone would give it a coefficient.
    design = design - design[:, 1:][:, is_pair].mean(1, keepdims=True)
    design = design * (1 + proportion * (phase_sizes - 1))
    changes = design[:, 1:] - persistence * design[:, :-1]
    coefficients, evidence = _robust_fit(
        changes[:, is_pair], target[is_pair], rows.group[1:][is_pair]
    )
    return Fit(coefficients, evidence, coefficients @ design)


def _robust_fit(design: Floats, target: Floats, group: Integers) -> tuple[Floats, Floats]:
    """Return the coefficients and their evidence, by reweighted least squares within groups."""
    # The first weights come from the target alone, so that no outlier steers even the first pass.
    errors = target - np.median(target)
    for _ in range(_PASSES):
        weights = 1 / np.hypot(1, errors / (_USUAL_ERRORS * _usual_size(errors)))
        centred = np.stack([row - group_means(row, weights, group) for row in design])
        centred_target = target - group_means(target, weights, group)
        weighted = centred * weights
        gram = weighted @ centred.T
        information = np.diag(gram) + TINY * len(target)
        ridge = np.diag(_RIDGE * information)
        coefficients = np.linalg.solve(gram + ridge, weighted @ centred_target)
        errors = centred_target - coefficients @ centred

    # This ignores how far columns repeat each other, or two like ones would both be dropped.
    variance = np.mean((errors * weights) ** 2) * (centred**2).sum(1) / information**2
    return coefficients, np.abs(coefficients) / np.sqrt(variance + TINY)


def _usual_size(errors: Floats) -> float:
    """Return the median size of the errors that are not zero, as most of a sparse series' are."""
    sizes = np.abs(errors)
    return float(np.median(sizes[sizes > TINY])) if (sizes > TINY).any() else TINY


def backtests(rows: Rows, design: Floats, proportions: Floats) -> Floats:
    """Return each channel's error with the older rows' effects taken out, over its error without.

    Both are measured on the newest rows, so a ratio under 1 means that the known values help.
    """
    ratios = []
    for series, proportion in zip(rows.values.T, proportions, strict=True):
        effects = _fit(rows, series, design, proportion, ~rows.is_tested).effects
        ratios.append(_tested_error(rows, series - effects) / _tested_error(rows, series))
    return np.array(ratios)


def _tested_error(rows: Rows, series: Floats) -> float:
    """Return the error of a simple forecast of the newest rows, a few steps and a season ahead.

    It predicts the phase's mean, plus the share of the last surprise that usually lasts so long.
    """
    # An outlier that nothing explains must not drown the other rows' errors.
    series = np.clip(series, -FAR, FAR)
    surprises = series - group_means(np.nan_to_num(series), np.isfinite(series), rows.group)
    error = TINY
    for ahead in (max(rows.season // 3, 2), max(rows.season, 4)):
        is_pair = np.isfinite(surprises[ahead:] + surprises[:-ahead])
        is_pair &= rows.is_tested[ahead:] & (rows.entity[ahead:] == rows.entity[:-ahead])
        later = surprises[ahead:][is_pair]
        earlier = surprises[:-ahead][is_pair]
        lasting = np.clip(later @ earlier / (earlier @ earlier + TINY), 0, 1)
        error += np.abs(later - lasting * earlier).sum()
    return error


def left_out_error(series: Floats, group: Integers, wider: Integers) -> float:
    """Return the total error of predicting each row by the other rows of its group.

    A row that is alone there is predicted by the others of its `wider` group.
    """
    series = np.clip(series, -FAR, FAR)
    errors = _left_out_errors(series, group)
    errors = np.where(np.isnan(errors), _left_out_errors(series, wider), errors)
    return float(np.nansum(np.abs(errors))) + _NO_ERROR * len(series)


def _left_out_errors(series: Floats, group: Integers) -> Floats:
    is_seen = np.isfinite(series)
    count = np.bincount(group, is_seen)[group]
    others = np.where(count > 1, count - 1, np.nan)
    from_mean = series - group_means(np.nan_to_num(series), is_seen, group)
    return np.asarray(from_mean * count / others)
