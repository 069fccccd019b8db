"""How the heavy layers are written at each precision."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import DTypeLike

from duet_core.data.tensors import HISTORY
from duet_core.model.constants import NORM_EPSILON
from duet_export.graph.builder import FP16_SCALES_OPSET, OPSET, Builder, Operand, Value
from duet_export.graph.quantization import QuantizedLayer
from duet_export.graph.weights import Affine, Folded, Weight


class Float32Layers:
    """Writes the layers that may lose precision. Values between them have type `dtype`."""

    dtype: DTypeLike = np.float32
    scales_rows = False  # whether the experts' input must be scaled to [-1, 1] row by row
    opset = OPSET

    def __init__(self, weights: Folded, for_tensorrt: bool = False) -> None:
        self.graph, self.weights, self.for_tensorrt = Builder(self.opset), weights, for_tensorrt
        self.inputs: dict[str, Value] = {}  # what feeds each dense layer

    def exact(self, weight: Weight, dtype: DTypeLike = np.float32) -> Value:
        """Write a weight that is never narrowed."""
        return self.graph.constant(weight.values, dtype, weight.name)

    def narrowed(self, weight: Weight) -> Value:
        """Write a weight in the type that this precision computes in."""
        return self.exact(weight, self.dtype)

    def dense(self, rows: Value, layer: Affine) -> Value:
        """Write a dense layer."""
        self.inputs[layer.name] = rows
        return self._biased(rows @ self.narrowed(layer.weight), layer)

    def norm(self, rows: Value, layer: Affine | None) -> Value:
        """Write a LayerNorm, which has no gain or shift if there is no `layer`."""
        # TensorRT ignores `stash_type`, and normalises in the type that it is given.
        dtype = np.float32 if self.for_tensorrt else self.dtype
        width = len(self.weights.head.weight.values)
        affine: list[Operand] = [np.ones(width), np.zeros(width)]  # its parser needs both in full
        if layer is not None and layer.bias is not None:
            affine = [self.exact(layer.weight, dtype), self.exact(layer.bias, dtype)]
        normalised = rows.cast(dtype).op("LayerNormalization", *affine, epsilon=NORM_EPSILON)
        return normalised.cast(self.dtype)

    def _biased(self, product: Value, layer: Affine) -> Value:
        return product if layer.bias is None else product + self.narrowed(layer.bias)


class Float16Layers(Float32Layers):
    """Writes the heavy layers in fp16."""

    dtype = np.float16
    scales_rows = True


class CalibrationLayers(Float32Layers):
    """Float32, with the same inputs to each layer as int8 will see."""

    scales_rows = True


class Int8Layers(CalibrationLayers):
    """Writes int8 for CPUs. Its scales are static, so no forecast depends on its batch."""

    levels_type: DTypeLike = np.uint8

    def __init__(
        self, weights: Folded, layers: Mapping[str, QuantizedLayer], for_tensorrt: bool = False
    ) -> None:
        super().__init__(weights, for_tensorrt)
        self._layers = layers
        self._quantized: dict[str, Value] = {}  # query, key and value share one input
        self._one: Value | None = None

    def dense(self, rows: Value, layer: Affine) -> Value:
        """Write a dense layer, in int8 if it was calibrated."""
        if layer.name not in self._layers:
            return super().dense(rows, layer)
        graph, int8 = self.graph, self._layers[layer.name]
        step = graph.constant(int8.input_step, self.dtype, f"{rows.name}/step")
        zero = graph.constant(int8.input_zero, self.levels_type, f"{rows.name}/zero")
        if rows.name not in self._quantized:
            self._quantized[rows.name] = self._quantize(rows, step, zero)
        weight = graph.constant(int8.weight, np.int8, layer.weight.name)
        return self._biased(self._product(self._quantized[rows.name], zero, weight, int8), layer)

    def _quantize(self, rows: Value, step: Value, zero: Value) -> Value:
        return rows.op("QuantizeLinear", step, zero).typed(self.levels_type)

    def _product(self, rows: Value, zero: Value, weight: Value, layer: QuantizedLayer) -> Value:
        sums = rows.op("MatMulInteger", weight, zero).typed(np.int32).cast(np.float32)
        return sums * (self._unfoldable_one() * (layer.input_step * layer.weight_steps))

    def _unfoldable_one(self) -> Value:
        """ONNX Runtime fuses an integer product, its scales and its bias into one kernel, but only
        if constant folding has left the scales alone. So one factor comes from the batch size."""
        if self._one is None:
            batch = self.graph.input(HISTORY).op("Shape", end=1).typed(np.int64)
            self._one = batch.cast(np.float32).op("Min", 1)
        return self._one


class Int8PairLayers(Int8Layers):
    """For TensorRT, which fuses quantise and dequantise pairs. Between products it is fp16."""

    dtype = np.float16
    levels_type = np.int8
    opset = FP16_SCALES_OPSET

    def _quantize(self, rows: Value, step: Value, zero: Value) -> Value:
        levels = super()._quantize(rows, step, zero)
        return levels.op("DequantizeLinear", step, zero).typed(self.dtype)

    def _product(self, rows: Value, zero: Value, weight: Value, layer: QuantizedLayer) -> Value:
        steps = self.graph.constant(layer.weight_steps, self.dtype)
        zeros = np.zeros_like(layer.weight_steps)
        return rows @ weight.op("DequantizeLinear", steps, zeros, axis=1).typed(self.dtype)
