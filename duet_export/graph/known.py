"""The known values' networks of `duet_core.model.known` as ONNX nodes, always in float32."""

from typing import NamedTuple

import numpy as np

from duet_core.data.arrays import KNOWN
from duet_core.data.known import one_hot_layout, true_when_valid
from duet_core.model.constants import LEVEL_REACH
from duet_export.formats.metadata import Metadata
from duet_export.graph.builder import Value
from duet_export.graph.precision import Float32Layers


class Effects(NamedTuple):
    """What the known values do to each channel at each step."""

    hidden: Value  # [batch, steps, width]
    shift: Value  # [batch, channels, steps], as are the next two
    raw_log_scale: Value
    factor: Value
    nan_if_invalid: Value  # [batch, 1, 1]: zero, or NaN if a known value is invalid


class KnownWriter:
    """Writes the known values' effects, and the nodes that take them out and put them back."""

    def __init__(self, layers: Float32Layers, metadata: Metadata) -> None:
        self._layers, self._config = layers, metadata.model
        self._effects = self._write_effects(metadata)

    def _weight(self, name: str) -> Value:
        return self._layers.weight(f"known.{name}")

    def _dense(self, rows: Value, layer: str) -> Value:
        return rows.op("Gemm", self._weight(f"{layer}.weight"), self._weight(f"{layer}.bias"))

    def _write_effects(self, metadata: Metadata) -> Effects:
        config, scaler = self._config, metadata.scaling.known
        assert scaler is not None
        levels, steps = config.cardinalities, config.lookback + config.horizon
        # A mean for every step, as ONNX Runtime is slow to repeat a short row.
        means = np.tile(scaler.mean, (steps, 1))
        centred = (self._layers.graph.input(KNOWN) - means).reshape(-1, len(levels))
        selector, positions = one_hot_layout(levels)
        hot = (centred @ selector).equals(positions).cast(np.float32)
        # The constants are multiplied when the graph is loaded.
        if config.window_units:
            low, high = (self._weight(bound) * scaler.std for bound in ("low", "high"))
            centred = centred.op("Max", low).op("Min", high)
        scales = (np.equal(levels, 0) / scaler.std)[:, None]
        first = centred.op(
            "Gemm", self._weight("numbers.weight") * scales, self._weight("numbers.bias")
        )
        first = hot.op("Gemm", self._weight("categories.weight"), first)
        hidden = self._dense(first.relu(), "mix").relu()
        by_step = self._dense(hidden, "effect").reshape(-1, steps, 2 * config.channels)
        both = by_step.time_last(2 * config.channels, steps)
        shift, raw_log_scale = (
            both.slice(1, at, at + config.channels) for at in (0, config.channels)
        )
        factor = ((raw_log_scale * 0.5).op("Tanh") * 2).op("Exp")
        true = hot.reshape(-1, 1, steps * len(positions)).reduce("Sum")
        nan_if_invalid = (true - true_when_valid(config)).sqrt()
        hidden = hidden.reshape(-1, steps, config.known_width)
        return Effects(hidden, shift, raw_log_scale, factor, nan_if_invalid)

    def _past(self, value: Value, axis: int = 2) -> Value:
        return value.slice(axis, 0, self._config.lookback)

    def _ahead(self, value: Value, axis: int = 2) -> Value:
        config = self._config
        return value.slice(axis, config.lookback, config.lookback + config.horizon)

    def remove(self, series: Value) -> Value:
        """Take the known values' effects out of a history."""
        return (series - self._past(self._effects.shift)) / self._past(self._effects.factor)

    def restore(
        self, forecast: Value, mean: Value, std: Value, series: Value, adjusted: Value
    ) -> tuple[Value, Value | None]:
        """Put the effects on a forecast, and correct it. `adjusted` is `remove`'s result.

        Also return any change to the quantile head's output, `[batch, channels, rows, horizon]`.
        """
        config, effects = self._config, self._effects
        channels, horizon, width = config.channels, config.horizon, config.known_width
        shift, raw_log_scale = self._ahead(effects.shift), self._ahead(effects.raw_log_scale)
        base = forecast * self._ahead(effects.factor) + shift

        average = np.full((1, config.lookback), 1 / config.lookback)  # faster than ReduceMean
        past = average @ self._past(effects.hidden, 1) @ self._weight("of_past.weight")
        by_step = self._ahead(effects.hidden, 1) @ self._weight("of_now.weight") + past
        by_step = by_step + self._weight("step").transpose(1, 0)
        lasts = (one.slice(2, config.lookback - 1, config.lookback) for one in (series, adjusted))
        level, spread = self._level(mean, std)
        summary = level.op("Concat", spread, *lasts, axis=-1)
        by_channel = summary @ self._weight("of_window.weight")
        by_channel = by_channel + self._weight("channel").transpose(1, 0)

        first, *others = (one.reshape(-1, 1) for one in (base, shift, raw_log_scale))
        hidden = first.op("Concat", *others, axis=1) @ self._weight("of_step.weight")
        hidden = hidden.reshape(-1, channels, horizon, width)
        hidden = hidden + by_step.reshape(-1, 1, horizon, width)
        hidden = (hidden + by_channel.reshape(-1, channels, 1, width)).relu().reshape(-1, width)
        correction = self._dense(self._dense(hidden, "deepen").relu(), "correction")
        log_increments = None
        if rows := config.increments:
            by_row = correction.reshape(-1, channels, horizon, 1 + rows).transpose(0, 1, 3, 2)
            correction, log_increments = by_row.slice(2, 0, 1), by_row.slice(2, 1, 1 + rows)
        return base + correction.reshape(
            -1, channels, horizon
        ) + effects.nan_if_invalid, log_increments

    def _level(self, mean: Value, std: Value) -> tuple[Value, Value]:
        """Return what the correction reads of the window's mean and spread."""
        if not self._config.known_level:
            zero = mean * 0
            return zero, zero
        if not self._config.window_units:
            return mean, std.op("Log")
        square = mean * mean
        fade = (square * square * -(LEVEL_REACH**-4)).op("Exp")
        return mean * fade, std.op("Log").op("Tanh") * fade
