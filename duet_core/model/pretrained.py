"""The weights of a seasonal model that has had no training, in NumPy alone."""

from functools import cache
from importlib import resources

import numpy as np

from duet_core.config import ModelConfig
from duet_core.data.arrays import Float32, Floats
from duet_core.data.bands import grid_offsets
from duet_core.data.regression import StoredRegression
from duet_core.data.schema import Scaler
from duet_core.model.lags import tables_of

Weights = dict[str, Float32]


def untrained_weights(
    config: ModelConfig, scaler: Scaler, usual_size: Floats, regression: StoredRegression | None
) -> Weights:
    """Return the weights of a head that reads raw windows, named as in `Duet.state_dict`.

    They are complete for a model with neither a body nor a network of known values. Any other
    starts from these and from random weights for those parts.
    """
    weights: dict[str, Floats] = {
        "raw.table_mean": scaler.mean[:, None],
        "raw.table_std": scaler.std[:, None],
        "raw.usual_size": usual_size[:, None],
        "of_channel": np.zeros((config.channels, config.head_config.window_width)),
    }
    weights.update(head_weights(config))
    for name, table in tables_of(config).stored().items():
        weights[f"reader.{name}"] = table
    if regression is not None and config.has_regression:
        for name, table in regression.weights().items():
            weights[f"raw.regression.{name}"] = table
    if not config.body:
        weights.update(_idle_router(config))
    return {name: np.array(weight, np.float32) for name, weight in weights.items()}


def head_weights(config: ModelConfig) -> Weights:
    """Return the shipped network, less the increments of totals if the model gives none."""
    weights = dict(_shipped())
    for name in ("spread.weight", "spread.bias"):
        weights[name] = weights[name][: config.increments]
    return {f"seasonal.{name}": weight for name, weight in weights.items()}


def median_offsets(config: ModelConfig) -> Floats:
    """Return the map from a step's increments to its median's distance from its mean."""
    of_single_steps = grid_offsets(config.grid)[config.grid.index(0.5)]
    return np.pad(of_single_steps, (0, config.increments - len(of_single_steps)))


@cache
def _shipped() -> Weights:
    path = resources.files(__package__).joinpath("head.npz")
    with path.open("rb") as file, np.load(file) as stored:
        return dict(stored)


def _idle_router(config: ModelConfig) -> dict[str, Floats]:
    """Return the weights of the router that every model has, and that only a body uses."""
    weights: dict[str, Floats] = {"router.mix": np.eye(config.experts)}
    for scorer in ("score", "noise"):
        weights[f"router.{scorer}.0.weight"] = np.zeros((config.router_width, config.lookback))
        weights[f"router.{scorer}.2.weight"] = np.zeros((config.experts, config.router_width))
    return weights
