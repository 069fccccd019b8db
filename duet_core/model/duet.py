"""The whole model: it reads each window, runs DUET's body if it has one, and then a head.

In the body, experts turn each channel into a token, and a masked transformer mixes the tokens.
"""

from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn.functional import pad

from duet_core.config import ModelConfig
from duet_core.data.bands import increment_matrix
from duet_core.model.devices import full_precision
from duet_core.model.experts import Experts
from duet_core.model.features import Reader
from duet_core.model.filling import Filler
from duet_core.model.known import Known, zeroed
from duet_core.model.lags import tables_of
from duet_core.model.mask import ChannelMask, sample_mask
from duet_core.model.pretrained import median_offsets
from duet_core.model.quantiles import QuantileHead, around
from duet_core.model.raw_window import RawReading, RawWindow
from duet_core.model.readings import above_zero
from duet_core.model.revin import Moments, RevIN, WindowUnits, centre
from duet_core.model.router import Router, Routing
from duet_core.model.seasonal import SeasonalHead
from duet_core.model.transformer import ChannelTransformer, dropped


class Overrides(NamedTuple):
    """Values to use in place of the model's own random draws and decisions."""

    router_noise: Tensor | None = None
    gumbel_noise: Tensor | None = None
    chosen: Tensor | None = None
    mask: Tensor | None = None


class Output(NamedTuple):
    """The model's forecast, and the decisions that led to it. Nothing is clipped or calibrated."""

    forecast: Tensor  # [batch, horizon, channels]
    routing: Routing
    keep_probability: Tensor | None  # It is None with one channel, or when the mask was given.
    quantiles: Tensor | None = None  # [batch, kinds * quantiles, horizon, channels]
    # The rest is `[batch, 1, channels]`, and only a model that reads raw windows gives it.
    spread: Tensor | None = None  # The unit of the bands, which is the window's robust spread.
    rests_on_zero: Tensor | None = None
    is_void: Tensor | None = None  # There is no forecast here, and the numbers above mean nothing.


class _View(NamedTuple):
    """A history as the rest of the model sees it. Series are `[batch, channels, rows]`."""

    series: Tensor  # It is in units of its own moments.
    moments: Moments  # These lead back to the history's units.
    band_unit: Tensor  # It is the moments' spread, except in a raw window of zeros.
    in_table_units: Tensor  # The channel mask reads this, so that it can compare channels.
    table_moments: Moments  # These are the window's moments in the table's units.
    zero: Tensor | None  # [batch, channels, 1]: where a raw 0 lies in the series
    known: Tensor | None  # [batch, lookback + horizon, features]
    raw: RawReading | None  # It is None unless the model reads raw windows.


class _Steps(NamedTuple):
    """What a head gives, in the units of the series that it read."""

    point: Tensor  # [batch, channels, horizon]
    log_increments: Tensor | None  # [batch, channels, increments, horizon]


NO_OVERRIDES = Overrides()


class Duet(nn.Module):
    """Maps `[batch, lookback, channels]` to `[batch, horizon, channels]`.

    A model that reads raw windows takes and gives raw units, with NaN for an absent cell. Any other
    takes and gives scaled units. Known values are always scaled.

    With `reference`, distances come from pairwise differences as the paper defines them, and each
    expert runs only on its own rows. That form is the oracle for exports and the baseline for
    speed. The default gives the same function for less work. A float64 history gets a float64 mask.
    """

    offsets: Tensor  # From the increments to each quantile's distance from the mean.
    to_median: Tensor  # From the increments to the median's distance from the mean.

    def __init__(self, config: ModelConfig, reference: bool = False) -> None:
        super().__init__()
        self.config = config
        self.reference = reference
        # A stored optimiser finds the weights by their order, so the order below must stay.
        self.router = Router(config)
        if config.body:
            self.revin = RevIN(config.channels)
            self.experts = Experts(config, reference)
            self.mask = ChannelMask(config, reference)
            self.transformer = ChannelTransformer(config)
            self.head = nn.Linear(config.width, config.horizon)
            self.head_dropout = nn.Dropout(config.head_dropout)
        self.known = Known(config) if config.has_known_network else None
        self.raw = RawWindow(config) if config.reads_raw_windows else None
        has_units = config.window_units and not config.reads_raw_windows
        self.units = WindowUnits(config.channels) if has_units else None
        if config.quantiles:
            offsets = torch.tensor(increment_matrix(config), dtype=torch.float32)
            self.register_buffer("offsets", offsets, persistent=False)
        if config.is_seasonal:
            self._add_seasonal_head()
        elif config.quantiles:
            self.quantile_head = QuantileHead(config)

    def _add_seasonal_head(self) -> None:
        config = self.config
        head = config.head_config
        tables = tables_of(config)
        if head.window is not None:
            self.filler = Filler(head.window, tables.layout)
        self.reader = Reader(head, tables)
        self.seasonal = SeasonalHead(head, config.increments)
        self.of_channel = nn.Parameter(torch.zeros(config.channels, head.window_width))
        to_median = torch.tensor(median_offsets(config), dtype=torch.float32)
        self.register_buffer("to_median", to_median, persistent=False)
        if config.body:
            # The body changes nothing until it is trained.
            self.of_token = zeroed(nn.Linear(config.width, head.window_width))
            zeroed(self.head)

    def forward(
        self, history: Tensor, known: Tensor | None = None, *, given: Overrides = NO_OVERRIDES
    ) -> Output:
        """Forecast a history, with the known values if the model has any."""
        history = rearrange(history, "batch row channel -> batch channel row").contiguous()
        if self.raw is None:
            view = self._view_full(history, known)
        else:
            view = self._view_raw(history, known)
        routing, keep_probability, mask = self._decide(view, given)
        if self.known is None:
            steps = self._steps(view, view.series, view.zero, routing, mask)
        else:
            steps = self._steps_with_known(view, routing, mask)
        forecast, quantiles = self._in_history_units(steps, view)
        output = Output(forecast, routing, keep_probability, quantiles)
        if view.raw is None:
            return output
        return output._replace(
            spread=view.band_unit.transpose(1, 2),
            rests_on_zero=view.raw.rests_on_zero[:, None],
            is_void=view.raw.is_void[:, None],
        )

    def _view_full(self, history: Tensor, known: Tensor | None) -> _View:
        """Standardise a scaled history that has no absent cell."""
        dtype = self.router.mix.dtype
        centred, moments = centre(history, self.units)
        zero = None
        if self.units is not None and self.config.is_seasonal:
            zero = ((self.units.zero - moments.mean) / moments.std).to(dtype)
        return _View(
            series=(centred / moments.std).to(dtype),
            moments=moments,
            band_unit=moments.std,
            in_table_units=history,
            table_moments=moments,
            zero=zero,
            known=None if known is None else known.to(dtype),
            raw=None,
        )

    def _view_raw(self, history: Tensor, known: Tensor | None) -> _View:
        """Standardise a raw history. A row that weighs nothing stands at the window's mean."""
        assert self.raw is not None
        with full_precision(history):
            raw = self.raw(history, known)
        window = raw.window
        mean = self._by_channel(window.origin.to(history.dtype) + window.offset)
        std = self._by_channel(window.spread)
        table_moments = Moments(
            mean=(mean - self.raw.table_mean) / self.raw.table_std,
            std=above_zero(std / self.raw.table_std),
        )
        return _View(
            series=self._by_channel(window.values),
            moments=Moments(mean, std),
            band_unit=self._by_channel(window.band_unit),
            in_table_units=raw.in_table_units,
            table_moments=table_moments,
            zero=self._by_channel(window.zero),
            known=raw.known,
            raw=raw,
        )

    def _decide(
        self, view: _View, given: Overrides
    ) -> tuple[Routing, Tensor | None, Tensor | None]:
        """Return the routing, the mask's probabilities and the mask."""
        config = self.config
        dtype = view.series.dtype
        routed = self._lookback(view.series) if config.window_units else view.in_table_units
        # These are step functions, so they stay out of mixed precision. They read the history
        # before the known values' network, so that none of its rounding can flip them.
        with full_precision(routed):
            routed = routed.to(dtype)
            rows = routed.flatten(0, 1) if config.channel_independent else routed.mean(1)
            routing = self.router(rows, given.router_noise, given.chosen)
            if given.mask is not None or not config.has_mask:
                return routing, None, given.mask
            probability = self.mask(view.in_table_units)
            if self.training:
                mask = sample_mask(probability, given.gumbel_noise)
            else:
                mask = probability > config.threshold
        return routing, probability, mask.to(dtype)

    def _steps_with_known(self, view: _View, routing: Routing, mask: Tensor | None) -> _Steps:
        """Take the network's effects out of the history, forecast the rest, and put them back."""
        assert self.known is not None
        assert view.known is not None
        with full_precision(view.series):  # One-hot encoding compares for equality.
            effects = self.known.effects(view.known)
        series = self._lookback(view.series)
        adjusted = self.known.remove(series, effects)
        normalised, inner = self._normalised_again(adjusted, view)
        zero = None if view.zero is None else view.zero - inner.mean

        steps = self._steps(view, normalised, zero, routing, mask)
        point = torch.addcmul(inner.mean, steps.point, inner.std)

        level = Moments(*(moment.to(point.dtype) for moment in view.table_moments))
        point, widening = self.known.restore(point, effects, level, view.series, adjusted)
        if steps.log_increments is None:
            return _Steps(point, None)
        return _Steps(point, steps.log_increments + (widening + inner.std[..., None].log()))

    def _normalised_again(self, adjusted: Tensor, view: _View) -> tuple[Tensor, Moments]:
        """Return the series that a head reads once the effects are out, and its moments."""
        unchanged = Moments(adjusted.new_zeros(()), adjusted.new_ones(1))
        if self.raw is not None:
            return pad(adjusted, (self.raw.lead, 0)), unchanged
        centred, moments = centre(adjusted)
        if self.config.is_seasonal:  # That head finds its own unit.
            return centred, Moments(moments.mean, unchanged.std)
        return centred / moments.std, moments

    def _steps(
        self,
        view: _View,
        series: Tensor,
        zero: Tensor | None,
        routing: Routing,
        mask: Tensor | None,
    ) -> _Steps:
        """Run the body, if there is one, and the head, on standardised series."""
        if view.raw is not None:
            with full_precision(series):
                filled = self.filler(series.flatten(0, 1), view.raw.window.weights)
            series = self._by_channel(filled)
        tokens = self._tokens(self._lookback(series), routing, mask) if self.config.body else None
        if zero is not None:  # Only a seasonal model is told where zero lies.
            return self._seasonal_head(view, series, zero, tokens)
        assert tokens is not None
        point = self.revin.restore(self._linear_head(tokens))
        if not self.config.quantiles:
            return _Steps(point, None)
        log_increments = rearrange(
            self.quantile_head(tokens),
            "(batch channel) (each step) -> batch channel each step",
            channel=self.config.channels,
            step=self.config.horizon,
        )
        return _Steps(point, log_increments)

    def _tokens(self, series: Tensor, routing: Routing, mask: Tensor | None) -> Tensor:
        """Run DUET's body, which gives `[batch * channels, width]`."""
        config = self.config
        rows = self.revin(series)
        if config.channel_independent:
            rows = rearrange(rows, "batch channel row -> (batch channel) 1 row")
        tokens: Tensor = self.experts(rows, routing.gates).flatten(0, 1)
        return self.transformer(tokens, mask) if config.has_layers else tokens

    def _linear_head(self, tokens: Tensor) -> Tensor:
        return self._by_channel(dropped(self.head(tokens), self.head_dropout))

    def _seasonal_head(
        self, view: _View, series: Tensor, zero: Tensor, tokens: Tensor | None
    ) -> _Steps:
        """Run the seasonal head. Any token enters its summary, and adds a linear forecast."""
        context = self.of_channel.expand(zero.shape[0], -1, -1).flatten(0, 1)
        if tokens is not None:
            context = context + self.of_token(tokens)
        window = None if view.raw is None else view.raw.window
        with full_precision(series):  # Its experts are differences, which rounding would swamp.
            features = self.reader(series.flatten(0, 1), zero.flatten(0, 1), window)
            point, log_increments = self.seasonal(features, context)
        point = self._by_channel(point)
        if tokens is not None:
            point = point + self._linear_head(tokens)
        return _Steps(point, self._by_channel(log_increments))

    def _in_history_units(self, steps: _Steps, view: _View) -> tuple[Tensor, Tensor | None]:
        """Return the point forecast and any quantiles, in the layouts of `Output`."""
        # A small entity is a sliver of the scaled range, so a float64 history keeps float64 here.
        mean, std = view.moments
        centre_line = torch.addcmul(mean, steps.point, std)
        if view.raw is not None and view.raw.effects is not None:
            centre_line = centre_line + self._by_channel(view.raw.effects)
        if steps.log_increments is None:
            return centre_line.transpose(1, 2), None

        increments = steps.log_increments.exp()
        offsets = (self.offsets @ increments) * view.band_unit[..., None]
        quantiles = around(centre_line, offsets, self.config)
        point = centre_line
        if self.config.head_config.point_is_median:
            point = point + (self.to_median @ increments) * view.band_unit
        quantiles = rearrange(quantiles, "batch channel each step -> batch each step channel")
        return point.transpose(1, 2), quantiles

    def _lookback(self, series: Tensor) -> Tensor:
        """Drop the rows that only make up a raw window's whole cycles."""
        return series if self.raw is None else series[..., -self.config.lookback :]

    def _by_channel(self, series: Tensor) -> Tensor:
        """Split `[batch * channels, ...]` into `[batch, channels, ...]`."""
        return series.reshape(-1, self.config.channels, *series.shape[1:])
