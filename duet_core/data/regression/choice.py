"""Choosing the stored regression's columns and its form, by their evidence and by backtests."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from duet_core.data.arrays import Booleans, Floats, Integers
from duet_core.data.known import Feature
from duet_core.data.regression.columns import (
    COLUMNS_OF_A_NUMBER,
    Column,
    candidates,
    design_of,
    lingering_twins,
)
from duet_core.data.regression.fitting import backtests, fit_channels, left_out_error
from duet_core.data.regression.rows import Rows, sampled_rows
from duet_core.head_config import RegressionConfig

# A window's regression has at most so many columns, since its cost grows with their square. Past
# this bound the weakest are left out, and only training can learn them.
MAX_COLUMNS = 24

# The fit reads about so many of the newest rows, from a sample of the entities if there are more.
_MOST_ROWS = 20_000
# With many channels and columns it reads fewer, so that their product stays near this.
_MOST_CELLS = 600_000
_FEWEST_ROWS = 1000
# The known values are dropped if they raise the backtest's error by more than this factor.
_MOST_HARM = 1.02
# Even then, a channel keeps its effects if they bring its error under this share, which chance
# seldom does. Otherwise one stuck sensor would cost every other channel its known values.
_CLEAR_HELP = 0.9
# A richer form is taken only if it brings the error under this share of the plain form's.
_WORTH_A_RICHER_FORM = 0.97
# Lingering columns nearly repeat the others. Only so many rows a column can tell them apart.
_ROWS_TO_TELL_LINGERING = 50


class StoredRegression(NamedTuple):
    """The columns of a model's regression, and their coefficients on the whole history."""

    config: RegressionConfig  # It says what each reads, and which have a special role.
    low: Floats  # [columns]: a column is its scaled known value, clamped between these bounds
    high: Floats  # [columns]: where both are equal, the column is 1 at that category, and else 0
    stored: Floats  # [channels, columns], as shares of a window's mean absolute value
    proportional: Floats  # [channels, 1]: 1 where effects follow the season's shape, and else 0

    def weights(self) -> dict[str, Floats]:
        """Return the arrays by name. A checkpoint keeps them with its weights."""
        return {name: array for name, array in self._asdict().items() if name != "config"}


class _Effects(NamedTuple):
    """Columns that have been chosen and fitted."""

    columns: list[Column]
    coefficients: Floats  # [channels, columns]
    proportions: Floats  # [channels]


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
    most_columns = sum(len(feature.categories) or COLUMNS_OF_A_NUMBER for feature in features)
    most_rows = _MOST_CELLS // (values.shape[1] * most_columns)
    most_rows = int(np.clip(most_rows, _FEWEST_ROWS, _MOST_ROWS))
    rows = sampled_rows(values, known, offsets, season, lookback, most_rows).scaled(features)
    columns = candidates(rows, features, known)

    proportions = _best_proportions(rows, columns)
    day_type = _day_type(rows, columns, proportions)
    if day_type is None:
        effects = _effects(rows, columns, proportions, MAX_COLUMNS)
    else:
        effects = _effects_with_day_type(rows, columns, day_type)

    columns = effects.columns
    lingering = [column for column in columns if column.lags]
    return StoredRegression(
        config=RegressionConfig(
            features=tuple(column.feature for column in columns),
            has_day_types=day_type is not None,
            lingering_columns=len(lingering),
            lingering_lags=lingering[0].lags if lingering else (),
            has_tails=any(column.is_graded for column in columns),
        ),
        low=np.array([column.low for column in columns]),
        high=np.array([column.high for column in columns]),
        stored=effects.coefficients,
        proportional=effects.proportions[:, None],
    )


def _day_type(rows: Rows, columns: Sequence[Column], proportions: Floats) -> Column | None:
    """Return the flag that changes the season's shape most, if any clearly does.

    A working day has two rush hours, and a day off has none. No one coefficient can say that.
    As in a window, the evidence is how a row differs from the one a season before, when the flag
    has switched between them. A trend cannot mislead that.
    """
    flags = [column for column in columns if column.is_flag]
    if not flags or rows.season == 1:
        return None
    fits = fit_channels(rows, design_of(rows, columns), proportions)
    unexplained = rows.values.T - [fit.effects for fit in fits]
    changes = [rows.changes_over_a_season(series) for series in unexplained]

    def errors(split: Rows) -> Floats:
        return np.array([left_out_error(series, split.group, rows.group) for series in changes])

    plain_errors = errors(rows)
    ratios = []
    for flag in flags:
        switches = rows.changes_over_a_season(flag.of(rows))
        ratios.append(np.mean(errors(rows.split_by(switches)) / plain_errors))
    return flags[np.argmin(ratios)] if min(ratios) < _WORTH_A_RICHER_FORM else None


def _effects_with_day_type(rows: Rows, columns: Sequence[Column], day_type: Column) -> _Effects:
    """Fit the other columns within each type of day, and put the day type before them."""
    others = [column for column in columns if column != day_type]
    by_day_type = rows.split_by(day_type.of(rows))
    effects = _effects(by_day_type, others, _best_proportions(by_day_type, others), MAX_COLUMNS - 1)
    # A window that holds only one type of day falls back on this coefficient.
    chosen = [day_type, *effects.columns]
    fits = fit_channels(rows, design_of(rows, chosen), effects.proportions)
    of_day_type = np.array([fit.shrunk[:1] for fit in fits])
    return _Effects(chosen, np.hstack([of_day_type, effects.coefficients]), effects.proportions)


def _effects(rows: Rows, columns: list[Column], proportions: Floats, most: int) -> _Effects:
    """Fit up to so many of these columns, or none if their effects do not hold."""
    channels = rows.values.shape[1]
    nothing = _Effects([], np.zeros((channels, 0)), np.zeros(channels))
    if not columns:
        return nothing
    columns, error_ratios = _best_columns(rows, columns, proportions, most)
    keeps_effects = _keeps_effects(error_ratios)
    if not columns or not keeps_effects.any():
        return nothing
    fits = fit_channels(rows, design_of(rows, columns), proportions)
    coefficients = np.array([fit.shrunk for fit in fits]) * keeps_effects[:, None]
    return _Effects(columns, coefficients, proportions)


def _best_proportions(rows: Rows, columns: Sequence[Column]) -> Floats:
    """Return 1 for each channel whose effects follow the season's shape, and 0 where they add."""
    channels = rows.values.shape[1]
    if not columns or rows.season == 1:
        return np.zeros(channels)
    design = design_of(rows, columns)
    if_added = backtests(rows, design, np.zeros(channels))
    if_proportional = backtests(rows, design, np.ones(channels))
    return np.where(if_proportional < if_added, 1.0, 0.0)


def _best_columns(
    rows: Rows, columns: list[Column], proportions: Floats, most: int
) -> tuple[list[Column], Floats]:
    """Return the columns with clear effects, and what `backtests` finds of them.

    Columns that linger come last. They are there only if the backtest clearly prefers that.
    """

    def tried(offered: list[Column]) -> tuple[list[Column], Floats]:
        chosen = _with_clear_effects(rows, offered, proportions, most)
        if not chosen:
            return [], np.ones(len(proportions))
        return chosen, backtests(rows, design_of(rows, chosen), proportions)

    plain, plain_ratios = tried(columns)
    twins = lingering_twins(columns, rows.season)
    if not twins or len(rows.values) < _ROWS_TO_TELL_LINGERING * (len(plain) + len(twins)):
        return plain, plain_ratios
    richer, richer_ratios = tried(plain + twins)
    if richer_ratios.mean() < _WORTH_A_RICHER_FORM * plain_ratios.mean():
        return richer, richer_ratios
    return plain, plain_ratios


def _with_clear_effects(
    rows: Rows, columns: Sequence[Column], proportions: Floats, most: int
) -> list[Column]:
    """Keep the columns that have enough evidence in some channel, up to so many."""
    fits = fit_channels(rows, design_of(rows, columns), proportions)
    evidence = np.array([fit.evidence for fit in fits])
    strength = evidence.max(0) / [column.evidence_needed for column in columns]
    strongest = np.argsort(-strength, kind="stable")[:most]
    return [columns[index] for index in sorted(strongest) if strength[index] >= 1]


def _keeps_effects(error_ratios: Floats) -> Booleans:
    """Mark the channels that keep their stored effects, by what `backtests` has found."""
    if error_ratios.mean() <= _MOST_HARM:
        return np.ones(len(error_ratios), bool)
    return error_ratios < _CLEAR_HELP
