"""How the heavy layers are written at each precision."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import DTypeLike

from duet_core.data.tensors import HISTORY
from duet_export.graph.builder import Builder, Value
from duet_export.graph.folding import Folded
from duet_export.graph.quantization import QuantizedLayer


class Float32Layers:
    """Writes the layers that may lose precision. Values between them have type `dtype`."""

    dtype: DTypeLike = np.float32
    scales_rows = False  # whether the experts' input must be scaled to [-1, 1] row by row

    def __init__(self, weights: Folded) -> None:
        self.graph, self.weights = Builder(), weights
        self.inputs: dict[str, Value] = {}  # what feeds each dense layer

    def exact(self, name: str, dtype: DTypeLike = np.float32) -> Value:
        """A weight that is never narrowed."""
        return self.graph.constant(self.weights[name], dtype, name)

    def weight(self, name: str) -> Value:
        return self.exact(name, self.dtype)

    def dense(self, rows: Value, name: str) -> Value:
        self.inputs[name] = rows
        return self._biased(rows @ self.weight(f"{name}.weight"), name)

    def _biased(self, product: Value, name: str) -> Value:
        return product + self.weight(f"{name}.bias") if f"{name}.bias" in self.weights else product


class Float16Layers(Float32Layers):
    dtype = np.float16
    scales_rows = True


class CalibrationLayers(Float32Layers):
    """Float32, with the same inputs to each layer as int8 will see."""

    scales_rows = True


class Int8Layers(CalibrationLayers):
    """Static scales, so that a window's forecast does not depend on its batch."""

    def __init__(self, weights: Folded, layers: Mapping[str, QuantizedLayer], qdq: bool) -> None:
        super().__init__(weights)
        self._layers, self._qdq = layers, qdq
        self._quantized: dict[str, Value] = {}  # query, key and value share one input
        self._one: Value | None = None

    def dense(self, rows: Value, name: str) -> Value:
        if name not in self._layers:
            return super().dense(rows, name)
        graph, layer = self.graph, self._layers[name]
        levels_type = np.int8 if self._qdq else np.uint8
        step = graph.constant(layer.input_step, name=f"{rows.name}/step")
        zero = graph.constant(layer.input_zero, levels_type, f"{rows.name}/zero")
        if rows.name not in self._quantized:
            levels = rows.op("QuantizeLinear", step, zero).typed(levels_type)
            self._quantized[rows.name] = _dequantized(levels, step, zero) if self._qdq else levels
        inputs = self._quantized[rows.name]
        weight = graph.constant(layer.weight, np.int8, f"{name}.weight")
        if self._qdq:  # TensorRT fuses these pairs, and has no MatMulInteger
            zeros = graph.constant(np.zeros_like(layer.weight_steps), np.int8)
            product = inputs @ _dequantized(
                weight, graph.constant(layer.weight_steps), zeros, axis=1
            )
        else:
            sums = inputs.op("MatMulInteger", weight, zero).typed(np.int32).cast(np.float32)
            product = sums * (self._unfoldable_one() * (layer.input_step * layer.weight_steps))
        return self._biased(product, name)

    def _unfoldable_one(self) -> Value:
        """ONNX Runtime fuses an integer product, its scales and its bias into one kernel, but only
        if constant folding has left the scales alone. So one factor comes from the batch size."""
        if self._one is None:
            batch = self.graph.input(HISTORY).op("Shape", end=1).typed(np.int64)
            self._one = batch.cast(np.float32).op("Min", 1)
        return self._one


def _dequantized(levels: Value, step: Value, zero: Value, **axis: int) -> Value:
    return levels.op("DequantizeLinear", step, zero, **axis).typed(step.dtype)
