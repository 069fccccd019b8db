"""The notes and warnings that a run gives before its time is spent."""

import logging

import numpy as np

from duet_core.logs import log
from duet_core.messages import listing, option
from duet_core.preparation.choice import Choice
from duet_core.preparation.dataset import Dataset
from duet_core.preparation.notes import note_negative_channels
from duet_core.preparation.request import Request


def note_choices(request: Request, choice: Choice) -> None:
    """Name the choices for a new model that a user is most likely to want otherwise."""
    if "loss" in choice.reasons and "loss" not in request.settings and choice.training.epochs:
        reason = choice.reasons["loss"]
        log.info(
            "%s, so the loss is %s; %s sets another", reason, choice.training.loss, option("loss")
        )
    if request.search is None and "lookback" not in request.settings:
        lookback = choice.config.lookback
        log.info("took a lookback of %d rows; %s sets another", lookback, option("lookback"))


def note_if_untrained(request: Request, choice: Choice) -> None:
    """Say why nothing will be trained. It is a warning if the request makes no sense without."""
    if choice.training.epochs or request.trains_nothing:
        return
    counts_on_training = request.init is not None or request.settings.keys() & {"body", "epochs"}
    log.log(
        logging.WARNING if counts_on_training else logging.INFO,
        "%s, so the weights stay as they are",
        choice.reasons["epochs"],
    )
    if request.settings.get("known_regression") is False and choice.config.known_regression:
        log.warning("known values keep their regression, since nothing else acts without training")


def note_hazards(dataset: Dataset, choice: Choice) -> None:
    """Count the windows, and say what will go wrong with constant known values or with a clip."""
    schema = dataset.schema
    training, validation = dataset.windows_of(choice.config)
    channels = "1 channel" if len(schema.channels) == 1 else f"{len(schema.channels)} channels"
    log.info(
        "%s; %s training and %s validation windows",
        channels,
        f"{len(training):,}",
        f"{len(validation):,}",
    )
    if dataset.sampled_entities is not None:
        sampled = f"{len(dataset.sampled_entities):,}"
        log.info("those are the windows of %s entities, which are enough to train on", sampled)
    if schema.known and choice.training.epochs and (constant := training.constant_known()).any():
        log.warning(
            "%s never changes in the training part, so training cannot learn an effect of it. If "
            "it changes later, move those rows into training with %s, or pass %s",
            listing(np.array([feature.name for feature in schema.known])[constant]),
            option("split"),
            option("refit", True),
        )
    note_negative_channels(choice.config, schema)
