"""A running module's discrete choices: a hard `gumbel_softmax`, and the `topk` that routes rows.

Each is a ranking of scores. Where two neighbours in it are nearly equal, float32 may swap them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from duet_export.reference.near_ties import MARGIN
from duet_export.tracing.rewrites import Function, Interceptor, likeliest_outcome, one_hot


class NearTie(NamedTuple):
    """Two neighbours in one ranking, whose scores lie within `MARGIN` of each other."""

    margin: float
    is_sampled: bool  # If not, it is in a `topk`.
    ranking: int  # This counts the rankings of one forward pass.
    row: int
    place: int  # The other one has the next place.


class FixedSampling(Interceptor):
    """Takes the noise out of `gumbel_softmax`, and changes nothing else."""

    def intercept(self, function: Function, arguments: Any, keywords: Any) -> Any:
        if function is functional.gumbel_softmax:
            return likeliest_outcome(*arguments, **keywords)
        return function(*arguments, **keywords)


class Decisions(Interceptor):
    """Fixes the sampling, lists the near-ties of one forward pass, and swaps some of them.

    PyTorch leaves the order of equal scores open. Here the lowest index wins, as it does in ONNX.
    """

    def __init__(self, swapped: Sequence[NearTie] = ()) -> None:
        super().__init__()
        self.near_ties: list[NearTie] = []
        self._swapped = swapped
        self._rankings = 0

    def intercept(self, function: Function, arguments: Any, keywords: Any) -> Any:
        if function is functional.gumbel_softmax:
            return self._sample(*arguments, **keywords)
        if function in (torch.topk, Tensor.topk):
            return self._top(*arguments, **keywords)
        return function(*arguments, **keywords)

    def _sample(
        self, logits: Tensor, tau: float = 1, hard: bool = False, eps: float = 0, dim: int = -1
    ) -> Tensor:
        if not hard:
            return likeliest_outcome(logits, tau, hard, eps, dim)
        # An infinite logit is a certainty, and would make the probabilities NaN.
        probabilities = logits.nan_to_num().softmax(dim)
        return one_hot(self._ranked(probabilities, 1, dim, is_sampled=True), logits, dim)

    def _top(
        self, input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
    ) -> Any:
        chosen = self._ranked(input if largest else -input, k, dim, is_sampled=False)
        return torch.return_types.topk((input.gather(dim, chosen), chosen))

    def _ranked(self, scores: Tensor, count: int, dim: int, is_sampled: bool) -> Tensor:
        """Return the places of the `count` highest scores along `dim`, after any swaps."""
        ranking = self._rankings
        self._rankings += 1
        scores = scores.movedim(dim, -1)
        rows = scores.reshape(-1, scores.shape[-1]).double()
        falling, order = rows.sort(dim=1, descending=True, stable=True)

        # The first score that is left out matters too, as it may take the last place.
        contenders = falling[:, : count + 1]
        margins = contenders[:, :-1] - contenders[:, 1:]
        if not is_sampled:
            # These scores may have any size, and rounding grows with it.
            sizes = contenders.abs().nan_to_num(posinf=0).amax(dim=1, keepdim=True)
            margins = margins / torch.where(sizes > 0, sizes, 1)
        for row, place in (margins <= MARGIN).nonzero().tolist():
            margin = float(margins[row, place])
            self.near_ties.append(NearTie(margin, is_sampled, ranking, row, place))

        for tie in self._swapped:
            # An earlier swap may have sent fewer rows to the expert that ranks these.
            if tie.ranking == ranking and tie.row < len(order):
                pair = [tie.place, tie.place + 1]
                order[tie.row, pair] = order[tie.row, pair[::-1]]
        return order[:, :count].reshape(*scores.shape[:-1], count).movedim(-1, dim)
