"""The forward pass of a model that reads raw windows, `duet_core.model.raw_window`, as ONNX nodes.

It finds the readings, takes out what the known values explain, standardises and fills what is left,
and runs the heads on that. A series is one channel of one window, and is `[series, cycles, phases]`
unless a comment says otherwise.
"""

from typing import NamedTuple

import numpy as np

from duet_core.config import ModelConfig
from duet_core.data.arrays import HISTORY, KNOWN
from duet_core.data.schema import Scaler
from duet_core.head_config import WindowConfig
from duet_core.model.lags import layout_of
from duet_core.model.window_tables import TINY
from duet_export.formats.metadata import Metadata
from duet_export.graph.builder import Builder, Value
from duet_export.graph.filling import fill
from duet_export.graph.folding import split_mean
from duet_export.graph.heads import Decisions, seasonal_forecast, write_tokens
from duet_export.graph.known import KnownNetwork
from duet_export.graph.mask import channel_mask
from duet_export.graph.outputs import Steps
from duet_export.graph.precision import Float32Layers
from duet_export.graph.readings import BARRIER, Readings, find_bulk, find_readings, sides_of
from duet_export.graph.regression import KnownValues, known_effects
from duet_export.graph.router import route
from duet_export.graph.seasonal import HeadOutput
from duet_export.graph.window import Window, per_channel, scale_window


class _Screened(NamedTuple):
    """The known values of a batch, and what their absent and invalid cells mean."""

    known: Value  # [batch, features, lookback + horizon], scaled; an unusable cell is 0
    is_read: Value  # [batch, 1, lookback + horizon]: 1 in the future and at each usable past row
    unless_usable: Value  # [batch, 1, lookback]: a barrier at each past row that is ignored
    is_valid: Value  # [batch, 1, 1]: it is 0 if a known value that the window reads is invalid


class _Standardised(NamedTuple):
    """Series in their own units. A raw value is `origin + offset + window.spread * value`."""

    window: Window
    origin: Value  # [batch, channels, 1], as is the next
    offset: Value
    effects: Value | None  # [batch, channels, horizon]: what the regression adds, in raw units


def forecast_raw_windows(layers: Float32Layers, metadata: Metadata) -> Steps:
    """Write everything between the inputs and the outputs."""
    config = metadata.model
    graph = layers.graph
    with graph.scope("readings"):
        history = graph.input(HISTORY).time_last(config.channels, config.lookback)
        screened = _screen_known(graph, metadata, history) if config.cardinalities else None
        if screened is not None:
            history = history + screened.unless_usable  # So large a reading counts as absent.
        cycles = _as_cycles(config, history, fill=BARRIER)
        readings = find_readings(_settings(config), layout_of(config), cycles)

    series = _standardise(layers, config, readings, screened)
    decisions = _decide(layers, metadata, history, series.window) if config.body else None
    if config.has_known_network:
        assert screened is not None
        with graph.scope("known"):
            head = _with_known_network(layers, config, decisions, series, screened.known)
    else:
        head = _forecast(layers, config, decisions, series.window, series.window.weighted)

    with graph.scope("output"):
        change = head.point * series.window.spread + series.offset
        has_forecast = per_channel(config, readings.is_alive)
        if screened is not None:
            has_forecast = has_forecast * screened.is_valid
        # The root of -1 is NaN, which the origin then hands to every output of the series.
        origin = series.origin + (has_forecast - 1).sqrt()
        return Steps(
            origin=origin,
            change=change if series.effects is None else change + series.effects,
            log_increments=head.log_increments,
            unit=head.unit * series.window.band_unit,
            rests_on_zero=readings.rests_on_zero,
        )


def _settings(config: ModelConfig) -> WindowConfig:
    assert config.head_config.window is not None
    return config.head_config.window


def _with_lead(config: ModelConfig, rows: Value, fill: float) -> Value:
    """Put rows before `[batch, any, rows]`, so that its history is the head's whole cycles."""
    lead = layout_of(config).rows - config.lookback
    return rows.pad(axis=2, rank=3, before=lead, after=0, fill=fill) if lead else rows


def _as_cycles(config: ModelConfig, history: Value, fill: float) -> Value:
    """Turn `[batch, channels, lookback]` into `[series, cycles, phases]`."""
    layout = layout_of(config)
    return _with_lead(config, history, fill).reshape(-1, layout.cycles, layout.cycle)


def _as_lookback(config: ModelConfig, cycles: Value) -> Value:
    """Turn `[series, cycles, phases]` into `[batch, channels, lookback]`."""
    rows = layout_of(config).rows
    flat = cycles.reshape(-1, config.channels, rows)
    return flat if rows == config.lookback else flat.slice(2, rows - config.lookback, rows)


def _screen_known(graph: Builder, metadata: Metadata, history: Value) -> _Screened:
    """Scale the known values, and find the past rows to ignore and the windows to spoil."""
    config = metadata.model
    scaler = metadata.scaling.known
    assert scaler is not None
    largest = _settings(config).largest_reading
    cardinalities = np.array(config.cardinalities)[:, None]
    raw = graph.input(KNOWN).time_last(len(cardinalities), config.lookback + config.horizon)
    mean_high, mean_low = split_mean(scaler.mean[:, None])
    scaled = (raw - mean_high - mean_low) / scaler.std[:, None]
    is_number = scaled.abs() < largest
    numbers = is_number.where(scaled, 0)

    # These three are 1 or 0 for each row.
    has_every_number = is_number.as_float().reduce("Min", axis=1)
    has_reading = (history.abs() < largest).as_float().reduce("Max", axis=1)
    is_usable = has_every_number.slice(2, 0, config.lookback) * has_reading
    is_read = is_usable.pad(axis=2, rank=3, before=0, after=config.horizon, fill=1)

    is_wrong = 1 - has_every_number
    if cardinalities.any():
        nearest_category = numbers.op("Round").relu().minimum(cardinalities - 1)
        off_category = (numbers - nearest_category).abs() * (cardinalities > 0)
        is_wrong = is_wrong.maximum(off_category.reduce("Max", axis=1).sign())
    return _Screened(
        known=numbers * is_read,
        is_read=is_read,
        unless_usable=(1 - is_usable) * BARRIER,
        is_valid=1 - (is_wrong * is_read).reduce("Max"),
    )


def _standardise(
    layers: Float32Layers, config: ModelConfig, readings: Readings, screened: _Screened | None
) -> _Standardised:
    """Find the bulk, take out any regression's effects, and standardise what is left."""
    settings = _settings(config)
    layout = layout_of(config)
    usual_size = layers.weight("raw.usual_size")
    with layers.graph.scope("bulk"):
        bulk = find_bulk(settings, layout, readings.sides, readings)
        origin = bulk.low
    if not config.has_regression:
        with layers.graph.scope("window"):
            window = scale_window(config, readings, bulk, origin, usual_size)
            offset = per_channel(config, window.offset)
            return _Standardised(window, per_channel(config, origin), offset, None)

    assert screened is not None
    with layers.graph.scope("regression"):
        known = KnownValues(
            scaled=_with_lead(config, screened.known, fill=0),
            is_read=_with_lead(config, screened.is_read, fill=0),
        )
        past_effects, effects = known_effects(layers, config, known, readings, bulk)
    with layers.graph.scope("bulk"):
        # The rest stays counted from the origin, or a high level would round the effects away.
        rest = bulk.from_low - past_effects
        bulk = find_bulk(settings, layout, sides_of(rest, readings.unless_kept), readings, origin)
    with layers.graph.scope("window"):
        window = scale_window(config, readings, bulk, origin + bulk.low, usual_size)
        offset = per_channel(config, bulk.low + window.offset)
        return _Standardised(window, per_channel(config, origin), offset, effects)


def _decide(layers: Float32Layers, metadata: Metadata, history: Value, window: Window) -> Decisions:
    """Route each series in its own units, and write the mask from the table's units."""
    config = metadata.model
    with layers.graph.scope("router"):
        gates = route(layers, config, _as_lookback(config, window.values))
    if not config.has_mask:
        return Decisions(gates, None)
    with layers.graph.scope("mask"):
        mean = layers.weight("raw.table_mean")
        std = layers.weight("raw.table_std")
        # An absent cell stands at the table's mean. The term of zero keeps `std` in every form of
        # the file, where `read_weights` looks for it.
        is_seen = history.abs() < _settings(config).largest_reading
        complete = is_seen.where(history, mean + std * 0)
        scaler = Scaler(
            layers.weights["raw.table_mean"][:, 0].astype(np.float64),
            layers.weights["raw.table_std"][:, 0].astype(np.float64),
        )
        mask = channel_mask(layers, metadata, scaler, complete, (complete - mean) / std)
    return Decisions(gates, mask)


def _forecast(
    layers: Float32Layers,
    config: ModelConfig,
    decisions: Decisions | None,
    window: Window,
    weighted: Value,
) -> HeadOutput:
    """Fill series that are given times their weights, and write any body and the head."""
    with layers.graph.scope("filling"):
        filled = fill(_settings(config), layout_of(config), weighted, window.weights)
        tokens = None
        if decisions is not None:
            spread = layers.graph.constant(np.ones((1, 1)))  # They are in their own units already.
            tokens = write_tokens(layers, config, decisions, _as_lookback(config, filled), spread)
    return seasonal_forecast(layers, config, filled, window.zero, tokens, window)


def _with_known_network(
    layers: Float32Layers,
    config: ModelConfig,
    decisions: Decisions | None,
    series: _Standardised,
    known: Value,
) -> HeadOutput:
    """Take the network's effects out of the history, forecast the rest, and put them back."""
    window = series.window
    network = KnownNetwork(layers, config, known.transpose(0, 2, 1))
    values = _as_lookback(config, window.values)
    adjusted = network.remove(values)
    weighted = _as_cycles(config, adjusted, fill=0) * window.weights
    head = _forecast(layers, config, decisions, window, weighted)

    table_std = layers.weight("raw.table_std")
    point, log_increments = network.restore(
        point=head.point,
        log_increments=head.log_increments,
        mean=(series.origin - layers.weight("raw.table_mean") + series.offset) / table_std,
        std=(window.spread / table_std).at_least(TINY),
        series=values,
        adjusted=adjusted,
    )
    assert log_increments is not None
    return HeadOutput(point, log_increments, head.unit)
