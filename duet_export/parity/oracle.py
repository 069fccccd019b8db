"""The literal eager model in float64, and the search for decisions that rounding flipped."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from duet_core.checkpoint import Checkpoint
from duet_core.data.arrays import Float32, Floats
from duet_core.eager import scaled_input
from duet_core.model.duet import Overrides
from duet_export.runtime.selftest import allowed_error

MARGIN = 1e-3
_LITERAL_WORK = 4e11  # multiply-adds a window: about half a minute on one core
_MAX_MISSES = 32


class Flip(NamedTuple):
    """Entries of `chosen` or `mask` to invert, in one row."""

    margin: float
    in_mask: bool
    row: int
    columns: list[int]


@dataclass(frozen=True)
class Truth:
    """What the model computes for one window."""

    history: Tensor
    forecast: Floats  # scaled
    shares: Tensor
    chosen: Tensor
    keep_probability: Tensor | None
    compared: slice  # of the channels


class Oracle:
    def __init__(self, checkpoint: Checkpoint, literal: bool = True) -> None:
        self.config, self.scaler = checkpoint.config, checkpoint.scaler
        pairwise_work = (self.config.channels * self.config.bins) ** 2
        self.literal = literal and pairwise_work <= _LITERAL_WORK
        self._model = checkpoint.module(self.literal).double()
        self.work = self.config.channels * self.config.parameters + pairwise_work * self.literal

    @torch.inference_mode()
    def truth(self, window: Float32, compared: slice = slice(None)) -> Truth:
        history = scaled_input(self._model, self.scaler, window[None])
        forecast, routing, probability = self._model(history)
        keep = None if probability is None else probability[0]
        return Truth(history, forecast[0].numpy(), routing.shares, routing.chosen, keep, compared)

    @torch.inference_mode()
    def windows_for_idle_experts(self, windows: Float32) -> dict[str, Float32]:
        """A window for each expert that `windows` never reach, if a random search finds one."""
        config, router = self.config, self._model.router
        series = scaled_input(self._model, self.scaler, windows).mT
        rows = series.flatten(0, 1) if config.channel_independent else series.mean(1)
        idle = (~router(rows).chosen.any(0)).nonzero()[:, 0].tolist()
        generator = np.random.default_rng(3)
        # Trained routers are most decisive along their own first layer.
        hidden = router.score[0].get_parameter("weight").numpy()
        trials = generator.normal(size=(2048 * bool(idle), len(hidden))) @ hidden
        trials /= np.sqrt(np.square(trials).mean(1, keepdims=True)) + 1e-30
        routing = router(torch.from_numpy(trials))
        found = {}
        for expert in idle:
            if routing.chosen[:, expert].any():
                row = trials[int(routing.gates[:, expert].argmax())]
                noise = generator.normal(0, 0.3, (config.lookback, config.channels))
                window = row[:, None] + noise - noise.mean(1, keepdims=True)
                found[f"a window for expert {expert}"] = self.scaler.unscale(window).astype(
                    np.float32
                )
        return found

    def tolerance_used(self, actual: Floats, expected: Floats, compared: slice) -> Floats:
        """Each value's error as a share of what is allowed. `actual` is raw, `expected` scaled."""
        allowed = allowed_error(expected, self.scaler.unscale(expected), self.scaler.std)
        used = np.zeros_like(expected)
        used[:, compared] = (np.abs(self.scaler.scale(actual) - expected) / allowed)[:, compared]
        return used

    def near_boundary(self, truth: Truth) -> Iterator[Flip]:
        """Every decision that lies within MARGIN of going the other way."""
        gaps = truth.shares[:, :, None] - truth.shares[:, None]
        swappable = truth.chosen[:, :, None] & ~truth.chosen[:, None] & (gaps <= MARGIN)
        for row, kept, dropped in swappable.nonzero().tolist():
            yield Flip(float(gaps[row, kept, dropped]), False, row, [kept, dropped])
        if truth.keep_probability is not None:
            margins = (truth.keep_probability - self.config.threshold).abs().fill_diagonal_(1)
            for row, column in (margins <= MARGIN).nonzero().tolist():
                yield Flip(float(margins[row, column]), True, row, [column])

    @torch.inference_mode()
    def explain(self, truth: Truth, actual: Floats) -> list[Flip] | None:
        """Near-boundary flips under which the model gives `actual`, or None if none are found.

        Greedy: a flip is kept when it brings the model closer. Nothing is excused by the search
        itself, only by the flipped model then meeting the full tolerance.
        """
        chosen, probability = truth.chosen, truth.keep_probability
        mask = None if probability is None else (probability > self.config.threshold).double()
        used = self.tolerance_used(actual, truth.forecast, truth.compared)
        candidates, kept, misses = sorted(self.near_boundary(truth)), [], 0
        while used.max() > 1:
            if not candidates or misses == _MAX_MISSES:
                return None
            # A flip shows most in its own channel, so try the worst channel's first.
            worst = used.max(0)
            flip = max(candidates, key=lambda f: worst[f.row] if worst[f.row] > 1 else 0)
            candidates.remove(flip)
            new_chosen, new_mask = chosen.clone(), None if mask is None else mask.clone()
            if flip.in_mask and new_mask is not None:
                new_mask[flip.row, flip.columns] = 1 - new_mask[flip.row, flip.columns]
            elif chosen[flip.row, flip.columns].tolist() == [True, False]:
                new_chosen[flip.row, flip.columns] ^= True
            else:
                continue  # an earlier swap already moved one of the two
            given = Overrides(chosen=new_chosen, mask=None if new_mask is None else new_mask[None])
            forecast = self._model(truth.history, given).forecast[0].numpy()
            trial = self.tolerance_used(actual, forecast, truth.compared)
            if np.square(trial).sum() < np.square(used).sum():
                chosen, mask, used, misses = new_chosen, new_mask, trial, 0
                kept.append(flip)
            else:
                misses += 1
        return kept
