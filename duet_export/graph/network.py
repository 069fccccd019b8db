"""The folded model as ONNX nodes, from raw history to raw forecast."""

import math

import numpy as np
import onnx

from duet_core.config import ModelConfig
from duet_core.constants import NORM_EPSILON, VARIANCE_EPSILON
from duet_core.data.scaler import Scaler
from duet_export.graph.builder import Builder
from duet_export.graph.decisions import channel_mask, route
from duet_export.graph.folding import score_lift, split_mean
from duet_export.graph.precision import Float32Layers
from duet_export.runtime.metadata import INPUT, OUTPUT, Distances


def write_network(
    layers: Float32Layers, config: ModelConfig, scaler: Scaler, distances: Distances
) -> onnx.ModelProto:
    graph, weights = layers.graph, layers.weights
    channels, lookback = config.channels, config.lookback

    with graph.scope("scaler"):
        # Without the idle reshape, ONNX Runtime moves the transpose past RevIN, which then works
        # on strips only as long as there are channels.
        raw = graph.reshape(graph.Transpose(INPUT, perm=[0, 2, 1]), -1, channels, lookback)
        # Counted from the window's first value, which is exact for a stuck or quiet channel.
        # RevIN would magnify any rounding there 300 times.
        first = graph.slice(raw, 2, 0, 1)
        inverse_std = graph.constant(1 / scaler.std[:, None])
        changes = graph.Mul(graph.Sub(raw, first), inverse_std)
        high, low = (graph.constant(part[:, None]) for part in split_mean(scaler.mean))
        level = graph.Mul(graph.Sub(graph.Sub(first, high), low), inverse_std)
        series = graph.Add(changes, level)
        rows = graph.reshape(series, -1, lookback)
    with graph.scope("router"):
        joint = (
            None if config.channel_independent else graph.ReduceMean(series, axes=[1], keepdims=0)
        )
        gates = route(graph, joint or rows, weights, config)
    with graph.scope("revin"):
        mean = graph.ReduceMean(changes, axes=[-1])
        centred = graph.Sub(changes, mean)
        variance = graph.ReduceMean(graph.Mul(centred, centred), axes=[-1])
        spread = graph.Sqrt(graph.Add(variance, graph.constant(VARIANCE_EPSILON)))
    with graph.scope("experts"):
        tokens = _experts(layers, config, centred, spread, gates)

    if channels > 1:
        with graph.scope("mask"):
            if distances == "float64":
                rows = graph.reshape(_scaled_exactly(graph, raw, scaler), -1, lookback)
            mask = layers.narrow(channel_mask(graph, rows, weights, config, distances))
            if config.heads > 1:
                mask = graph.reshape(mask, -1, 1, channels, channels)
        for index in range(config.layers):
            with graph.scope(f"layer{index}"):
                tokens = _layer(layers, config, f"layer{index}", tokens, mask)

    with graph.scope("head"):
        if channels > 1:  # its affine step is in the head's weights
            ones = graph.constant(np.ones(config.width), layers.dtype)
            tokens = graph.LayerNormalization(tokens, ones, epsilon=NORM_EPSILON)
        forecast = layers.widen(layers.dense(tokens, "head"))
        forecast = graph.reshape(forecast, -1, channels, config.horizon)
        _restore(layers, scaler, forecast, first, mean, spread)
    return graph.model(
        {INPUT: ["batch", lookback, channels]}, {OUTPUT: ["batch", config.horizon, channels]}
    )


def _scaled_exactly(graph: Builder, raw: str, scaler: Scaler) -> str:
    mean, std = (graph.constant(v[:, None], np.float64) for v in (scaler.mean, scaler.std))
    return str(graph.Div(graph.Sub(graph.cast(raw, np.float64), mean), std))


def _float32(layers: Float32Layers, name: str) -> str:
    return layers.graph.constant(layers.weights[name], name=name)


def _experts(
    layers: Float32Layers, config: ModelConfig, centred: str, spread: str, gates: str
) -> str:
    """Every expert on every row in one product, then mixed by the gates."""
    graph, experts = layers.graph, config.experts
    gain = _float32(layers, "revin.gain")
    if layers.scales_rows:
        peak = graph.Max(graph.ReduceMax(graph.Abs(centred), axes=[-1]), spread)
        centred, gain = graph.Div(centred, peak), graph.Mul(gain, peak)
    gain = graph.Div(gain, spread)  # on the few gates, not on the long rows
    outputs = layers.dense(layers.narrow(graph.reshape(centred, -1, config.lookback)), "experts")

    gates = graph.reshape(gates, -1, config.channels if config.channel_independent else 1, experts)
    mixing = layers.narrow(graph.reshape(graph.Mul(gates, gain), -1, 1, experts))
    tokens = graph.MatMul(mixing, graph.reshape(outputs, -1, experts, config.width))
    shifted = graph.Mul(gates, _float32(layers, "revin.shift"))
    if not config.channel_independent:
        gates = graph.Add(gates, graph.constant(np.zeros((config.channels, 1))))
    both = layers.narrow(graph.reshape(graph.Concat(gates, shifted, axis=-1), -1, 2 * experts))
    offsets = graph.MatMul(both, layers.weight("experts.offsets"))
    return str(graph.Add(graph.reshape(tokens, -1, config.width), offsets))


def _layer(layers: Float32Layers, config: ModelConfig, name: str, tokens: str, mask: str) -> str:
    graph = layers.graph

    def add_and_norm(residual: str, update: str, norm: str) -> str:
        affine = (layers.weight(f"{name}.{norm}.{part}") for part in ("weight", "bias"))
        total = graph.Add(residual, update)
        return str(graph.LayerNormalization(total, *affine, epsilon=NORM_EPSILON))

    attend = _one_head if config.heads == 1 else _many_heads
    mixed = graph.reshape(attend(layers, config, name, tokens, mask), -1, config.width)
    tokens = add_and_norm(tokens, layers.dense(mixed, f"{name}.out"), "attention_norm")
    hidden = _activation(layers, config, layers.dense(tokens, f"{name}.expand"))
    return add_and_norm(tokens, layers.dense(hidden, f"{name}.contract"), "output_norm")


def _masked_softmax(graph: Builder, scores: str, lift: str, mask: str) -> str:
    # A softmax ignores a shift of its row, and after this one a masked score is zero.
    return str(graph.Softmax(graph.Mul(graph.Add(scores, lift), mask), axis=-1))


def _one_head(layers: Float32Layers, config: ModelConfig, name: str, tokens: str, mask: str) -> str:
    graph, shape = layers.graph, (-1, config.channels, config.width)
    query = graph.reshape(layers.dense(tokens, f"{name}.query"), *shape)
    lift = graph.reshape(layers.dense(tokens, f"{name}.row"), -1, config.channels, 1)
    windows = graph.reshape(tokens, *shape)
    scores = graph.MatMul(query, graph.Transpose(windows, perm=[0, 2, 1]))
    return str(graph.MatMul(_masked_softmax(graph, scores, lift, mask), windows))


def _many_heads(
    layers: Float32Layers, config: ModelConfig, name: str, tokens: str, mask: str
) -> str:
    graph = layers.graph
    shape = (-1, config.channels, config.heads, config.width // config.heads)

    def heads(part: str, order: list[int]) -> str:
        projected = graph.reshape(layers.dense(tokens, f"{name}.{part}"), *shape)
        return str(graph.Transpose(projected, perm=order))

    scores = graph.MatMul(heads("query", [0, 2, 1, 3]), heads("key", [0, 2, 3, 1]))
    lift = graph.constant(score_lift(config), layers.dtype)
    mixed = graph.MatMul(_masked_softmax(graph, scores, lift, mask), heads("value", [0, 2, 1, 3]))
    return str(graph.Transpose(mixed, perm=[0, 2, 1, 3]))


def _activation(layers: Float32Layers, config: ModelConfig, value: str) -> str:
    graph = layers.graph
    if config.activation == "relu":
        return str(graph.Relu(value))
    # Exact GELU, in the spelling that runtimes recognise and fuse.
    root_two, one, half = (graph.constant(n, layers.dtype) for n in (math.sqrt(2), 1, 0.5))
    twice_cdf = graph.Add(graph.Erf(graph.Div(value, root_two)), one)
    return str(graph.Mul(graph.Mul(value, twice_cdf), half))


def _restore(
    layers: Float32Layers, scaler: Scaler, forecast: str, first: str, mean: str, spread: str
) -> None:
    """Undo RevIN and the scaler together. `mean` is scaled, and counted from the raw `first`."""
    graph = layers.graph
    std = graph.constant(scaler.std[:, None])
    slope = graph.Mul(spread, _float32(layers, "revin.inverse_gain"))
    level = graph.Sub(mean, graph.Mul(slope, _float32(layers, "revin.shift")))
    offset = graph.Add(graph.Mul(level, std), first)
    raw = graph.Add(graph.Mul(forecast, graph.Mul(slope, std)), offset)
    graph.Transpose(raw, perm=[0, 2, 1], output=OUTPUT)
