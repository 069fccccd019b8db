"""Decisions that rounding can flip, and the search for the flips that explain an export's error.

The router's choice of experts and the channel mask are step functions. Where float64 decides one of
them narrowly, float32 may decide it the other way, and both forecasts are then the model's.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from duet_core.data.arrays import Floats
from duet_export.reference.oracle import Oracle, Truth

# A decision is a near-tie if its probability lies this close to going the other way.
MARGIN = 1e-3

# The search gives up after this many flips in a row that do not help, as each costs a forecast.
_MOST_MISSES = 32


class Flip(NamedTuple):
    """A near-tie, as the entries of one row that change if it goes the other way."""

    margin: float
    in_mask: bool  # If not, it is in the router's choice.
    row: int
    columns: list[int]  # These are one entry of the mask, or a chosen expert and a dropped one.


class _Decisions(NamedTuple):
    """A window's chosen experts, and any channel mask."""

    chosen: Tensor
    mask: Tensor | None

    def flipped(self, flip: Flip) -> "_Decisions | None":
        """Return these with one flip, or None if an earlier flip has moved one of its experts."""
        if flip.in_mask:
            assert self.mask is not None
            mask = self.mask.clone()
            mask[flip.row, flip.columns] ^= True
            return self._replace(mask=mask)
        if self.chosen[flip.row, flip.columns].tolist() != [True, False]:
            return None
        chosen = self.chosen.clone()
        chosen[flip.row, flip.columns] ^= True
        return self._replace(chosen=chosen)


def near_ties(truth: Truth, threshold: float) -> Iterator[Flip]:
    """Yield every decision that lies within `MARGIN` of going the other way."""
    probabilities = truth.expert_probabilities
    leads = probabilities[:, :, None] - probabilities[:, None]
    is_chosen_over = truth.chosen[:, :, None] & ~truth.chosen[:, None]
    for row, kept, dropped in (is_chosen_over & (leads <= MARGIN)).nonzero().tolist():
        yield Flip(float(leads[row, kept, dropped]), False, row, [kept, dropped])
    if truth.keep_probability is not None:
        # A channel always attends to itself.
        margins = (truth.keep_probability - threshold).abs().fill_diagonal_(1)
        for row, column in (margins <= MARGIN).nonzero().tolist():
            yield Flip(float(margins[row, column]), True, row, [column])


def explain(
    oracle: Oracle, truth: Truth, tolerance_used: Callable[[Floats], Floats]
) -> list[Flip] | None:
    """Return flips of near-ties under which the oracle agrees with an export, or else None.

    `tolerance_used` takes a forecast of the oracle's, and gives the export's error from each of its
    values as a multiple of the tolerance. The search is greedy: it keeps a flip that brings the two
    closer. It excuses nothing itself, since the flipped model must meet the whole tolerance.
    """
    decisions = _Decisions(truth.chosen, oracle.mask_of(truth))
    candidates = sorted(near_ties(truth, oracle.config.threshold))
    used = tolerance_used(truth.forecast)
    kept: list[Flip] = []
    misses = 0
    while used.max() > 1:
        if not candidates or misses == _MOST_MISSES:
            return None
        flip = _likeliest(candidates, used.max(axis=0))
        candidates.remove(flip)
        trial = decisions.flipped(flip)
        if trial is None:
            continue
        trial_used = tolerance_used(oracle.forecast_deciding(truth.inputs, *trial))
        if np.square(trial_used).sum() < np.square(used).sum():
            decisions = trial
            used = trial_used
            kept.append(flip)
            misses = 0
        else:
            misses += 1
    return kept


def _likeliest(candidates: list[Flip], used_by_channel: Floats) -> Flip:
    """Choose a flip in the worst channel, as a flip shows most in its own.

    The candidates are sorted, so of that channel's flips the nearest to a tie comes first.
    """
    failing = np.where(used_by_channel > 1, used_by_channel, 0)
    return max(candidates, key=lambda flip: failing[flip.row])
