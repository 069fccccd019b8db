"""Training one model to its end, and keeping the best of its epochs."""

import logging
import math
from dataclasses import dataclass, replace

import torch
from msgspec.structs import replace as replace_fields

from duet_core.data.windows import Windows
from duet_core.files import PathLike
from duet_core.logs import log
from duet_core.model.devices import suited_threads, without_tf32
from duet_core.model.duet import Duet
from duet_core.training.batches import (
    SHARE_CUT_SHORT,
    Batches,
    SoftTargetBatches,
    SoftTargets,
    scaled,
)
from duet_core.training.checkpoint import NEW_OPTIMIZER, Checkpoint, Epoch
from duet_core.training.progress import Progress
from duet_core.training.trainer import Trainer, not_finite
from duet_core.training.units import spreads_for_training
from duet_core.training.validation import Losses, Validator, thinned

# Where epochs are short or time is, an epoch is validated on about so many values. It then takes
# a fraction of the time that the epoch's steps do.
_VALUES_VALIDATED = 2**18
_FEWEST_WINDOWS_VALIDATED = 32
# Windows that overlap have much the same errors, so this many in each horizon rank the epochs.
_WINDOWS_IN_A_HORIZON = 3


@dataclass(frozen=True)
class Job:
    """A checkpoint to train on raw windows. Without `validation`, it runs all of its epochs."""

    checkpoint: Checkpoint
    training: Windows
    validation: Windows | None = None
    soft_targets: SoftTargets | None = None  # With a weight of 1, it learns from these alone.
    output: PathLike | None = None  # The best epoch so far is kept here.
    title: str = "training"  # It stands before the progress bar.

    def run(
        self, device: torch.device, deadline: float = math.inf, progress: Progress | None = None
    ) -> Checkpoint:
        """Train until the `deadline`, which is on `time.monotonic`, and return the kept epoch."""
        model = self.checkpoint
        has_stopped_early = bool(model.epochs) and model.resume is None
        if not model.training.epochs or (self.validation is not None and has_stopped_early):
            return model
        progress = progress or Progress()
        with without_tf32(), suited_threads(model.config):
            trainer = self._trainer(device, deadline)
            progress.begin(self.title, model.training.epochs * trainer.steps_per_epoch)
            try:
                if self.validation is None:
                    return self._last_epoch(trainer, progress)
                return self._best_epoch(trainer, self.validation, progress)
            finally:
                progress.wipe()

    def _trainer(self, device: torch.device, deadline: float) -> Trainer:
        """Put a copy of the model, and what it learns from, on the device."""
        model = self.checkpoint
        module = model.module().to(device)
        batch_size = min(model.training.batch_size, len(self.training))
        config = replace_fields(model.training, batch_size=batch_size)
        taught = SoftTargetBatches(self.soft_targets, model, device) if self.soft_targets else None
        if taught is not None and taught.weight == 1:
            return Trainer(module, config, taught, deadline)
        windows = scaled(self.training, model.input_scaler)
        batches = Batches(
            windows,
            device,
            entity_spreads=spreads_for_training(windows, model),
            share_cut_short=SHARE_CUT_SHORT,
            takes_absent_rows=model.config.reads_raw_windows,
        )
        return Trainer(module, config, batches, deadline, taught)

    def _last_epoch(self, trainer: Trainer, progress: Progress) -> Checkpoint:
        """Run every epoch, and return the model as the last one leaves it."""
        for loss in trainer.epochs(0, progress):
            log.debug("training loss %.4f", loss)
        return replace(self.checkpoint, weights=trainer.weights())

    def _best_epoch(self, trainer: Trainer, validation: Windows, progress: Progress) -> Checkpoint:
        """Run epochs until the validation loss stops falling, and return the best of them."""
        best = self.checkpoint
        has_deadline = trainer.deadline < math.inf
        if best.config.is_seasonal or has_deadline:
            validation = validation.affordable(_VALUES_VALIDATED, _FEWEST_WINDOWS_VALIDATED)
        if best.config.reads_raw_windows:
            validation = thinned(validation, _WINDOWS_IN_A_HORIZON)
        validator = Validator(validation, best, trainer.device)

        # Random weights are no model to keep. Pretrained ones are, and so are a resumed run's.
        kept_losses = None
        if best.config.is_seasonal or best.kept_epoch:
            kept_losses = self._validate(validator, trainer.averaged)
            best = replace(best, validation_loss=kept_losses.mean)
        if best.resume is not None:
            if best.resume != NEW_OPTIMIZER:
                trainer.restore(best.resume)
            log.info("resuming after epoch %d of %d", len(best.epochs), best.training.epochs)

        for training_loss in trainer.epochs(len(best.epochs), progress):
            losses = self._validate(validator, trainer.averaged)
            best = replace(best, epochs=[*best.epochs, Epoch(training_loss, losses.mean)])
            if _replaces(losses, kept_losses, is_trained=best.kept_epoch > 0):
                kept_losses = losses
                best = replace(
                    best,
                    weights=trainer.weights(),
                    validation_loss=losses.mean,
                    kept_epoch=len(best.epochs),
                )
                if self.output is not None:
                    # Bands take time, so only a model that is saved gets them at every epoch.
                    best = best.calibrated(validation, trainer.device)
            idle_epochs = _epochs_without_progress(best.epochs, best.training.least_gain)
            is_done = idle_epochs >= best.training.patience
            # An epoch that a deadline may have cut short cannot be continued as if unbroken.
            best = replace(best, resume=None if is_done or has_deadline else trainer.state())
            if self.output is not None:
                best.save(self.output)
            _report_epoch(best, progress, is_quiet=has_deadline and not progress.wanted)
            if is_done:
                break
        return best

    def _validate(self, validator: Validator, model: Duet) -> Losses:
        losses = validator.losses(model)
        if not math.isfinite(losses.mean):
            training = self.checkpoint.training
            raise not_finite("on the validation rows", validator.windows, training, model.config)
        return losses


def _replaces(losses: Losses, kept: Losses | None, is_trained: bool) -> bool:
    """Tell whether an epoch takes the place of the weights that are kept."""
    if kept is None:
        return True
    if is_trained:
        return losses.mean <= kept.mean  # Neither epoch is the simpler model.
    return losses.is_clearly_below(kept)


def _epochs_without_progress(epochs: list[Epoch], least_gain: float) -> int:
    """Count the epochs since the last that lowered the validation loss by over `least_gain`."""
    to_beat = math.inf
    count = 0
    for epoch in epochs:
        if epoch.validation_loss < to_beat:
            to_beat = (1 - least_gain) * epoch.validation_loss
            count = 0
        else:
            count += 1
    return count


def _report_epoch(model: Checkpoint, progress: Progress, is_quiet: bool) -> None:
    """Show the newest epoch beside the bar or, where there is none, in the log."""
    number = len(model.epochs)
    epoch = model.epochs[-1]
    progress.describe(f"epoch {number}, validation loss {epoch.validation_loss:.4f}")
    log.log(
        logging.DEBUG if is_quiet or progress.is_shown else logging.INFO,
        "epoch %d: training loss %.4f, validation loss %.4f%s",
        number,
        epoch.train_loss,
        epoch.validation_loss,
        " (kept)" if model.kept_epoch == number else "",
    )
