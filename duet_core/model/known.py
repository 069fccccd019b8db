"""The network of known values, which training fits around the rest of the model.

Each step's known values give every channel a shift and a factor. They are taken out of the history,
and put back on the forecast, which a small network then corrects step by step. A step's forecast
reads no later step's known values. Series here are in units of their window's own spread.
"""

from typing import NamedTuple

import numpy as np
import torch
from einops import rearrange
from torch import Tensor, nn

from duet_core.config import ModelConfig
from duet_core.data.arrays import Booleans
from duet_core.data.known import one_hot_layout, true_when_valid
from duet_core.model.constants import LEVEL_REACH
from duet_core.model.revin import Moments

# A factor lies between the exponentials of minus and plus this, so that dividing by it is safe.
_MOST_LOG_FACTOR = 2.0
# Until training measures them, scaled numbers are bounded at so many standard deviations.
_FIRST_BOUND = 3.0
# The correction reads a step's forecast, its shift and its unbounded log factor.
_STEP_INPUTS = 3
# It reads a window's mean, its log spread, and its last value with and without the effects.
_WINDOW_INPUTS = 4


class Effects(NamedTuple):
    """What the known values do to each channel, at each row of the history and the horizon."""

    hidden: Tensor  # [batch, rows, width]
    shift: Tensor  # [batch, channels, rows], as are the next two
    raw_log_scale: Tensor  # The factor's logarithm, before it is bounded.
    factor: Tensor
    nan_if_invalid: Tensor  # [batch, 1, 1]: zero, or NaN if a known value is invalid


class Known(nn.Module):
    """The known values' layers. The last ones start at zero, and so at first change nothing."""

    selector: Tensor  # With the next, it one-hot encodes every category; see `one_hot_layout`.
    positions: Tensor
    is_number: Tensor  # [features]: 1 for a number, and 0 for a category
    low: Tensor  # [features]: with window units, the bounds of each number
    high: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        width = config.known_width
        cardinalities = config.cardinalities
        selector, positions = one_hot_layout(cardinalities)
        is_number = np.equal(cardinalities, 0)
        fixed = {"selector": selector, "positions": positions, "is_number": is_number}
        for name, table in fixed.items():
            self.register_buffer(name, torch.tensor(table, dtype=torch.float32), persistent=False)

        # These give the effects. The first two are one layer in two parts, and start as one would.
        self.numbers = nn.Linear(len(cardinalities), width)
        bound = (sum(cardinalities) + cardinalities.count(0)) ** -0.5
        nn.init.uniform_(self.numbers.weight, -bound, bound)
        nn.init.uniform_(self.numbers.bias, -bound, bound)
        # It starts at zero, so that a category that training never saw has no effect.
        self.categories = zeroed(nn.Linear(len(positions), width, bias=False))
        self.mix = nn.Linear(width, width)
        self.effect = zeroed(nn.Linear(width, 2 * config.channels))

        # These give the correction. Its first layer is the sum of those before `deepen`.
        self.of_step = nn.Linear(_STEP_INPUTS, width, bias=False)
        self.of_window = nn.Linear(_WINDOW_INPUTS, width, bias=False)
        self.of_now = nn.Linear(width, width, bias=False)
        self.of_past = nn.Linear(width, width, bias=False)
        self.step = nn.Parameter(torch.zeros(config.horizon, width))
        self.channel = nn.Parameter(torch.zeros(config.channels, width))
        self.deepen = nn.Linear(width, width)
        # Its outputs are the step's correction, and then what each log increment gains.
        self.correction = zeroed(nn.Linear(width, 1 + config.increments))
        if config.window_units:
            self.register_buffer("low", torch.full((len(cardinalities),), -_FIRST_BOUND))
            self.register_buffer("high", torch.full((len(cardinalities),), _FIRST_BOUND))

    def freeze(self, is_constant: Booleans) -> None:
        """Keep the weights of these known values as they are. A constant one would learn a bias."""
        if not is_constant.any():
            return
        frozen = torch.tensor(is_constant, dtype=torch.float32, device=self.selector.device)
        frozen_categories = frozen @ self.selector
        self.numbers.weight.register_hook(lambda gradient: gradient * (1 - frozen))
        self.categories.weight.register_hook(lambda gradient: gradient * (1 - frozen_categories))

    def effects(self, known: Tensor) -> Effects:
        """Compute the effects of scaled `[batch, rows, features]`. A category is its position."""
        one_hot = (known @ self.selector == self.positions).to(known.dtype)
        numbers = known.clamp(self.low, self.high) if self.config.window_units else known
        first = self.numbers(numbers * self.is_number) + self.categories(one_hot)
        hidden = self.mix(first.relu()).relu()
        shift, raw_log_scale = rearrange(
            self.effect(hidden), "batch row (kind channel) -> kind batch channel row", kind=2
        ).unbind()
        factor = (_MOST_LOG_FACTOR * (raw_log_scale / _MOST_LOG_FACTOR).tanh()).exp()
        # An invalid value matches no position, so the count falls short and its root is NaN.
        nan_if_invalid = (one_hot.sum((1, 2), keepdim=True) - true_when_valid(self.config)).sqrt()
        return Effects(hidden, shift, raw_log_scale, factor, nan_if_invalid)

    def remove(self, series: Tensor, effects: Effects) -> Tensor:
        """Take the effects out of `[batch, channels, lookback]`."""
        past = slice(self.config.lookback)
        return (series - effects.shift[..., past]) / effects.factor[..., past]

    def restore(
        self, forecast: Tensor, effects: Effects, window: Moments, series: Tensor, adjusted: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Put the effects on `[batch, channels, horizon]`, and correct it.

        `window` is in the table's units, and `adjusted` is what `remove` made of `series`. The
        second result is what the log increments gain, `[batch, channels, increments, horizon]`.
        """
        config = self.config
        future = slice(config.lookback, None)
        shift = effects.shift[..., future]
        with_effects = torch.addcmul(shift, forecast, effects.factor[..., future])

        past, now = effects.hidden.split([config.lookback, config.horizon], 1)
        by_step = self.of_now(now) + self.of_past(past.mean(1, keepdim=True)) + self.step
        about_window = [*self._level(window), series[..., -1:], adjusted[..., -1:]]
        by_channel = self.of_window(torch.cat(about_window, -1)) + self.channel
        about_step = [with_effects, shift, effects.raw_log_scale[..., future]]
        hidden = self.of_step(torch.stack(about_step, -1))
        hidden = hidden + by_step[:, None] + by_channel[:, :, None]

        corrections = rearrange(
            self.correction(self.deepen(hidden.relu()).relu()),
            "batch channel step output -> batch channel output step",
        )
        corrected = with_effects + corrections[:, :, 0] + effects.nan_if_invalid
        return corrected, corrections[:, :, 1:]

    def _level(self, window: Moments) -> tuple[Tensor, Tensor]:
        """Return what the correction reads of the window's mean and spread."""
        mean = window.mean
        if not self.config.known_level:
            return torch.zeros_like(mean), torch.zeros_like(mean)
        log_std = window.std.log()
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
