"""The regression on known values, `duet_core.model.regression`, as ONNX nodes.

Tensors over time are `[batch, channels, kinds, rows]`. A kind is a column, or the target, and an
axis along which nothing differs has a length of one.
"""

from math import ceil

import numpy as np

from duet_core.config import ModelConfig
from duet_core.head_config import RegressionConfig
from duet_core.model.lags import layout_of
from duet_core.model.window_tables import NO_INFORMATION, TINY, window_tables
from duet_export.graph.builder import Value, concat
from duet_export.graph.precision import Float32Layers
from duet_export.graph.readings import Bulk, Readings

_TIME = 3  # This is the axis of the rows.

# TensorRT unrolls the products of a very small matrix, so that its time to build doubles with each
# squaring. A smaller matrix is therefore padded with zeros to this size.
_FEWEST_ROWS_SQUARED = 8


def known_effects(
    layers: Float32Layers, config: ModelConfig, known: Value, readings: Readings, bulk: Bulk
) -> tuple[Value, Value]:
    """Write what the known values add in raw units, to each past row and to each future step.

    `known` is scaled, finite and `[batch, features, rows + horizon]`. The results are
    `[series, cycles, phases]` and `[batch, channels, horizon]`.
    """
    settings = config.head_config.regression
    layout = layout_of(config)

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
    target = (bulk.from_low / width).clip(-settings.furthest, settings.furthest)

    columns = _columns(layers, config, known)
    sizes = over_time((target + bulk.low / width).abs())
    level = (shares * sizes).reduce("Sum")
    shape = _shape(layers, config, sizes, shares, level)
    past_shape = past(shape)
    stored = layers.weight("raw.regression.stored").reshape(config.channels, 1, -1)
    stored_effect = (level * stored) @ columns

    # Each column is scaled so that its readings run from 0 to 1. A constant one becomes 0.
    past_columns = past(columns)
    unless_kept = over_time(readings.unless_kept)
    lowest = (past_columns + unless_kept).reduce("Min")
    highest = (past_columns - unless_kept).reduce("Max")
    in_range = (columns - lowest) / (highest - lowest + settings.least_range)
    in_range = in_range.clip(-settings.margin, 1 + settings.margin)

    unexplained = over_time(target) - past_shape * past(stored_effect)
    both = concat([past_shape * past(in_range), unexplained], axis=2)
    effect = stored_effect + _fit(config, both, weights, over_time(readings.kept)) @ in_range
    usual_effect = (shares * past(effect)).reduce("Sum")
    raw_effect = shape * (effect - usual_effect) * per_series(bulk.width)
    before, ahead = raw_effect.split(_TIME, [layout.rows, config.horizon])
    return (
        before.reshape(-1, layout.cycles, layout.cycle),
        ahead.reshape(-1, config.channels, config.horizon),
    )


def _never_zero(total: Value) -> Value:
    """Add `NO_INFORMATION`. Some graph optimisers delete so small an addition, but not a bound."""
    return (total + NO_INFORMATION).at_least(NO_INFORMATION)


def _shape(
    layers: Float32Layers, config: ModelConfig, sizes: Value, shares: Value, level: Value
) -> Value:
    """Write the factor on each row's effects, `[batch, channels, 1, rows + horizon]`.

    Where a channel's effects are proportional, it is the phase's usual size over the level.
    """
    layout = layout_of(config)
    phases = layout.cycle if layout.has_season else 1
    steps = layout.rows + config.horizon

    def total_of_each_phase(rows: Value) -> Value:
        return rows.reshape(-1, config.channels, layout.rows // phases, phases).reduce("Sum", 2)

    excess = total_of_each_phase(shares * (sizes - level))
    relative = excess / (_never_zero(total_of_each_phase(shares)) * _never_zero(level))
    proportional = layers.weight("raw.regression.proportional").reshape(config.channels, 1, 1)
    # Adding a column of ones also repeats the phases, for every cycle of the past and the future.
    cycles = ceil(steps / phases)
    repeated = relative * proportional + np.ones((cycles, 1))
    return repeated.reshape(-1, config.channels, 1, cycles * phases).slice(_TIME, 0, steps)


def _columns(layers: Float32Layers, config: ModelConfig, known: Value) -> Value:
    """Write the regression's columns, `[batch, 1, columns, rows + horizon]`."""
    low = layers.weight("raw.regression.low").reshape(-1, 1)
    high = layers.weight("raw.regression.high").reshape(-1, 1)
    values = layers.weight("raw.regression.selector").transpose(1, 0) @ known
    columns = values.maximum(low).minimum(high)
    is_category = layers.weights["raw.regression.low"] == layers.weights["raw.regression.high"]
    if is_category.any():
        # Such a column is 1 at its category. Bounded, it holds that category's number throughout.
        marks = columns.equals(values).as_float()
        columns = columns * ~is_category[:, None] + marks * is_category[:, None]
    steps = layout_of(config).rows + config.horizon
    return columns.reshape(-1, 1, len(is_category), steps)


def _fit(config: ModelConfig, both: Value, weights: Value, kept: Value) -> Value:
    """Write the coefficients, `[batch, channels, 1, columns]`. `both` ends with the target."""
    settings = config.head_config.regression
    layout = layout_of(config)

    def row_before(value: Value) -> Value:
        """The first row has no row before it, so it gets a zero, and then weighs nothing."""
        return value.slice(_TIME, 0, layout.rows - 1).pad(_TIME, rank=4, before=1, after=0)

    by_age = np.pad(window_tables(layout).regression_weights, (1, 0))
    weights = weights.minimum(row_before(weights)) * by_age
    is_pair = kept * row_before(kept)
    changes = _less_phase_means(config, both - row_before(both) * settings.persistence, weights)

    products = (changes * weights) @ changes.transpose(0, 1, 3, 2)
    swings = (changes * changes * is_pair).reduce("Sum")
    ridge = settings.prior_swings / _never_zero(swings) + settings.ridge
    return _solve(settings, products, ridge)


def _less_phase_means(config: ModelConfig, series: Value, weights: Value) -> Value:
    """Take out each phase's weighted mean, since the head forecasts the season anyway."""
    layout = layout_of(config)
    kinds = config.head_config.regression.columns + 1
    by_phase = (layout.cycles, layout.cycle) if layout.has_season else (layout.rows,)
    series = series.reshape(-1, kinds, *by_phase)
    weights = weights.reshape(-1, 1, *by_phase)
    shares = weights / weights.reduce("Sum", axis=2).at_least(TINY)
    centred = series - (shares * series).reduce("Sum", axis=2)
    return centred.reshape(-1, config.channels, kinds, layout.rows)


def _solve(settings: RegressionConfig, products: Value, ridge: Value) -> Value:
    """Solve the ridge regression whose products of columns and target are given.

    Scaled to a unit diagonal, the system is `matrix @ x = right`. The model sums the powers of
    `step = 1 - matrix / n`, times `right / n`. Here both lie in one matrix, whose last row is
    `[right / n, 1]`. Each squaring of that doubles the terms that its last row has summed.
    """
    count = settings.columns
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
