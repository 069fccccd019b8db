"""The channel mask, which follows a learned Mahalanobis distance between the channels' spectra."""

import torch
from torch import Tensor, nn

from duet_core.config import ModelConfig
from duet_core.model.constants import DISTANCE_EPSILON, DISTANCE_FLOOR, MAX_PROBABILITY

# Pairwise differences are held so many values at a time, which is 256 MB in float64.
_BLOCK_VALUES = 2**25
# A probability of zero counts as this one, so that its logit is finite.
_LEAST_PROBABILITY = 1e-30


def reference_distances(spectra: Tensor, metric: Tensor) -> Tensor:
    """Return `||A (s_i - s_j)||^2` as the paper defines it, `[batch, channels, channels]`."""
    distances = []
    for block in spectra.split(max(1, _BLOCK_VALUES // spectra.numel()), dim=1):
        differences = block[:, :, None] - spectra[:, None]
        distances.append((differences @ metric.T).square().sum(-1))
    return torch.cat(distances, 1)


def gram_distances(projected: Tensor) -> Tensor:
    """Return the same distances from the projections `A s`, with far less work."""
    # In float32 this form cancels to noise for similar channels.
    exact = projected.double()
    gram = exact @ exact.transpose(-2, -1)
    # This is the diagonal, in a spelling that every tracer takes.
    norms = gram.flatten(1)[:, :: gram.shape[1] + 1]
    # This is not `clamp`, whose gradient is wrong for channels that are exact copies.
    return (norms[:, :, None] + norms[:, None] - 2 * gram).to(projected.dtype).relu()


class ChannelMask(nn.Module):
    """Decides which channels attend to which, by how alike their spectra are."""

    fourier: Tensor | None  # The transform as a matrix, for tracers that have no complex numbers.

    def __init__(self, config: ModelConfig, reference: bool = False) -> None:
        super().__init__()
        self.metric = nn.Parameter(torch.randn(config.bins, config.bins))
        self.reference = reference
        self.floor = DISTANCE_FLOOR  # With 0 here, the mask is exactly the paper's.
        self.register_buffer("fourier", None, persistent=False)

    def forward(self, series: Tensor) -> Tensor:
        """Return the probability that channel i attends to channel j, `[batch, i, j]`."""
        spectra = self._amplitudes(series)
        metric = self.metric.to(series.dtype)
        projected = spectra @ metric.T
        if self.reference:
            return self.probability(reference_distances(spectra, metric), projected)
        return self.probability(gram_distances(projected), projected)

    def _amplitudes(self, series: Tensor) -> Tensor:
        if self.fourier is None or self.training:
            amplitudes: Tensor = torch.fft.rfft(series).abs()
            return amplitudes
        real, imaginary = (series @ self.fourier.to(series.dtype)).chunk(2, -1)
        return (real * real + imaginary * imaginary).sqrt()

    def probability(self, distances: Tensor, projected: Tensor) -> Tensor:
        """Turn squared distances into probabilities, relative to the nearest channel."""
        floor: Tensor | float = DISTANCE_EPSILON
        if not self.training:
            # Flags and one-hot columns share a spectrum. Without this, rounding would rank them.
            # The epsilon is a factor here, as graph optimisers delete so small an addition.
            lengths = projected.square().sum(-1, keepdim=True)
            floor = DISTANCE_EPSILON * (1 + lengths * (self.floor / DISTANCE_EPSILON))
        channels = torch.arange(distances.shape[1], device=distances.device)
        is_itself = channels[:, None] == channels
        distances = (distances + floor).masked_fill(is_itself, torch.inf)
        nearest = distances.detach().amin(-1, keepdim=True)
        return (MAX_PROBABILITY * nearest / distances).masked_fill(is_itself, MAX_PROBABILITY)


def sample_mask(probability: Tensor, gumbel: Tensor | None = None) -> Tensor:
    """Draw a hard, straight-through Gumbel-softmax over `(logit p, -logit p)`.

    A softmax over two is a sigmoid of their difference, and the difference of two Gumbel draws is
    logistic, so each pair needs one draw. `gumbel`, `[batch, i, j, 2]`, replaces the draws.
    """
    noise = torch.rand_like(probability).logit() if gumbel is None else -gumbel.diff()[..., 0]
    soft = (2 * probability.logit(eps=_LEAST_PROBABILITY) + noise).sigmoid()
    hard = (soft > 0.5).to(soft.dtype)
    # The value is the hard decision, and the gradient is the soft one's.
    return hard + (soft - soft.detach())
