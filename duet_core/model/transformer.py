"""The masked transformer over channels."""

import math

import torch
from torch import Tensor, nn

from duet_core.config import ModelConfig
from duet_core.model.constants import MASKED_SCORE, NORM_EPSILON


class Attention(nn.Module):
    """Attention across the channels, with scores that the mask may replace."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.heads, self.head_width = config.heads, config.width // config.heads
        self.query = nn.Linear(config.width, config.width)
        self.key = nn.Linear(config.width, config.width)
        self.value = nn.Linear(config.width, config.width)
        self.out = nn.Linear(config.width, config.width)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, tokens: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
        """`tokens` is `[batch * channels, width]`; the others are `[batch * heads, i, j]`."""
        projected = (project(tokens) for project in (self.query, self.key, self.value))
        query, key, value = (self._by_head(one, scale.shape[-1]) for one in projected)
        scores = torch.addcmul(offset, torch.bmm(query, key.transpose(-2, -1)), scale)
        mixed = torch.bmm(self.dropout(scores.softmax(-1)), value)
        if self.heads > 1:
            mixed = mixed.view(-1, self.heads, *mixed.shape[1:]).transpose(1, 2)
        update: Tensor = self.out(mixed.reshape(tokens.shape))
        return update

    def _by_head(self, rows: Tensor, channels: int) -> Tensor:
        if self.heads == 1:
            return rows.view(-1, channels, rows.shape[-1])
        by_head = rows.view(-1, channels, self.heads, self.head_width)
        return by_head.transpose(1, 2).reshape(-1, channels, self.head_width)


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

    def forward(self, tokens: Tensor, masking: tuple[Tensor, Tensor] | None) -> Tensor:
        """Update the tokens. Without the mask's scale and offset, there is no attention."""
        if masking is not None:
            tokens = self.attention_norm(tokens + self.dropout(self.attention(tokens, *masking)))
        hidden = self.dropout(self.activation(self.expand(tokens)))
        mixed: Tensor = self.output_norm(tokens + self.dropout(self.contract(hidden)))
        return mixed


class ChannelTransformer(nn.Module):
    """Mixes the tokens of each window's channels."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.heads, self.root = config.heads, math.sqrt(config.width // config.heads)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.layers))
        self.norm = nn.LayerNorm(config.width, NORM_EPSILON)

    def forward(self, tokens: Tensor, mask: Tensor | None) -> Tensor:
        """Mix `[batch * channels, width]` under a mask `[batch, i, j]`. One channel has none."""
        masking = None
        if mask is not None:
            mask = mask.repeat_interleave(self.heads, 0) if self.heads > 1 else mask
            # A masked score is replaced and then scaled, so masked channels keep some weight.
            # The product with the mask is what carries gradient to the metric.
            masking = mask / self.root, (1 - mask.detach()) * (MASKED_SCORE / self.root)
        for layer in self.layers:
            tokens = layer(tokens, masking)
        mixed: Tensor = self.norm(tokens)
        return mixed
