"""The Muon optimiser (Jordan et al., 2024), which moves a matrix along its orthogonalised momentum.

PyTorch has one too. But a CUDA graph would freeze its rate, and it computes in bfloat16, which is
many times slower than float32 on most processors.
"""

import torch
from torch import Tensor

_MOMENTUM = 0.95
# Five rounds of this odd polynomial bring every singular value near 1. The numbers are the paper's.
_ROUNDS = 5
_LINEAR = 3.4445
_CUBIC = -4.7750
_QUINTIC = 2.0315
# Adam's updates have about this root mean square. With the same, a rate means the same in both.
_SIZE_OF_UPDATES = 0.2
_LEAST_NORM = 1e-7


class Muon:
    """Updates matrices in place, at a `rate` that may change between the replays of a graph."""

    def __init__(self, weights: list[torch.nn.Parameter], rate: Tensor, decay: float) -> None:
        self._weights = weights
        self._momenta = [torch.zeros_like(weight) for weight in weights]
        self._rate = rate
        self._decay = decay

    @torch.no_grad()
    def step(self) -> None:
        for weight, momentum in zip(self._weights, self._momenta, strict=True):
            assert weight.grad is not None
            momentum.lerp_(weight.grad, 1 - _MOMENTUM)
            # This looks one step ahead, as Nesterov's momentum does.
            direction = _orthogonalised(weight.grad.lerp(momentum, _MOMENTUM))
            size = _SIZE_OF_UPDATES * max(weight.shape) ** 0.5
            weight -= self._rate * (size * direction + self._decay * weight)


def _orthogonalised(matrix: Tensor) -> Tensor:
    is_tall = matrix.shape[0] > matrix.shape[1]
    wide = matrix.T if is_tall else matrix
    wide = wide / wide.norm().clamp(min=_LEAST_NORM)
    for _ in range(_ROUNDS):
        gram = wide @ wide.T
        polynomial = torch.addmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)
        wide = torch.addmm(wide, polynomial, wide, beta=_LINEAR)
    return wide.T if is_tall else wide
