"""The folded model as ONNX nodes, from raw history to raw forecast."""

import numpy as np
import onnx

from duet_core.config import ModelConfig
from duet_core.data.tensors import FORECAST, HISTORY
from duet_core.model.constants import VARIANCE_EPSILON
from duet_export.formats.metadata import Metadata
from duet_export.graph.builder import Value
from duet_export.graph.folding import split_mean
from duet_export.graph.mask import channel_mask
from duet_export.graph.precision import Float32Layers
from duet_export.graph.router import route
from duet_export.graph.transformer import transform


def write_network(layers: Float32Layers, metadata: Metadata) -> onnx.ModelProto:
    """Between the first step and the last, series are `[batch, channels, time]`."""
    graph, config = layers.graph, metadata.model
    mean, std = metadata.scaling.mean[:, None], metadata.scaling.std[:, None]

    with graph.scope("scaler"):
        # Without the idle reshape, ONNX Runtime moves the transpose past RevIN, which then works
        # on strips only as long as there are channels.
        raw = graph.input(HISTORY).transpose(0, 2, 1).reshape(-1, config.channels, config.lookback)
        # Counted from the window's first value, which is exact for a stuck or quiet channel.
        # RevIN would magnify any rounding there 300 times.
        first = raw.slice(2, 0, 1)
        high, low = split_mean(mean)
        changes = (raw - first) * (1 / std)
        series = changes + (first - high - low) * (1 / std)
    with graph.scope("router"):
        gates = route(layers, config, series)
    with graph.scope("revin"):
        mean_change = changes.reduce("Mean")
        centred = changes - mean_change
        spread = ((centred * centred).reduce("Mean") + VARIANCE_EPSILON).sqrt()
    with graph.scope("experts"):
        tokens = _experts(layers, config, centred, spread, gates)

    if config.channels > 1:
        with graph.scope("mask"):
            mask = channel_mask(layers, metadata, raw, series)
        with graph.scope("transformer"):
            tokens = transform(layers, config, tokens, mask)

    with graph.scope("head"):
        normalised = layers.dense(tokens, "head").cast(np.float32)
        normalised = normalised.reshape(-1, config.channels, config.horizon)
        # RevIN and the scaler are undone together, as one slope and one offset a channel.
        slope = spread * layers.exact("revin.inverse_gain")
        offset = (mean_change - slope * layers.exact("revin.shift")) * std + first
        forecast = (normalised * (slope * std) + offset).transpose(0, 2, 1)
    return graph.model(metadata.signature, {FORECAST: forecast})


def _experts(
    layers: Float32Layers, config: ModelConfig, centred: Value, spread: Value, gates: Value
) -> Value:
    """Every expert on every row in one product, then mixed by the gates."""
    experts, gain = config.experts, layers.exact("revin.gain")
    if layers.scales_rows:
        peak = centred.op("Abs").reduce("Max").op("Max", spread)
        centred, gain = centred / peak, gain * peak
    gain = gain / spread  # on the few gates, not on the long rows
    outputs = layers.dense(centred.reshape(-1, config.lookback).cast(layers.dtype), "experts")

    gates = gates.reshape(-1, config.channels if config.channel_independent else 1, experts)
    mixing = (gates * gain).reshape(-1, 1, experts).cast(layers.dtype)
    tokens = mixing @ outputs.reshape(-1, experts, config.width)
    shifted = gates * layers.exact("revin.shift")
    if not config.channel_independent:
        gates = gates + np.zeros((config.channels, 1))
    both = gates.op("Concat", shifted, axis=-1).reshape(-1, 2 * experts).cast(layers.dtype)
    return tokens.reshape(-1, config.width) + both @ layers.weight("experts.offsets")
