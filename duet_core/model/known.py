"""Known values, which are values known ahead, around an unchanged DUET.

Each step's known values give every channel a shift and a factor. They are taken out of the history,
and put back on the forecast, which a small network then corrects step by step. A step's forecast
reads no later step's known values. Series here are in units of their window's own spread.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from duet_core.config import ModelConfig
from duet_core.data.arrays import Booleans
from duet_core.data.known import one_hot_layout, true_when_valid
from duet_core.model.constants import LEVEL_REACH
from duet_core.model.revin import Moments


class Effects(NamedTuple):
    """What the known values do to each channel at each step."""

    hidden: Tensor  # [batch, steps, width]
    shift: Tensor  # [batch, channels, steps], as are the next two
    raw_log_scale: Tensor  # the factor before it is bounded
    factor: Tensor
    nan_if_invalid: Tensor  # [batch, 1, 1]: zero, or NaN if a known value is invalid


class Known(nn.Module):
    """The known values' networks. Their last layers start at zero, and so change nothing."""

    selector: Tensor
    positions: Tensor
    is_number: Tensor
    low: Tensor  # with window units, the bounds of each number
    high: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config, width, levels = config, config.known_width, config.cardinalities
        selector, positions = one_hot_layout(levels)
        fixed = {"selector": selector, "positions": positions, "is_number": np.equal(levels, 0)}
        for name, value in fixed.items():
            self.register_buffer(name, torch.tensor(value, dtype=torch.float32), persistent=False)

        self.numbers = nn.Linear(len(levels), width)
        bound = (sum(levels) + levels.count(0)) ** -0.5  # as if they were one layer
        nn.init.uniform_(self.numbers.weight, -bound, bound)
        nn.init.uniform_(self.numbers.bias, -bound, bound)
        # Zero, so that a category that training never saw has no effect.
        self.categories = zeroed(nn.Linear(len(positions), width, bias=False))
        self.mix = nn.Linear(width, width)
        self.effect = zeroed(nn.Linear(width, 2 * config.channels))

        self.of_step = nn.Linear(3, width, bias=False)
        self.of_window = nn.Linear(4, width, bias=False)
        self.of_now = nn.Linear(width, width, bias=False)
        self.of_past = nn.Linear(width, width, bias=False)
        self.step = nn.Parameter(torch.zeros(config.horizon, width))
        self.channel = nn.Parameter(torch.zeros(config.channels, width))
        self.deepen = nn.Linear(width, width)
        # The step's correction, and then what is added to each increment's logarithm.
        self.correction = zeroed(nn.Linear(width, 1 + config.increments))
        if config.window_units:
            self.register_buffer("low", torch.full((len(levels),), -3.0))
            self.register_buffer("high", torch.full((len(levels),), 3.0))

    def freeze(self, features: Booleans) -> None:
        """Keep the weights of these known values as they are. A constant one would learn a bias."""
        if features.any():
            learns = torch.tensor(~features, dtype=torch.float32, device=self.selector.device)
            of_categories = 1 - (1 - learns) @ self.selector
            self.numbers.weight.register_hook(lambda gradient: gradient * learns)
            self.categories.weight.register_hook(lambda gradient: gradient * of_categories)

    def effects(self, known: Tensor) -> Effects:
        """Compute the effects of scaled known values, in which a category is its position."""
        hot = (known @ self.selector == self.positions).to(known.dtype)
        numbers = known.clamp(self.low, self.high) if self.config.window_units else known
        first = self.numbers(numbers * self.is_number) + self.categories(hot)
        hidden = self.mix(first.relu()).relu()
        shift, raw_log_scale = self.effect(hidden).transpose(-2, -1).chunk(2, 1)
        nan_if_invalid = (hot.sum((1, 2), keepdim=True) - true_when_valid(self.config)).sqrt()
        factor = (2 * (raw_log_scale / 2).tanh()).exp()
        return Effects(hidden, shift, raw_log_scale, factor, nan_if_invalid)

    def remove(self, series: Tensor, effects: Effects) -> Tensor:
        """Take the known values' effects out of a history."""
        past = slice(self.config.lookback)
        return (series - effects.shift[..., past]) / effects.factor[..., past]

    def restore(
        self, forecast: Tensor, effects: Effects, window: Moments, series: Tensor, adjusted: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Put the effects on a forecast, and correct it. `adjusted` is `remove`'s result.

        Also return the change to the quantile head's output, `[batch, channels, rows, horizon]`.
        """
        lookback = self.config.lookback
        shift, raw_log_scale, factor = (one[..., lookback:] for one in effects[1:4])
        base = torch.addcmul(shift, forecast, factor)
        past, now = effects.hidden.split([lookback, self.config.horizon], 1)
        by_step = self.of_now(now) + self.of_past(past.mean(1, keepdim=True)) + self.step
        summary = [*self._level(window), series[..., -1:], adjusted[..., -1:]]
        by_channel = self.of_window(torch.cat(summary, -1)) + self.channel
        hidden = self.of_step(torch.stack([base, shift, raw_log_scale], -1))
        hidden = hidden + by_step[:, None] + by_channel[:, :, None]
        corrections: Tensor = self.correction(self.deepen(hidden.relu()).relu())
        forecast = base + corrections[..., 0] + effects.nan_if_invalid
        return forecast, corrections[..., 1:].transpose(-2, -1)

    def _level(self, window: Moments) -> tuple[Tensor, Tensor]:
        """Return what the correction reads of the window's mean and spread."""
        mean, log_std = window.mean, window.std.log()
        if not self.config.known_level:
            return torch.zeros_like(mean), torch.zeros_like(mean)
        if not self.config.window_units:
            return mean, log_std
        # Far from the levels of training both fade to zero, where they would otherwise run away.
        fade = (-(mean / LEVEL_REACH).square().square()).exp()
        return mean * fade, log_std.tanh() * fade


def zeroed(layer: nn.Linear) -> nn.Linear:
    """Return the layer with all of its weights at zero, so that at first it changes nothing."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
