"""DUET: experts turn each channel into a token, and a masked transformer mixes the tokens."""

from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor, nn

from duet_core.config import ModelConfig
from duet_core.model.dispatcher import SparseDispatcher
from duet_core.model.experts import Expert, moving_average
from duet_core.model.kernels import Dropout
from duet_core.model.mask import ChannelMask, sample_mask
from duet_core.model.revin import RevIN
from duet_core.model.router import Router, Routing
from duet_core.model.transformer import ChannelTransformer


class Overrides(NamedTuple):
    """Values to use in place of the model's own random draws and decisions."""

    router_noise: Tensor | None = None
    gumbel_noise: Tensor | None = None
    chosen: Tensor | None = None
    mask: Tensor | None = None


class Output(NamedTuple):
    forecast: Tensor  # [batch, horizon, channels]
    routing: Routing
    keep_probability: Tensor | None  # None with one channel, or when the mask was given


_NONE = Overrides()


class Duet(nn.Module):
    """Maps scaled `[batch, lookback, channels]` to scaled `[batch, horizon, channels]`.

    With `literal`, distances come from pairwise differences as the paper defines them, and every
    layer is PyTorch's own. That form is the oracle for exports and the baseline for speed; the
    default gives the same function for far less work. A float64 history gets a float64 mask.
    """

    def __init__(self, config: ModelConfig, literal: bool = False) -> None:
        super().__init__()
        self.config = config
        self.literal = literal
        self.router = Router(config)
        self.revin = RevIN(config.channels)
        self.experts = nn.ModuleList(Expert(config, literal) for _ in range(config.experts))
        self.mask = ChannelMask(config)
        self.transformer = ChannelTransformer(config, literal)
        self.head = nn.Linear(config.width, config.horizon)
        self.head_dropout = Dropout(config.head_dropout, literal)

    def forward(self, history: Tensor, *, given: Overrides = _NONE) -> Output:
        config = self.config
        as_given = rearrange(history, "b l n -> b n l").contiguous()
        series = as_given.to(self.head.weight.dtype)
        together = 1 if config.channel_independent else config.channels  # channels sharing gates

        # Routing and the mask are step functions, so they stay out of mixed precision.
        with torch.autocast(series.device.type, enabled=False):
            rows = series.view(-1, together, config.lookback).mean(1)
            routing = self.router(rows, given.router_noise, given.chosen)
            probability, mask = None, given.mask
            if mask is None and config.channels > 1:
                probability = self.mask(as_given, self.literal)
                if self.training:
                    mask = sample_mask(probability, given.gumbel_noise)
                else:
                    mask = (probability > config.threshold).to(series.dtype)

        normalised, moments = self.revin(series)
        tokens = self._tokens(normalised.view(-1, together, config.lookback), routing.gates)
        tokens = tokens.view(-1, config.channels, config.width)
        if config.channels > 1:
            tokens = self.transformer(tokens, mask)
        forecast = self.revin.restore(self.head_dropout(self.head(tokens)), moments)
        return Output(rearrange(forecast, "b n h -> b h n"), routing, probability)

    def _tokens(self, series: Tensor, gates: Tensor) -> Tensor:
        dispatcher = SparseDispatcher(gates)
        trends = dispatcher.dispatch(moving_average(series, self.config.moving_average))
        outputs = {
            expert: self.experts[expert](rows, trends[expert])
            for expert, rows in dispatcher.dispatch(series).items()
        }
        return dispatcher.combine(outputs)
