"""The masked transformer, whose sequence is a window's channels."""

import math
from typing import NamedTuple

import torch
from einops import rearrange, repeat
from torch import Tensor, nn

from duet_core.config import ModelConfig
from duet_core.model.constants import MASKED_SCORE, NORM_EPSILON


class Masking(NamedTuple):
    """The mask, as a scale and an offset of the attention scores, `[batch * heads, i, j]`."""

    scale: Tensor
    offset: Tensor


def dropped(values: Tensor, dropout: nn.Dropout) -> Tensor:
    """Apply a dropout. Outside training it is not called, as even an idle call slows one window."""
    result: Tensor = dropout(values) if dropout.training else values
    return result


class Attention(nn.Module):
    """Attention across the channels, with scores that the mask may replace."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.channels = config.channels
        self.width = config.width
        self.query = nn.Linear(config.width, config.width)
        self.key = nn.Linear(config.width, config.width)
        self.value = nn.Linear(config.width, config.width)
        self.out = nn.Linear(config.width, config.width)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, tokens: Tensor, masking: Masking) -> Tensor:
        """Return the update of `[batch * channels, width]`."""
        query = self._by_head(self.query(tokens))
        key = self._by_head(self.key(tokens))
        value = self._by_head(self.value(tokens))
        products = torch.bmm(query, key.transpose(-2, -1))
        scores = torch.addcmul(masking.offset, products, masking.scale)
        mixed = torch.bmm(dropped(scores.softmax(-1), self.dropout), value)
        update: Tensor = self.out(self._joined(mixed))
        return update

    def _by_head(self, tokens: Tensor) -> Tensor:
        if self.heads == 1:  # Nothing moves then, and a view is several times quicker.
            return tokens.view(-1, self.channels, self.width)
        pattern = "(batch channel) (head width) -> (batch head) channel width"
        return rearrange(tokens, pattern, channel=self.channels, head=self.heads)

    def _joined(self, by_head: Tensor) -> Tensor:
        if self.heads == 1:
            return by_head.view(-1, self.width)
        pattern = "(batch head) channel width -> (batch channel) (head width)"
        return rearrange(by_head, pattern, head=self.heads)


class Layer(nn.Module):
    """Attention and then a feed-forward block, each with a residual and a LayerNorm."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.attention = Attention(config)
        self.attention_norm = nn.LayerNorm(config.width, NORM_EPSILON)
        self.expand = nn.Linear(config.width, config.ff_width)
        self.activation = nn.ReLU() if config.activation == "relu" else nn.GELU()
        self.contract = nn.Linear(config.ff_width, config.width)
        self.output_norm = nn.LayerNorm(config.width, NORM_EPSILON)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, tokens: Tensor, masking: Masking | None) -> Tensor:
        """Update the tokens. Without a mask there is one channel, and so no attention."""
        dropout = self.dropout
        if masking is not None:
            tokens = self.attention_norm(tokens + dropped(self.attention(tokens, masking), dropout))
        hidden = dropped(self.activation(self.expand(tokens)), dropout)
        mixed: Tensor = self.output_norm(tokens + dropped(self.contract(hidden), dropout))
        return mixed


class ChannelTransformer(nn.Module):
    """Mixes the tokens of each window's channels."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.root_of_head_width = math.sqrt(config.width // config.heads)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.layers))
        self.norm = nn.LayerNorm(config.width, NORM_EPSILON)

    def forward(self, tokens: Tensor, mask: Tensor | None) -> Tensor:
        """Mix `[batch * channels, width]` under a mask `[batch, i, j]`. One channel has none."""
        masking = None if mask is None else self._masking(mask)
        for layer in self.layers:
            tokens = layer(tokens, masking)
        mixed: Tensor = self.norm(tokens)
        return mixed

    def _masking(self, mask: Tensor) -> Masking:
        if self.heads > 1:
            mask = repeat(mask, "batch i j -> (batch head) i j", head=self.heads)
        # A masked score is replaced and then scaled, so masked channels keep some weight.
        # The product with the mask is what carries a gradient to the metric.
        return Masking(
            scale=mask / self.root_of_head_width,
            offset=(1 - mask.detach()) * (MASKED_SCORE / self.root_of_head_width),
        )
