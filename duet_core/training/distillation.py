"""Distillation: training a DUET student to forecast as any other predictor does."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace as replace_fields
from torch import Tensor

from duet_core.config import RECIPES, ModelConfig, as_settings, resolve
from duet_core.data.arrays import Floats
from duet_core.data.windows import Windows
from duet_core.model.duet import Output
from duet_core.scoring.predictor import Predictor, forecast_windows
from duet_core.training.augmentation import Augmenter
from duet_core.training.batches import augmenter_for
from duet_core.training.checkpoint import Checkpoint
from duet_core.training.fitting import training_on
from duet_core.training.initial import seeded_weights
from duet_core.training.soft_targets import SoftTargetBatches, SoftTargets
from duet_core.training.trainer import TASK_LOSSES, Trainer

log = logging.getLogger(__name__)

_FOR_TARGETS = 0.35  # of the time; the rest trains the student
_ENOUGH_WINDOWS = 18_000  # with fewer, a student matches its teachers on those windows alone
_MOST_WINDOWS, _MOST_VALUES = 50_000, 2**26
_SETTINGS = {"dropout": 0.0, "head_dropout": 0.0, "learning_rate": 0.002, "batch_size": 64}
_SETTINGS |= {"epochs": 8, "warmup_epochs": 0.0, "average_epochs": 0.0, "balance_weight": 0.0}
_KEPT = ("loss", "scale", "window_loss", "augment")
_DECISIONS = ("router.", "mask.")  # step functions, through which no error would teach
_COPIED = (*_DECISIONS, "known.", "units.")


def distill(
    teacher: Predictor,
    students: Sequence[Checkpoint],
    windows: Windows,
    device: torch.device,
    progress: bool = False,
    deadline: float = math.inf,
) -> Iterator[Checkpoint]:
    """Have the teacher forecast `windows` once, and yield each student trained on the result.

    The students share one scaler, and the windows are as long as anyone reads. Every student
    ends by the `deadline`, which is on `time.monotonic`.
    """
    seconds = _FOR_TARGETS * max(deadline - time.monotonic(), 0)
    with training_on(device):
        soft_targets = _soft_targets(teacher, windows, students[0], seconds)
    for student in students:
        with training_on(device):
            weights = _train_student(student, soft_targets, device, progress, deadline)
        yield replace(student, weights=weights)


def most_windows(config: ModelConfig) -> int:
    """Return how many windows' targets fit in memory, and are worth having."""
    return min(_MOST_WINDOWS, _MOST_VALUES // (config.horizon * config.channels * config.arrays))


def _soft_targets(
    teacher: Predictor, windows: Windows, student: Checkpoint, seconds: float
) -> SoftTargets:
    """Label as many windows as memory and about `seconds` allow."""
    config, scaler = student.config, student.scaler
    most = most_windows(config)
    own = replace(windows, observed=None, places=None).compact()
    if augmenter := augmenter_for(student, own):
        own = sampled_windows(own, augmenter, most)
    elif not student.training.window_loss:  # a panel's entities differ too much in size to mix so
        own = _with_variations(replace(own, entity=None), scaler.mean)
    if seconds < math.inf:
        trial, start = own.drawn(max(own.batch_size // 2, 1)), time.monotonic()
        forecast_windows(teacher, trial)
        most = min(most, int(len(trial) * seconds / (time.monotonic() - start)))
    own = own.drawn(max(most, 1))
    return SoftTargets(own, forecast_windows(teacher, own, config.quantiles))


def most_copies(windows: Windows) -> int:
    """Return how many of these windows fit in memory, if each has rows of its own."""
    return max(_MOST_VALUES // ((windows.lookback + windows.horizon) * windows.columns), 1)


def sampled_windows(windows: Windows, augmenter: Augmenter, most: int) -> Windows:
    """Draw windows as training does, and lay them end to end, each as an entity of its own."""
    random = np.random.default_rng(0)
    count = max(min(most, most_copies(windows) // 4), 1)  # sampling holds several copies
    numbers = np.resize(random.permutation(len(windows)), count)
    samples = [augmenter.sample(one, random) for one in np.array_split(numbers, count // 1024 + 1)]
    known = [one.known for one in samples if one.known is not None]
    sampled = Windows.end_to_end(
        np.concatenate([one.history for one in samples], dtype=np.float32),
        np.concatenate([one.outcomes for one in samples], dtype=np.float32),
        np.concatenate(known) if known else None,
    )
    if windows.observed is None:
        return sampled
    rows = windows.starts[numbers, None] + np.arange(windows.lookback + windows.horizon)
    return replace(sampled, observed=windows.observed[rows.ravel()])


def _with_variations(windows: Windows, mean: Floats) -> Windows:
    """A short table, and made-up ones: stretched about its mean, and mixed with its own past."""
    copies = min(math.ceil(_ENOUGH_WINDOWS / len(windows)), 32)
    generator, changes = np.random.default_rng(0), windows.values - mean
    tables = [windows.values]
    for _ in range(copies - 1):
        other = np.roll(changes, generator.integers(len(changes)), axis=0)
        gain, mix = generator.uniform(0.7, 1.6), generator.uniform(-0.3, 0.3)
        tables.append(mean + gain * changes + mix * other)
    return replace(
        windows,
        values=np.concatenate(tables),
        starts=(windows.starts + len(changes) * np.arange(copies)[:, None]).ravel(),
        known=None if windows.known is None else np.tile(windows.known, (copies, 1)),
    )


def init_student(teacher: Checkpoint, settings: dict[str, Any]) -> Checkpoint:
    """Return an untrained student with these settings and whatever weights of the teacher fit."""
    kept = {name: getattr(teacher.training, name) for name in _KEPT}
    config, training = resolve(
        RECIPES["default"] | as_settings(teacher.config) | kept | _SETTINGS | settings
    )
    weights = seeded_weights(config, training.seed)
    fitting = {
        name: weight
        for name, weight in teacher.weights.items()
        if name in weights and weight.shape == weights[name].shape
    }
    if not len(fitting) == len(weights) == len(teacher.weights):
        fitting = {name: one for name, one in fitting.items() if name.startswith(_COPIED)}
    return replace(
        teacher,
        config=config,
        training=training,
        weights=weights | fitting,
        intervals=None,
        calibration=None,
        epochs=[],
        resume=None,
        began_with=None,
    )


class _StudentTrainer(Trainer):
    """Learns the very function that it will be run as, from the error of every output."""

    stochastic = False

    def _loss(self, output: Output, outcomes: Tensor, unit: Tensor | None) -> Tensor:
        stacked = output.forecast
        if output.quantiles is not None:
            stacked = torch.cat([stacked, output.quantiles.flatten(1, 2)], 1)
        # In its own units a nearly flat window has huge errors, whose squares would drown the rest.
        loss = TASK_LOSSES["mse" if unit is None else "mae"]
        return self._mean(loss, stacked.float(), outcomes, unit)


def _train_student(
    student: Checkpoint,
    soft_targets: SoftTargets,
    device: torch.device,
    progress: bool,
    deadline: float,
) -> dict[str, Tensor]:
    model = student.module().to(device)
    for name, weight in model.named_parameters():
        weight.requires_grad_(not name.startswith(_DECISIONS))
    batches = SoftTargetBatches(soft_targets, student, device)
    trainer = _StudentTrainer(
        model, replace_fields(student.training, schedule="cosine"), batches, deadline
    )
    for loss in trainer.epochs(title="distillation epoch" if progress else None):
        log.debug("distillation loss %.4f", loss)
    return trainer.weights()
