"""Rules that write a common step of a traced graph in a form that runtimes compute sooner.

Each is exact algebra, and changes only the rounding.
"""

from typing import Any

import numpy as np
import onnx_ir
from onnxscript.rewriter import RewriteRule

# ONNX Runtime's pooling takes about as long for one addition as its products for 60 multiply-adds.
# Up to half of that ratio, the product is the faster even for one window.
_MOST_ROWS_PER_POOLED_ROW = 30

# A larger matrix would not stay in a core's cache.
_MOST_POOLING_WEIGHTS = 2**20


def _constant(op: Any, array: np.ndarray[Any, Any]) -> Any:
    return op.Constant(value=onnx_ir.tensor(array))


def _moving_average(op: Any, series: Any) -> Any:
    return op.AveragePool(series, _outputs=["average"])


def _averaging_matrix(series: Any, average: Any) -> np.ndarray[Any, Any] | None:
    """Return the matrix of a plain pooling along one axis, if a product with it is faster."""
    attributes = average.producer().attributes
    if series.shape is None or len(series.shape) != 3 or series.dtype != onnx_ir.DataType.FLOAT:
        return None
    is_plain = (
        not any(attributes.get_ints("pads", ()))
        and not attributes.get_int("ceil_mode", 0)
        and attributes.get_string("auto_pad", "NOTSET") == "NOTSET"
        and list(attributes.get_ints("dilations", [1])) == [1]
    )
    rows = series.shape[-1]
    (width,) = attributes.get_ints("kernel_shape")
    (stride,) = attributes.get_ints("strides", [1])
    if not is_plain or not isinstance(rows, int) or rows > _MOST_ROWS_PER_POOLED_ROW * width:
        return None
    starts = np.arange(0, rows - width + 1, stride)
    if rows * len(starts) > _MOST_POOLING_WEIGHTS:
        return None
    offsets = np.arange(rows)[:, None] - starts
    return np.where((offsets >= 0) & (offsets < width), 1 / width, 0).astype(np.float32)


def _is_worth_a_product(_context: Any, series: Any, average: Any) -> bool:
    return _averaging_matrix(series, average) is not None


def _average_by_product(op: Any, series: Any, average: Any) -> Any:
    matrix = _averaging_matrix(series, average)
    assert matrix is not None
    return op.MatMul(series, _constant(op, matrix))


def _swap_by_reshapes(op: Any, keys: Any, end: Any, start: Any) -> Any:
    """The exporter's attention swaps the keys' last two axes so, as it does not know their rank."""
    shape = op.Shape(keys)
    last = op.Slice(shape, [-1], end)
    second_last = op.Slice(shape, [-2], [-1])
    leading = op.Slice(shape, start, [-2])
    stacked = op.Reshape(keys, op.Concat([-1], second_last, last, axis=0))
    swapped = op.Transpose(stacked, perm=[0, 2, 1])
    return op.Reshape(swapped, op.Concat(leading, last, second_last, axis=0))


def _takes_whole_shape(_context: Any, keys: Any, end: Any, start: Any) -> bool:
    """Tell whether the slices reach both ends of the shape, so that the swap drops no axis."""
    first = onnx_ir.convenience.get_const_tensor(start)
    last = onnx_ir.convenience.get_const_tensor(end)
    if keys.shape is None or first is None or last is None:
        return False
    rank = len(keys.shape)
    return bool(first.numpy().item() <= -rank and last.numpy().item() >= rank)


def _swap_by_transpose(op: Any, keys: Any, **_: Any) -> Any:
    *leading, rows, columns = range(len(keys.shape))
    return op.Transpose(keys, perm=[*leading, columns, rows])


def _linear_layer(op: Any, inputs: Any, weight: Any, bias: Any) -> Any:
    return op.Add(op.MatMul(inputs, weight), bias)


def _has_leading_axes(_context: Any, inputs: Any, weight: Any, bias: Any) -> bool:
    """Tell whether this is a linear layer on over two axes, of which one at most may vary."""
    if any(value.shape is None for value in (inputs, weight, bias)):
        return False
    if inputs.dtype != onnx_ir.DataType.FLOAT or len(inputs.shape) < 3:
        return False
    is_linear = len(weight.shape) == 2 and weight.shape.is_static()
    varying = [size for size in inputs.shape if not isinstance(size, int)]
    return is_linear and list(bias.shape) == [weight.shape[1]] and len(varying) <= 1


def _linear_as_one_product(op: Any, inputs: Any, weight: Any, bias: Any) -> Any:
    """A separate Add works on one short row at a time, and often takes longer than the product."""
    width, outputs = weight.shape
    leading = [size if isinstance(size, int) else -1 for size in inputs.shape[:-1]]
    rows = op.Reshape(inputs, _constant(op, np.array([-1, width], np.int64)))
    result = op.Gemm(rows, weight, bias)
    return op.Reshape(result, _constant(op, np.array([*leading, outputs], np.int64)))


FASTER_FORMS = (
    RewriteRule(_moving_average, _average_by_product, _is_worth_a_product),
    RewriteRule(_swap_by_reshapes, _swap_by_transpose, _takes_whole_shape),
    RewriteRule(_linear_layer, _linear_as_one_product, _has_leading_axes),
)
