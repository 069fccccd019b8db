"""DUET: experts turn each channel into a token, and a masked transformer mixes the tokens."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from duet_core.config import ModelConfig
from duet_core.data.bands import increment_matrix
from duet_core.model.constants import WINDOW_WIDTH
from duet_core.model.devices import full_precision
from duet_core.model.experts import Experts
from duet_core.model.known import Known, zeroed
from duet_core.model.lags import tables_of
from duet_core.model.mask import ChannelMask, sample_mask
from duet_core.model.quantiles import QuantileHead, around
from duet_core.model.revin import Moments, RevIN, WindowUnits, centre
from duet_core.model.router import Router, Routing
from duet_core.model.seasonal import Reader, SeasonalHead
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

    With `reference`, distances come from pairwise differences as the paper defines them, and each
    expert runs only on its own rows. That form is the oracle for exports and the baseline for
    speed; the default gives the same function for less work. A float64 history gets a float64 mask.
    """

    offsets: Tensor  # from the increments to each quantile's distance from the point

    def __init__(self, config: ModelConfig, reference: bool = False) -> None:
        super().__init__()
        self.config = config
        self.reference = reference
        self.router = Router(config)
        if config.body:
            self.revin = RevIN(config.channels)
            self.experts = Experts(config, reference)
            self.mask = ChannelMask(config, reference)
            self.transformer = ChannelTransformer(config)
            self.head = nn.Linear(config.width, config.horizon)
            self.head_dropout = nn.Dropout(config.head_dropout)
        self.known = Known(config) if config.cardinalities else None
        self.units = WindowUnits(config.channels) if config.window_units else None
        if config.quantiles:
            offsets = torch.tensor(increment_matrix(config)).float()
            self.register_buffer("offsets", offsets, persistent=False)
        if config.is_seasonal:
            self.reader, self.seasonal = Reader(tables_of(config)), SeasonalHead(config.increments)
            self.seasonal.load_pretrained()
            self.of_channel = nn.Parameter(torch.zeros(config.channels, WINDOW_WIDTH))
            if config.body:  # which changes nothing until it is trained
                self.of_token = zeroed(nn.Linear(config.width, WINDOW_WIDTH))
                zeroed(self.head)
        elif config.quantiles:
            self.quantile_head = QuantileHead(config)

    def forward(
        self, history: Tensor, known: Tensor | None = None, *, given: Overrides = NO_OVERRIDES
    ) -> Output:
        """Forecast a scaled history, with the scaled known values if the model has any."""
        config, dtype = self.config, self.router.mix.dtype
        as_given = history.transpose(-2, -1).contiguous()  # [batch, channels, lookback]
        centred, window = centre(as_given, self.units)
        series = normalised = (centred / window.std).to(dtype)  # in the window's own units
        routed = series if config.window_units else as_given.to(dtype)
        routing, probability, mask = self._decide(routed, as_given, given)
        inner = Moments(series.new_zeros(()), series.new_ones(()))  # of what the heads read
        if self.known is not None:
            assert known is not None
            with full_precision(series):  # since one-hot encoding compares for equality
                effects = self.known.effects(known.to(dtype))
            adjusted = self.known.remove(series, effects)
            centred, own = centre(adjusted)
            inner = Moments(own.mean, inner.std) if config.is_seasonal else own
            normalised = centred / inner.std

        tokens = self._tokens(normalised, routing, mask) if config.body else None
        if config.is_seasonal:
            assert self.units is not None
            zero = ((self.units.zero - window.mean) / window.std).to(dtype) - inner.mean
            forecast, log_increments = self._seasonal_head(normalised, zero, tokens)
        else:
            forecast = self.revin.restore(self._linear_head(tokens))
            log_increments = self.quantile_head(tokens) if config.quantiles else None

        log_factors: Tensor | float = 0.0  # of the quantiles' increments
        if self.known is not None:
            forecast = torch.addcmul(inner.mean, forecast, inner.std)
            level = Moments(window.mean.to(dtype), window.std.to(dtype))
            forecast, change = self.known.restore(forecast, effects, level, series, adjusted)
            log_factors = change + inner.std[..., None].log()
        # A small entity is a sliver of the scaled range, so a float64 history keeps float64 here.
        mean, std = window
        quantiles = None
        if log_increments is not None:
            shape = -1, config.channels, config.increments, config.horizon
            increments = (log_increments.reshape(shape) + log_factors).exp()
            found = around(forecast, self.offsets @ increments, config)
            quantiles = torch.addcmul(mean[..., None], found, std[..., None]).permute(0, 2, 3, 1)
        forecast = torch.addcmul(mean, forecast, std).transpose(-2, -1)
        return Output(forecast, routing, probability, quantiles)

    def _tokens(self, normalised: Tensor, routing: Routing, mask: Tensor | None) -> Tensor:
        """Run DUET's body, which gives `[batch * channels, width]`."""
        config = self.config
        together = 1 if config.channel_independent else config.channels  # channels sharing gates
        rows = self.revin(normalised).reshape(-1, together, config.lookback)
        tokens: Tensor = self.experts(rows, routing.gates).view(-1, config.width)
        return self.transformer(tokens, mask) if config.has_layers else tokens

    def _linear_head(self, tokens: Tensor | None) -> Tensor:
        steps: Tensor = self.head_dropout(self.head(tokens))
        return steps.view(-1, self.config.channels, self.config.horizon)

    def _seasonal_head(
        self, normalised: Tensor, zero: Tensor, tokens: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """A token enters the head's summary of its window, and adds its own linear forecast."""
        config, rows = self.config, normalised.flatten(0, 1)
        context = (torch.zeros_like(zero) + self.of_channel).flatten(0, 1)
        if tokens is not None:
            context = context + self.of_token(tokens)
        with full_precision(rows):  # its experts are differences, which rounding would swamp
            point, log_increments = self.seasonal(self.reader(rows, zero.flatten(0, 1)), context)
        point = point.view(-1, config.channels, config.horizon)
        return point if tokens is None else point + self._linear_head(tokens), log_increments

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
            if given.mask is not None or not config.has_mask:
                return routing, None, given.mask
            probability = self.mask(as_given)
            if self.training:
                mask = sample_mask(probability, given.gumbel_noise)
            else:
                mask = probability > config.threshold
        return routing, probability, mask.to(routed.dtype)
