"""The graph's two step functions, routing and the channel mask. Never below float32."""

import numpy as np

from duet_core.config import ModelConfig
from duet_core.constants import DISTANCE_EPSILON, GATE_EPSILON, MAX_PROBABILITY
from duet_export.graph.builder import Builder
from duet_export.graph.folding import Folded, rank_matrix
from duet_export.graph.spectrum import magnitudes
from duet_export.runtime.metadata import Distances

GATES, MASK = "gates", "mask"  # tensor names, for looking inside a file
_BLOCK_VALUES = 2**25


def route(graph: Builder, rows: str, weights: Folded, config: ModelConfig) -> str:
    """Gates `[rows, experts]` that are zero outside the top k."""
    experts = config.experts
    first, second = (graph.constant(weights[n], name=n) for n in ("router.hidden", "router.logits"))
    logits = graph.Gemm(graph.Relu(graph.Gemm(rows, first)), second)
    kept = graph.Softmax(logits, axis=-1)
    if config.top_k < experts:
        # An expert's rank is how many beat it. A later one must be strictly better, so ties go
        # to the lowest index in every runtime, which TopK does not promise.
        pairs = rank_matrix(experts)
        gaps = graph.Gemm(logits, graph.constant(pairs))
        later_wins = graph.cast(graph.Greater(gaps, graph.constant(0)), np.float32)
        rank = graph.Gemm(later_wins, graph.constant(-pairs.T), graph.constant(range(experts)))
        chosen = graph.Less(rank, graph.constant(config.top_k - 0.5))
        kept = graph.Mul(kept, graph.cast(chosen, np.float32))
    ones, epsilon = np.ones((experts, experts)), np.full(experts, GATE_EPSILON)
    total = graph.Gemm(kept, graph.constant(ones), graph.constant(epsilon))
    return str(graph.Div(kept, total, output=GATES))


def channel_mask(
    graph: Builder, rows: str, weights: Folded, config: ModelConfig, form: Distances
) -> str:
    """`[batch, channels, channels]` of ones and zeros. `rows` is float64 in that form alone."""
    channels = config.channels
    dtype = np.float64 if form == "float64" else np.float32
    spectra = magnitudes(graph, rows, config.lookback, dtype)
    projected = graph.MatMul(spectra, graph.constant(weights["mask.metric"], dtype, "mask.metric"))
    projected = graph.reshape(projected, -1, channels, config.bins)
    if form == "gram":
        distances, unit = _half_gram(graph, projected, config), 0.5
    else:
        distances, unit = _direct(graph, projected, config), 1.0
    if form == "float64":
        distances = graph.cast(distances, np.float32)

    index = np.arange(channels)
    itself = graph.Equal(graph.constant(index[:, None], np.int32), graph.constant(index, np.int32))
    far = graph.Mul(graph.cast(itself, np.float32), graph.constant(1e38))
    nearest = graph.Relu(graph.ReduceMin(graph.Add(distances, far), axes=[-1]))
    # p > threshold without a division. The epsilon stays on its own side of the comparison,
    # because graph optimisers delete the addition of so small a number.
    reach = MAX_PROBABILITY / config.threshold
    excess = graph.Sub(distances, graph.Mul(nearest, graph.constant(reach)))
    keep = graph.Less(excess, graph.constant((reach - 1) * DISTANCE_EPSILON * unit))
    return graph.cast(keep, np.float32, output=MASK)


def _direct(graph: Builder, projected: str, config: ModelConfig) -> str:
    """Squared distances from differences: sound in float32, at N^2 F values a window."""
    channels = config.channels
    left = graph.reshape(projected, -1, channels, 1, config.bins)
    right = graph.reshape(projected, -1, 1, channels, config.bins)
    size = max(_BLOCK_VALUES // (channels * config.bins), 1)
    blocks = []
    for start in range(0, channels, size):
        rows = left if size >= channels else graph.slice(left, 1, start, start + size)
        blocks.append(graph.ReduceSumSquare(graph.Sub(rows, right), axes=[-1], keepdims=0))
    return str(blocks[0] if len(blocks) == 1 else graph.Concat(*blocks, axis=1))


def _half_gram(graph: Builder, projected: str, config: ModelConfig) -> str:
    """Half the squared distances from a float64 Gram matrix; in float32 they would be noise."""
    channels = config.channels
    # The reshape keeps ONNX Runtime 1.17 from fusing a float64 kernel that it does not have.
    turned = graph.reshape(graph.Transpose(projected, perm=[0, 2, 1]), -1, config.bins, channels)
    gram = graph.MatMul(graph.cast(projected, np.float64), graph.cast(turned, np.float64))
    # Norms from the same product, so that exact copies cancel exactly.
    diagonal = graph.slice(graph.reshape(gram, -1, channels**2), 1, 0, channels**2, channels + 1)
    halves = graph.Mul(diagonal, graph.constant(0.5, np.float64))
    by_row, by_column = (graph.reshape(halves, -1, *s) for s in ((channels, 1), (1, channels)))
    return graph.cast(graph.Add(graph.Sub(by_row, gram), by_column), np.float32)
