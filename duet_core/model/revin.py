"""Reversible instance normalisation."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from duet_core.model.constants import GAIN_EPSILON, VARIANCE_EPSILON


class Moments(NamedTuple):
    """The mean and standard deviation of each channel in each window."""

    mean: Tensor
    std: Tensor


class WindowUnits(nn.Module):
    """The floor under a window's variance, which suits entities of every size.

    It is a share of the window's level, and one small constant. Training sets both for each
    channel from the table, and does not learn them.
    """

    zero: Tensor  # where a raw zero lies, in scaled units
    share: Tensor
    least: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("zero", torch.zeros(channels, 1))
        self.register_buffer("share", torch.zeros(channels, 1))
        self.register_buffer("least", torch.full((channels, 1), VARIANCE_EPSILON**0.5))

    def forward(self, mean: Tensor) -> Tensor:
        """Return what is added to the variance of windows with these means."""
        return (self.share * (mean - self.zero)).square() + self.least.square()


def centre(series: Tensor, units: WindowUnits | None = None) -> tuple[Tensor, Moments]:
    """`[batch, channels, time]` less each window's mean. The moments carry no gradient."""
    # Counted from the first value, so that a flat channel centres to exactly zero. Its rounding
    # would otherwise be magnified 300 times.
    first = series.detach()[..., :1]
    changes = series - first
    mean_change = changes.detach().mean(-1, keepdim=True)
    centred = changes - mean_change
    mean = first + mean_change
    floor = VARIANCE_EPSILON if units is None else units(mean)
    return centred, Moments(mean, (centred.detach().square().mean(-1, keepdim=True) + floor).sqrt())


class RevIN(nn.Module):
    """The learned gain and shift of windows that their own moments have normalised."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(channels))
        self.shift = nn.Parameter(torch.zeros(channels))

    def forward(self, normalised: Tensor) -> Tensor:
        return torch.addcmul(self.shift[:, None], normalised, self.gain[:, None])

    def restore(self, forecast: Tensor) -> Tensor:
        return (forecast - self.shift[:, None]) / (self.gain[:, None] + GAIN_EPSILON)
