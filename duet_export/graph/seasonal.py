"""The seasonal head of `duet_core.model.seasonal` as ONNX nodes, on `[rows, ...]`.

Only the layers that summarise a window may lose precision. The others hold few weights, and their
errors would go straight into the forecast.
"""

import numpy as np

from duet_core.config import ModelConfig
from duet_core.data.arrays import Integers
from duet_core.model.constants import ERROR_FLOOR, NEAR_ZERO, REACH, STEP_WIDTH, WINDOW_WIDTH
from duet_core.model.lags import SCATTERS, STEP_EXPERTS, WINDOW_EXPERTS, Filter, Tables, tables_of
from duet_export.graph.builder import Value
from duet_export.graph.precision import Float32Layers


def seasonal_head(
    layers: Float32Layers, config: ModelConfig, series: Value, zero: Value, tokens: Value | None
) -> tuple[Value, Value]:
    """Return the mean, `[rows, horizon, 1]`, and its log increments, with the horizon last."""
    table, series = tables_of(config), series.reshape(-1, config.lookback)
    zero = zero.reshape(-1, 1)
    stretched = series if len(table.stretch) == config.lookback else _rows(series, table.stretch)
    errors, shape = _score_rules(layers, table, stretched, zero)
    unit, of_window = errors.reduce("Mean"), series @ layers.weight("reader.of_window")
    level, changes = of_window.slice(1, 0, 1), of_window.slice(1, 1, WINDOW_EXPERTS)
    to_zero = (zero - level) / unit
    experts = _joined(_joined(changes, level * -1) / unit, _squashed(to_zero))
    sizes = _joined(errors / unit, unit, to_zero.op("Abs").op("Min", 1e3) + 1)

    read = _joined(sizes.op("Log"), shape, _squashed(experts)).cast(layers.dtype)
    summary = layers.dense(read, "seasonal.read")
    if tokens is not None:
        summary = summary + layers.dense(tokens, "of_token")
    of_channel = layers.weight("of_channel", layers.dtype).transpose(1, 0)
    summary = summary.reshape(-1, config.channels, WINDOW_WIDTH) + of_channel
    summary = summary.relu().reshape(-1, WINDOW_WIDTH)
    summary += layers.dense(layers.dense(summary, "seasonal.think").relu(), "seasonal.settle")
    steering = layers.dense(summary, "seasonal.steer").cast(np.float32)

    def dense(rows: Value, layer: str) -> Value:
        product, bias = rows @ layers.weight(f"seasonal.{layer}.weight"), f"seasonal.{layer}.bias"
        return product + layers.weight(bias) if bias in layers.weights else product

    gates = steering.slice(1, 4 * STEP_WIDTH, 4 * STEP_WIDTH + WINDOW_EXPERTS + 1)
    carried = dense(gates * experts, "carry").reshape(-1, 1, STEP_WIDTH)
    parts = steering.slice(1, 0, 4 * STEP_WIDTH).reshape(-1, 4, STEP_WIDTH)
    gain, shift, *biases = (parts.slice(1, at, at + 1) for at in range(4))
    level, unit = level.reshape(-1, 1, 1), unit.reshape(-1, 1, 1)
    of_steps = _step_experts(layers, table, series, stretched) / unit
    state = dense(_squashed(of_steps), "step") + layers.weight("seasonal.about_steps")
    state = state * gain + shift
    for block, bias in enumerate(biases):
        state += dense((dense(state, f"up.{block}") + bias).relu(), f"down.{block}")
    change = (dense(state, "weigh") * of_steps + state * carried) @ np.ones((STEP_WIDTH, 1))
    return level + unit * change, dense(state, "spread").transpose(0, 2, 1) + unit.op("Log")


def _rows(series: Value, which: Integers) -> Value:
    return series.op("Gather", series.graph.constant(which, np.int64), axis=1)


def _joined(first: Value, *others: Value) -> Value:
    return first.op("Concat", *others, axis=1)


def _squashed(value: Value) -> Value:
    return value / (value.op("Abs") * (1 / REACH) + 1)


def _filtered(series: Value, length: int, table: Filter, weights: Value) -> Value:
    series = series.reshape(-1, 1, length)
    starts = (length - table.rows - lag for lag in table.lags)
    return weights @ _joined(*(series.slice(2, start, start + table.rows) for start in starts))


def _score_rules(
    layers: Float32Layers, table: Tables, stretched: Value, zero: Value
) -> tuple[Value, Value]:
    across, within, length = table.across_cycles, table.within_cycle, len(table.stretch)
    fading = layers.weight("reader.fading")
    residuals = _filtered(stretched, length, across, layers.weight("reader.across_cycles"))
    errors = _filtered(residuals, across.rows, within, layers.weight("reader.within_cycle"))
    count = len(across.weights) * len(within.weights) * table.fading.shape[1]
    errors = (errors.op("Abs").reshape(-1, within.rows) @ fading).reshape(-1, count)
    recent = stretched.slice(1, length - within.rows, length)
    skew = (recent * recent.op("Abs")) @ fading
    off_zero = ((recent - zero).op("Abs") * (1 / NEAR_ZERO)).op("Min", 1) @ fading
    return errors + ERROR_FLOOR, _joined(skew / (skew.op("Abs") + 1), off_zero)


def _step_experts(layers: Float32Layers, table: Tables, series: Value, stretched: Value) -> Value:
    (cycles, columns), count = table.of_levels.shape, STEP_EXPERTS + SCATTERS
    levels = stretched.reshape(-1, cycles, table.cycle).reduce("Mean", keep=False)
    of_levels = (levels @ layers.weight("reader.of_levels")).reshape(-1, 1, columns)
    by_phase = _rows(series, table.phase_rows) @ layers.weight("reader.of_phases") + of_levels
    phases, ahead = len(table.phase_rows), columns // count
    by_cycle = by_phase.reshape(-1, phases, ahead, count).transpose(0, 2, 1, 3)
    by_step = by_cycle.reshape(-1, ahead * phases, count).slice(1, 0, len(table.about_steps))
    # The larger of a number and its negative is its size, which is what a scatter gives.
    return by_step.op("Max", by_step * np.where(np.arange(count) < STEP_EXPERTS, 1, -1))
