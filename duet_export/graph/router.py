"""Routing, the graph's first step function. Never below float32."""

import numpy as np

from duet_core.config import ModelConfig
from duet_core.model.constants import GATE_EPSILON
from duet_export.graph.builder import Value
from duet_export.graph.folding import rank_matrix
from duet_export.graph.precision import Float32Layers

GATES = "gates"  # the tensor's name, for looking inside a file


def route(layers: Float32Layers, config: ModelConfig, series: Value) -> Value:
    """Gates `[rows, experts]` that are zero outside the top k."""
    experts = config.experts
    if config.channel_independent:
        rows = series.reshape(-1, config.lookback)
    else:
        rows = series.reduce("Mean", 1, keep=False)
    hidden = rows.op("Gemm", layers.exact(layers.weights.router_hidden)).relu()
    logits = hidden.op("Gemm", layers.exact(layers.weights.router_logits))
    kept = logits.softmax()
    if config.top_k < experts:
        # An expert's rank is how many beat it. A later one must be strictly better, so ties go
        # to the lowest index in every runtime, which TopK does not promise.
        pairs = rank_matrix(experts)
        later_wins = (logits.op("Gemm", pairs) > 0).cast(np.float32)
        rank = later_wins.op("Gemm", -pairs.T, np.arange(experts))
        kept = kept * (rank < config.top_k - 0.5).cast(np.float32)
    total = kept.op("Gemm", np.ones((experts, experts)), np.full(experts, GATE_EPSILON))
    return layers.graph.named(kept / total, GATES)
