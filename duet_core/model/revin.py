"""Reversible instance normalisation (RevIN): each window is standardised by its own moments."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from duet_core.model.constants import GAIN_EPSILON, VARIANCE_EPSILON


class Moments(NamedTuple):
    """The mean and standard deviation of each channel in each window, `[batch, channels, 1]`."""

    mean: Tensor
    std: Tensor


class WindowUnits(nn.Module):
    """The floor under a window's variance, in a model whose table has entities of many sizes.

    Training measures its buffers on the table, and does not learn them. Each is `[channels, 1]`,
    in scaled units. A model that reads raw windows has no need of it.
    """

    zero: Tensor  # A raw zero lies here.
    share: Tensor  # A flat window's spread is at least this share of its distance from zero.
    least: Tensor  # It is also at least this.

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("zero", torch.zeros(channels, 1))
        self.register_buffer("share", torch.zeros(channels, 1))
        self.register_buffer("least", torch.full((channels, 1), VARIANCE_EPSILON**0.5))

    def forward(self, mean: Tensor) -> Tensor:
        """Return what is added to the variance of windows with these means."""
        return (self.share * (mean - self.zero)).square() + self.least.square()


def centre(series: Tensor, units: WindowUnits | None = None) -> tuple[Tensor, Moments]:
    """Return `[batch, channels, rows]` less each window's mean, and moments with no gradient."""
    # Values are counted from a pivot near their mean, which keeps their digits. The pivot of a flat
    # window is its value exactly, since standardising would magnify any rounding there 300 times.
    fixed = series.detach()
    first = fixed[..., :1]
    pivot = first + (fixed - first).mean(-1, keepdim=True)
    changes = series - pivot
    mean_change = changes.detach().mean(-1, keepdim=True)
    centred = changes - mean_change

    mean = pivot + mean_change
    variance = centred.detach().square().mean(-1, keepdim=True)
    floor = VARIANCE_EPSILON if units is None else units(mean)
    return centred, Moments(mean, (variance + floor).sqrt())


class RevIN(nn.Module):
    """The learned gain and shift of standardised `[batch, channels, rows]`."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(channels))
        self.shift = nn.Parameter(torch.zeros(channels))

    def forward(self, standardised: Tensor) -> Tensor:
        return torch.addcmul(self.shift[:, None], standardised, self.gain[:, None])

    def restore(self, forecast: Tensor) -> Tensor:
        """Undo the gain and the shift."""
        return (forecast - self.shift[:, None]) / (self.gain[:, None] + GAIN_EPSILON)
