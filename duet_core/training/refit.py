"""Training the chosen model again on all rows, so that it has learned the newest ones too."""

import math
import time
from dataclasses import replace

import numpy as np
from msgspec.structs import replace as replace_fields

from duet_core.data.windows import Windows
from duet_core.files import before_refit
from duet_core.logs import log
from duet_core.messages import option
from duet_core.preparation.dataset import Dataset
from duet_core.preparation.facts import never_negative, resting_on_zero
from duet_core.training.checkpoint import Checkpoint, StateDict
from duet_core.training.first_weights import fresh_weights, with_wider_bounds
from duet_core.training.job import Job
from duet_core.training.run import Run, few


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
    if test_share:
        # The refit will have learned every row, so its errors would be too small anywhere. It gets
        # the bands of the chosen model, which are now fitted to the test part as well.
        model = run.calibrated(model, newest)
    if chosen.kept_epoch:
        log.info("refitting it on all rows")
        model = replace(model, weights=_trained_on(every, run, chosen, deadline))
        if time.monotonic() >= deadline and not _gained_in_time(run, model, chosen, few(newest)):
            return None
    model = replace(model, resume=None, began_with=None)
    if run.output is not None:
        model.save(run.output)
    return model


def _clipped_anew(run: Run, model: Checkpoint, whole: Dataset) -> Checkpoint:
    """Decide again which channels are clipped at zero, now that all rows count."""
    assert model.began_with is not None
    given = model.began_with.settings
    is_open = given.get("non_negative") is None and "clipped_channels" not in given
    if is_open and run.request.recipe == "default" and model.began_with.weights is None:
        wanted = resting_on_zero(whole.table, whole.all_rows)
    else:
        wanted = model.config.clipped_channels
    clipped = tuple(channel for channel in wanted if channel in never_negative(whole.schema))
    return replace(model, config=replace_fields(model.config, clipped_channels=clipped))


def _trained_on(every: Windows, run: Run, chosen: Checkpoint, deadline: float) -> StateDict:
    """Train for as many epochs as were kept, from the weights that the run first began with."""
    assert chosen.began_with is not None
    weights = chosen.began_with.weights
    if weights is None:
        training = run.dataset.read_by(chosen.config).windows_of(chosen.config).training
        weights = fresh_weights(chosen.config, chosen.training.seed, training, chosen.scaler)
    untrained = replace(
        chosen,
        weights=with_wider_bounds(weights, every, chosen.scaler),
        training=replace_fields(chosen.training, epochs=chosen.kept_epoch),
    )
    job = Job(untrained, every, soft_targets=run.best.candidate.soft_targets, title="refitting")
    return job.run(run.device, deadline, run.progress).weights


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
