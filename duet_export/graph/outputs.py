"""The graph's outputs, in raw units: the forecast, and any quantiles and bounds."""

import numpy as np

from duet_core.config import ModelConfig
from duet_core.data import arrays
from duet_core.data.arrays import FORECAST, LOWER, QUANTILES, SUM_QUANTILES, UPPER, Booleans
from duet_core.data.bands import interpolation
from duet_export.formats.metadata import Metadata
from duet_export.graph.builder import Value
from duet_export.graph.folding import quantile_mix

# By these names, calibration finds the constants to change and the quantiles to measure.
MIXES = ("quantile_mix", "sum_quantile_mix")
UNCLIPPED = {QUANTILES: "unclipped_quantiles", SUM_QUANTILES: "unclipped_sum_quantiles"}


def write_outputs(
    metadata: Metadata, first: Value, change: Value, increments: Value | None, variance: Value
) -> dict[str, Value]:
    """Write every output from the raw `change` since the `first` row, `[batch, channels, horizon]`.

    That row is added last, so a high level is rounded once. `variance` is each scaled history's.
    """
    outputs = {FORECAST: _clipped((change + first).transpose(0, 2, 1), metadata.model)}
    if increments is not None:
        outputs |= _quantiles(metadata, first, change, increments)
    if metadata.levels and increments is not None:
        outputs |= _bounds_from_quantiles(metadata, outputs[QUANTILES])
    elif metadata.levels:
        outputs |= _conformal_bounds(metadata, outputs[FORECAST], variance)
    return outputs


def _clipped(raw: Value, config: ModelConfig) -> Value:
    # Not Relu or Max, which some runtimes let turn a NaN into zero.
    if (halves := np.where(config.clipped, 0.5, 0)).all():
        return (raw + raw.op("Abs")) * 0.5
    return raw * (1 - halves) + raw.op("Abs") * halves if halves.any() else raw


def _quantiles(metadata: Metadata, first: Value, change: Value, gaps: Value) -> dict[str, Value]:
    config, horizon = metadata.model, metadata.model.horizon
    graph, rows = change.graph, len(config.grid) + 1
    matrices = quantile_mix(config, metadata.calibration)
    mix = [graph.constant(one, name=name) for name, one in zip(MIXES, matrices, strict=False)]
    first = first.reshape(-1, config.channels, 1, 1)
    change = change.reshape(-1, config.channels, 1, horizon)
    kinds = {QUANTILES: change + mix[0] @ (gaps.slice(2, 0, rows) if config.sums else gaps) + first}
    if config.sums:
        # The head's increments are those of running means.
        count = np.arange(1, horizon + 1)
        means = change.op("CumSum", graph.constant(3, np.int64)) / count
        kinds[SUM_QUANTILES] = (means + mix[1] @ gaps.slice(2, rows, 2 * rows) + first) * count
    kinds = {name: one.transpose(0, 2, 3, 1) for name, one in kinds.items()}
    kinds = {
        name: _clipped(graph.named(one, UNCLIPPED[name]), config) for name, one in kinds.items()
    }
    if config.sums and config.consistent_sums:
        kinds[SUM_QUANTILES] = _consistent(kinds[QUANTILES], kinds[SUM_QUANTILES], config)
    return kinds


def _consistent(steps: Value, totals: Value, config: ModelConfig) -> Value:
    """Write `duet_core.model.quantiles.consistent_totals`."""
    is_first: Booleans = (np.arange(config.horizon) == 0)[:, None]
    totals = steps * is_first + totals * ~is_first
    if not any(config.clipped):
        return totals
    window = {"kernel_shape": [config.horizon, 1], "pads": [config.horizon - 1, 0, 0, 0]}
    rising = totals.op("Max", steps).op("MaxPool", **window)
    return rising * config.clipped + totals * [not one for one in config.clipped]


def _bounds_from_quantiles(metadata: Metadata, quantiles: Value) -> dict[str, Value]:
    config = metadata.model
    weights = interpolation(config.quantiles, arrays.interval_quantiles(metadata.levels))
    flat = quantiles.reshape(-1, len(config.quantiles), config.horizon * config.channels)
    shape = -1, len(metadata.levels), config.horizon, config.channels
    sides = {LOWER: weights[0::2], UPPER: weights[1::2]}
    return {name: (side @ flat).reshape(*shape) for name, side in sides.items()}


def _conformal_bounds(metadata: Metadata, forecast: Value, variance: Value) -> dict[str, Value]:
    """`[batch, levels, horizon, channels]`, as `Bands.around` gives them."""
    config, intervals = metadata.model, metadata.intervals
    assert intervals is not None
    spread = (variance.sqrt() + intervals.floor).reshape(-1, 1, 1, config.channels)
    half = spread * metadata.half_widths()
    centre = forecast.reshape(-1, 1, config.horizon, config.channels)
    return {LOWER: _clipped(centre - half, config), UPPER: centre + half}
