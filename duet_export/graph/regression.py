"""The regression on known values, `duet_core.model.regression`, as ONNX nodes.

Tensors over time are `[batch, channels, kinds, rows]`. A kind is a column, or the target, and an
axis along which nothing differs has a length of one.
"""

from math import ceil
from typing import NamedTuple

import numpy as np

from duet_core.config import ModelConfig
from duet_core.head_config import RegressionConfig
from duet_core.model.lags import layout_of
from duet_core.model.window_tables import NO_INFORMATION, TINY, window_tables
from duet_export.graph.builder import Value, concat, total
from duet_export.graph.precision import Float32Layers
from duet_export.graph.readings import Bulk, Readings

# These are the axes of the kinds and of the rows.
_KINDS = 2
_TIME = 3

# TensorRT unrolls the products of a very small matrix, so that its time to build doubles with each
# squaring. A smaller matrix is therefore padded with zeros to this size.
_FEWEST_ROWS_SQUARED = 8


class KnownValues(NamedTuple):
    """The known values of a batch, over the head's whole cycles and the horizon."""

    scaled: Value  # [batch, features, rows + horizon]; it is 0 in a row that is not read
    is_read: Value  # [batch, 1, rows + horizon], 1 or 0


class _Phases:
    """What is usual at each phase of the season, with one set of weights on the past rows.

    Each method takes so many `kinds` over the past rows. Its result has so many `steps`, which may
    go on through the horizon.
    """

    def __init__(self, config: ModelConfig, weights: Value, day_type: Value | None) -> None:
        layout = layout_of(config)
        self._channels = config.channels
        self._rows = layout.rows
        self._phases = layout.cycle if layout.has_season else 1
        self._cycles = layout.rows // self._phases
        self._weights = weights
        self._total_weights = self._sums(weights, 1, self._cycles).at_least(TINY)
        self._day_type = None
        if day_type is not None:
            steps = layout.rows + config.horizon
            self._day_type = day_type - self._means(day_type.slice(_TIME, 0, self._rows), 1, steps)
            # A slope rests on the changes from one cycle to the next, which a trend cannot mislead.
            switches = self._later(day_type) - self._earlier(day_type)
            self._weighted_switches = (
                self._later(weights).minimum(self._earlier(weights)) * switches
            )
            information = self._sums(self._weighted_switches * switches, 1, self._cycles - 1)
            self._information = information + config.head_config.regression.day_type_prior

    def usual(self, series: Value, kinds: int, steps: int) -> Value:
        """Write what is usual at each step's phase, on its type of day."""
        means = self._means(series, kinds, steps)
        if self._day_type is None:
            return means
        return means + self.of_day_type(series, kinds, steps)

    def of_day_type(self, series: Value, kinds: int, steps: int) -> Value:
        """Write what each step's type of day adds to its phase, by one slope for each phase."""
        assert self._day_type is not None
        changes = self._later(series) - self._earlier(series)
        products = self._sums(self._weighted_switches * changes, kinds, self._cycles - 1)
        slopes = products / self._information
        return self._repeated(slopes, kinds, steps) * self._day_type.slice(_TIME, 0, steps)

    def _means(self, series: Value, kinds: int, steps: int) -> Value:
        means = self._sums(self._weights * series, kinds, self._cycles) / self._total_weights
        return self._repeated(means, kinds, steps)

    def _sums(self, series: Value, kinds: int, cycles: int) -> Value:
        """Add up so many cycles, which gives `[series, kinds, 1, phases]`."""
        return series.reshape(-1, kinds, cycles, self._phases).reduce("Sum", 2)

    def _repeated(self, by_phase: Value, kinds: int, steps: int) -> Value:
        cycles = ceil(steps / self._phases)
        repeated = by_phase * np.ones((cycles, 1))
        over_time = repeated.reshape(-1, self._channels, kinds, cycles * self._phases)
        return over_time if cycles * self._phases == steps else over_time.slice(_TIME, 0, steps)

    def _later(self, value: Value) -> Value:
        """Return the past rows without their first cycle."""
        return value.slice(_TIME, self._phases, self._rows)

    def _earlier(self, value: Value) -> Value:
        """Return the past rows without their last cycle."""
        return value.slice(_TIME, 0, self._rows - self._phases)


def known_effects(
    layers: Float32Layers, config: ModelConfig, known: KnownValues, readings: Readings, bulk: Bulk
) -> tuple[Value, Value]:
    """Write what the known values add in raw units, to each past row and to each future step.

    The results are `[series, cycles, phases]` and `[batch, channels, horizon]`.
    """
    settings = config.head_config.regression
    layout = layout_of(config)
    steps = layout.rows + config.horizon

    def over_time(series: Value) -> Value:
        return series.reshape(-1, config.channels, 1, layout.rows)

    def per_series(value: Value) -> Value:
        return value.reshape(-1, config.channels, 1, 1)

    def past(value: Value) -> Value:
        return value.slice(_TIME, 0, layout.rows)

    # A far reading counts little, yet a column that marks only such readings is fitted to them.
    width = bulk.width.at_least(TINY)
    weights = over_time(readings.kept / ((bulk.beyond / width).minimum(settings.furthest) + 1))
    shares = weights / weights.reduce("Sum").at_least(TINY)
    in_widths = (bulk.from_low / width).clip(-settings.furthest, settings.furthest)
    target = over_time(in_widths)
    sizes = over_time((in_widths + bulk.low / width).abs())
    level = (shares * sizes).reduce("Sum")

    columns = _columns(layers, config, known)
    stored = layers.weight("raw.regression.stored").reshape(config.channels, 1, -1) @ columns
    unless_kept = over_time(readings.unless_kept)
    in_range = _in_window_range(config, columns, unless_kept)
    day_type = in_range.slice(_KINDS, 0, 1) if settings.has_day_types else None
    if settings.has_tails:
        in_range = concat([in_range, _tails(config, stored, unless_kept)], _KINDS)

    # Where a channel's effects are proportional, they follow each row's usual size.
    phases = _Phases(config, weights, day_type)
    proportional = layers.weight("raw.regression.proportional").reshape(config.channels, 1, 1)
    shape = phases.usual(sizes - level, 1, steps) * (proportional / _never_zero(level)) + 1
    past_shape = past(shape)

    stored_effect = level * stored
    unexplained = target - past_shape * past(stored_effect)
    both = concat([past_shape * past(in_range), unexplained], _KINDS)
    correction = _fit(config, both, weights, over_time(readings.kept), day_type)
    effect = stored_effect + correction @ in_range
    effect = shape * (effect - (shares * past(effect)).reduce("Sum"))
    if day_type is not None:
        effect = effect + phases.of_day_type(target - past(effect), 1, steps)
    before, ahead = (effect * per_series(bulk.width)).split(_TIME, [layout.rows, config.horizon])
    return (
        before.reshape(-1, layout.cycles, layout.cycle),
        ahead.reshape(-1, config.channels, config.horizon),
    )


def _never_zero(amounts: Value) -> Value:
    """Add `NO_INFORMATION`. Some graph optimisers delete so small an addition, but not a bound."""
    return (amounts + NO_INFORMATION).at_least(NO_INFORMATION)


def _columns(layers: Float32Layers, config: ModelConfig, known: KnownValues) -> Value:
    """Write the regression's columns, `[batch, 1, columns, rows + horizon]`."""
    settings = config.head_config.regression
    low = layers.weight("raw.regression.low").reshape(-1, 1)
    high = layers.weight("raw.regression.high").reshape(-1, 1)
    values = known.scaled.gather(1, settings.features)
    if settings.lingering_columns:
        values = _with_lingering(config, values, known.is_read)
    columns = values.maximum(low).minimum(high)
    is_category = layers.weights["raw.regression.low"] == layers.weights["raw.regression.high"]
    if is_category.any():
        # Such a column is 1 at its category. Bounded, it holds that category's number throughout.
        marks = columns.equals(values).as_float()
        columns = columns * ~is_category[:, None] + marks * is_category[:, None]
    steps = layout_of(config).rows + config.horizon
    return columns.reshape(-1, 1, settings.columns, steps)


def _with_lingering(config: ModelConfig, values: Value, is_read: Value) -> Value:
    """Average the last columns of `[batch, columns, steps]` with the rows at their lags."""
    settings = config.head_config.regression
    steps = layout_of(config).rows + config.horizon
    longest = max(settings.lingering_lags)

    def sum_at_lags(series: Value) -> Value:
        padded = series.pad(2, rank=3, before=longest, after=0)
        starts = [longest - lag for lag in settings.lingering_lags]
        return total([padded.slice(2, start, start + steps) for start in starts])

    first = settings.columns - settings.lingering_columns
    present = values.slice(1, first, settings.columns)
    lingering = (present + sum_at_lags(present)) / (sum_at_lags(is_read) + 1)
    return concat([values.slice(1, 0, first), lingering], 1) if first else lingering


def _in_window_range(config: ModelConfig, columns: Value, unless_kept: Value) -> Value:
    """Scale each column so that its readings run from 0 to 1. A constant one becomes 0."""
    settings = config.head_config.regression
    past = columns.slice(_TIME, 0, layout_of(config).rows)
    lowest = (past + unless_kept).reduce("Min")
    highest = (past - unless_kept).reduce("Max")
    scaled = (columns - lowest) / (highest - lowest + settings.least_range)
    return scaled.clip(-settings.margin, 1 + settings.margin)


def _tails(config: ModelConfig, stored: Value, unless_kept: Value) -> Value:
    """Write two columns, which rise from 0 to 1 towards each end of the stored effect."""
    slope = 1 / config.head_config.regression.tail
    place = _in_window_range(config, stored, unless_kept)
    return (place * np.array([[-slope], [slope]]) + np.array([[1], [1 - slope]])).relu()


def _fit(
    config: ModelConfig, both: Value, weights: Value, kept: Value, day_type: Value | None
) -> Value:
    """Write the coefficients, `[batch, channels, 1, unknowns]`. `both` ends with the target."""
    settings = config.head_config.regression
    layout = layout_of(config)

    def row_before(value: Value) -> Value:
        """The first row has no row before it, so it gets a zero, and then weighs nothing."""
        return value.slice(_TIME, 0, layout.rows - 1).pad(_TIME, rank=4, before=1, after=0)

    by_age = np.pad(window_tables(layout).regression_weights, (1, 0))
    weights = weights.minimum(row_before(weights)) * by_age
    is_pair = kept * row_before(kept)
    changes = both - row_before(both) * settings.persistence
    # The head forecasts the season anyway, so what is usual at a phase is no evidence.
    phases = _Phases(config, weights, day_type)
    changes = changes - phases.usual(changes, settings.unknowns + 1, layout.rows)

    products = (changes * weights) @ changes.transpose(0, 1, 3, 2)
    swings = (changes * changes * is_pair).reduce("Sum")
    ridge = settings.prior_swings / _never_zero(swings) + settings.ridge
    return _solve(settings, products, ridge)


def _solve(settings: RegressionConfig, products: Value, ridge: Value) -> Value:
    """Solve the ridge regression whose products of columns and target are given.

    Scaled to a unit diagonal, the system is `matrix @ x = right`. The model sums the powers of
    `step = 1 - matrix / n`, times `right / n`. Here both lie in one matrix, whose last row is
    `[right / n, 1]`. Each squaring of that doubles the terms that its last row has summed.
    """
    count = settings.unknowns
    identity = np.eye(count + 1)
    is_column = (np.arange(count + 1) < count)[:, None]
    diagonal = (products * identity).reduce("Sum") * (ridge + 1)
    # The target's scale is 1.
    root = (diagonal * is_column + np.where(is_column, NO_INFORMATION, 1)).sqrt()
    root_as_row = root.transpose(0, 1, 3, 2)

    factors = np.zeros_like(identity)
    factors[:count, :count] = (np.eye(count) - 1) / count
    factors[count, :count] = 1 / count
    new_diagonal = identity * np.where(is_column, 1 - 1 / count, 1)
    power = products / root / root_as_row * factors + new_diagonal
    if (idle := _FEWEST_ROWS_SQUARED - (count + 1)) > 0:
        power = power.pad(2, rank=4, before=0, after=idle).pad(3, rank=4, before=0, after=idle)
    for _ in range(settings.squarings):
        power = power @ power
    return power.slice(2, count, count + 1).slice(3, 0, count) / root_as_row.slice(3, 0, count)
