"""The epochs of a run: keeping the best, stopping early, and saving after each."""

import logging
import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from duet_core.data.windows import Windows
from duet_core.errors import DataError
from duet_core.files import PathLike
from duet_core.model.devices import without_tf32
from duet_core.scoring.calibration import calibrate, note_missing_levels
from duet_core.scoring.quantile_calibration import calibrate_quantiles, note_learned_quantiles
from duet_core.training.batches import batches_for, scaled
from duet_core.training.checkpoint import Checkpoint, Epoch
from duet_core.training.setup import RunSetup
from duet_core.training.soft_targets import SoftTargetBatches
from duet_core.training.trainer import Trainer

log = logging.getLogger(__name__)


@contextmanager
def training_on(device: torch.device) -> Iterator[None]:
    """Turn TF32 off, and give the caller's random generators back afterwards."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []), without_tf32():
        yield


def with_intervals(checkpoint: Checkpoint, validation: Windows, device: torch.device) -> Checkpoint:
    """Return the checkpoint with its intervals or quantiles calibrated on these windows."""
    with without_tf32():
        if not checkpoint.config.quantiles:
            intervals = calibrate(checkpoint.predictor(device), validation, checkpoint.scaler)
            return replace(checkpoint, intervals=intervals)
        learned = checkpoint.as_learned().predictor(device)
        calibration = calibrate_quantiles(learned, validation, checkpoint.config)
    return replace(checkpoint, calibration=calibration)


def note_uncalibrated(checkpoint: Checkpoint) -> None:
    """Say which intervals or quantiles validation was too short to calibrate."""
    config = checkpoint.config
    if checkpoint.intervals is not None:
        note_missing_levels(checkpoint.intervals, checkpoint.schema.channels, config.horizon)
    if checkpoint.calibration is not None:
        note_learned_quantiles(checkpoint.calibration, config)


def trainer_for(start: RunSetup, device: torch.device, deadline: float = math.inf) -> Trainer:
    """Return the trainer of a run's model, on its training windows and any soft targets."""
    model = start.checkpoint
    batches = batches_for(model, scaled(start.training, model.scaler), device)
    soft_targets = None
    if start.soft_targets is not None:
        soft_targets = SoftTargetBatches(start.soft_targets, model, device)
    return Trainer(model.module().to(device), model.training, batches, deadline, soft_targets)


def fit(
    start: RunSetup,
    device: torch.device,
    output: PathLike | None,
    progress: bool,
    deadline: float = math.inf,
) -> Checkpoint:
    """Train, and return the best epoch. Intervals take time, so only a saved one has them."""
    best, config = start.checkpoint, start.checkpoint.training
    trainer = trainer_for(start, device, deadline)
    validation = scaled(start.validation, best.scaler)
    training = trainer.batches.windows
    fingerprint = checksum(training.values, training.known, validation.values, validation.known)
    began_with = {"data": fingerprint, "weights": None} | (best.began_with or {})
    best = replace(best, began_with=began_with)
    if best.epochs:
        if (best.resume or began_with)["data"] != fingerprint:
            raise DataError(
                "--resume needs the rows and split that the run began with, and these differ. "
                "To fine-tune on new data, use --init"
            )
        if best.resume is None:  # it stopped early, and only its refit is left
            return best
        trainer.restore(best.resume)
        log.info("resuming after epoch %d of %d", len(best.epochs), config.epochs)

    for train_loss in trainer.epochs(len(best.epochs), "epoch" if progress else None):
        epoch = Epoch(train_loss, trainer.validate(validation, best.schema.target_channels))
        best = replace(best, epochs=[*best.epochs, epoch])
        kept = best.kept_epoch == len(best.epochs)
        if kept:
            best = replace(best, weights=trainer.weights())
        if kept and output is not None:
            best = with_intervals(best, start.validation, device)
        done = epochs_since_best(best.epochs) >= config.patience or trainer.out_of_time()
        best = replace(best, resume=None if done else trainer.state() | {"data": fingerprint})
        if output is not None:
            best.save(output)
        log.info(
            "epoch %d: training loss %.4f, validation loss %.4f%s",
            *(len(best.epochs), train_loss, epoch.validation_loss, " (kept)" if kept else ""),
        )
        if done:
            break
    return best


def checksum(*arrays: NDArray[Any] | None) -> int:
    """Return a number that tells whether a resumed run has the same data."""
    total = 0
    for array in arrays:
        if array is not None:
            total = zlib.crc32(np.ascontiguousarray(array).data, total)
    return total


def epochs_since_best(epochs: list[Epoch]) -> int:
    """Count the epochs after the one with the lowest validation loss."""
    losses = [epoch.validation_loss for epoch in epochs]
    return len(losses) - 1 - losses.index(min(losses))
