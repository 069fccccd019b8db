"""How the heavy layers are written at each precision."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from duet_export.graph.builder import Builder
from duet_export.graph.folding import Folded
from duet_export.graph.quantization import QuantizedLayer
from duet_export.runtime.metadata import INPUT


class Float32Layers:
    """Writes the layers that may lose precision. Values between them have type `dtype`."""

    dtype: type[np.floating[Any]] = np.float32
    scales_rows = False  # whether the experts' input must be scaled to [-1, 1] row by row

    def __init__(self, graph: Builder, weights: Folded) -> None:
        self.graph, self.weights = graph, weights
        self.inputs: dict[str, str] = {}  # the tensor that feeds each dense layer

    def weight(self, name: str) -> str:
        return self.graph.constant(self.weights[name], self.dtype, name)

    def narrow(self, value: str) -> str:
        return value if self.dtype is np.float32 else self.graph.cast(value, self.dtype)

    def widen(self, value: str) -> str:
        return value if self.dtype is np.float32 else self.graph.cast(value, np.float32)

    def dense(self, rows: str, name: str) -> str:
        self.inputs[name] = rows
        return self._biased(self.graph.MatMul(rows, self.weight(f"{name}.weight")), name)

    def _biased(self, product: str, name: str) -> str:
        if f"{name}.bias" not in self.weights:
            return product
        return str(self.graph.Add(product, self.weight(f"{name}.bias")))


class Float16Layers(Float32Layers):
    dtype = np.float16
    scales_rows = True


class CalibrationLayers(Float32Layers):
    """Float32, with the same inputs to each layer as int8 will see."""

    scales_rows = True


class Int8Layers(CalibrationLayers):
    """Static scales, so that a window's forecast does not depend on its batch."""

    def __init__(
        self, graph: Builder, weights: Folded, layers: Mapping[str, QuantizedLayer], qdq: bool
    ) -> None:
        super().__init__(graph, weights)
        self._layers, self._qdq = layers, qdq
        self._quantized: dict[str, str] = {}  # query, key and value share one input
        self._one: str | None = None

    def dense(self, rows: str, name: str) -> str:
        if name not in self._layers:
            return super().dense(rows, name)
        graph, layer = self.graph, self._layers[name]
        step = graph.constant(layer.input_step, name=f"{rows}/step")
        zero = graph.constant(layer.input_zero, np.int8 if self._qdq else np.uint8, f"{rows}/zero")
        if rows not in self._quantized:
            levels = graph.QuantizeLinear(rows, step, zero)
            self._quantized[rows] = (
                graph.DequantizeLinear(levels, step, zero) if self._qdq else levels
            )
        weight = graph.constant(layer.weight, np.int8, f"{name}.weight")
        if self._qdq:  # TensorRT fuses these pairs, and has no MatMulInteger
            zeros = graph.constant(np.zeros_like(layer.weight_steps), np.int8)
            weight = graph.DequantizeLinear(
                weight, graph.constant(layer.weight_steps), zeros, axis=1
            )
            return self._biased(graph.MatMul(self._quantized[rows], weight), name)
        # ONNX Runtime fuses this pattern, bias included, into one kernel, but only if constant
        # folding has left its product of scales alone. So one factor comes from the batch size.
        if self._one is None:
            batch = graph.cast(graph.Shape(INPUT, end=1), np.float32)
            self._one = graph.Min(batch, graph.constant(1))
        sums = graph.cast(graph.MatMulInteger(self._quantized[rows], weight, zero), np.float32)
        steps = graph.Mul(self._one, graph.constant(layer.input_step * layer.weight_steps))
        return self._biased(graph.Mul(sums, steps), name)
