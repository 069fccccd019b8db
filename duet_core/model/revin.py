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
        # Counted from the first value, so that a flat channel centres to exactly zero. Its
        # rounding would otherwise be magnified 300 times.
        first = series.detach()[..., :1]
        changes = series - first
        mean_change = changes.detach().mean(-1, keepdim=True)
        centred = changes - mean_change
        spread = (centred.detach().square().mean(-1, keepdim=True) + VARIANCE_EPSILON).sqrt()
        normalised = torch.addcmul(self.shift[:, None], centred, self.gain[:, None] / spread)
        return normalised, Moments(first + mean_change, spread)

    def restore(self, series: Tensor, moments: Moments) -> Tensor:
        slope = moments.spread / (self.gain[:, None] + GAIN_EPSILON)
        return torch.addcmul(moments.mean, series - self.shift[:, None], slope)
