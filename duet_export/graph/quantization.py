"""Choosing int8 scales and weights from calibration activations."""

from dataclasses import dataclass

import numpy as np

from duet_core.data.arrays import Float32, Floats, Integers

# CPUs without VNNI add two uint8 x int8 products in 16 bits: 2 * 255 * 64 still fits.
_CPU_WEIGHT_LEVELS = 64
_GPU_WEIGHT_LEVELS = 127
_BLOCK = 64


@dataclass(frozen=True)
class QuantizedLayer:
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
        """Take in a batch of the layer's input."""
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
