"""One-hot encoding by a product and a comparison, which every runtime has. NumPy only."""

from collections.abc import Sequence

import numpy as np

from duet_core.config import ModelConfig
from duet_core.data.arrays import Float32


def one_hot_layout(levels: Sequence[int]) -> tuple[Float32, Float32]:
    """`known @ selector == positions` one-hot encodes every category at once.

    A last column of zeros is true unless a value is not finite. So each valid step has one true
    entry for each category column, and one more.
    """
    features = np.repeat(np.arange(len(levels)), levels)
    selector = np.zeros((len(levels), len(features) + 1), np.float32)
    selector[features, np.arange(len(features))] = 1
    positions = np.concatenate([*map(np.arange, levels), [0]]).astype(np.float32)
    return selector, positions


def true_when_valid(config: ModelConfig) -> int:
    """How many one-hot entries of a valid window are true."""
    return (config.lookback + config.horizon) * (int(np.count_nonzero(config.known_levels)) + 1)
