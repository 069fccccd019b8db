"""DUET: experts turn each channel into a token, and a masked transformer mixes the tokens."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from duet_core.config import ModelConfig
from duet_core.model.devices import full_precision
from duet_core.model.experts import Experts
from duet_core.model.kernels import Dropout
from duet_core.model.known import Known
from duet_core.model.mask import ChannelMask, sample_mask
from duet_core.model.quantiles import QuantileHead
from duet_core.model.revin import Moments, RevIN, WindowUnits, centre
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
    quantiles: Tensor | None = None  # [batch, kinds * quantiles, horizon, channels]


NO_OVERRIDES = Overrides()


class Duet(nn.Module):
    """Maps scaled `[batch, lookback, channels]` to scaled `[batch, horizon, channels]`.

    With `reference`, distances come from pairwise differences as the paper defines them, and every
    layer is PyTorch's own. That form is the oracle for exports and the baseline for speed; the
    default gives the same function for far less work. A float64 history gets a float64 mask.
    """

    def __init__(self, config: ModelConfig, reference: bool = False) -> None:
        super().__init__()
        self.config = config
        self.reference = reference
        self.router = Router(config)
        self.revin = RevIN(config.channels)
        self.experts = Experts(config, reference)
        self.mask = ChannelMask(config, reference)
        self.transformer = ChannelTransformer(config, reference)
        self.head = nn.Linear(config.width, config.horizon)
        self.head_dropout = Dropout(config.head_dropout, reference)
        self.known = Known(config) if config.cardinalities else None
        self.units = WindowUnits(config.channels) if config.window_units else None
        self.quantile_head = QuantileHead(config) if config.quantiles else None

    def forward(
        self, history: Tensor, known: Tensor | None = None, *, given: Overrides = NO_OVERRIDES
    ) -> Output:
        """Forecast a scaled history, with the scaled known values if the model has any."""
        config, dtype = self.config, self.head.weight.dtype
        as_given = history.transpose(-2, -1).contiguous()  # [batch, channels, lookback]
        centred, window = centre(as_given, self.units)
        series = normalised = (centred / window.std).to(dtype)  # in the window's own units
        routed = series if config.window_units else as_given.to(dtype)
        routing, probability, mask = self._decide(routed, as_given, given)
        if self.known is not None:
            assert known is not None
            with full_precision(series):  # since one-hot encoding compares for equality
                effects = self.known.effects(known.to(dtype))
            adjusted = self.known.remove(series, effects)
            centred, inner = centre(adjusted)
            normalised = centred / inner.std

        together = 1 if config.channel_independent else config.channels  # channels sharing gates
        rows = self.revin(normalised).reshape(-1, together, config.lookback)
        tokens = self.experts(rows, routing.gates).view(-1, config.width)
        if config.has_layers:
            tokens = self.transformer(tokens, mask)
        steps = self.head_dropout(self.head(tokens)).view(-1, config.channels, config.horizon)
        forecast = self.revin.restore(steps)

        log_factors: Tensor | float = 0.0  # of the quantiles' increments
        if self.known is not None:
            forecast = torch.addcmul(inner.mean, forecast, inner.std)
            level = Moments(window.mean.to(dtype), window.std.to(dtype))
            forecast, change = self.known.restore(forecast, effects, level, series, adjusted)
            log_factors = change + inner.std[..., None].log()
        # A small entity is a sliver of the scaled range, so a float64 history keeps float64 here.
        mean, std = window
        quantiles = None
        if self.quantile_head is not None:
            around = self.quantile_head.around(forecast, tokens, log_factors)
            quantiles = torch.addcmul(mean[..., None], around, std[..., None]).permute(0, 2, 3, 1)
        forecast = torch.addcmul(mean, forecast, std).transpose(-2, -1)
        return Output(forecast, routing, probability, quantiles)

    def _decide(
        self, routed: Tensor, as_given: Tensor, given: Overrides
    ) -> tuple[Routing, Tensor | None, Tensor | None]:
        """Return the routing, and the mask's probabilities and the mask."""
        config = self.config
        # These are step functions, so they stay out of mixed precision. They read the history
        # with the known values' effects still in it, so that no rounding of those can flip them.
        with full_precision(routed):
            rows = routed.flatten(0, 1) if config.channel_independent else routed.mean(1)
            routing = self.router(rows, given.router_noise, given.chosen)
            if given.mask is not None or config.channels == 1:
                return routing, None, given.mask
            probability = self.mask(as_given)
            if self.training:
                mask = sample_mask(probability, given.gumbel_noise)
            else:
                mask = probability > config.threshold
        return routing, probability, mask.to(routed.dtype)
