"""The masked transformer over channels."""

import math

from einops import rearrange
from torch import Tensor, nn

from duet_core.config import ModelConfig
from duet_core.model.constants import MASKED_SCORE, NORM_EPSILON
from duet_core.model.kernels import Dropout, Linear


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, literal: bool) -> None:
        super().__init__()
        self.heads = config.heads
        self.query = Linear(config.width, config.width, literal)
        self.key = Linear(config.width, config.width, literal)
        self.value = Linear(config.width, config.width, literal)
        self.out = Linear(config.width, config.width, literal)
        self.dropout = Dropout(config.dropout, literal)

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        query, key, value = (
            rearrange(project(tokens), "b n (h d) -> b h n d", h=self.heads)
            for project in (self.query, self.key, self.value)
        )
        # A masked score is replaced and then scaled, so masked channels keep some weight.
        # The product with the mask is what carries gradient to the metric.
        floor = (mask == 0).to(mask.dtype) * MASKED_SCORE
        scores = (query @ key.mT) * mask[:, None] + floor[:, None]
        weights = self.dropout((scores / math.sqrt(query.shape[-1])).softmax(-1))
        mixed: Tensor = self.out(rearrange(weights @ value, "b h n d -> b n (h d)"))
        return mixed


class Layer(nn.Module):
    def __init__(self, config: ModelConfig, literal: bool) -> None:
        super().__init__()
        self.attention = Attention(config, literal)
        self.attention_norm = nn.LayerNorm(config.width, NORM_EPSILON)
        self.expand = Linear(config.width, config.ff_width, literal)
        self.activation = nn.ReLU() if config.activation == "relu" else nn.GELU()
        self.contract = Linear(config.ff_width, config.width, literal)
        self.output_norm = nn.LayerNorm(config.width, NORM_EPSILON)
        self.dropout = Dropout(config.dropout, literal)

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        tokens = self.attention_norm(tokens + self.dropout(self.attention(tokens, mask)))
        hidden = self.dropout(self.activation(self.expand(tokens)))
        mixed: Tensor = self.output_norm(tokens + self.dropout(self.contract(hidden)))
        return mixed


class ChannelTransformer(nn.Module):
    def __init__(self, config: ModelConfig, literal: bool) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Layer(config, literal) for _ in range(config.layers))
        self.norm = nn.LayerNorm(config.width, NORM_EPSILON)

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        for layer in self.layers:
            tokens = layer(tokens, mask)
        mixed: Tensor = self.norm(tokens)
        return mixed
