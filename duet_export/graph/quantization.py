"""Choosing the int8 weights and the scales of a dense layer, from what that layer reads."""

from typing import NamedTuple

import numpy as np

from duet_core.data.arrays import Float32, Floats, Integers

_INT8_MAX = 127
_UINT8_MAX = 255

# CPUs without VNNI add two uint8 x int8 products in 16 bits, where 2 * 255 * 64 still fits.
_CPU_WEIGHT_MAX = 64

# These keep a scale above zero where a layer's inputs, or a column's weights, are all zero.
_LEAST_INPUT_RANGE = 1e-6
_LEAST_WEIGHT = 1e-12

# As in the GPTQ paper, this part of the moments' mean diagonal is added to make them invertible.
_DAMPING = 0.01
_LEAST_DAMPING = 1e-12

# The errors of so many inputs reach the later ones in one product, which is faster than one each.
_INPUTS_PER_BLOCK = 64


class QuantizedLayer(NamedTuple):
    """A dense layer's int8 weights, and the scales of its input and its outputs."""

    input_step: float
    input_zero: int
    weight: Integers  # [inputs, outputs]
    weight_steps: Floats  # [outputs]


class InputStatistics:
    """The range and the second moments of what one layer reads."""

    def __init__(self) -> None:
        self.low = 0.0
        self.high = 0.0
        self.moments: Floats = np.zeros(())

    def add(self, rows: Float32) -> None:
        """Count in a batch of the layer's inputs, `[rows, inputs]`."""
        rows = rows[np.isfinite(rows).all(axis=1)]  # A window may be NaN for its known values.
        self.low = min(self.low, float(rows.min(initial=0)))
        self.high = max(self.high, float(rows.max(initial=0)))
        self.moments = self.moments + (rows.T @ rows).astype(np.float64)


def quantize(weight: Floats, inputs: InputStatistics, for_tensorrt: bool) -> QuantizedLayer:
    """Choose the scales of a layer, and round its `[inputs, outputs]` weights."""
    largest_weights = np.abs(weight).max(axis=0)
    if for_tensorrt:  # It takes no zero point, so the input's range is symmetric.
        weight_max = _INT8_MAX
        largest_input = max(-inputs.low, inputs.high)
        input_step = float(_as_fp16(np.array(largest_input / _INT8_MAX)))
        input_zero = 0
        weight_steps = _as_fp16(largest_weights / weight_max)
    else:
        weight_max = _CPU_WEIGHT_MAX
        input_step = max(inputs.high - inputs.low, _LEAST_INPUT_RANGE) / _UINT8_MAX
        input_zero = round(-inputs.low / input_step)
        weight_steps = np.maximum(largest_weights, _LEAST_WEIGHT) / weight_max
    rounded = _round_with_feedback(weight / weight_steps, inputs.moments, weight_max)
    return QuantizedLayer(input_step, input_zero, rounded, weight_steps)


def _as_fp16(steps: Floats) -> Floats:
    """Round scales as the graph will hold them. None is subnormal, which a GPU may make zero."""
    return np.maximum(steps, np.finfo(np.float16).tiny).astype(np.float16).astype(np.float32)


def _round_with_feedback(exact: Floats, moments: Floats, weight_max: int) -> Integers:
    """Round one input's weights at a time, and move the error onto correlated later inputs.

    This is the GPTQ update (Frantar et al., 2022). Neighbouring time steps are strongly
    correlated, so most of the error cancels.
    """
    damping = _DAMPING * np.diag(moments).mean() + _LEAST_DAMPING
    factor = np.linalg.cholesky(np.linalg.inv(moments + damping * np.eye(len(moments))))
    # Entry [i, j] is how much of input j's rounding error the later input i takes up.
    feedback = factor / np.diag(factor)
    weights = exact.astype(np.float64)
    for start in range(0, len(weights), _INPUTS_PER_BLOCK):
        stop = min(start + _INPUTS_PER_BLOCK, len(weights))
        errors = np.empty_like(weights[start:stop])
        for row in range(start, stop):
            wanted = weights[row] - feedback[row, start:row] @ errors[: row - start]
            weights[row] = wanted.round().clip(-weight_max, weight_max)
            errors[row - start] = wanted - weights[row]
        weights[stop:] -= feedback[stop:, start:stop] @ errors
    return weights.astype(np.int8)
