"""Training the chosen model on all rows, so that it has learned the newest ones too."""

import math
import time
from dataclasses import replace

import numpy as np
import torch
from msgspec.structs import replace as replace_fields

from duet_core.data.windows import Windows
from duet_core.files import before_refit
from duet_core.logs import log
from duet_core.messages import option
from duet_core.preparation.dataset import Dataset
from duet_core.preparation.facts import never_negative, resting_on_zero
from duet_core.preparation.untrained import pretrained_weights
from duet_core.training.checkpoint import Checkpoint, StateDict
from duet_core.training.first_weights import as_tensors, with_earlier_weights, with_fresh_weights
from duet_core.training.job import Job
from duet_core.training.run import Run, few

# The regression's weights have names that begin so. They are measured, and never learned.
_REGRESSION = "raw.regression."
_USUAL_SIZE = "raw.usual_size"  # So is this one.


def refit(run: Run, chosen: Checkpoint, deadline: float = math.inf) -> Checkpoint | None:
    """Write and return the refitted model, or None if the deadline left it no better."""
    if run.output is not None:
        chosen.save(before_refit(run.output))
        log.info("kept %s, which is the model to score and compare", before_refit(run.output))
    dataset = run.dataset.read_by(chosen.config)
    whole = dataset.refitted()
    training = dataset.windows_of(chosen.config).training
    every = dataset.all_windows(chosen.config)
    newest = every[np.flatnonzero(~np.isin(every.starts, training.starts))]

    model = replace(_clipped_anew(run, chosen, whole), schema=whole.schema)
    _, _, test_share = chosen.schema.split.shares
    if test_share or chosen.validation is None:
        # The refit will have learned every row, so its errors would be too small anywhere. It gets
        # the bands of the chosen model, which are now fitted to the test part as well.
        model = run.calibrated(model, newest)
    if chosen.kept_epoch:
        log.info("refitting it on all rows")
        start = _ready_to_go_on(model, whole, every)
        if start is None:
            start = _at_its_start(model, dataset, whole, every)
            epochs = chosen.kept_epoch
        else:
            epochs = math.ceil(chosen.kept_epoch * len(newest) / len(every))
        model = _trained_on(every, start, max(epochs, 1), run, deadline)
        if time.monotonic() >= deadline and not _gained_in_time(run, model, chosen, few(newest)):
            return None
    elif model.config.reads_raw_windows and not _is_fine_tuned(chosen):
        # It has learned nothing, so only what is measured has rows to gain.
        model = with_fresh_weights(model, whole, whole.all_rows, every)
    model = replace(model, resume=None, began_with=None)
    if run.output is not None:
        model.save(run.output)
    return model


def _is_fine_tuned(model: Checkpoint) -> bool:
    return model.began_with is not None and model.began_with.weights is not None


def _clipped_anew(run: Run, model: Checkpoint, whole: Dataset) -> Checkpoint:
    """Decide again which channels are clipped at zero, now that all rows count."""
    if model.config.reads_raw_windows:
        return model  # Each window decides for itself.
    assert model.began_with is not None
    given = model.began_with.settings
    is_open = given.get("non_negative") is None and "clipped_channels" not in given
    if is_open and run.request.recipe == "default" and not _is_fine_tuned(model):
        wanted = resting_on_zero(whole.table, whole.all_rows)
    else:
        wanted = model.config.clipped_channels
    clipped = tuple(channel for channel in wanted if channel in never_negative(whole.schema))
    return replace(model, config=replace_fields(model.config, clipped_channels=clipped))


def _ready_to_go_on(model: Checkpoint, whole: Dataset, every: Windows) -> Checkpoint | None:
    """Return a model that can go on from its kept epoch, with any regression fitted to all rows.

    None means that it must start again. A linear model does, since its learning rate has decayed.
    So does a head whose regression now has other columns, since its network has learned to add
    just what the old columns left out.
    """
    if not model.config.is_seasonal:
        return None
    weights = model.weights
    if model.config.reads_raw_windows and not _is_fine_tuned(model):
        config, arrays = pretrained_weights(whole, model.config, model.scaler, whole.all_rows)
        fresh = as_tensors(arrays)
        regression = {name: fresh[name] for name in fresh if name.startswith(_REGRESSION)}
        if config != model.config or not _has_same_columns(weights, regression):
            return None
        weights = weights | regression | {_USUAL_SIZE: fresh[_USUAL_SIZE]}
    return with_earlier_weights(model, weights, every)


def _has_same_columns(old: StateDict, new: StateDict) -> bool:
    """Tell whether two regressions of one config read their values in the same way."""
    if not new:
        return True  # Neither has any column.
    if not torch.equal(old[_REGRESSION + "proportional"], new[_REGRESSION + "proportional"]):
        return False
    # A number's bounds may move, but their signs say whether its column is a bend, and which.
    for bound in (_REGRESSION + "low", _REGRESSION + "high"):
        if not torch.equal(old[bound].sign(), new[bound].sign()):
            return False
    # A category's column has that category as both of its bounds.
    is_category = old[_REGRESSION + "low"] == old[_REGRESSION + "high"]
    return torch.equal(old[_REGRESSION + "low"][is_category], new[_REGRESSION + "low"][is_category])


def _at_its_start(
    model: Checkpoint, dataset: Dataset, whole: Dataset, every: Windows
) -> Checkpoint:
    """Return the model with the weights that its run began with, however often it was resumed."""
    assert model.began_with is not None
    if model.began_with.weights is not None:
        return with_earlier_weights(model, model.began_with.weights, every)
    if model.config.reads_raw_windows:
        return with_fresh_weights(model, whole, whole.all_rows, every)
    training = dataset.windows_of(model.config).training
    first = with_fresh_weights(model, dataset, dataset.schema.split, training)
    return with_earlier_weights(model, first.weights, every)


def _trained_on(
    every: Windows, start: Checkpoint, epochs: int, run: Run, deadline: float
) -> Checkpoint:
    """Train for so many epochs, with no validation. The model keeps its record of the first run."""
    shortened = replace(start, training=replace_fields(start.training, epochs=epochs))
    job = Job(shortened, every, soft_targets=run.best.candidate.soft_targets, title="refitting")
    return replace(start, weights=job.run(run.device, deadline, run.progress).weights)


def _gained_in_time(run: Run, refitted: Checkpoint, chosen: Checkpoint, newest: Windows) -> bool:
    """Tell whether a refit that was cut short is better on the rows that only it has learned."""
    losses = run.losses(refitted, newest)
    chosen_losses = run.losses(chosen, newest)
    if losses.is_clearly_below(chosen_losses):
        return True
    log.warning(
        "%s is not refitted, as the time ran out: even on the newest rows, which the refit learns "
        "from, its loss is %.4f, against %.4f before. A larger %s may help",
        run.output or "the model",
        losses.mean,
        chosen_losses.mean,
        option("minutes"),
    )
    return False
