"""The folded model as ONNX nodes, from raw history to raw forecast."""

from typing import NamedTuple

import numpy as np
import onnx

from duet_core.config import ModelConfig
from duet_core.data.tensors import FORECAST, HISTORY, LOWER, UPPER
from duet_core.model.constants import VARIANCE_EPSILON
from duet_export.formats.metadata import Metadata
from duet_export.graph.builder import Value
from duet_export.graph.folding import split_mean
from duet_export.graph.known import KnownWriter
from duet_export.graph.mask import channel_mask
from duet_export.graph.precision import Float32Layers
from duet_export.graph.router import route
from duet_export.graph.transformer import transform


class _Moments(NamedTuple):
    """A series less its mean, and its moments."""

    centred: Value
    mean: Value
    variance: Value
    std: Value


def _moments(series: Value) -> _Moments:
    mean = series.reduce("Mean")
    centred = series - mean
    variance = (centred * centred).reduce("Mean")
    return _Moments(centred, mean, variance, (variance + VARIANCE_EPSILON).sqrt())


def write_network(layers: Float32Layers, metadata: Metadata) -> onnx.ModelProto:
    """Between the first step and the last, series are `[batch, channels, time]`."""
    graph, config = layers.graph, metadata.model
    mean, std = metadata.scaling.mean[:, None], metadata.scaling.std[:, None]

    with graph.scope("scaler"):
        raw = graph.input(HISTORY).time_last(config.channels, config.lookback)
        # Counted from the window's first value, which is exact for a stuck or quiet channel.
        # RevIN would magnify any rounding there 300 times.
        first = raw.slice(2, 0, 1)
        high, low = split_mean(mean)
        changes, level = (raw - first) * (1 / std), (first - high - low) * (1 / std)
        series = changes + level
    with graph.scope("router"):
        gates = route(layers, config, series)
    with graph.scope("mask"):
        mask = channel_mask(layers, metadata, raw, series) if config.channels > 1 else None
    with graph.scope("revin"):
        window = _moments(changes)

    if not config.known_levels:
        normalised, slope, offset = _duet(layers, config, window, gates, mask)
    else:
        with graph.scope("known"):
            known, in_window_units = KnownWriter(layers, metadata), window.centred / window.std
            adjusted = known.remove(in_window_units)
            normalised, slope, offset = _duet(layers, config, _moments(adjusted), gates, mask)
            summary = window.mean + level, window.std, in_window_units, adjusted
            normalised = known.restore(normalised * slope + offset, *summary)
        slope, offset = window.std, window.mean

    with graph.scope("output"):
        # RevIN and the scaler are undone together, as one slope and one offset a channel.
        forecast = (normalised * (slope * std) + (offset * std + first)).transpose(0, 2, 1)
        outputs = {FORECAST: _clipped(forecast, config)}
        if metadata.levels:
            outputs |= _bounds(metadata, outputs[FORECAST], window.variance)
    return graph.model(metadata.signature, outputs)


def _duet(
    layers: Float32Layers, config: ModelConfig, window: _Moments, gates: Value, mask: Value | None
) -> tuple[Value, Value, Value]:
    """The head's output, and the slope and offset that undo RevIN."""
    graph = layers.graph
    with graph.scope("experts"):
        tokens = _experts(layers, config, window.centred, window.std, gates)
    if mask is not None:
        with graph.scope("transformer"):
            tokens = transform(layers, config, tokens, mask)
    with graph.scope("head"):
        normalised = layers.dense(tokens, layers.weights.head).cast(np.float32)
        slope = window.std * layers.exact(layers.weights.inverse_gain)
        offset = window.mean - slope * layers.exact(layers.weights.shift)
        return normalised.reshape(-1, config.channels, config.horizon), slope, offset


def _clipped(raw: Value, config: ModelConfig) -> Value:
    # Not Relu or Max, which some runtimes let turn a NaN into zero.
    return (raw + raw.op("Abs")) * 0.5 if config.non_negative else raw


def _bounds(metadata: Metadata, forecast: Value, variance: Value) -> dict[str, Value]:
    """`[batch, levels, horizon, channels]`, as `Metadata.bounds` gives them."""
    config, intervals = metadata.model, metadata.intervals
    assert intervals is not None
    quantiles = np.stack([intervals.quantile(level, config.channels) for level in metadata.levels])
    spread = (variance.sqrt() + intervals.floor).reshape(-1, 1, 1, config.channels)
    half = spread * (quantiles * metadata.scaling.std)
    centre = forecast.reshape(-1, 1, config.horizon, config.channels)
    return {LOWER: _clipped(centre - half, config), UPPER: centre + half}


def _experts(
    layers: Float32Layers, config: ModelConfig, centred: Value, spread: Value, gates: Value
) -> Value:
    """Every expert on every row in one product, then mixed by the gates."""
    experts, gain = config.experts, layers.exact(layers.weights.gain)
    if layers.scales_rows:
        peak = centred.op("Abs").reduce("Max").op("Max", spread)
        centred, gain = centred / peak, gain * peak
    gain = gain / spread  # on the few gates, not on the long rows
    outputs = layers.dense(
        centred.reshape(-1, config.lookback).cast(layers.dtype), layers.weights.experts
    )

    gates = gates.reshape(-1, config.channels if config.channel_independent else 1, experts)
    mixing = (gates * gain).reshape(-1, 1, experts).cast(layers.dtype)
    tokens = mixing @ outputs.reshape(-1, experts, config.width)
    shifted = gates * layers.exact(layers.weights.shift)
    if not config.channel_independent:
        gates = gates + np.zeros((config.channels, 1))
    both = gates.op("Concat", shifted, axis=-1).reshape(-1, 2 * experts).cast(layers.dtype)
    return tokens.reshape(-1, config.width) + both @ layers.narrowed(layers.weights.expert_offsets)
