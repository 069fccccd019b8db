"""What the seasonal head reads of a window, `duet_core.model.features`, as ONNX nodes.

The model squashes an expert as `reach * softsign(expert / reach)`. Here the experts are counted in
`reach` units from the start, so that squashing is one node, and only the short series is divided.
"""

from math import ceil
from typing import NamedTuple

import numpy as np

from duet_core.config import ModelConfig
from duet_core.data.arrays import Floats
from duet_core.head_config import (
    FILTER_LAGS,
    MEMORIES,
    RESIDUAL_KINDS,
    RULE_ERRORS,
    STEP_EXPERTS,
    WINDOW_EXPERTS,
    HeadConfig,
)
from duet_core.model.lags import Layout, Tables, nearest_lags, tables_of
from duet_export.graph.builder import Value, concat
from duet_export.graph.precision import Float32Layers
from duet_export.graph.window import Window


class Features(NamedTuple):
    """The network's inputs. Experts are counted from the newest level, in the `expert_unit`."""

    unit: Value  # [series, 1]: the naive rules' mean error
    expert_unit: Value  # [series, 1]: `reach` times that
    to_mean: Value  # [series, 1]: the expert that leads from the newest level to the window's mean
    statistics: list[Value]  # Joined, they are [series, statistics].
    window_experts: Value  # [series, window features]
    step_experts: Value  # [steps, series, step features]


class _Scores(NamedTuple):
    errors: Value  # [series, RULE_ERRORS]
    statistics: list[Value]  # These are the skew, the share off zero, and any coverage.


def read_features(
    layers: Float32Layers, config: ModelConfig, series: Value, zero: Value, window: Window | None
) -> Features:
    """Read standardised series, in whose units a raw 0 lies at `zero`, one value for each series.

    For a head that reads raw windows, `series` is `window` with its absent cells filled.
    """
    head = config.head_config
    tables = tables_of(config)
    flat = series.reshape(-1, len(tables.of_window))
    cycles = series if window is not None else _whole_cycles(tables, flat)
    scores = _score_rules(layers, head, tables, cycles, zero, window)
    in_unit = np.arange(RULE_ERRORS)[:, None] < head.unit_errors
    unit = scores.errors @ (in_unit / head.unit_errors)
    expert_unit = unit * head.reach
    in_expert_units = flat / expert_unit

    # The first column is the newest level. Its negative is the way to the mean, which is zero.
    of_window = layers.weight("reader.of_window")
    of_level, of_changes = of_window.split(1, [1, WINDOW_EXPERTS - 1])
    experts = in_expert_units @ concat([of_changes, -of_level], axis=1)
    to_mean = experts.slice(1, WINDOW_EXPERTS - 1, WINDOW_EXPERTS)
    to_zero = zero.reshape(-1, 1) / expert_unit + to_mean
    from_zero = (to_zero.abs() * head.reach + 1).minimum(head.far_from_zero + 1)

    statistics = [concat([scores.errors / unit, unit, from_zero], axis=1).log(), *scores.statistics]
    if window is not None:
        statistics += window.statistics
    levels = cycles.reduce("Mean", keep=False) / expert_unit
    return Features(
        unit=unit,
        expert_unit=expert_unit,
        to_mean=to_mean,
        statistics=statistics,
        window_experts=concat([experts, to_zero.softsign()], axis=1),
        step_experts=_step_experts(layers, head, tables, in_expert_units, levels),
    )


def _whole_cycles(tables: Tables, flat: Value) -> Value:
    """Lay out a full window as `[series, cycles, phases]`, with its first cycle repeated before."""
    layout = tables.layout
    repeated_rows = tables.whole_cycles[: -len(tables.of_window)]
    if len(repeated_rows):
        flat = concat([flat.gather(1, repeated_rows), flat], axis=1)
    return flat.reshape(-1, layout.cycles, layout.cycle)


def _score_rules(
    layers: Float32Layers,
    head: HeadConfig,
    tables: Tables,
    cycles: Value,
    zero: Value,
    window: Window | None,
) -> _Scores:
    """Average the naive rules' errors over the newest rows, and describe those rows."""
    layout = tables.layout
    fading = layers.weight("reader.fading")
    rules = _rules(layers, tables, cycles)  # Each is [series, kinds, 1, scored rows].
    recent = rules[0].slice(1, 0, 1)  # The first rule of the first kind is the row itself.
    off_zero = (recent - zero.reshape(-1, 1, 1, 1)).abs().ramp(slope=1 / head.near_zero)
    shape = concat([recent * recent.abs(), off_zero], axis=2)

    if window is None:
        errors = concat([rule.abs() @ fading for rule in rules], axis=2)
        shape = shape @ fading
        coverages = []
    else:
        assert head.window is not None
        present = window.weights.ramp(1 - head.window.filled_weight, head.window.filled_weight)
        itself, counted = _counted(layout, present)
        coverage = counted @ fading  # [series, kinds, 1, memories]
        errors = concat([(rule.abs() * counted) @ fading for rule in rules], axis=2) / coverage
        shape = (shape * itself) @ fading / coverage.slice(1, 0, 1)
        coverages = [coverage.reshape(-1, RESIDUAL_KINDS * MEMORIES)]

    # `_rules` left out each rule's first weight. The runtime repeats these when it loads.
    first_weights = layers.weight("reader.within_cycle").slice(1, 0, 1).abs()
    factors = (first_weights * np.ones((RESIDUAL_KINDS, 1, MEMORIES))).reshape(RULE_ERRORS)
    errors = errors.reshape(-1, RULE_ERRORS) * factors + head.error_floor
    skew, share_off_zero = shape.reshape(-1, 2 * MEMORIES).split(1, [MEMORIES, MEMORIES])
    return _Scores(errors, [skew.softsign(), share_off_zero, *coverages])


def _rules(layers: Float32Layers, tables: Tables, cycles: Value) -> list[Value]:
    """Write each rule's signed errors on the scored rows, divided by the rule's first weight."""
    layout = tables.layout
    across = tables.across_cycles
    # The filter across cycles reads whole cycles, so one Gather copies a few long stretches.
    filtered_cycles = ceil(across.rows / layout.cycle)
    length = filtered_cycles * layout.cycle
    newest = np.arange(layout.cycles - filtered_cycles, layout.cycles)
    # The row itself is added last. Four equal quarters then cancel it exactly, where any rounding
    # would show in the logarithm of a periodic series' errors.
    oldest_first = np.arange(FILTER_LAGS)[::-1]
    cycles_back = np.array(across.lags)[oldest_first, None] // layout.cycle
    lagged = cycles.gather(1, newest - cycles_back).reshape(-1, FILTER_LAGS, length)
    residuals = layers.weight("reader.across_cycles").gather(1, oldest_first) @ lagged
    residuals = residuals.reshape(-1, RESIDUAL_KINDS, 1, length)

    # The filter within a cycle is mostly zeros and ones, so sums beat a product.
    lagged_residuals = [
        residuals.slice(3, length - lag - layout.scored, length - lag)
        for lag in tables.within_cycle.lags
    ]
    return [
        _weighted_sum(lagged_residuals, weights / weights[0])
        for weights in layers.weights["reader.within_cycle"]
    ]


def _weighted_sum(terms: list[Value], weights: Floats) -> Value:
    """Add up terms, of which the first has a weight of 1, with no product where none is needed."""
    result = terms[0]
    for term, weight in zip(terms[1:], weights[1:], strict=True):
        if weight == 1:
            result = result + term
        elif weight == -1:
            result = result - term
        elif weight == -2:  # The runtime shares the first of these with the rule that ends there.
            result = result - term - term
        elif weight != 0:
            result = result + term * weight
    return result


def _counted(layout: Layout, present: Value) -> tuple[Value, Value]:
    """Write how much each scored row counts by itself, and then for each kind of rule.

    They are `[series, 1, 1, rows]` and `[series, kinds, 1, rows]`. An error counts if both its row
    and the row that predicts it were seen.
    """
    present = present.reshape(-1, 1, 1, layout.rows)

    def lagged(lag: int) -> Value:
        return present.slice(3, layout.rows - lag - layout.scored, layout.rows - lag)

    itself = lagged(0)
    by_lag = {0: itself}
    for lag in nearest_lags(layout):
        if lag not in by_lag:
            by_lag[lag] = itself * lagged(lag)
    return itself, concat([by_lag[lag] for lag in nearest_lags(layout)], axis=1)


def _step_experts(
    layers: Float32Layers, head: HeadConfig, tables: Tables, flat: Value, levels: Value
) -> Value:
    """Write `[steps, series, step features]`, from the series and the levels of its cycles."""
    phases, sources = tables.phase_rows.shape
    features = head.step_features
    cycles_ahead = tables.of_levels.shape[1] // features
    horizon = len(tables.about_steps)

    def for_each_cycle_ahead(name: str) -> Value:
        return layers.weight(name).reshape(-1, cycles_ahead, features).transpose(1, 0, 2)

    # With time first, Gather copies a row of every series at once, and not one number at a time.
    rows = flat.transpose(1, 0).gather(0, tables.phase_rows.T).transpose(1, 2, 0)
    of_rows = rows.reshape(-1, sources) @ for_each_cycle_ahead("reader.of_phases")
    of_levels = for_each_cycle_ahead("reader.of_levels").reshape(cycles_ahead, 1, -1, features)
    experts = of_rows.reshape(cycles_ahead, phases, -1, features) + levels @ of_levels
    experts = experts.reshape(cycles_ahead * phases, -1, features)
    if cycles_ahead * phases > horizon:
        experts = experts.slice(0, 0, horizon)
    # The larger of a number and its negative is its size, which is what a scatter is.
    return experts.maximum(experts * np.where(np.arange(features) < STEP_EXPERTS, 1, -1))
