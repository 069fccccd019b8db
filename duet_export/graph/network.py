"""The folded model as ONNX nodes, from raw history to raw forecast."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx

from duet_core.config import ModelConfig
from duet_core.data.arrays import HISTORY
from duet_core.model.constants import VARIANCE_EPSILON
from duet_export.formats.metadata import Metadata
from duet_export.graph.builder import Value
from duet_export.graph.experts import mix_experts
from duet_export.graph.folding import inverse_gain, split_mean
from duet_export.graph.known import KnownWriter
from duet_export.graph.mask import channel_mask
from duet_export.graph.outputs import write_outputs
from duet_export.graph.precision import Float32Layers
from duet_export.graph.router import route
from duet_export.graph.seasonal import seasonal_head
from duet_export.graph.transformer import transform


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
    of_level, least = (mean - zero) * layers.weight("units.share"), layers.weight("units.least")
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
        if config.is_seasonal:
            # The first value may be a spike, so the head counts from the window's rounded mean.
            first = first + (raw - first).reduce("Mean")
        high, low = split_mean(mean)
        changes, level = (raw - first) * (1 / std), (first - high - low) * (1 / std)
        series = changes + level
    with graph.scope("revin"):
        # The constants cancel first, since the head would magnify rounding in a window of zeros.
        high, low = split_mean(mean / std)
        zero = layers.weight("units.zero") + high + low - first * (1 / std) if units else None
        floor = partial(_floor, layers, zero) if zero else None
        window = _moments(changes, floor, False)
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
            tokens = mix_experts(layers, config, window.centred, window.std, gates)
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
        offset = window.mean - slope * layers.weight("revin.shift")
        if not config.quantiles:
            return _Duet(linear, slope, offset, None)
        logs = layers.dense(tokens, "quantile_head").cast(np.float32)
        return _Duet(linear, slope, offset, logs.reshape(*by_increment))
