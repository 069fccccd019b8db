"""The folded model as ONNX nodes, from raw history to raw forecast."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx

from duet_core.config import ModelConfig
from duet_core.data.arrays import HISTORY
from duet_core.model.constants import GATE_EPSILON, VARIANCE_EPSILON
from duet_export.formats.framing import GATES
from duet_export.formats.metadata import Metadata
from duet_export.graph.builder import Value
from duet_export.graph.folding import inverse_gain, rank_matrix, score_lift, split_mean
from duet_export.graph.known import KnownWriter
from duet_export.graph.mask import channel_mask
from duet_export.graph.outputs import write_outputs
from duet_export.graph.precision import Float32Layers
from duet_export.graph.seasonal import seasonal_head


class _Moments(NamedTuple):
    """A series less its mean, and its moments."""

    centred: Value
    mean: Value
    variance: Value
    std: Value


class _Duet(NamedTuple):
    """What the transformer and the heads give."""

    normalised: Value  # [batch, channels, horizon]
    slope: Value  # with the next, it undoes RevIN
    offset: Value
    log_increments: Value | None  # [batch, channels, increments, horizon]


def _moments(series: Value, floor: Callable[[Value], Value] | None, twice: bool) -> _Moments:
    mean = series.reduce("Mean")
    if twice:  # a long sum's rounding would reach the seasonal head, which reads the mean
        mean += (series - mean).reduce("Mean")
    centred = series - mean
    variance = (centred * centred).reduce("Mean")
    std = (variance + (floor(mean) if floor else VARIANCE_EPSILON)).sqrt()
    return _Moments(centred, mean, variance, std)


def _floor(layers: Float32Layers, zero: Value, mean: Value) -> Value:
    """Write what is added to the variance of windows with this mean, and a raw zero at `zero`."""
    of_level, least = (mean - zero) * layers.exact("units.share"), layers.exact("units.least")
    return of_level * of_level + least * least


def write_network(layers: Float32Layers, metadata: Metadata) -> onnx.ModelProto:
    """Between the first step and the last, series are `[batch, channels, time]`."""
    graph, config, units = layers.graph, metadata.model, metadata.model.window_units
    mean, std = metadata.scaling.mean[:, None], metadata.scaling.std[:, None]

    with graph.scope("scaler"):
        raw = graph.input(HISTORY).time_last(config.channels, config.lookback)
        # Counted from the window's first value, which is exact for a stuck or quiet channel.
        # RevIN would magnify any rounding there 300 times.
        first = raw.slice(2, 0, 1)
        high, low = split_mean(mean)
        changes, level = (raw - first) * (1 / std), (first - high - low) * (1 / std)
        series = changes + level
    with graph.scope("revin"):
        # The constants cancel first, since the head would magnify rounding in a window of zeros.
        high, low = split_mean(mean / std)
        zero = layers.exact("units.zero") + high + low - first * (1 / std) if units else None
        floor = partial(_floor, layers, zero) if zero else None
        window = _moments(changes, floor, config.is_seasonal)
        in_window_units = window.centred / window.std
    with graph.scope("router"):
        gates = route(layers, config, in_window_units if units else series) if config.body else None
    with graph.scope("mask"):
        mask = channel_mask(layers, metadata, raw, series) if config.has_mask else None

    # The seasonal head reads where a raw zero lies, in the window's units.
    zero = (zero - window.mean) / window.std if zero and config.is_seasonal else None
    heads = partial(_duet, layers, config, gates, mask)

    if not config.cardinalities:
        normalised, slope, offset, log_increments = heads(window, zero)
        spread = window.std
    else:
        with graph.scope("known"):
            known = KnownWriter(layers, metadata)
            adjusted = known.remove(in_window_units)
            inner = _moments(adjusted, None, False)
            if zero is not None:  # the seasonal head finds its own unit
                inner, zero = inner._replace(std=graph.constant(np.ones((1, 1)))), zero - inner.mean
            normalised, slope, offset, log_increments = heads(inner, zero)
            summary = window.mean + level, window.std, in_window_units, adjusted
            normalised, widening = known.restore(normalised * slope + offset, *summary)
            if log_increments is not None and widening is not None:
                log_increments = log_increments + widening
            slope, offset, spread = window.std, window.mean, inner.std * window.std

    with graph.scope("output"):
        # RevIN and the scaler are undone together, as one slope and one offset a channel.
        change, increments = normalised * (slope * std) + offset * std, None
        if log_increments is not None:
            unit = (spread * std).reshape(-1, config.channels, 1, 1)
            increments = log_increments.op("Exp") * unit
        outputs = write_outputs(metadata, first, change, increments, window.variance)
    return graph.model(metadata.signature, outputs)


def _duet(
    layers: Float32Layers,
    config: ModelConfig,
    gates: Value | None,
    mask: Value | None,
    window: _Moments,
    zero: Value | None,
) -> _Duet:
    """Write the body, if there are `gates`, and the seasonal head, if there is a `zero`."""
    graph, tokens, shape = layers.graph, None, (-1, config.channels, config.horizon)
    by_increment = -1, config.channels, config.increments, config.horizon
    if gates is not None:
        with graph.scope("experts"):
            tokens = _experts(layers, config, window.centred, window.std, gates)
        with graph.scope("transformer"):
            tokens = transform(layers, config, tokens, mask) if config.has_layers else tokens
            linear = layers.dense(tokens, "head").cast(np.float32).reshape(*shape)
    with graph.scope("head"):
        if zero is not None:
            point, logs = seasonal_head(layers, config, window.centred / window.std, zero, tokens)
            point = point.reshape(*shape) if tokens is None else point.reshape(*shape) + linear
            return _Duet(point, window.std, window.mean, logs.reshape(*by_increment))
        assert tokens is not None
        slope = window.std * inverse_gain(layers.weights)
        offset = window.mean - slope * layers.exact("revin.shift")
        if not config.quantiles:
            return _Duet(linear, slope, offset, None)
        logs = layers.dense(tokens, "quantile_head").cast(np.float32)
        return _Duet(linear, slope, offset, logs.reshape(*by_increment))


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
    return tokens.reshape(-1, config.width) + both @ layers.exact("experts.offsets", layers.dtype)


def route(layers: Float32Layers, config: ModelConfig, series: Value) -> Value:
    """Gates `[rows, experts]` that are zero outside the top k."""
    experts = config.experts
    if config.channel_independent:
        rows = series.reshape(-1, config.lookback)
    else:
        rows = series.reduce("Mean", 1, keep=False)
    hidden = rows.op("Gemm", layers.exact("router.hidden")).relu()
    logits = hidden.op("Gemm", layers.exact("router.logits"))
    kept = logits.softmax()
    if config.top_k < experts:
        # An expert's rank is how many beat it. A later one must be strictly better, so ties go
        # to the lowest index in every runtime, which TopK does not promise.
        pairs = rank_matrix(experts)
        later_wins = (logits.op("Gemm", pairs) > 0).cast(np.float32)
        rank = later_wins.op("Gemm", -pairs.T, np.arange(experts))
        kept = kept * (rank < config.top_k - 0.5).cast(np.float32)
    total = kept.op("Gemm", np.ones((experts, experts)), np.full(experts, GATE_EPSILON))
    return layers.graph.named(kept / total, GATES)


def transform(
    layers: Float32Layers, config: ModelConfig, tokens: Value, mask: Value | None
) -> Value:
    """Write every layer of the transformer. One channel has no mask, and no attention."""
    if mask is not None:
        mask = mask.cast(layers.dtype)
        if config.heads > 1:
            mask = mask.reshape(-1, 1, config.channels, config.channels)
    for layer in map("layer{}".format, range(config.layers)):
        with layers.graph.scope(layer):
            tokens = _layer(layers, config, layer, tokens, mask)
    # The last norm's affine step is in the head's weights.
    return layers.norm(tokens, None)


def _layer(
    layers: Float32Layers, config: ModelConfig, layer: str, tokens: Value, mask: Value | None
) -> Value:
    if mask is not None:
        attend = _one_head if config.heads == 1 else _many_heads
        mixed = attend(layers, config, layer, tokens, mask).reshape(-1, config.width)
        tokens = tokens + layers.dense(mixed, f"{layer}.out")
        tokens = layers.norm(tokens, f"{layer}.attention_norm")
    hidden = layers.dense(tokens, f"{layer}.expand")
    hidden = hidden.relu() if config.activation == "relu" else gelu(hidden)
    return layers.norm(tokens + layers.dense(hidden, f"{layer}.contract"), f"{layer}.output_norm")


def _one_head(
    layers: Float32Layers, config: ModelConfig, layer: str, tokens: Value, mask: Value
) -> Value:
    shape = (-1, config.channels, config.width)
    query = layers.dense(tokens, f"{layer}.query").reshape(*shape)
    lift = layers.dense(tokens, f"{layer}.row").reshape(-1, config.channels, 1)
    windows = tokens.reshape(*shape)
    scores = query @ windows.transpose(0, 2, 1)
    # A softmax ignores a shift of its row, and after this one a masked score is zero.
    return ((scores + lift) * mask).softmax() @ windows


def _many_heads(
    layers: Float32Layers, config: ModelConfig, layer: str, tokens: Value, mask: Value
) -> Value:
    shape = (-1, config.channels, config.heads, config.width // config.heads)
    parts = (f"{layer}.{name}" for name in ("query", "key", "value"))
    query, key, value = (layers.dense(tokens, part).reshape(*shape) for part in parts)
    scores = query.transpose(0, 2, 1, 3) @ key.transpose(0, 2, 3, 1)
    attention = ((scores + score_lift(config)) * mask).softmax()
    return (attention @ value.transpose(0, 2, 1, 3)).transpose(0, 2, 1, 3)


def gelu(value: Value) -> Value:
    """Exact GELU, in the spelling that runtimes recognise and fuse."""
    twice_cdf = (value / math.sqrt(2)).op("Erf") + 1
    return value * twice_cdf * 0.5
