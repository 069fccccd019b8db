"""From a raw history, as the user has it, to a window in its own units.

The steps are: find the readings, take out what the known values explain, weigh what is left, and
standardise it. `duet_core.model.filling` then estimates the rows that weigh less than 1.
"""

from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn.functional import pad

from duet_core.config import ModelConfig
from duet_core.model.lags import layout_of
from duet_core.model.readings import BulkFinder, ReadingFinder
from duet_core.model.regression import Regression
from duet_core.model.window import Window, WindowScaler


class RawReading(NamedTuple):
    """What a raw history gives. A series is one channel of one window."""

    window: Window
    in_table_units: Tensor  # [batch, channels, lookback]; an absent cell is 0, the table's mean
    known: Tensor | None  # [batch, lookback + horizon, features]; an unusable cell is 0
    effects: Tensor | None  # [series, horizon]: what the known values add, in raw units
    is_void: Tensor  # [batch, channels]: it has no reading, or its window an invalid known value
    rests_on_zero: Tensor  # [batch, channels]


class RawWindow(nn.Module):
    """Reads `[batch, channels, lookback]` in raw units, in which NaN marks an absent cell."""

    # These are `[channels, 1]`. Only DUET's channel mask, and `known_level`, use the table's units.
    table_mean: Tensor
    table_std: Tensor
    usual_size: Tensor  # [channels, 1]: it sizes the bands of a window of zeros
    cardinalities: Tensor  # [features]

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        assert config.head_config.window is not None
        self.window_config = config.head_config.window
        self.channels = config.channels
        self.lookback = config.lookback
        self.horizon = config.horizon
        layout = layout_of(config)
        # The head reads whole cycles, so this many absent rows go before the history.
        self.lead = layout.rows - config.lookback

        self.readings = ReadingFinder(self.window_config, layout)
        self.bulk = BulkFinder(self.window_config, layout)
        self.regression = Regression(config) if config.has_regression else None
        self.scaler = WindowScaler(self.window_config, layout)
        self.register_buffer("table_mean", torch.zeros(config.channels, 1))
        self.register_buffer("table_std", torch.ones(config.channels, 1))
        self.register_buffer("usual_size", torch.ones(config.channels, 1))
        cardinalities = torch.tensor(config.cardinalities, dtype=torch.float32)
        self.register_buffer("cardinalities", cardinalities, persistent=False)

    def forward(self, history: Tensor, known: Tensor | None = None) -> RawReading:
        """Read a history, with the scaled known values if the model has any."""
        dtype = self.table_mean.dtype
        is_seen = self._is_number(history)
        is_invalid = None
        is_read = None
        if known is not None:
            known, is_read, is_invalid = self._screened(known.to(dtype), is_seen)
            # A reading whose known values are missing cannot be explained, so it counts as absent.
            is_seen = is_seen & is_read[:, None, : self.lookback]
            history = torch.where(is_seen, history, torch.nan)
        in_table_units = torch.where(is_seen, (history - self.table_mean) / self.table_std, 0)

        raw = rearrange(history.to(dtype), "batch channel row -> (batch channel) row")
        readings = self.readings(pad(raw, (self.lead, 0), value=torch.nan))
        values = readings.values
        bulk = self.bulk(values, readings)
        effects = None
        if self.regression is not None and known is not None and is_read is not None:
            known_by_cycles = pad(known, (0, 0, self.lead, 0))
            all_effects = self.regression(
                known_by_cycles, pad(is_read, (self.lead, 0)), readings, bulk
            )
            past_effects, effects = all_effects.split([values.shape[1], self.horizon], 1)
            values = values - past_effects
            bulk = self.bulk(values, readings)

        usual_size = self.usual_size.repeat(history.shape[0], 1)
        is_void = self._by_channel(readings.is_dead)
        return RawReading(
            window=self.scaler(values, readings, bulk, usual_size),
            in_table_units=in_table_units,
            known=known,
            effects=effects,
            is_void=is_void if is_invalid is None else is_void | is_invalid,
            rests_on_zero=self._by_channel(readings.rests_on_zero),
        )

    def _screened(self, known: Tensor, is_seen: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the known values with 0 for each unusable one, and what that means.

        The second result is `[batch, lookback + horizon]`. It marks the rows that are read, which
        are the future, and the past rows that have a reading and every known value. The third is
        `[batch, 1]`, and marks the windows that have an invalid known value in such a row.
        """
        is_number = self._is_number(known)
        is_category = (known == known.round()) & (known >= 0) & (known < self.cardinalities)
        is_valid = is_number & (is_category | (self.cardinalities == 0))

        is_usable_row = is_number[:, : self.lookback].all(2) & is_seen.any(1)
        is_read = pad(is_usable_row, (0, self.horizon), value=True)
        is_invalid = (is_read & ~is_valid.all(2)).any(1, keepdim=True)
        return torch.where(is_read[..., None] & is_valid, known, 0), is_read, is_invalid

    def _is_number(self, cells: Tensor) -> Tensor:
        """Mark the cells that are neither NaN, infinite nor huge."""
        return cells.abs() < self.window_config.largest_reading

    def _by_channel(self, flags: Tensor) -> Tensor:
        return rearrange(flags, "(batch channel) 1 -> batch channel", channel=self.channels)
