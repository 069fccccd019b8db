"""Rounding a model's large layers to fp16 or int8, as the C library reads them."""

from collections.abc import Mapping

import numpy as np

from duet_core.data.arrays import Float32
from duet_export.formats.metadata import Precision
from duet_export.graph.quantization import InputStatistics, quantize
from duet_export.graph.weights import Weights, bias_of
from duet_export.native.blob import DenseLayer

WEIGHTS_PER_WORD: dict[Precision, int] = {"fp32": 1, "fp16": 2, "int8": 4}

# Each output's largest weight is scaled to this, near the top of fp16's range. The C reads a
# subnormal weight wrongly, and at this scale such a weight is far too small to matter.
_LARGEST_FP16_WEIGHT = 2**14

# An output whose weights are all zero gets this as its largest, so that its scale is not zero.
_TINY_WEIGHT = 1e-20


def rounded_layers(
    weights: Weights, statistics: Mapping[str, InputStatistics], precision: Precision
) -> dict[str, DenseLayer]:
    """Round each layer that has `statistics`, and return them by the names of their weights."""
    layers = {}
    for layer, inputs in statistics.items():
        name = f"{layer}.weight"
        bias = weights.get(bias_of(name))
        if precision == "int8":
            quantized = quantize(weights[name], inputs, for_tensorrt=False)
            layers[name] = DenseLayer(quantized.weight, bias, quantized.weight_steps)
        else:
            layers[name] = _as_fp16(weights[name], bias)
    return layers


def _as_fp16(weight: Float32, bias: Float32 | None) -> DenseLayer:
    scales = np.maximum(np.abs(weight).max(axis=0), _TINY_WEIGHT) / _LARGEST_FP16_WEIGHT
    return DenseLayer((weight / scales).astype("<f2"), bias, scales)
