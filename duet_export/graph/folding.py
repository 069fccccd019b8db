"""Exact algebra on the trained weights, in float64, rounded to float32 once."""

import math
from typing import TYPE_CHECKING

import numpy as np

from duet_core.config import ModelConfig
from duet_core.data.arrays import Float32, Floats
from duet_core.data.bands import QuantileCalibration, calibration_matrix, increment_matrix
from duet_core.model.constants import GAIN_EPSILON, MASKED_SCORE
from duet_export.graph.weights import Weights, picked

if TYPE_CHECKING:
    from duet_core.training.checkpoint import Checkpoint

_Exact = dict[str, Floats]


def fold(checkpoint: "Checkpoint") -> Weights:
    """Merge the trained weights into the fewest matrices that give the same function."""
    config = checkpoint.config
    # Transposed, so that every product below reads left to right.
    trained = {
        key: np.transpose(value.double().numpy()) for key, value in checkpoint.weights.items()
    }
    # A weight that needs no folding passes through under its own name.
    folded = trained | (_experts(trained, config) if config.body else {})
    folded["router.hidden"] = trained["router.score.0.weight"]
    folded["router.logits"] = trained["router.score.2.weight"]
    of_channels = [key for key in trained if key.startswith(("revin.", "units."))]
    folded |= {key: trained[key].reshape(-1, 1) for key in of_channels}
    for index in range(config.layers * config.body):
        prefix = f"transformer.layers.{index}."
        layer = {k.removeprefix(prefix): v for k, v in trained.items() if k.startswith(prefix)}
        folded |= {f"layer{index}.{k}": v for k, v in _layer(layer, config).items()}
    if config.is_seasonal:
        folded |= _seasonal_head(trained)
    for name in (one for one in ("head", "quantile_head", "of_token") if f"{one}.bias" in trained):
        weight, bias = trained[f"{name}.weight"], trained[f"{name}.bias"]
        if config.has_layers:
            bias = bias + trained["transformer.norm.bias"] @ weight
            weight = trained["transformer.norm.weight"][:, None] * weight
        folded |= {f"{name}.weight": weight, f"{name}.bias": bias}
    return picked(folded, config)


def _seasonal_head(trained: _Exact) -> _Exact:
    """What the network is told of the season and of each step is constant, so it is a bias."""
    tables = {key: one.T for key, one in trained.items() if key.startswith("reader.")}
    told = tables["reader.about_window"] @ trained["seasonal.about_window.weight"]
    of_steps = tables["reader.about_steps"] @ trained["seasonal.about_steps.weight"]
    bias = trained["seasonal.read.bias"] + told
    return tables | {"seasonal.read.bias": bias, "seasonal.about_steps": of_steps}


def inverse_gain(weights: Weights) -> Floats:
    return 1 / (weights["revin.gain"].astype(np.float64) + GAIN_EPSILON)


def _through_average(weight: Floats, window: int) -> Floats:
    """The matrix that acts on a series as `weight` acts on its moving average."""
    steps = len(weight)
    result = np.zeros_like(weight)
    for offset in range(-(window // 2), window // 2 + 1):
        # Step t of the average reads step t + offset, or the nearest end.
        low, high = min(max(-offset, 0), steps), max(min(steps - offset, steps), 0)
        result[low + offset : high + offset] += weight[low:high] if low < high else 0
        result[0] += weight[:low].sum(0)
        result[-1] += weight[high:].sum(0)
    return result / window


def _experts(trained: _Exact, config: ModelConfig) -> _Exact:
    """All experts side by side, each one's decomposition and two Linears as one matrix."""

    def stacked(name: str) -> Floats:
        return np.concatenate([trained[f"experts.{e}.{name}"] for e in range(config.experts)], -1)

    seasonal = stacked("seasonal.weight")
    weight = seasonal + _through_average(stacked("trend.weight") - seasonal, config.moving_average)
    bias = stacked("seasonal.bias") + stacked("trend.bias")
    # RevIN's shift is constant in time, so it reaches a token through the column sums.
    offsets = np.concatenate([bias, weight.sum(0)]).reshape(2 * config.experts, config.width)
    return {"experts.weight": weight, "experts.offsets": offsets}


def _layer(layer: _Exact, config: ModelConfig) -> _Exact:
    scale = 1 / math.sqrt(config.width // config.heads)
    query, query_bias = (layer[f"attention.query.{part}"] * scale for part in ("weight", "bias"))
    key, key_bias = layer["attention.key.weight"], layer["attention.key.bias"]
    value, out = layer["attention.value.weight"], layer["attention.out.weight"]
    folded = {k: v for k, v in layer.items() if not k.startswith("attention.")}
    # Attention weights add up to one, so the value bias passes straight through.
    folded["out.bias"] = layer["attention.out.bias"] + layer["attention.value.bias"] @ out
    if config.heads > 1:
        return folded | {
            "query.weight": query,
            "query.bias": query_bias,
            "key.weight": key,
            "key.bias": key_bias,
            "value.weight": value,
            "out.weight": out,
        }
    # With one head the tokens themselves serve as keys and values. The row term q . key_bias
    # stays, because masked scores are replaced and so it does not cancel in the softmax.
    return folded | {
        "query.weight": query @ key.T,
        "query.bias": query_bias @ key.T,
        "row.weight": query @ key_bias[:, None],
        "row.bias": np.array([query_bias @ key_bias + score_lift(config)]),
        "out.weight": value @ out,
    }


def score_lift(config: ModelConfig) -> float:
    """What lifts a masked score to zero, so that masking is one product after the lift."""
    return -MASKED_SCORE / math.sqrt(config.width // config.heads)


def quantile_mix(config: ModelConfig, calibration: QuantileCalibration | None) -> Floats:
    """Return the map from the head's increments to the calibrated quantiles' offsets.

    It is `[kinds, channels, quantiles, increments of a kind]`, as each kind reads only its own.
    """
    mix = calibration_matrix(config, calibration) @ increment_matrix(config)
    count = len(config.quantiles)
    kinds = 1 + config.sums
    by_kind = mix.reshape(config.channels, kinds, count, kinds, -1)
    return np.stack([by_kind[:, kind, :, kind] for kind in range(kinds)])


def rank_matrix(experts: int) -> Float32:
    """`logits @ this` holds `later - earlier` for every pair of experts."""
    earlier, later = np.triu_indices(experts, 1)
    identity = np.eye(experts, dtype=np.float32)
    return identity[:, later] - identity[:, earlier]


def split_mean(mean: Floats) -> tuple[Float32, Float32]:
    """Two float32 parts, since one loses a series' detail when its level is high."""
    high = mean.astype(np.float32)
    return high, (mean - high).astype(np.float32)


def half_fourier(steps: int) -> tuple[Floats, Floats]:
    """Cosine and sine matrices for the sums and differences of steps t and `steps` - 1 - t.

    Time is counted from the window's centre, which changes no magnitude.
    """
    time = np.arange((steps + 1) // 2) - (steps - 1) / 2
    angles = 2 * np.pi * np.outer(time, np.arange(steps // 2 + 1)) / steps
    cosine, sine = np.cos(angles), np.sin(angles)
    if steps % 2:
        cosine[-1] /= 2  # the middle step is added to itself
    return cosine, sine
