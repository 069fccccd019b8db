"""How the heavy layers are written at each precision: fp32, fp16, and int8 for a CPU or a GPU."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import DTypeLike

from duet_core.data.arrays import HISTORY
from duet_core.errors import ConfigError
from duet_core.model.constants import NORM_EPSILON
from duet_export.graph.builder import FP16_SCALES_OPSET, OPSET, Builder, Value
from duet_export.graph.quantization import QuantizedLayer
from duet_export.graph.weights import Weights


class Float32Layers:
    """Writes the layers that may lose precision. The values between them have the type `dtype`."""

    dtype: DTypeLike = np.float32
    float_type: DTypeLike = np.float32  # Everything else in the graph has this type.
    scales_rows = False  # If so, each row of the experts' input must be scaled to [-1, 1].
    opset = OPSET

    def __init__(self, weights: Weights, for_tensorrt: bool = False) -> None:
        self.graph = Builder(self.opset, self.float_type)
        self.weights = weights
        self.for_tensorrt = for_tensorrt
        self.inputs: dict[str, Value] = {}  # It has the input of each dense layer, by its name.

    def weight(self, name: str, dtype: DTypeLike | None = None) -> Value:
        """Write a weight as a constant of its own name, by which `read_weights` finds it again."""
        dtype = dtype or self.float_type
        if dtype is np.float16 and np.abs(self.weights[name]).max() > np.finfo(np.float16).max:
            raise ConfigError(f"the weight {name!r} exceeds the range of fp16; export in fp32")
        return self.graph.constant(self.weights[name], dtype, name)

    def dense(self, rows: Value, layer: str) -> Value:
        """Write a dense layer on `[rows, inputs]`, with its bias if it has one."""
        self.inputs[layer] = rows
        return self._biased(rows @ self.weight(f"{layer}.weight", self.dtype), layer)

    def norm(self, rows: Value, layer: str | None) -> Value:
        """Write a LayerNorm, which has no gain or shift if there is no `layer`."""
        # TensorRT ignores `stash_type`, and normalises in the type that it is given.
        dtype = np.float32 if self.for_tensorrt else self.dtype
        if layer is None:
            # TensorRT's parser needs both in full, even where they change nothing.
            width = len(self.weights["head.weight"])
            gain = self.graph.constant(np.ones(width), dtype)
            shift = self.graph.constant(np.zeros(width), dtype)
        else:
            gain = self.weight(f"{layer}.weight", dtype)
            shift = self.weight(f"{layer}.bias", dtype)
        normalised = rows.cast(dtype).op("LayerNormalization", gain, shift, epsilon=NORM_EPSILON)
        return normalised.cast(self.dtype)

    def _biased(self, product: Value, layer: str) -> Value:
        bias = f"{layer}.bias"
        return product + self.weight(bias, self.dtype) if bias in self.weights else product


class Float64Layers(Float32Layers):
    """Writes the whole graph in float64, for windows on which float32 cannot hold the tolerance."""

    dtype = np.float64
    float_type = np.float64


class Float16Layers(Float32Layers):
    """Writes the heavy layers in fp16."""

    dtype = np.float16
    scales_rows = True


class CalibrationLayers(Float32Layers):
    """Writes float32, with the same inputs to each layer as int8 will see."""

    scales_rows = True


class Int8Layers(CalibrationLayers):
    """Writes int8 for CPUs. Its scales are static, so no forecast depends on its batch."""

    input_type: DTypeLike = np.uint8

    def __init__(
        self, weights: Weights, layers: Mapping[str, QuantizedLayer], for_tensorrt: bool = False
    ) -> None:
        super().__init__(weights, for_tensorrt)
        self._layers = layers
        self._quantized_inputs: dict[str, Value] = {}  # Query, key and value share one.
        self._one: Value | None = None

    def dense(self, rows: Value, layer: str) -> Value:
        """Write a dense layer, in int8 if it was calibrated."""
        if layer not in self._layers:
            return super().dense(rows, layer)
        if layer.startswith("seasonal."):
            # The far quantiles magnify any error here, and these layers are too small to gain speed
            # from eight bits. So their weights are fp16.
            weight = self.weight(f"{layer}.weight", np.float16).cast(self.dtype)
            return self._biased(rows @ weight, layer)
        quantized = self._layers[layer]
        step = self.graph.constant(quantized.input_step, self.dtype, f"{rows.name}/step")
        zero = self.graph.constant(quantized.input_zero, self.input_type, f"{rows.name}/zero")
        if rows.name not in self._quantized_inputs:
            self._quantized_inputs[rows.name] = self._quantize(rows, step, zero)
        weight = self.graph.constant(quantized.weight, np.int8, f"{layer}.weight")
        product = self._product(self._quantized_inputs[rows.name], zero, weight, quantized)
        return self._biased(product, layer)

    def _quantize(self, rows: Value, step: Value, zero: Value) -> Value:
        return rows.op("QuantizeLinear", step, zero).typed(self.input_type)

    def _product(self, rows: Value, zero: Value, weight: Value, layer: QuantizedLayer) -> Value:
        sums = rows.op("MatMulInteger", weight, zero).typed(np.int32).cast(np.float32)
        return sums * (self._unfoldable_one() * (layer.input_step * layer.weight_steps))

    def _unfoldable_one(self) -> Value:
        """Return the number 1, computed from the batch size so that it is no constant.

        ONNX Runtime fuses an integer product, its scales and its bias into one kernel, but only if
        constant folding has left the scales alone.
        """
        if self._one is None:
            batch = self.graph.input(HISTORY).op("Shape", end=1).typed(np.int64)
            self._one = batch.cast(np.float32).minimum(1)
        return self._one


class Int8PairLayers(Int8Layers):
    """Writes int8 for TensorRT, which fuses quantise and dequantise pairs. The rest is fp16."""

    dtype = np.float16
    input_type = np.int8
    opset = FP16_SCALES_OPSET

    def _quantize(self, rows: Value, step: Value, zero: Value) -> Value:
        integers = super()._quantize(rows, step, zero)
        return integers.op("DequantizeLinear", step, zero).typed(self.dtype)

    def _product(self, rows: Value, zero: Value, weight: Value, layer: QuantizedLayer) -> Value:
        steps = self.graph.constant(layer.weight_steps, self.dtype)
        zeros = np.zeros_like(layer.weight_steps)
        return rows @ weight.op("DequantizeLinear", steps, zeros, axis=1).typed(self.dtype)
