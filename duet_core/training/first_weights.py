"""The model that a job starts from: random, pretrained, or an earlier one."""

from dataclasses import replace

import torch

from duet_core.config import ModelConfig
from duet_core.data.schema import Scaler
from duet_core.data.windows import Windows
from duet_core.preparation.array_model import ArrayWeights
from duet_core.preparation.choice import Choice, without_body
from duet_core.preparation.dataset import Dataset
from duet_core.preparation.measured_weights import known_bounds, spread_floors
from duet_core.preparation.untrained import pretrained_for, scaler_for
from duet_core.training.checkpoint import Checkpoint, StateDict, random_model


def choice_of(model: Checkpoint) -> Choice:
    """Return a model's settings, with their reasons."""
    return Choice(model.config, model.training, model.reasons)


def first_model(dataset: Dataset, choice: Choice, earlier: Checkpoint | None = None) -> Checkpoint:
    """Return the model with these settings before its first step on the dataset."""
    config = choice.config
    split = dataset.schema.split
    if earlier is None and not choice.training.epochs:
        untrained = Checkpoint.from_arrays(pretrained_for(dataset, choice, split))
        return replace(untrained, permissions=dataset.permissions)

    training = dataset.windows_of(config).training
    if earlier is None:
        scaler = scaler_for(dataset, choice, split)
        weights = fresh_weights(config, choice.training.seed, training, scaler)
    else:
        scaler = earlier.scaler  # The router and the mask have learned its units.
        weights = with_wider_bounds(earlier.weights, training, scaler)
    return Checkpoint(
        config=config,
        training=choice.training,
        weights=weights,
        scaler=scaler,
        schema=dataset.schema,
        reasons=choice.reasons,
        permissions=dataset.permissions,
    )


def fresh_weights(config: ModelConfig, seed: int, training: Windows, scaler: Scaler) -> StateDict:
    """Return the first weights of a new model, which will learn from these raw windows."""
    weights: StateDict = random_model(config, seed).state_dict()
    if config.cardinalities:
        # A known value that never varies cannot be learned, so it must have no effect.
        weights["known.numbers.weight"][:, torch.from_numpy(training.constant_known())] = 0
    if config.window_units:
        weights |= _as_tensors(spread_floors(config, training, scaler))
    if "known.low" in weights:
        weights |= _as_tensors(known_bounds(training, scaler))
    return weights


def with_wider_bounds(weights: StateDict, training: Windows, scaler: Scaler) -> StateDict:
    """Widen the bounds of the known numbers, so that they also hold those of these windows."""
    if "known.low" not in weights or not len(training):
        return weights
    bounds = _as_tensors(known_bounds(training, scaler))
    return weights | {
        "known.low": torch.minimum(weights["known.low"], bounds["known.low"]),
        "known.high": torch.maximum(weights["known.high"], bounds["known.high"]),
    }


def head_alone(model: Checkpoint, reason: str) -> Checkpoint:
    """Return a seasonal model without its body."""
    config, _, reasons = without_body(choice_of(model), reason)
    weights: StateDict = random_model(config).state_dict()
    for name in weights:
        # The router has shrunk to one expert, so its weights neither fit nor matter.
        if not name.startswith("router."):
            weights[name] = model.weights[name]
    return replace(model, config=config, weights=weights, reasons=reasons, resume=None)


def _as_tensors(weights: ArrayWeights) -> StateDict:
    return {name: torch.tensor(array) for name, array in weights.items()}
