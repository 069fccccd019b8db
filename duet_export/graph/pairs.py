"""What every form of the channel mask shares: its rule, and matrices with an entry for each pair.

The model keeps a pair where its probability, `MAX_PROBABILITY * nearest / distance`, is above the
threshold. Both distances include the channel's floor. Without the division, that is

    distance - reach * nearest < (reach - 1) * floor

The floor stays on its own side, because graph optimisers delete the addition of so small a number.
"""

import numpy as np

from duet_core.config import ModelConfig
from duet_core.model.constants import DISTANCE_EPSILON, DISTANCE_FLOOR, MAX_PROBABILITY
from duet_export.graph.builder import Value

# This is beyond any distance, and still finite in float32.
FAR = 1e38


def reach(config: ModelConfig) -> float:
    """Return how many times as far as a channel's nearest another may be, and still be kept."""
    return MAX_PROBABILITY / config.threshold


def slack_terms(config: ModelConfig) -> tuple[float, float]:
    """Return the rule's right side, as a factor of a channel's squared length and a constant."""
    beyond_nearest = reach(config) - 1
    return beyond_nearest * DISTANCE_FLOOR, beyond_nearest * DISTANCE_EPSILON


def slack(config: ModelConfig, projected: Value, scale: float) -> Value:
    """Write the right side of the rule for each channel, for distances multiplied by `scale`."""
    factor, constant = slack_terms(config)
    return (projected.reduce("SumSquare") + constant / factor) * (factor * scale)


def diagonal(square: Value, size: int) -> Value:
    """Return the diagonal of each `[size, size]` matrix in a batch, as `[batch, size]`."""
    return square.reshape(-1, size**2).slice(1, 0, size**2, size + 1)


def far_from_itself(like: Value, channels: int) -> Value:
    """Return what keeps a channel from being its own nearest, when it is added to the distances."""
    # The runtime computes this matrix when it loads, so the file does not grow with its square.
    index = np.arange(channels)
    is_itself = like.graph.constant(index[:, None], np.int32).equals(index)
    return is_itself.cast(like.dtype) * FAR
