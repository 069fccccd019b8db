"""Exact algebra on the trained weights, in float64, rounded to float32 once. It needs no PyTorch.

Folding merges the model's weights into the fewest matrices that give the same function. The result
has the names and the shapes that `weights.weight_table` lists.
"""

import math
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from duet_core.config import ModelConfig
from duet_core.data.arrays import Float32, Floats
from duet_core.data.bands import (
    Intervals,
    QuantileCalibration,
    calibration_matrix,
    increment_matrix,
)
from duet_core.data.schema import Origin, Scaler, Schema
from duet_core.model.constants import GAIN_EPSILON, MASKED_SCORE
from duet_export.graph.weights import Weights, picked

_ExactWeights = dict[str, Floats]

# These layers read the tokens that the transformer's last LayerNorm gives.
_READERS_OF_TOKENS = ("head", "quantile_head", "of_token")


class Model(Protocol):
    """What a graph is written from: a `Checkpoint`, or an untrained model of NumPy arrays."""

    @property
    def config(self) -> ModelConfig: ...

    @property
    def weights(self) -> Mapping[str, Any]:
        """NumPy arrays or CPU tensors, with the names and the shapes of PyTorch's state dict."""

    @property
    def scaler(self) -> Scaler: ...

    @property
    def schema(self) -> Schema: ...

    @property
    def intervals(self) -> Intervals | None: ...

    @property
    def calibration(self) -> QuantileCalibration | None: ...

    @property
    def origin(self) -> Origin | None: ...

    @property
    def reasons(self) -> Mapping[str, str]: ...


def fold(model: Model) -> Weights:
    """Merge a model's weights into the fewest matrices that give the same function."""
    config = model.config
    # PyTorch's matrices are [outputs, inputs]. Transposed, every product reads left to right.
    trained: _ExactWeights = {
        name: np.asarray(weight).astype(np.float64).T for name, weight in model.weights.items()
    }
    # A weight that needs no folding passes through under its own name.
    folded = dict(trained)
    for name, weight in trained.items():
        if name.startswith(("revin.", "units.")):  # These have one value for each channel.
            folded[name] = weight.reshape(-1, 1)
        elif name.startswith(("reader.", "raw.")):  # These tables keep the model's layout.
            folded[name] = weight.T
    if config.body:
        folded["router.hidden"] = trained["router.score.0.weight"]
        folded["router.logits"] = trained["router.score.2.weight"]
        folded |= _fold_experts(trained, config)
    if config.has_layers:
        folded |= _fold_transformer(trained, config)
    if config.is_seasonal:
        folded |= _fold_seasonal_head(folded)
    return picked(folded, config)


def _fold_experts(trained: _ExactWeights, config: ModelConfig) -> _ExactWeights:
    """Put all experts side by side, each with its moving average and two Linears as one matrix."""

    def side_by_side(name: str) -> Floats:
        parts = [trained[f"experts.{expert}.{name}"] for expert in range(config.experts)]
        return np.concatenate(parts, axis=-1)

    # An expert gives (x - average) @ seasonal + average @ trend, and the average is linear in x.
    seasonal = side_by_side("seasonal.weight")
    trend = side_by_side("trend.weight")
    weight = seasonal + through_moving_average(trend - seasonal, config.moving_average)
    bias = side_by_side("seasonal.bias") + side_by_side("trend.bias")
    # RevIN's shift is constant in time, so it reaches a token through the column sums.
    offsets = np.concatenate([bias, weight.sum(axis=0)])
    return {
        "experts.weight": weight,
        "experts.offsets": offsets.reshape(2 * config.experts, config.width),
    }


def through_moving_average(weight: Floats, window: int) -> Floats:
    """Return the matrix that acts on a series as `weight` acts on the series' moving average."""
    steps = len(weight)
    result = np.zeros_like(weight)
    for offset in range(-(window // 2), window // 2 + 1):
        # Step t of the average reads step t + offset. Outside the series it reads the nearest end.
        first_inside = min(max(-offset, 0), steps)
        first_beyond = max(min(steps - offset, steps), 0)
        if first_inside < first_beyond:
            inside = weight[first_inside:first_beyond]
            result[first_inside + offset : first_beyond + offset] += inside
        result[0] += weight[:first_inside].sum(axis=0)
        result[-1] += weight[first_beyond:].sum(axis=0)
    return result / window


def _fold_transformer(trained: _ExactWeights, config: ModelConfig) -> _ExactWeights:
    """Fold each layer's attention, and move the last LayerNorm's gain and shift into the heads."""
    folded = {}
    for index in range(config.layers):
        prefix = f"transformer.layers.{index}."
        layer = {
            name.removeprefix(prefix): weight
            for name, weight in trained.items()
            if name.startswith(prefix)
        }
        for name, weight in (layer | _fold_attention(layer, config)).items():
            folded[f"layer{index}.{name}"] = weight

    gain = trained["transformer.norm.weight"]
    shift = trained["transformer.norm.bias"]
    for reader in _READERS_OF_TOKENS:
        if f"{reader}.weight" in trained:
            weight = trained[f"{reader}.weight"]
            folded[f"{reader}.weight"] = gain[:, None] * weight
            folded[f"{reader}.bias"] = trained[f"{reader}.bias"] + shift @ weight
    return folded


def _fold_attention(layer: _ExactWeights, config: ModelConfig) -> _ExactWeights:
    scale = 1 / math.sqrt(config.width // config.heads)
    query = layer["attention.query.weight"] * scale
    query_bias = layer["attention.query.bias"] * scale
    key = layer["attention.key.weight"]
    key_bias = layer["attention.key.bias"]
    value = layer["attention.value.weight"]
    out = layer["attention.out.weight"]
    # Attention weights add up to one, so the value's bias passes straight through.
    out_bias = layer["attention.out.bias"] + layer["attention.value.bias"] @ out
    if config.heads > 1:
        return {
            "query.weight": query,
            "query.bias": query_bias,
            "key.weight": key,
            "key.bias": key_bias,
            "value.weight": value,
            "out.weight": out,
            "out.bias": out_bias,
        }
    # With one head the tokens themselves serve as keys and values. The row term q . key_bias
    # stays, because masked scores are replaced and so it does not cancel in the softmax.
    return {
        "query.weight": query @ key.T,
        "query.bias": query_bias @ key.T,
        "row.weight": query @ key_bias[:, None],
        "row.bias": np.array([query_bias @ key_bias + score_lift(config)]),
        "out.weight": value @ out,
        "out.bias": out_bias,
    }


def _fold_seasonal_head(weights: _ExactWeights) -> _ExactWeights:
    """Turn what the network is told of the season and of each step, a constant, into biases."""
    about_window = weights["reader.about_window"] @ weights["seasonal.about_window.weight"]
    about_steps = weights["reader.about_steps"] @ weights["seasonal.about_steps.weight"]
    return {
        "seasonal.read.bias": weights["seasonal.read.bias"] + about_window,
        "seasonal.about_steps": about_steps,
    }


def inverse_gain(weights: Weights) -> Floats:
    """Return the factor that undoes RevIN's gain, `[channels, 1]`."""
    return 1 / (weights["revin.gain"].astype(np.float64) + GAIN_EPSILON)


def score_lift(config: ModelConfig) -> float:
    """Return what lifts a masked score to zero, so that masking is one product after the lift."""
    return -MASKED_SCORE / math.sqrt(config.width // config.heads)


def quantile_mix(config: ModelConfig, calibration: QuantileCalibration | None) -> Floats:
    """Return the map from the head's increments to the calibrated quantiles' offsets.

    It is `[kinds, channels, quantiles, increments of a kind]`. The kinds are single steps and then
    any running means, and each reads only its own increments.
    """
    mix = calibration_matrix(config, calibration) @ increment_matrix(config)
    kinds = config.quantile_kinds
    by_kind = mix.reshape(config.channels, kinds, len(config.quantiles), kinds, -1)
    return np.stack([by_kind[:, kind, :, kind] for kind in range(kinds)])


def split_mean(mean: Floats) -> tuple[Float32, Float32]:
    """Return two float32 parts of a mean, since one loses a series' detail at a high level."""
    high = mean.astype(np.float32)
    low = (mean - high).astype(np.float32)
    return high, low


def half_fourier(steps: int) -> tuple[Floats, Floats]:
    """Return the cosine and sine matrices for a real series that is folded about its middle.

    The cosines multiply the sums of steps t and `steps` - 1 - t, and the sines their differences.
    Time is counted from the window's middle, which changes no magnitude.
    """
    time = np.arange((steps + 1) // 2) - (steps - 1) / 2
    angles = 2 * np.pi * np.outer(time, np.arange(steps // 2 + 1)) / steps
    cosine = np.cos(angles)
    if steps % 2:
        cosine[-1] /= 2  # The middle step is added to itself.
    return cosine, np.sin(angles)
