"""The channel mask: a learned Mahalanobis distance between spectra."""

import torch
from torch import Tensor, nn

from duet_core.config import ModelConfig
from duet_core.model.constants import DISTANCE_EPSILON, DISTANCE_FLOOR, MAX_PROBABILITY

_BLOCK_VALUES = 2**25


def reference_distances(spectra: Tensor, metric: Tensor) -> Tensor:
    """`||A (s_i - s_j)||^2` as defined, in blocks of rows so that wide models fit in memory."""
    blocks = spectra.split(max(1, _BLOCK_VALUES // spectra.numel()), dim=1)
    return torch.cat(
        [((rows[:, :, None] - spectra[:, None]) @ metric.T).square().sum(-1) for rows in blocks], 1
    )


def gram_distances(projected: Tensor) -> Tensor:
    """The same from `u = A s`. In float32 this form cancels to noise for similar channels."""
    exact = projected.double()
    gram = exact @ exact.transpose(-2, -1)
    norms = gram.flatten(1)[:, :: gram.shape[1] + 1]  # the diagonal, as every tracer takes it
    # relu, not clamp, whose gradient at exact copies is wrong.
    return (norms[:, :, None] + norms[:, None] - 2 * gram).to(projected.dtype).relu()


class ChannelMask(nn.Module):
    """Decides which channels attend to which, by how alike their spectra are."""

    fourier: Tensor | None  # the transform as a matrix, for tracers that have no complex numbers

    def __init__(self, config: ModelConfig, reference: bool = False) -> None:
        super().__init__()
        self.metric = nn.Parameter(torch.randn(config.bins, config.bins))
        self.reference, self.floor = reference, DISTANCE_FLOOR
        self.register_buffer("fourier", None, persistent=False)

    def forward(self, series: Tensor) -> Tensor:
        """The probability that channel i attends to channel j, `[batch, i, j]`."""
        if self.fourier is None or self.training:
            spectra = torch.fft.rfft(series).abs()
        else:
            real, imaginary = (series @ self.fourier.to(series.dtype)).chunk(2, -1)
            spectra = (real * real + imaginary * imaginary).sqrt()
        metric = self.metric.to(series.dtype)
        projected = spectra @ metric.T
        distances = (
            reference_distances(spectra, metric) if self.reference else gram_distances(projected)
        )
        return self.probability(distances, projected)

    def probability(self, distances: Tensor, projected: Tensor) -> Tensor:
        """Turn squared distances into probabilities, relative to the nearest channel."""
        floor: Tensor | float = DISTANCE_EPSILON
        if not self.training:
            # Flags and one-hot columns share a spectrum. Without this, rounding would rank them.
            # The epsilon is a factor here, as graph optimisers delete so small an addition.
            lengths = projected.square().sum(-1, keepdim=True)
            floor = DISTANCE_EPSILON * (1 + lengths * (self.floor / DISTANCE_EPSILON))
        distances = distances + floor
        channels = torch.arange(distances.shape[1], device=distances.device)
        itself = channels[:, None] == channels
        distances = distances.masked_fill(itself, torch.inf)
        nearest = distances.detach().amin(-1, keepdim=True)
        return (MAX_PROBABILITY * nearest / distances).masked_fill(itself, MAX_PROBABILITY)


def sample_mask(probability: Tensor, gumbel: Tensor | None = None) -> Tensor:
    """A hard, straight-through Gumbel-softmax over `(logit p, -logit p)`.

    A softmax over two is a sigmoid of their difference, and the difference of two Gumbel draws
    is logistic, so one draw a pair does.
    """
    noise = torch.rand_like(probability).logit() if gumbel is None else -gumbel.diff()[..., 0]
    soft = (2 * probability.logit(eps=1e-30) + noise).sigmoid()
    return (soft > 0.5) + (soft - soft.detach())
