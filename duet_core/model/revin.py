"""Reversible instance normalisation."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from duet_core.model.constants import GAIN_EPSILON, VARIANCE_EPSILON


class Moments(NamedTuple):
    """The mean and standard deviation of each channel in each window."""

    mean: Tensor
    std: Tensor


def centre(series: Tensor) -> tuple[Tensor, Moments]:
    """`[batch, channels, time]` less each window's mean. The moments carry no gradient."""
    # Counted from the first value, so that a flat channel centres to exactly zero. Its rounding
    # would otherwise be magnified 300 times.
    first = series.detach()[..., :1]
    changes = series - first
    mean_change = changes.detach().mean(-1, keepdim=True)
    centred = changes - mean_change
    std = (centred.detach().square().mean(-1, keepdim=True) + VARIANCE_EPSILON).sqrt()
    return centred, Moments(first + mean_change, std)


class RevIN(nn.Module):
    """Normalises each window by its own moments, with a learned gain and shift."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(channels))
        self.shift = nn.Parameter(torch.zeros(channels))

    def forward(self, series: Tensor) -> tuple[Tensor, Moments]:
        """Return the normalised series, and the moments that undo that."""
        centred, moments = centre(series)
        slope = self.gain[:, None] / moments.std
        return torch.addcmul(self.shift[:, None], centred, slope), moments

    def restore(self, series: Tensor, moments: Moments) -> Tensor:
        """Undo the normalisation on a forecast."""
        slope = moments.std / (self.gain[:, None] + GAIN_EPSILON)
        return torch.addcmul(moments.mean, series - self.shift[:, None], slope)
