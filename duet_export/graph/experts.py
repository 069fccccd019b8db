"""RevIN's gain and shift, and DUET's linear experts, as ONNX nodes."""

import numpy as np

from duet_core.config import ModelConfig
from duet_export.graph.builder import Value, concat
from duet_export.graph.precision import Float32Layers


def mix_experts(
    layers: Float32Layers, config: ModelConfig, centred: Value, spread: Value, gates: Value
) -> Value:
    """Run every expert on every channel in one product, and mix them by the gates.

    `centred` is `[batch, channels, lookback]`, and the experts read it in units of `spread`, which
    is `[batch, channels, 1]`. The tokens are `[batch * channels, width]`.
    """
    experts = config.experts
    gain = layers.weight("revin.gain")
    if layers.scales_rows:
        # A spike would overflow fp16, and would lie outside int8's range.
        peak = centred.abs().reduce("Max").maximum(spread)
        centred = centred / peak
        gain = gain * peak
    rows = centred.reshape(-1, config.lookback).cast(layers.dtype)
    outputs = layers.dense(rows, "experts").reshape(-1, experts, config.width)

    # The experts are linear, so the gain and the spread can scale the few gates, and not the rows.
    routed_rows = config.channels if config.channel_independent else 1
    gates = gates.reshape(-1, routed_rows, experts)
    scaled_gates = (gates * (gain / spread)).reshape(-1, 1, experts).cast(layers.dtype)
    tokens = (scaled_gates @ outputs).reshape(-1, config.width)
    return tokens + _offsets(layers, config, gates)


def _offsets(layers: Float32Layers, config: ModelConfig, gates: Value) -> Value:
    """Write what the experts' biases and RevIN's shift add to each token."""
    shifted_gates = gates * layers.weight("revin.shift")
    if not config.channel_independent:
        gates = gates + np.zeros((config.channels, 1))  # This repeats them for each channel.
    both = concat([gates, shifted_gates], axis=-1).reshape(-1, 2 * config.experts)
    return both.cast(layers.dtype) @ layers.weight("experts.offsets", layers.dtype)
