"""The graph's outputs, in raw units: the forecast, and any quantiles and bounds.

All arrays of a forecast are one tensor, `[batch, channels, arrays, horizon]`: the point forecast,
the quantiles of single steps, and any of running totals. Channels move to the last axis only at the
end, where no operator is left to work on strips as short as there are channels.
"""

from typing import NamedTuple

import numpy as np

from duet_core.config import ModelConfig
from duet_core.data.arrays import (
    FORECAST,
    LOWER,
    QUANTILES,
    SUM_QUANTILES,
    UPPER,
    Booleans,
    interval_quantiles,
)
from duet_core.data.bands import interpolation
from duet_core.model.pretrained import median_offsets
from duet_export.formats.metadata import Metadata
from duet_export.graph.builder import Builder, Value, concat
from duet_export.graph.folding import quantile_mix

# By these names, calibration finds the constants to change and the tensor to measure.
MIXES = ("quantile_mix", "sum_quantile_mix")
HALF_WIDTHS = "half_widths"
INTERVAL_FLOOR = "interval_floor"
UNCLIPPED = "unclipped"

# This is the floor of a channel that has none. It is finite, so that it makes no NaN.
_NO_FLOOR = -3e38


class Steps(NamedTuple):
    """A model's forecast in raw units. Whatever describes a series is `[batch, channels, 1]`."""

    origin: Value  # It is added last, so that a high level is rounded once.
    change: Value  # [batch, channels, horizon]: the forecast's distance from the origin
    log_increments: Value | None  # [batch, channels, increments, horizon], in the next field's unit
    unit: Value
    scaled_variance: Value | None = None  # A point model's bounds follow its history's variance.
    rests_on_zero: Value | None = None  # It is 1 or 0 for each series of a raw window.


def write_outputs(metadata: Metadata, steps: Steps) -> dict[str, Value]:
    """Write every output of the model's signature."""
    config = metadata.model
    if not config.quantiles:
        forecast = _clipped(
            steps.change + steps.origin, _fixed_floor(steps.origin, config, (-1, 1))
        )
        outputs = {FORECAST: forecast.transpose(0, 2, 1)}
        if metadata.levels:
            assert steps.scaled_variance is not None
            outputs |= conformal_bounds(metadata, outputs[FORECAST], steps.scaled_variance)
        return outputs

    floor = _floor(config, steps)
    unclipped = steps.origin.graph.named(_all_arrays(metadata, steps), UNCLIPPED)
    point, of_steps, *of_totals = _clipped(unclipped, floor).split(2, array_counts(config))
    outputs = {
        FORECAST: _channels_last(config, point, 1).reshape(-1, config.horizon, config.channels),
        QUANTILES: _channels_last(config, of_steps, len(config.quantiles)),
    }
    if config.sums:
        (totals,) = of_totals
        if config.consistent_sums:
            totals = _consistent_totals(config, of_steps, totals, floor)
        outputs[SUM_QUANTILES] = _channels_last(config, totals, len(config.quantiles))
    if metadata.levels:
        outputs |= _bounds_from_quantiles(metadata, outputs[QUANTILES])
    return outputs


def array_counts(config: ModelConfig) -> list[int]:
    """Count the arrays of the point forecast, of the quantiles, and of any totals' quantiles."""
    count = len(config.quantiles)
    return [1, count, count] if config.sums else [1, count]


def _channels_last(config: ModelConfig, arrays: Value, count: int) -> Value:
    if config.channels == 1:
        return arrays.reshape(-1, count, config.horizon, 1)
    return arrays.transpose(0, 2, 3, 1)


def _all_arrays(metadata: Metadata, steps: Steps) -> Value:
    """Write the point and every quantile with one product, before any is clipped."""
    config = metadata.model
    assert steps.log_increments is not None
    per_series = (-1, config.channels, 1, 1)
    change = steps.change.reshape(-1, config.channels, 1, config.horizon)
    sources = [steps.log_increments.exp() * steps.unit.reshape(*per_series), change]
    step_numbers = np.arange(1, config.horizon + 1)
    if config.sums:
        # The head's increments for totals are those of running means.
        sources.append(change.running_sum(axis=3) / step_numbers)
    mix = _mix_of_all_arrays(change.graph, metadata)
    arrays = mix @ concat(sources, axis=2) + steps.origin.reshape(*per_series)
    if not config.sums:
        return arrays
    is_total = np.arange(config.arrays)[:, None] > len(config.quantiles)
    return arrays * np.where(is_total, step_numbers, 1)


def _mix_of_all_arrays(graph: Builder, metadata: Metadata) -> Value:
    """Write the map from the increments, the change and any running mean of it, to each array.

    It is `[channels, arrays, sources]`. The runtime puts it together when it loads, so that
    each kind's calibration stays one named constant.
    """
    config = metadata.model
    mixes = quantile_mix(config, metadata.calibration)
    kinds, channels, _, increments_of_a_kind = mixes.shape
    centres = np.eye(config.increments + kinds)[config.increments :]

    of_point = centres[0].copy()
    if config.is_seasonal and config.head_config.point_is_median:
        of_point[: config.increments] = median_offsets(config)
    rows = [graph.constant(np.tile(of_point, (channels, 1, 1)))]
    for kind, mix in enumerate(mixes):
        before = kind * increments_of_a_kind
        after = len(of_point) - before - increments_of_a_kind
        offsets = graph.constant(mix, name=MIXES[kind]).pad(2, rank=3, before=before, after=after)
        rows.append(offsets + centres[kind])
    return concat(rows, axis=1)


def _fixed_floor(like: Value, config: ModelConfig, shape: tuple[int, ...]) -> Value | None:
    """Return each channel's floor in a shape, or None if no channel is always clipped."""
    if not any(config.clipped):
        return None
    return like.like(np.where(config.clipped, 0, _NO_FLOOR).reshape(shape))


def _floor(config: ModelConfig, steps: Steps) -> Value | None:
    """Write each series' floor, for `[batch, channels, arrays, horizon]`, if any may have one."""
    fixed = _fixed_floor(steps.origin, config, (-1, 1, 1))
    if not config.window_decides_floor:
        return fixed
    assert steps.rests_on_zero is not None
    decided = ((1 - steps.rests_on_zero) * _NO_FLOOR).reshape(-1, config.channels, 1, 1)
    return decided if fixed is None else decided.maximum(fixed)


def _clipped(values: Value, floor: Value | None) -> Value:
    # Some runtimes let Max turn a NaN into the floor. A sum with the value keeps it.
    return values if floor is None else values + (floor - values).relu()


def _consistent_totals(
    config: ModelConfig, steps: Value, totals: Value, floor: Value | None
) -> Value:
    """Write `duet_core.model.quantiles.consistent_totals`, with time as the last axis."""
    is_first: Booleans = np.arange(config.horizon) == 0
    totals = steps * is_first + totals * ~is_first
    if floor is None or config.horizon == 1:
        return totals
    by_step = (totals.maximum(steps) + floor).reshape(-1, config.horizon).transpose(1, 0)
    rising = _running_maximum(by_step, config.horizon).transpose(1, 0)
    # Without a floor, `rising` is far below any total. The last term keeps a NaN.
    shape = (-1, config.channels, len(config.quantiles), config.horizon)
    return totals.maximum(rising.reshape(*shape)) + totals * 0


def _running_maximum(by_step: Value, steps: int) -> Value:
    """Write the maximum so far along the first axis. Each stage looks twice as far back."""
    distance = 1
    while distance < steps:
        earlier = np.maximum(np.arange(steps) - distance, 0)
        by_step = by_step.maximum(by_step.gather(0, earlier))
        distance *= 2
    return by_step


def _bounds_from_quantiles(metadata: Metadata, quantiles: Value) -> dict[str, Value]:
    """Write the bounds, `[batch, levels, horizon, channels]`, between the model's quantiles."""
    config = metadata.model
    # The rows of these weights are each level's lower bound and then its upper one.
    weights = interpolation(config.quantiles, interval_quantiles(metadata.levels))
    flat = quantiles.reshape(-1, len(config.quantiles), config.horizon * config.channels)
    shape = (-1, len(metadata.levels), config.horizon, config.channels)
    return {
        LOWER: (weights[0::2] @ flat).reshape(*shape),
        UPPER: (weights[1::2] @ flat).reshape(*shape),
    }


def conformal_bounds(metadata: Metadata, forecast: Value, variance: Value) -> dict[str, Value]:
    """Write a point model's bounds, `[batch, levels, horizon, channels]`, as `Bands` gives them."""
    config = metadata.model
    graph = forecast.graph
    assert metadata.intervals is not None
    spread = variance.sqrt() + graph.constant(metadata.intervals.floor, name=INTERVAL_FLOOR)
    half_widths = graph.constant(metadata.half_widths(), name=HALF_WIDTHS)
    distance = spread.reshape(-1, 1, 1, config.channels) * half_widths
    centre = forecast.reshape(-1, 1, config.horizon, config.channels)
    floor = _fixed_floor(forecast, config, (-1,))
    return {LOWER: _clipped(centre - distance, floor), UPPER: centre + distance}
