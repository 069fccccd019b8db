"""The model that a job starts from: random, pretrained, or an earlier one."""

from dataclasses import replace

import torch

from duet_core.config import ModelConfig
from duet_core.data.schema import Scaler, Split
from duet_core.data.windows import Windows
from duet_core.preparation.array_model import ArrayWeights
from duet_core.preparation.choice import Choice, with_head, without_body
from duet_core.preparation.dataset import Dataset
from duet_core.preparation.measured_weights import known_bounds, spread_floors
from duet_core.preparation.untrained import pretrained_for, pretrained_weights, scaler_for
from duet_core.training.checkpoint import NEW_OPTIMIZER, Checkpoint, StateDict, random_model


def choice_of(model: Checkpoint) -> Choice:
    """Return a model's settings, with their reasons."""
    return Choice(model.config, model.training, model.reasons)


def first_model(dataset: Dataset, choice: Choice, earlier: Checkpoint | None = None) -> Checkpoint:
    """Return the model with these settings before its first step on the dataset."""
    if earlier is None and not choice.training.epochs:
        untrained = Checkpoint.from_arrays(pretrained_for(dataset, choice))
        return replace(untrained, permissions=dataset.permissions)

    split = dataset.schema.split
    training = dataset.windows_of(choice.config).training
    model = Checkpoint(
        config=choice.config,
        training=choice.training,
        weights={},
        # An earlier model's router and mask have learned the units of its own scaler.
        scaler=earlier.scaler if earlier else scaler_for(dataset, choice, split),
        schema=dataset.schema,
        reasons=choice.reasons,
        permissions=dataset.permissions,
    )
    if earlier is None:
        return with_fresh_weights(model, dataset, split, training)
    model = with_earlier_weights(model, earlier.weights, training)
    return replace(model, calibration=earlier.calibration)


def with_fresh_weights(
    model: Checkpoint, dataset: Dataset, split: Split, training: Windows
) -> Checkpoint:
    """Give a model its first weights, to learn from the `training` windows of `split`."""
    config = model.config
    measured: ArrayWeights = {}
    if config.reads_raw_windows:
        config, measured = pretrained_weights(dataset, config, model.scaler, split)
    elif config.window_units:
        measured = spread_floors(training, model.scaler)
    model = replace(model, config=config)
    return replace(model, weights=_random_weights(model, training) | as_tensors(measured))


def with_earlier_weights(model: Checkpoint, weights: StateDict, training: Windows) -> Checkpoint:
    """Give a model the weights of an earlier one, to go on learning from these windows."""
    if model.config.has_known_network and "known.effect.weight" not in weights:
        # The earlier model was untrained, so its known values had no network yet.
        weights = _random_weights(model, training) | weights
    return replace(model, weights=_with_wider_bounds(weights, training, model.scaler))


def _random_weights(model: Checkpoint, training: Windows) -> StateDict:
    weights: StateDict = random_model(model.config, model.training.seed).state_dict()
    if model.config.has_known_network:
        # A known value that never varies cannot be learned, so it must have no effect.
        weights["known.numbers.weight"][:, torch.from_numpy(training.constant_known())] = 0
    if "known.low" in weights:
        weights |= as_tensors(known_bounds(training, model.scaler))
    return weights


def _with_wider_bounds(weights: StateDict, training: Windows, scaler: Scaler) -> StateDict:
    """Widen the bounds of the known numbers, so that they also hold those of these windows."""
    if "known.low" not in weights or not len(training):
        return weights
    bounds = as_tensors(known_bounds(training, scaler))
    return weights | {
        "known.low": torch.minimum(weights["known.low"], bounds["known.low"]),
        "known.high": torch.maximum(weights["known.high"], bounds["known.high"]),
    }


def head_alone(model: Checkpoint, reason: str) -> Checkpoint:
    """Return a seasonal model without its body."""
    config, _, reasons = without_body(choice_of(model), reason)
    # The router shrinks to one expert, so its weights neither fit nor matter any more.
    kept = {name: value for name, value in model.weights.items() if not name.startswith("router.")}
    return replace(_cut_down(model, config, kept), reasons=reasons)


def without_known_network(model: Checkpoint) -> Checkpoint:
    """Return a model whose known values act only through its regression."""
    return _cut_down(model, with_head(model.config, known_network=False), model.weights)


def _cut_down(model: Checkpoint, config: ModelConfig, kept: StateDict) -> Checkpoint:
    """Return the model with a config of fewer parts."""
    blank = random_model(config).state_dict()
    weights = {name: kept.get(name, value) for name, value in blank.items()}
    # The optimiser's state no longer fits, but an unfinished run stays unfinished.
    if model.resume is not None:
        model = replace(model, resume=NEW_OPTIMIZER)
    return replace(model, config=config, weights=weights)


def as_tensors(weights: ArrayWeights) -> StateDict:
    """Copy NumPy weights into a state dict."""
    return {name: torch.tensor(array) for name, array in weights.items()}
