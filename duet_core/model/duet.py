"""DUET: experts turn each channel into a token, and a masked transformer mixes the tokens."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from duet_core.config import ModelConfig
from duet_core.model.experts import Experts
from duet_core.model.kernels import Dropout
from duet_core.model.known import Known
from duet_core.model.mask import ChannelMask, sample_mask
from duet_core.model.revin import Moments, RevIN, centre
from duet_core.model.router import Router, Routing
from duet_core.model.transformer import ChannelTransformer


class Overrides(NamedTuple):
    """Values to use in place of the model's own random draws and decisions."""

    router_noise: Tensor | None = None
    gumbel_noise: Tensor | None = None
    chosen: Tensor | None = None
    mask: Tensor | None = None


class Output(NamedTuple):
    """The model's forecast, and the decisions that led to it."""

    forecast: Tensor  # [batch, horizon, channels]
    routing: Routing
    keep_probability: Tensor | None  # None with one channel, or when the mask was given


NO_OVERRIDES = Overrides()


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
        self.experts = Experts(config, literal)
        self.mask = ChannelMask(config)
        self.transformer = ChannelTransformer(config, literal)
        self.head = nn.Linear(config.width, config.horizon)
        self.head_dropout = Dropout(config.head_dropout, literal)
        self.known = Known(config) if config.known_levels else None

    def forward(
        self, history: Tensor, known: Tensor | None = None, *, given: Overrides = NO_OVERRIDES
    ) -> Output:
        """Forecast a scaled history, with the scaled covariates if the model has any."""
        config = self.config
        as_given = history.mT.contiguous()  # [batch, channels, lookback]
        series = as_given.to(self.head.weight.dtype)

        # Routing and the mask are step functions, so they stay out of mixed precision. They read
        # the history as it is, so that no rounding of the known effects can flip them.
        with torch.autocast(series.device.type, enabled=False):
            rows = series.flatten(0, 1) if config.channel_independent else series.mean(1)
            routing = self.router(rows, given.router_noise, given.chosen)
            probability, mask = None, given.mask
            if mask is None and config.channels > 1:
                probability = self.mask(as_given, self.literal)
                if self.training:
                    mask = sample_mask(probability, given.gumbel_noise).to(series.dtype)
                else:
                    mask = (probability > config.threshold).to(series.dtype)

        if self.known is None:
            forecast = self._forecast(series, routing.gates, mask)
        else:
            assert known is not None
            centred, exact = centre(as_given)
            in_window_units = (centred / exact.std).to(series.dtype)
            window = Moments(*(moment.to(series.dtype) for moment in exact))
            # In float32, since one-hot encoding compares for equality.
            with torch.autocast(series.device.type, enabled=False):
                effects = self.known.effects(known.to(series.dtype))
            adjusted = self.known.remove(in_window_units, effects)
            forecast = self._forecast(adjusted, routing.gates, mask)
            forecast = self.known.restore(forecast, effects, window, in_window_units, adjusted)
            forecast = torch.addcmul(window.mean, forecast, window.std)
        return Output(forecast.mT, routing, probability)

    def _forecast(self, series: Tensor, gates: Tensor, mask: Tensor | None) -> Tensor:
        """`[batch, channels, lookback]` to `[batch, channels, horizon]`."""
        config = self.config
        together = 1 if config.channel_independent else config.channels  # channels sharing gates
        normalised, moments = self.revin(series)
        tokens = self.experts(normalised.reshape(-1, together, config.lookback), gates)
        tokens = tokens.view(-1, config.width)
        if config.channels > 1:
            tokens = self.transformer(tokens, mask)
        steps = self.head_dropout(self.head(tokens)).view(-1, config.channels, config.horizon)
        return self.revin.restore(steps, moments)
