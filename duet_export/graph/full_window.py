"""The forward pass of a model whose windows have no absent cell, as ONNX nodes.

That is DUET as published, any model with the linear head, and a seasonal head that does not read
raw windows. Series are `[batch, channels, rows]`, and what describes one is `[batch, channels, 1]`.
"""

from typing import NamedTuple

import numpy as np

from duet_core.config import ModelConfig
from duet_core.data.arrays import HISTORY
from duet_core.model.constants import VARIANCE_EPSILON
from duet_export.formats.metadata import Metadata
from duet_export.graph.builder import Value
from duet_export.graph.folding import inverse_gain, split_mean
from duet_export.graph.heads import Decisions, linear_forecast, seasonal_forecast, write_tokens
from duet_export.graph.known import KnownNetwork, scaled_known
from duet_export.graph.mask import channel_mask
from duet_export.graph.outputs import Steps
from duet_export.graph.precision import Float32Layers
from duet_export.graph.router import route


class _Moments(NamedTuple):
    """A series less its mean, and its moments."""

    centred: Value
    mean: Value
    variance: Value
    std: Value  # It has a floor, which the variance has not.


class _Window(NamedTuple):
    """A history in scaled units, counted from an origin within it."""

    raw: Value
    origin: Value  # This is a raw value.
    scaled_origin: Value
    changes: Value  # They are the scaled distances from the origin.
    moments: _Moments  # These are the moments of the changes.
    zero: Value | None  # It says where a raw 0 lies among the changes, if the model asks.


class _Forecast(NamedTuple):
    """A forecast of `normalised * slope + offset`, which is left for the caller to merge."""

    normalised: Value  # [batch, channels, horizon]
    slope: Value
    offset: Value
    log_increments: Value | None  # [batch, channels, increments, horizon]
    unit: Value  # This is the unit of the increments.


def forecast_full_windows(layers: Float32Layers, metadata: Metadata) -> Steps:
    """Write everything between the inputs and the outputs."""
    config = metadata.model
    window = _read_window(layers, metadata)
    moments = window.moments
    with layers.graph.scope("revin"):
        in_window_units = moments.centred / moments.std
        zero = None if window.zero is None else (window.zero - moments.mean) / moments.std
    decisions = _decide(layers, metadata, window, in_window_units) if config.body else None
    if config.has_known_network:
        with layers.graph.scope("known"):
            forecast = _with_known(layers, metadata, decisions, window, in_window_units, zero)
    else:
        forecast = _forecast(layers, config, decisions, moments, zero)

    with layers.graph.scope("output"):
        # RevIN and the scaler are undone together, as one slope and one offset for each series.
        std = metadata.scaling.std[:, None]
        return Steps(
            origin=window.origin,
            change=forecast.normalised * (forecast.slope * std) + forecast.offset * std,
            log_increments=forecast.log_increments,
            unit=forecast.unit * std,
            scaled_variance=moments.variance,
        )


def _read_window(layers: Float32Layers, metadata: Metadata) -> _Window:
    config = metadata.model
    mean = metadata.scaling.mean[:, None]
    std = metadata.scaling.std[:, None]
    with layers.graph.scope("scaler"):
        raw = layers.graph.input(HISTORY).time_last(config.channels, config.lookback)
        # Counting from a value of the window is exact for a stuck or quiet channel, where RevIN
        # would magnify any rounding 300 times.
        origin = raw.slice(2, 0, 1)
        if config.is_seasonal:
            # The first value may be a spike, which would cost the others the digits that this head
            # reads. The rounded mean lies among them, and is still exact for a stuck channel.
            origin = origin + (raw - origin).reduce("Mean")
        changes = (raw - origin) * (1 / std)
        mean_high, mean_low = split_mean(mean)
        scaled_origin = (origin - mean_high - mean_low) * (1 / std)

    with layers.graph.scope("revin"):
        zero = None
        if config.window_units:
            # The constants cancel first, since the head magnifies rounding in a window of zeros.
            scaled_high, scaled_low = split_mean(mean / std)
            zero = layers.weight("units.zero") + scaled_high + scaled_low - origin * (1 / std)
        moments = _moments(layers, changes, zero)
    return _Window(raw, origin, scaled_origin, changes, moments, zero)


def _moments(layers: Float32Layers, series: Value, zero: Value | None = None) -> _Moments:
    """Write a series' moments. With the place of a raw `zero`, the floor follows the level."""
    mean = series.reduce("Mean")
    centred = series - mean
    variance = (centred * centred).reduce("Mean")
    if zero is None:
        return _Moments(centred, mean, variance, (variance + VARIANCE_EPSILON).sqrt())
    of_level = (mean - zero) * layers.weight("units.share")
    least = layers.weight("units.least")
    floor = of_level * of_level + least * least
    return _Moments(centred, mean, variance, (variance + floor).sqrt())


def _decide(
    layers: Float32Layers, metadata: Metadata, window: _Window, in_window_units: Value
) -> Decisions:
    config = metadata.model
    with layers.graph.scope("scaler"):
        scaled = window.changes + window.scaled_origin
    with layers.graph.scope("router"):
        gates = route(layers, config, in_window_units if config.window_units else scaled)
    if not config.has_mask:
        return Decisions(gates, None)
    with layers.graph.scope("mask"):
        return Decisions(
            gates, channel_mask(layers, metadata, metadata.scaling, window.raw, scaled)
        )


def _forecast(
    layers: Float32Layers,
    config: ModelConfig,
    decisions: Decisions | None,
    series: _Moments,
    zero: Value | None,
) -> _Forecast:
    """Write the body, if there are `decisions`, and the head."""
    tokens = None
    if decisions is not None:
        tokens = write_tokens(layers, config, decisions, series.centred, series.std)
    with layers.graph.scope("head"):
        if config.is_seasonal:
            assert zero is not None
            head = seasonal_forecast(layers, config, series.centred / series.std, zero, tokens)
            unit = head.unit * series.std
            return _Forecast(head.point, series.std, series.mean, head.log_increments, unit)

        assert tokens is not None
        slope = series.std * inverse_gain(layers.weights)
        offset = series.mean - slope * layers.weight("revin.shift")
        log_increments = None
        if config.quantiles:
            flat = layers.dense(tokens, "quantile_head").as_float()
            log_increments = flat.reshape(-1, config.channels, config.increments, config.horizon)
        normalised = linear_forecast(layers, config, tokens)
        return _Forecast(normalised, slope, offset, log_increments, series.std)


def _with_known(
    layers: Float32Layers,
    metadata: Metadata,
    decisions: Decisions | None,
    window: _Window,
    series: Value,
    zero: Value | None,
) -> _Forecast:
    """Take the known values' effects out of the `series`, forecast the rest, and put them back."""
    config = metadata.model
    network = KnownNetwork(layers, config, scaled_known(layers.graph, metadata))
    adjusted = network.remove(series)
    moments = _moments(layers, adjusted)
    if config.is_seasonal:  # That head finds a unit by itself.
        assert zero is not None
        moments = moments._replace(std=layers.graph.constant(np.ones((1, 1))))
        zero = zero - moments.mean
    inner = _forecast(layers, config, decisions, moments, zero)

    outer = window.moments
    point, log_increments = network.restore(
        point=inner.normalised * inner.slope + inner.offset,
        log_increments=inner.log_increments,
        mean=outer.mean + window.scaled_origin,
        std=outer.std,
        series=series,
        adjusted=adjusted,
    )
    return _Forecast(point, outer.std, outer.mean, log_increments, inner.unit * outer.std)
