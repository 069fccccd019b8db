"""The paper's channel mask for wide models, at a cost that a gate can afford."""

import torch
from torch import Tensor, nn

from duet_core.model.mask import ChannelMask, gram_distances

# A probability this near the threshold is computed again. That is far beyond what the Gram product
# can be off by: its error of about 1e-14 |u|^2 stands beside a floor of 1e-10 |u|^2.
_DOUBTFUL_MARGIN = 0.005

# So many pairs are computed at a time, which bounds the memory.
_PAIRS_PER_CHUNK = 2**15


class ShortlistMask(nn.Module):
    """A float64 Gram product finds each channel's nearest, and the pairs near the threshold.

    Those are then computed as the paper defines them. The others cannot change sides.
    """

    def __init__(self, mask: ChannelMask, threshold: float) -> None:
        super().__init__()
        self.mask = mask
        self.threshold = threshold

    def forward(self, series: Tensor) -> Tensor:
        """Return the probability that channel i attends to channel j, `[batch, i, j]`."""
        metric = self.mask.metric
        spectra = torch.fft.rfft(series).abs()
        projected = spectra @ metric.T
        distances = gram_distances(projected)

        rough = self.mask.probability(distances, projected)
        shortlisted = (rough - self.threshold).abs() < _DOUBTFUL_MARGIN
        rough.diagonal(dim1=1, dim2=2).fill_(-1)  # A channel is not its own nearest.
        nearest = rough.argmax(2, keepdim=True)
        shortlisted.scatter_(2, nearest, True)

        for pairs in shortlisted.nonzero().split(_PAIRS_PER_CHUNK):
            window, i, j = pairs.T
            difference = spectra[window, i] - spectra[window, j]
            distances[window, i, j] = (difference @ metric.T).square().sum(-1)
        return self.mask.probability(distances, projected)
