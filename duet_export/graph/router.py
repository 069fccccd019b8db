"""DUET's router as ONNX nodes. Rounding could change its choice, so it is never below float32."""

import numpy as np

from duet_core.config import ModelConfig
from duet_core.data.arrays import Floats
from duet_core.model.constants import GATE_EPSILON
from duet_export.formats.framing import GATES
from duet_export.graph.builder import Value
from duet_export.graph.precision import Float32Layers


def route(layers: Float32Layers, config: ModelConfig, series: Value) -> Value:
    """From `[batch, channels, lookback]`, write gates `[rows, experts]`, zero outside the top k.

    There is a row for each channel, or one for each window where the channels are routed together.
    """
    experts = config.experts
    if config.channel_independent:
        routed = series.reshape(-1, config.lookback)
    else:
        routed = series.reduce("Mean", axis=1, keep=False)
    hidden = routed.op("Gemm", layers.weight("router.hidden")).relu()
    logits = hidden.op("Gemm", layers.weight("router.logits"))
    kept = logits.softmax()
    if config.top_k < experts:
        # Ranks are whole numbers, so a limit halfway between two is safe from rounding.
        is_chosen = _ranks(logits, experts) < config.top_k - 0.5
        kept = kept * is_chosen.as_float()
    # A product with ones gives every column the row's sum, with no reduction and no broadcast.
    total = kept.affine(np.ones((experts, experts)), np.full(experts, GATE_EPSILON))
    return layers.graph.named(kept / total, GATES)


def _ranks(logits: Value, experts: int) -> Value:
    """Count the experts that beat each expert.

    A later one must be strictly better, so ties go to the lowest index in every runtime. TopK does
    not promise that.
    """
    pairs = _pair_differences(experts)
    later_wins = (logits.op("Gemm", pairs) > 0).as_float()
    # Expert i starts at rank i. Each pair that the later expert wins takes 1 from its rank, and
    # adds 1 to the earlier one's.
    return later_wins.affine(-pairs.T, np.arange(experts))


def _pair_differences(experts: int) -> Floats:
    """Return the matrix that gives `later - earlier` for each pair of logits."""
    earlier, later = np.triu_indices(experts, 1)
    identity = np.eye(experts)
    return identity[:, later] - identity[:, earlier]
