"""The search for routing and mask decisions that rounding flipped."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from duet_core.data.arrays import Floats
from duet_export.reference.oracle import Oracle, Truth

MARGIN = 1e-3
_MAX_MISSES = 32


class Flip(NamedTuple):
    """Entries of `chosen` or `mask` to invert, in one row."""

    margin: float
    in_mask: bool
    row: int
    columns: list[int]


def near_boundary(truth: Truth, threshold: float) -> Iterator[Flip]:
    """Every decision that lies within MARGIN of going the other way."""
    gaps = truth.shares[:, :, None] - truth.shares[:, None]
    swappable = truth.chosen[:, :, None] & ~truth.chosen[:, None] & (gaps <= MARGIN)
    for row, kept, dropped in swappable.nonzero().tolist():
        yield Flip(float(gaps[row, kept, dropped]), False, row, [kept, dropped])
    if truth.keep_probability is not None:
        margins = (truth.keep_probability - threshold).abs().fill_diagonal_(1)
        for row, column in (margins <= MARGIN).nonzero().tolist():
            yield Flip(float(margins[row, column]), True, row, [column])


def explain(
    oracle: Oracle, truth: Truth, tolerance_used: Callable[[Floats], Floats]
) -> list[Flip] | None:
    """Near-boundary flips under which the model's forecast is within tolerance, or None.

    Greedy: a flip is kept when it brings the model closer. Nothing is excused by the search
    itself, only by the flipped model then meeting the full tolerance.
    """
    threshold, chosen = oracle.config.threshold, truth.chosen
    mask = None if truth.keep_probability is None else truth.keep_probability > threshold
    candidates = sorted(near_boundary(truth, threshold))
    used, kept, misses = tolerance_used(truth.forecast), [], 0
    while used.max() > 1:
        if not candidates or misses == _MAX_MISSES:
            return None
        flip = _likeliest(candidates, used.max(0))
        candidates.remove(flip)
        new_chosen, new_mask = chosen.clone(), None if mask is None else mask.clone()
        if flip.in_mask and new_mask is not None:
            new_mask[flip.row, flip.columns] ^= True
        elif chosen[flip.row, flip.columns].tolist() == [True, False]:
            new_chosen[flip.row, flip.columns] ^= True
        else:
            continue  # an earlier swap already moved one of the two
        trial = tolerance_used(oracle.forecast_deciding(truth.inputs, new_chosen, new_mask))
        if np.square(trial).sum() < np.square(used).sum():
            chosen, mask, used, misses = new_chosen, new_mask, trial, 0
            kept.append(flip)
        else:
            misses += 1
    return kept


def _likeliest(candidates: list[Flip], used_by_channel: Floats) -> Flip:
    """A flip shows most in its own channel: take the worst channel's, then the nearest to a tie."""
    failing = np.where(used_by_channel > 1, used_by_channel, 0)
    return max(candidates, key=lambda flip: failing[flip.row])
