"""How the heavy layers are written at each precision, and how int8 weights are chosen."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from duet_core.data.arrays import HISTORY, Float32, Floats, Integers
from duet_core.model.constants import NORM_EPSILON
from duet_export.graph.builder import FP16_SCALES_OPSET, OPSET, Builder, Operand, Value
from duet_export.graph.weights import Weights

# CPUs without VNNI add two uint8 x int8 products in 16 bits: 2 * 255 * 64 still fits.
_CPU_WEIGHT_LEVELS = 64
_GPU_WEIGHT_LEVELS = 127
_BLOCK = 64


class QuantizedLayer(NamedTuple):
    """A dense layer's int8 weights, and the scales of its input and its outputs."""

    input_step: float
    input_zero: int
    weight: Integers
    weight_steps: Floats  # one per output


class InputStatistics:
    """The range and second moments of what one layer reads."""

    def __init__(self) -> None:
        self.low = self.high = 0.0
        self.moments: Floats = np.zeros(())

    def add(self, rows: Float32) -> None:
        self.low, self.high = min(self.low, float(rows.min())), max(self.high, float(rows.max()))
        self.moments = self.moments + (rows.T @ rows).astype(np.float64)


def quantize(weight: Floats, inputs: InputStatistics, for_tensorrt: bool) -> QuantizedLayer:
    """Choose a layer's scales, and round its weights."""
    largest = np.abs(weight).max(0)
    if for_tensorrt:  # which takes no zero point
        limit, zero = _GPU_WEIGHT_LEVELS, 0
        step = float(_as_fp16(np.array(max(-inputs.low, inputs.high) / 127)))
        weight_steps = _as_fp16(largest / limit)
    else:
        step = max(inputs.high - inputs.low, 1e-6) / 255
        limit, zero = _CPU_WEIGHT_LEVELS, round(-inputs.low / step)
        weight_steps = np.maximum(largest, 1e-12) / limit
    levels = _round_with_feedback(weight / weight_steps, inputs.moments, limit)
    return QuantizedLayer(step, zero, levels, weight_steps)


def _as_fp16(steps: Floats) -> Floats:
    """As the graph will hold them, and never subnormal, which a GPU may flush to zero."""
    return np.maximum(steps, np.finfo(np.float16).tiny).astype(np.float16).astype(np.float32)


def _round_with_feedback(exact: Floats, moments: Floats, limit: int) -> Integers:
    """Round one input's weights at a time, moving the error onto correlated later inputs.

    This is the GPTQ update (Frantar et al., 2022). Neighbouring time steps are strongly
    correlated, so most of the error cancels.
    """
    damping = 0.01 * np.diag(moments).mean() + 1e-12
    spread = np.linalg.cholesky(np.linalg.inv(moments + damping * np.eye(len(moments))))
    spread = spread / np.diag(spread)
    levels = exact.astype(np.float64)
    for start in range(0, len(levels), _BLOCK):
        stop = min(start + _BLOCK, len(levels))
        errors = np.empty_like(levels[start:stop])
        for row in range(start, stop):
            wanted = levels[row] - spread[row, start:row] @ errors[: row - start]
            levels[row] = wanted.round().clip(-limit, limit)
            errors[row - start] = wanted - levels[row]
        levels[stop:] -= spread[stop:, start:stop] @ errors
    return levels.astype(np.int8)


class Float32Layers:
    """Writes the layers that may lose precision. Values between them have type `dtype`."""

    dtype: DTypeLike = np.float32
    scales_rows = False  # whether the experts' input must be scaled to [-1, 1] row by row
    opset = OPSET

    def __init__(self, weights: Weights, for_tensorrt: bool = False) -> None:
        self.graph, self.weights, self.for_tensorrt = Builder(self.opset), weights, for_tensorrt
        self.inputs: dict[str, Value] = {}  # what feeds each dense layer

    def exact(self, name: str, dtype: DTypeLike = np.float32) -> Value:
        """Write a weight that is never narrowed."""
        return self.graph.constant(self.weights[name], dtype, name)

    def dense(self, rows: Value, layer: str) -> Value:
        self.inputs[layer] = rows
        return self._biased(rows @ self.exact(f"{layer}.weight", self.dtype), layer)

    def norm(self, rows: Value, layer: str | None) -> Value:
        """Write a LayerNorm, which has no gain or shift if there is no `layer`."""
        # TensorRT ignores `stash_type`, and normalises in the type that it is given.
        dtype = np.float32 if self.for_tensorrt else self.dtype
        width = len(self.weights["head.weight"])
        affine: list[Operand] = [np.ones(width), np.zeros(width)]  # its parser needs both in full
        if layer is not None:
            affine = [self.exact(f"{layer}.{part}", dtype) for part in ("weight", "bias")]
        normalised = rows.cast(dtype).op("LayerNormalization", *affine, epsilon=NORM_EPSILON)
        return normalised.cast(self.dtype)

    def _biased(self, product: Value, layer: str) -> Value:
        bias = f"{layer}.bias"
        return product + self.exact(bias, self.dtype) if bias in self.weights else product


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
        self, weights: Weights, layers: Mapping[str, QuantizedLayer], for_tensorrt: bool = False
    ) -> None:
        super().__init__(weights, for_tensorrt)
        self._layers = layers
        self._quantized: dict[str, Value] = {}  # query, key and value share one input
        self._one: Value | None = None

    def dense(self, rows: Value, layer: str) -> Value:
        """Write a dense layer, in int8 if it was calibrated."""
        if layer not in self._layers:
            return super().dense(rows, layer)
        graph, int8 = self.graph, self._layers[layer]
        step = graph.constant(int8.input_step, self.dtype, f"{rows.name}/step")
        zero = graph.constant(int8.input_zero, self.levels_type, f"{rows.name}/zero")
        if rows.name not in self._quantized:
            self._quantized[rows.name] = self._quantize(rows, step, zero)
        weight = graph.constant(int8.weight, np.int8, f"{layer}.weight")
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
