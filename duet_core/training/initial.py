"""A model's weights before training, some of which are measured on the table."""

import numpy as np
import torch

from duet_core.config import ModelConfig
from duet_core.data.arrays import Floats
from duet_core.data.scaler import Scaler
from duet_core.data.windows import Windows
from duet_core.model.duet import Duet

Weights = dict[str, torch.Tensor]

# A flat window's spread, as shares of the usual variation at its level and of a small entity's.
_OF_LEVEL, _OF_SMALL_ENTITY = 0.03, 0.02
_MARGIN = 0.25  # of a known number's range, beyond which its effect grows no further


def seeded_weights(config: ModelConfig, seed: int) -> Weights:
    """Return random weights, and leave the caller's generator alone."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        weights: Weights = Duet(config).state_dict()
    return weights


def fresh_weights(config: ModelConfig, seed: int, training: Windows, scaler: Scaler) -> Weights:
    """Return untrained weights for raw windows. A covariate that never varies has no effect."""
    weights = seeded_weights(config, seed)
    if config.known_levels:
        weights["known.numbers.weight"][:, torch.from_numpy(training.constant_covariates())] = 0
    if config.window_units:
        mean, _ = training.entity_moments()
        sizes = training.entity_sizes()[~np.isnan(mean[:, 0])]
        variation = np.median(sizes / np.maximum(np.abs(mean[~np.isnan(mean[:, 0])]), sizes), 0)
        floors = {
            "units.zero": -scaler.mean / scaler.std,
            "units.share": _OF_LEVEL * variation,
            "units.least": _OF_SMALL_ENTITY
            * np.quantile(sizes, 0.01, 0, method="lower")
            / scaler.std,
        }
        weights |= {name: _tensor(value[:, None]) for name, value in floors.items()}
    return with_known_bounds(weights, training, scaler, widen=False)


def with_known_bounds(weights: Weights, training: Windows, scaler: Scaler, widen: bool) -> Weights:
    """Bound each known number a margin beyond these windows. `widen` keeps the old bounds too."""
    if "known.low" not in weights or scaler.known is None or training.known is None:
        return weights
    seen = scaler.known.scale(training.known[training.rows_used()])
    margin = _MARGIN * np.ptp(seen, axis=0)
    low, high = _tensor(seen.min(0) - margin), _tensor(seen.max(0) + margin)
    if widen:
        low, high = low.minimum(weights["known.low"]), high.maximum(weights["known.high"])
    return weights | {"known.low": low, "known.high": high}


def _tensor(values: Floats) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float32)
