"""The oracle's mask for wide models: literal for every pair that decides anything."""

import torch
from torch import Tensor, nn

from duet_core.model.mask import ChannelMask, gram_distances

# Far beyond what the Gram product can be off by: its error of about 1e-14 |u|^2 stands beside
# a floor of 1e-10 |u|^2.
_DOUBT = 0.005
_PAIRS = 2**15  # at a time


class ShortlistMask(nn.Module):
    """A float64 Gram product finds each channel's nearest and the pairs near the threshold.

    Those are then computed as the paper defines them. The others cannot change sides.
    """

    def __init__(self, mask: ChannelMask, threshold: float) -> None:
        super().__init__()
        self.mask, self.threshold = mask, threshold

    def forward(self, series: Tensor, literal: bool) -> Tensor:
        """Return the probability that channel i attends to channel j."""
        metric, spectra = self.mask.metric, torch.fft.rfft(series).abs()
        projected = spectra @ metric.T
        distances = gram_distances(projected)
        rough = self.mask.probability(distances, projected)
        decisive = (rough - self.threshold).abs() < _DOUBT
        rough.diagonal(dim1=1, dim2=2).fill_(-1)
        decisive.scatter_(2, rough.argmax(2, keepdim=True), True)
        for pairs in decisive.nonzero().split(_PAIRS):
            window, i, j = pairs.T
            difference = spectra[window, i] - spectra[window, j]
            distances[window, i, j] = (difference @ metric.T).square().sum(-1)
        return self.mask.probability(distances, projected)
