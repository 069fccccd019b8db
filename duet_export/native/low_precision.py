"""Rounding a model's large layers to fp16 or int8, as the C library reads them."""

from collections.abc import Mapping

import numpy as np

from duet_core.data.arrays import Float32
from duet_core.logs import export_log
from duet_export.formats.metadata import Metadata, Precision
from duet_export.graph.quantization import InputStatistics, quantize
from duet_export.graph.weights import Weights, bias_of
from duet_export.native.blob import DenseLayer

WEIGHTS_PER_WORD: dict[Precision, int] = {"fp32": 1, "fp16": 2, "int8": 4}

# Each output's largest weight is scaled to this, near the top of fp16's range. The C reads a
# subnormal weight wrongly, and at this scale such a weight is far too small to matter.
_LARGEST_FP16_WEIGHT = 2**14

# An output whose weights are all zero gets this as its largest, so that its scale is not zero.
_TINY_WEIGHT = 1e-20

# The far quantiles of a head that reads raw windows magnify any error in its summary of a window.
# So an int8 library has these layers of the summary in fp16. The summary's first and last layers
# are float32 in any library.
_SUMMARY_LAYERS = ("of_token", "seasonal.think", "seasonal.settle")


def rounded_layers(
    weights: Weights, statistics: Mapping[str, InputStatistics], metadata: Metadata
) -> dict[str, DenseLayer]:
    """Return the rounded layers, by the names of their weights.

    `statistics` describes the inputs of each layer that may be rounded. Any other stays float32.
    """
    config = metadata.model
    is_int8 = metadata.precision == "int8"
    if is_int8 and config.reads_raw_windows and not config.body:
        export_log.warning(
            "int8 is for DUET's body, which this model lacks. Its head would lose too much in "
            "int8, so this library has fp16 weights"
        )
    layers = {}
    for layer, inputs in statistics.items():
        name = f"{layer}.weight"
        bias = weights.get(bias_of(name))
        is_sensitive = config.reads_raw_windows and layer in _SUMMARY_LAYERS
        if is_int8 and not is_sensitive:
            quantized = quantize(weights[name], inputs, for_tensorrt=False)
            layers[name] = DenseLayer(quantized.weight, bias, quantized.weight_steps)
        else:
            layers[name] = _as_fp16(weights[name], bias)
    return layers


def _as_fp16(weight: Float32, bias: Float32 | None) -> DenseLayer:
    scales = np.maximum(np.abs(weight).max(axis=0), _TINY_WEIGHT) / _LARGEST_FP16_WEIGHT
    return DenseLayer((weight / scales).astype("<f2"), bias, scales)
