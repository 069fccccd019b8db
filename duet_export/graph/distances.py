"""Squared distances between the rows of `[batch, channels, bins]`, in each sound form."""

import numpy as np

from duet_core.config import ModelConfig
from duet_export.graph.builder import Value
from duet_export.graph.sizes import DIFFERENCES_AT_ONCE


def direct(projected: Value, config: ModelConfig) -> Value:
    """Compute them from differences, which is sound in float32 and takes N^2 F values a window."""
    channels = config.channels
    left = projected.reshape(-1, channels, 1, config.bins)
    right = projected.reshape(-1, 1, channels, config.bins)
    size = max(DIFFERENCES_AT_ONCE // (channels * config.bins), 1)
    blocks = []
    for start in range(0, channels, size):
        rows = left if size >= channels else left.slice(1, start, start + size)
        blocks.append((rows - right).reduce("SumSquare", keep=False))
    return blocks[0] if len(blocks) == 1 else blocks[0].op("Concat", *blocks[1:], axis=1)


def half_gram(projected: Value, config: ModelConfig) -> Value:
    """Compute half of each from a float64 Gram matrix. In float32 they would be noise."""
    channels = config.channels
    # The reshape keeps ONNX Runtime 1.17 from fusing a float64 kernel that it does not have.
    turned = projected.transpose(0, 2, 1).reshape(-1, config.bins, channels)
    gram = projected.cast(np.float64) @ turned.cast(np.float64)
    # Norms from the same product, so that exact copies cancel exactly.
    halves = diagonal(gram, channels) * 0.5
    return halves.reshape(-1, channels, 1) - gram + halves.reshape(-1, 1, channels)


def diagonal(square: Value, size: int) -> Value:
    """Return the diagonal of each `[size, size]` matrix in a batch."""
    return square.reshape(-1, size**2).slice(1, 0, size**2, size + 1)


def far_from_itself(like: Value, channels: int) -> Value:
    """Added to distances, it keeps a channel from being its own nearest."""
    index = np.arange(channels)
    return like.graph.constant(index[:, None], np.int32).equals(index).cast(like.dtype) * 1e38
