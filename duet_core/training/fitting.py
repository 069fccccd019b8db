"""A job, which is one model to train: its epochs, keeping the best, and saving after each."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
from msgspec.structs import replace as replace_fields

from duet_core import log
from duet_core.config import TrainConfig
from duet_core.data.windows import Windows
from duet_core.files import PathLike
from duet_core.model.devices import suited_threads, without_tf32
from duet_core.training.batches import (
    Batches,
    PaddedBatches,
    SoftTargetBatches,
    SoftTargets,
    scaled,
)
from duet_core.training.checkpoint import Checkpoint, Epoch
from duet_core.training.trainer import Trainer

_MOST_VALIDATED = 2**18  # values, where epochs are short or time is


@contextmanager
def training_on(device: torch.device) -> Iterator[None]:
    """Turn TF32 off, and give the caller's random generators back afterwards."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []), without_tf32():
        yield


def luck(windows: Windows) -> float:
    """Return the share of a validation loss that may be luck. It is large with few horizons."""
    horizons = len(np.unique(windows.starts // windows.horizon)) * windows.values.shape[1] ** 0.5
    return float(np.clip(0.5 / max(horizons, 1), 0.005, 0.15))


@dataclass(frozen=True)
class Job:
    """A checkpoint to train on raw windows. Without `validation`, it runs all of its epochs."""

    checkpoint: Checkpoint
    training: Windows
    validation: Windows | None = None
    soft_targets: SoftTargets | None = None  # with a weight of 1, it learns from these alone
    output: PathLike | None = None  # to keep each better epoch in

    @property
    def settings(self) -> TrainConfig:
        """Those of training, with a batch no larger than the windows can fill."""
        own = self.checkpoint.training
        return replace_fields(own, batch_size=min(own.batch_size, len(self.training)))

    def _trainer(self, device: torch.device, deadline: float = math.inf) -> Trainer:
        model = self.checkpoint
        soft = SoftTargetBatches(self.soft_targets, model, device) if self.soft_targets else None
        module = model.module().to(device)
        if soft and soft.weight == 1:
            return Trainer(module, self.settings, soft, deadline)
        kind = Batches if self.training.padding is None else PaddedBatches
        batches = kind(scaled(self.training, model.scaler), device)
        return Trainer(module, self.settings, batches, deadline, soft)

    def run(
        self, device: torch.device, deadline: float = math.inf, progress: bool = False
    ) -> Checkpoint:
        """Train until the `deadline`, which is on `time.monotonic`, and return the kept epoch."""
        if not self.checkpoint.training.epochs:
            return self.checkpoint
        with training_on(device), suited_threads(self.checkpoint.config):
            trainer = self._trainer(device, deadline)
            if self.validation is not None:
                return self._best_epoch(trainer, self.validation, "epoch" if progress else None)
            for loss in trainer.epochs(title="epoch" if progress else None):
                log.debug("training loss %.4f", loss)
            return replace(self.checkpoint, weights=trainer.weights())

    def _best_epoch(self, trainer: Trainer, validation: Windows, title: str | None) -> Checkpoint:
        best, config = self.checkpoint, self.checkpoint.training
        if best.epochs:
            if best.resume is None:  # it stopped early, and only its refit is left
                return best
            trainer.restore(best.resume)
            log.info("resuming after epoch %d of %d", len(best.epochs), config.epochs)
        in_scale, targets = scaled(validation, best.scaler), best.schema.target_channels
        if best.config.is_seasonal or trainer.deadline < math.inf:
            in_scale = in_scale.affordable(_MOST_VALIDATED, 32)
        if best.config.is_seasonal and not best.epochs:
            best = replace(best, validation_loss=trainer.validate(in_scale, targets))
        margin = luck(validation)  # the pretrained weights give way only to a clear gain
        for train_loss in trainer.epochs(len(best.epochs), title):
            epoch = Epoch(train_loss, loss := trainer.validate(in_scale, targets))
            best = replace(best, epochs=[*best.epochs, epoch])
            to_beat = math.inf if best.validation_loss is None else best.validation_loss
            if kept := loss <= to_beat * (1 if best.kept_epoch else 1 - margin):
                best = replace(best, weights=trainer.weights(), validation_loss=loss)
                best = replace(best, kept_epoch=len(best.epochs))
            if kept and self.output is not None:  # bands take time, so only a saved model has them
                best = best.calibrated(validation.drawn(len(in_scale)), trainer.device)
            losses = [one.validation_loss for one in best.epochs]
            done = len(losses) - 1 - losses.index(min(losses)) >= config.patience
            # An epoch that a deadline may cut short cannot be continued as if unbroken.
            resumable = not done and trainer.deadline == math.inf
            best = replace(best, resume=trainer.state() if resumable else None)
            if self.output is not None:
                best.save(self.output)
            log.log(
                logging.INFO if title or trainer.deadline == math.inf else logging.DEBUG,
                "epoch %d: training loss %.4f, validation loss %.4f%s",
                *(len(best.epochs), train_loss, epoch.validation_loss, " (kept)" if kept else ""),
            )
            if done:
                break
        return best
