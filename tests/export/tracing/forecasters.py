"""Forecasters as researchers write them, for the tests and the benchmark of `export_module`.

Each follows its paper, and none is written with an export in mind.
"""

import math

import torch
from torch import nn
from torch.nn.functional import avg_pool1d, gumbel_softmax


def trend_of(series, width):
    """The moving average of `[batch, channels, rows]`, with each end repeated."""
    first = series[..., :1].repeat(1, 1, width // 2)
    last = series[..., -1:].repeat(1, 1, width // 2)
    return avg_pool1d(torch.cat([first, series, last], dim=-1), width, stride=1)


class DLinear(nn.Module):
    """Zeng et al., 2023: one linear map of the trend, and one of the remainder."""

    def __init__(self, lookback, outputs, average=25):
        super().__init__()
        self.average = average
        self.of_trend = nn.Linear(lookback, outputs)
        self.of_remainder = nn.Linear(lookback, outputs)

    def forward(self, history):
        series = history.transpose(1, 2)
        trend = trend_of(series, self.average)
        return (self.of_trend(trend) + self.of_remainder(series - trend)).transpose(1, 2)


class ITransformer(nn.Module):
    """Liu et al., 2024: each channel's history is one token. It takes the usual four arguments."""

    def __init__(self, lookback, horizon, width=16, heads=2, layers=1):
        super().__init__()
        self.embedding = nn.Linear(lookback, width)
        layer = nn.TransformerEncoderLayer(width, heads, width, activation="gelu", batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, layers, nn.LayerNorm(width))
        self.projection = nn.Linear(width, horizon)

    def forward(self, history, history_marks, decoder_input, future_marks):
        mean = history.mean(1, keepdim=True).detach()
        std = torch.sqrt(history.var(1, keepdim=True, unbiased=False) + 1e-5)
        tokens = self.embedding(((history - mean) / std).transpose(1, 2))
        return self.projection(self.encoder(tokens)).transpose(1, 2) * std + mean


def with_four_arguments(module, history):
    return module(history, None, None, None)


class SparseDispatcher:
    """Shazeer et al., 2017: each expert gets only the rows whose gate for it is not zero."""

    def __init__(self, experts, gates):
        self.gates = gates
        self.experts, self.rows = gates.T.nonzero().T
        self.sizes = torch.bincount(self.experts, minlength=experts).tolist()

    def dispatch(self, rows):
        return rows[self.rows].split(self.sizes)

    def combine(self, outputs):
        stacked = torch.cat(outputs)
        weighted = torch.einsum("r...,r->r...", stacked, self.gates[self.rows, self.experts])
        total = torch.zeros(len(self.gates), *stacked.shape[1:])
        return total.index_add(0, self.rows, weighted.float())


class RevIN(nn.Module):
    """Kim et al., 2022. As is usual, it keeps a window's moments between its two calls."""

    def __init__(self, channels):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(channels))
        self.shift = nn.Parameter(torch.zeros(channels))

    def normalise(self, history):
        self.mean = history.mean(1, keepdim=True)
        self.std = torch.sqrt(history.var(1, keepdim=True, unbiased=False) + 1e-5)
        return (history - self.mean) / self.std * self.gain + self.shift

    def restore(self, forecast):
        return (forecast - self.shift) / (self.gain + 1e-10) * self.std + self.mean


class ChannelMask(nn.Module):
    """Draws which channels attend to which, from a learned distance between their spectra."""

    def __init__(self, lookback):
        super().__init__()
        bins = lookback // 2 + 1
        self.metric = nn.Parameter(torch.randn(bins, bins))

    def forward(self, series):
        spectra = torch.fft.rfft(series, dim=-1).abs()
        projected = (spectra[:, :, None] - spectra[:, None]) @ self.metric.T
        itself = torch.eye(series.shape[1])
        nearness = 1 / (projected.square().sum(-1) + 1e-10) * (1 - itself)
        probability = 0.99 * (nearness / nearness.amax(-1, keepdim=True) + itself)
        odds = torch.log(probability / (1 - probability))
        return gumbel_softmax(torch.stack([odds, -odds], dim=-1), hard=True)[..., 0]


class MaskedLayer(nn.Module):
    """A transformer layer over the channels, in which a masked score is replaced."""

    def __init__(self, width):
        super().__init__()
        self.query_key_value = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.Linear(width, 2 * width), nn.GELU(), nn.Dropout(0.2), nn.Linear(2 * width, width)
        )
        self.first_norm = nn.LayerNorm(width)
        self.second_norm = nn.LayerNorm(width)

    def forward(self, tokens, mask):
        query, key, value = self.query_key_value(tokens).chunk(3, dim=-1)
        scores = query @ key.transpose(1, 2) * mask - (mask == 0) * math.log(1e10)
        attention = torch.softmax(scores / math.sqrt(query.shape[-1]), dim=-1)
        tokens = self.first_norm(tokens + self.out(attention @ value))
        return self.second_norm(tokens + self.feed_forward(tokens))


class ChangedDuet(nn.Module):
    """DUET (Qiu et al., 2025) with a gated layer and a skip added. It also returns a loss."""

    dispatcher = SparseDispatcher

    def __init__(self, lookback, horizon, channels, width=16, experts=3, top_k=2, layers=1):
        super().__init__()
        self.top_k = top_k
        self.revin = RevIN(channels)
        self.router = nn.Sequential(
            nn.Linear(lookback, width, bias=False), nn.ReLU(), nn.Linear(width, experts, bias=False)
        )
        self.experts = nn.ModuleList(DLinear(lookback, width) for _ in range(experts))
        self.mask = ChannelMask(lookback)
        self.layers = nn.ModuleList(MaskedLayer(width) for _ in range(layers))
        self.added = nn.Sequential(nn.Linear(width, 2 * width), nn.GLU())
        self.head = nn.Linear(width, horizon)
        self.skip = nn.Linear(lookback, horizon)

    def forward(self, history):
        batch, lookback, channels = history.shape
        series = history.transpose(1, 2)
        normalised = self.revin.normalise(history).transpose(1, 2)

        shares = self.router(series.reshape(-1, lookback)).softmax(-1)
        largest, chosen = shares.topk(self.top_k, dim=-1)
        weights = largest / (largest.sum(-1, keepdim=True) + 1e-6)
        gates = torch.zeros_like(shares).scatter(1, chosen, weights)
        dispatcher = self.dispatcher(len(self.experts), gates)
        routed = dispatcher.dispatch(normalised.reshape(-1, lookback, 1))
        outputs = [expert(rows) for expert, rows in zip(self.experts, routed, strict=True)]
        tokens = dispatcher.combine(outputs).reshape(batch, channels, -1)

        mask = self.mask(series)
        for layer in self.layers:
            tokens = layer(tokens, mask)
        forecast = self.head(self.added(tokens)) + self.skip(normalised)
        importance = gates.sum(0)
        return self.revin.restore(forecast.transpose(1, 2)), importance.var() / importance.mean()


def patch_tst(lookback, horizon, channels, **sizes):
    """The PatchTST of transformers (Nie et al., 2023), with random weights."""
    from transformers import PatchTSTConfig, PatchTSTForPrediction

    config = PatchTSTConfig(
        num_input_channels=channels, context_length=lookback, prediction_length=horizon, **sizes
    )
    return PatchTSTForPrediction(config)


def with_past_values(module, history):
    return module(past_values=history).prediction_outputs
