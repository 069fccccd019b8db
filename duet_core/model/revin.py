"""Reversible instance normalisation."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from duet_core.model.constants import GAIN_EPSILON, VARIANCE_EPSILON


class Moments(NamedTuple):
    mean: Tensor
    spread: Tensor


class RevIN(nn.Module):
    """Works on `[batch, channels, time]`."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(channels))
        self.shift = nn.Parameter(torch.zeros(channels))

    def forward(self, series: Tensor) -> tuple[Tensor, Moments]:
        mean = series.detach().mean(-1, keepdim=True)
        variance = (series.detach() - mean).square().mean(-1, keepdim=True)
        spread = (variance + VARIANCE_EPSILON).sqrt()
        normalised = (series - mean) / spread * self.gain[:, None] + self.shift[:, None]
        return normalised, Moments(mean, spread)

    def restore(self, series: Tensor, moments: Moments) -> Tensor:
        plain = (series - self.shift[:, None]) / (self.gain[:, None] + GAIN_EPSILON)
        return plain * moments.spread + moments.mean
