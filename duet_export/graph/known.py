"""The known values' network, `duet_core.model.known`, as ONNX nodes. It is always float32."""

from typing import NamedTuple

import numpy as np

from duet_core.config import ModelConfig
from duet_core.data.arrays import KNOWN
from duet_core.data.known import one_hot_layout, true_when_valid
from duet_core.model.constants import LEVEL_REACH
from duet_export.formats.metadata import Metadata
from duet_export.graph.builder import Builder, Value, concat
from duet_export.graph.precision import Float32Layers


class Effects(NamedTuple):
    """What the known values do to each channel at each step."""

    hidden: Value  # [batch, steps, width]
    shift: Value  # [batch, channels, steps], as are the next two
    raw_log_scale: Value  # This is the factor's logarithm, before it is bounded.
    factor: Value
    nan_if_invalid: Value  # [batch, 1, 1]: zero, or NaN if a known value is invalid


def scaled_known(graph: Builder, metadata: Metadata) -> Value:
    """Write the input `known` in scaled units, in which a category is its position."""
    scaler = metadata.scaling.known
    assert scaler is not None
    # Each step gets its own copy of the moments, as ONNX Runtime is slow to repeat a short row.
    for_each_step = (metadata.model.lookback + metadata.model.horizon, 1)
    centred = graph.input(KNOWN) - np.tile(scaler.mean, for_each_step)
    return centred * np.tile(1 / scaler.std, for_each_step)


class KnownNetwork:
    """Writes the known values' effects, and the nodes that take them out and put them back.

    Series are `[batch, channels, rows]`, in units of their window's spread.
    """

    def __init__(self, layers: Float32Layers, config: ModelConfig, known: Value) -> None:
        """`known` is scaled, and `[batch, lookback + horizon, features]`."""
        self._layers = layers
        self._config = config
        self._effects = self._write_effects(known.reshape(-1, len(config.cardinalities)))

    def _weight(self, name: str) -> Value:
        return self._layers.weight(f"known.{name}")

    def _dense(self, rows: Value, layer: str) -> Value:
        return rows.affine(self._weight(f"{layer}.weight"), self._weight(f"{layer}.bias"))

    def _write_effects(self, rows: Value) -> Effects:
        config = self._config
        channels = config.channels
        steps = config.lookback + config.horizon
        selector, positions = one_hot_layout(config.cardinalities)
        one_hot = (rows @ selector).equals(positions).as_float()
        # A valid window has a fixed number of ones, and any other has fewer.
        ones = one_hot.reshape(-1, 1, steps * len(positions)).reduce("Sum")
        nan_if_invalid = (ones - true_when_valid(config)).sqrt()

        if config.window_units:
            rows = rows.maximum(self._weight("low")).minimum(self._weight("high"))
        is_number = np.equal(config.cardinalities, 0)[:, None]
        first = rows.affine(
            self._weight("numbers.weight") * is_number, self._weight("numbers.bias")
        )
        first = one_hot.affine(self._weight("categories.weight"), first)
        hidden = self._dense(first.relu(), "mix").relu()

        by_step = self._dense(hidden, "effect").reshape(-1, steps, 2 * channels)
        shift, raw_log_scale = by_step.time_last(2 * channels, steps).split(1, [channels, channels])
        # The tanh keeps a factor between 1/7 and 7, and leaves a small logarithm as it is.
        factor = ((raw_log_scale * 0.5).tanh() * 2).exp()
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
        self,
        *,
        point: Value,
        log_increments: Value | None,
        mean: Value,
        std: Value,
        series: Value,
        adjusted: Value,
    ) -> tuple[Value, Value | None]:
        """Put the effects on a head's forecast, and correct its point and its increments.

        `mean` and `std` are the window's, in the table's units. `adjusted` is what `remove` made of
        `series`.
        """
        config = self._config
        channels = config.channels
        horizon = config.horizon
        width = config.known_width
        shift = self._ahead(self._effects.shift)
        base = point * self._ahead(self._effects.factor) + shift

        of_cell = [base, shift, self._ahead(self._effects.raw_log_scale)]
        cells = concat([value.reshape(-1, 1) for value in of_cell], axis=1)
        hidden = (cells @ self._weight("of_step.weight")).reshape(-1, channels, horizon, width)
        hidden = hidden + self._of_each_step().reshape(-1, 1, horizon, width)
        of_each_channel = self._of_each_channel(mean, std, series, adjusted)
        hidden = hidden + of_each_channel.reshape(-1, channels, 1, width)
        hidden = self._dense(hidden.relu().reshape(-1, width), "deepen").relu()
        correction = self._dense(hidden, "correction")

        if log_increments is not None:
            # The first output corrects the point, and the others each increment's logarithm.
            by_output = correction.reshape(-1, channels, horizon, 1 + config.increments)
            correction, widening = by_output.transpose(0, 1, 3, 2).split(2, [1, config.increments])
            log_increments = log_increments + widening
        corrected = base + correction.reshape(-1, channels, horizon)
        return corrected + self._effects.nan_if_invalid, log_increments

    def _of_each_step(self) -> Value:
        """Write what the correction reads of each step's known values, and of the past's."""
        lookback = self._config.lookback
        hidden = self._effects.hidden
        # A product is faster than ReduceMean.
        average = hidden.like(np.full((1, lookback), 1 / lookback))
        of_past = average @ self._past(hidden, axis=1) @ self._weight("of_past.weight")
        of_now = self._ahead(hidden, axis=1) @ self._weight("of_now.weight")
        return of_now + of_past + self._weight("step").transpose(1, 0)

    def _of_each_channel(self, mean: Value, std: Value, series: Value, adjusted: Value) -> Value:
        """Write what the correction reads of each channel's level and its last value."""
        lookback = self._config.lookback
        last_values = [rows.slice(2, lookback - 1, lookback) for rows in (series, adjusted)]
        summary = concat([*self._level(mean, std), *last_values], axis=2)
        return summary @ self._weight("of_window.weight") + self._weight("channel").transpose(1, 0)

    def _level(self, mean: Value, std: Value) -> tuple[Value, Value]:
        """Return what the correction reads of the window's mean and spread."""
        if not self._config.known_level:
            zero = mean * 0
            return zero, zero
        if not self._config.window_units:
            return mean, std.log()
        # Far from the levels of training both fade to zero, where they would otherwise run away.
        square = mean * mean
        fade = (square * square * -(LEVEL_REACH**-4)).exp()
        return mean * fade, std.log().tanh() * fade
