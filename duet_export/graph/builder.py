"""Writing ONNX nodes as expressions: `distances - nearest * reach` appends a Mul and a Sub."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

from duet_export.formats.signature import Shapes, Signature

# This is the first opset with LayerNormalization. A newer one would only shut out older runtimes.
OPSET = 17

# This is the first opset whose quantisation takes fp16 scales, which TensorRT's int8 needs.
FP16_SCALES_OPSET = 19

# Each opset is written in the oldest version of the file format that has it.
_IR_VERSIONS = {OPSET: 8, FP16_SCALES_OPSET: 9}

# OpenVINO's provider takes a HardSigmoid's offset of 0 for an absent one, whose default is 0.5.
_ALMOST_NO_OFFSET = -1e-30

Reduction = Literal["Mean", "Min", "Max", "Sum", "SumSquare"]


@dataclass(frozen=True)
class Value:
    """A tensor in a graph. A number or an array beside it becomes a constant of its type."""

    graph: "Builder"
    name: str
    dtype: DTypeLike

    __array_ufunc__ = None  # This makes NumPy leave `array @ value` to this class.

    def op(self, operator: str, *others: "Operand", **attributes: Any) -> "Value":
        """Apply any operator whose first input and whose result have this value's type."""
        inputs = [self, *map(self.like, others)]
        return self.graph.node(operator, inputs, self.dtype, attributes)

    def like(self, other: "Operand") -> "Value":
        """Turn a number or an array into a constant of this value's type."""
        return other if isinstance(other, Value) else self.graph.constant(other, self.dtype)

    def __add__(self, other: "Operand") -> "Value":
        return self.op("Add", other)

    def __sub__(self, other: "Operand") -> "Value":
        return self.op("Sub", other)

    def __rsub__(self, other: ArrayLike) -> "Value":
        return self.like(other) - self

    def __mul__(self, other: "Operand") -> "Value":
        return self.op("Mul", other)

    def __truediv__(self, other: "Operand") -> "Value":
        return self.op("Div", other)

    def __rtruediv__(self, other: ArrayLike) -> "Value":
        return self.like(other) / self

    def __matmul__(self, other: "Operand") -> "Value":
        return self.op("MatMul", other)

    def __rmatmul__(self, other: ArrayLike) -> "Value":
        return self.like(other) @ self

    def __lt__(self, other: "Operand") -> "Value":
        return self.op("Less", other).typed(np.bool_)

    def __gt__(self, other: "Operand") -> "Value":
        return self.op("Greater", other).typed(np.bool_)

    def equals(self, other: "Operand") -> "Value":
        return self.op("Equal", other).typed(np.bool_)

    def where(self, if_true: "Value", if_false: "Operand") -> "Value":
        """Choose between two tensors by this one, which is boolean."""
        inputs = [self, if_true, if_true.like(if_false)]
        return self.graph.node("Where", inputs, if_true.dtype, {})

    def affine(self, matrix: "Operand", offset: "Operand") -> "Value":
        """Return `self @ matrix + offset` as one node. This value must have two axes."""
        return self.op("Gemm", matrix, offset)

    def typed(self, dtype: DTypeLike) -> "Value":
        """Declare the type of a result, where it is not the input's. This adds no node."""
        return replace(self, dtype=dtype)

    def cast(self, dtype: DTypeLike) -> "Value":
        """Convert to another type, with no node if the type is the same."""
        if np.dtype(dtype) == np.dtype(self.dtype):
            return self
        return self.op("Cast", to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype))).typed(dtype)

    def as_float(self) -> "Value":
        """Convert a mask or a narrow layer's result to the type in which the graph computes."""
        return self.cast(self.graph.float_type)

    @property
    def is_float64(self) -> bool:
        """Whether it is float64, for which ONNX Runtime lacks a few operators."""
        return np.dtype(self.dtype) == np.float64

    def in_float32(self, operator: str, *others: "Operand", **attributes: Any) -> "Value":
        """Apply an operator that has no float64 kernel, and whose rounding does no harm."""
        narrow = self.cast(np.float32) if self.is_float64 else self
        return narrow.op(operator, *others, **attributes).cast(self.dtype)

    def reshape(self, *shape: int) -> "Value":
        """Give another shape, in which -1 stands for the axis that grows with the batch."""
        return self.graph.reshape(self, shape)

    def transpose(self, *order: int) -> "Value":
        return self.op("Transpose", perm=order)

    def time_last(self, channels: int, steps: int) -> "Value":
        """Turn `[batch, steps, channels]` into `[batch, channels, steps]`."""
        turned = self if channels == 1 else self.transpose(0, 2, 1)
        # Without a reshape, ONNX Runtime moves the transpose past later operators, which then work
        # on strips only as long as there are channels.
        return turned.reshape(-1, channels, steps)

    def slice(self, axis: int, start: int, stop: int, step: int = 1) -> "Value":
        bounds = [self.graph.integers([number]) for number in (start, stop, axis, step)]
        return self.op("Slice", *bounds)

    def split(self, axis: int, lengths: Sequence[int]) -> list["Value"]:
        """Cut an axis into parts of these lengths, with one node."""
        inputs = [self, self.graph.integers(lengths)]
        return self.graph.node_with_results("Split", inputs, len(lengths), {"axis": axis})

    def gather(self, axis: int, places: ArrayLike) -> "Value":
        return self.op("Gather", self.graph.constant(places, np.int32), axis=axis)

    def pad(self, axis: int, rank: int, before: int, after: int, fill: float = 0) -> "Value":
        """Lengthen one of `rank` axes at both ends."""
        widths = [0] * (2 * rank)
        widths[axis] = before
        widths[rank + axis] = after
        return self.op("Pad", self.graph.integers(widths), fill)

    def reduce(self, how: Reduction, axis: int | Sequence[int] = -1, keep: bool = True) -> "Value":
        """Reduce one axis or several, and `keep` each with a length of one."""
        axes = [axis] if isinstance(axis, int) else list(axis)
        # In opset 17 only ReduceSum takes its axes as an input. Later they all do.
        if self.graph.opset == OPSET and how != "Sum":
            return self.op(f"Reduce{how}", axes=axes, keepdims=int(keep))
        return self.op(f"Reduce{how}", self.graph.integers(axes), keepdims=int(keep))

    def running_sum(self, axis: int, reverse: bool = False) -> "Value":
        return self.op("CumSum", self.graph.constant(axis, np.int64), reverse=int(reverse))

    def largest(self, count: int) -> "Value":
        """Return the `count` largest values along the last axis, in falling order."""
        inputs = [self, self.graph.integers([count])]
        values, _places = self.graph.node_with_results("TopK", inputs, 2, {})
        return values

    def clip(self, low: float, high: float) -> "Value":
        return self.op("Clip", low, high)

    def at_least(self, low: float) -> "Value":
        return self.op("Clip", low)

    def ramp(self, slope: float, offset: float = 0) -> "Value":
        """Return `slope * self + offset`, clipped between 0 and 1, with one node."""
        if self.is_float64:
            return (self * slope + offset).clip(0, 1)
        return self.op("HardSigmoid", alpha=float(slope), beta=float(offset) or _ALMOST_NO_OFFSET)

    def softsign(self) -> "Value":
        return self / (self.abs() + 1) if self.is_float64 else self.op("Softsign")

    def sign(self) -> "Value":
        return self.op("Sign")

    def __neg__(self) -> "Value":
        return self.op("Neg")

    def abs(self) -> "Value":
        return self.op("Abs")

    def sqrt(self) -> "Value":
        return self.op("Sqrt")

    def exp(self) -> "Value":
        return self.op("Exp")

    def log(self) -> "Value":
        return self.op("Log")

    def tanh(self) -> "Value":
        return self.op("Tanh")

    def relu(self) -> "Value":
        return self.op("Relu")

    def minimum(self, other: "Operand") -> "Value":
        return self.op("Min", other)

    def maximum(self, other: "Operand") -> "Value":
        return self.op("Max", other)

    def softmax(self) -> "Value":
        """Take the softmax over the last axis."""
        return self.op("Softmax", axis=-1)


Operand = Value | ArrayLike


def concat(parts: Sequence[Value], axis: int) -> Value:
    """Join tensors along an axis."""
    first, *others = parts
    return first.op("Concat", *others, axis=axis) if others else first


def total(terms: Sequence[Value]) -> Value:
    """Add up tensors. ONNX Runtime's Sum and Max are slower with many inputs than in pairs."""
    return functools.reduce(Value.__add__, terms)


def greatest(terms: Sequence[Value]) -> Value:
    """Take the maximum of tensors, cell by cell."""
    return functools.reduce(Value.maximum, terms)


class Builder:
    """Collects the nodes and the constants of one ONNX graph."""

    def __init__(self, opset: int = OPSET, float_type: DTypeLike = np.float32) -> None:
        """The graph computes in `float_type` by default. Its inputs and outputs are float32."""
        self.opset = opset
        self.float_type = float_type
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[str, onnx.TensorProto] = {}
        self._before_reshape: dict[str, Value] = {}  # It is keyed by the name of the result.
        self._new_names: dict[str, str] = {}
        self._scope = ""

    @contextmanager
    def scope(self, name: str) -> Iterator[None]:
        """Name nodes after their block, for profiles and viewers."""
        outer = self._scope
        self._scope = name
        yield
        self._scope = outer

    def input(self, name: str) -> Value:
        return Value(self, name, np.float32).cast(self.float_type)

    def constant(
        self, value: ArrayLike, dtype: DTypeLike | None = None, name: str | None = None
    ) -> Value:
        """Add a constant, which is named after its scope unless it is given a name."""
        dtype = dtype or self.float_type
        name = name or f"{self._scope}/constant_{len(self._constants)}"
        if name not in self._constants:
            self._constants[name] = numpy_helper.from_array(np.asarray(value).astype(dtype), name)
        return Value(self, name, dtype)

    def integers(self, numbers: Sequence[int]) -> Value:
        """Add a shape or a list of axes. Nodes share equal ones, so that the file loads sooner."""
        return self.constant(numbers, np.int64, "integers/" + ",".join(map(str, numbers)))

    def node(
        self, operator: str, inputs: list[Value], dtype: DTypeLike, attributes: Mapping[str, Any]
    ) -> Value:
        """Add a node with one result."""
        name = self._next_name(operator)
        input_names = [value.name for value in inputs]
        self._nodes.append(helper.make_node(operator, input_names, [name], name, **attributes))
        return Value(self, name, dtype)

    def node_with_results(
        self, operator: str, inputs: list[Value], count: int, attributes: Mapping[str, Any]
    ) -> list[Value]:
        """Add a node with `count` results, which have the type of its first input."""
        name = self._next_name(operator)
        input_names = [value.name for value in inputs]
        results = [f"{name}:{index}" for index in range(count)]
        self._nodes.append(helper.make_node(operator, input_names, results, name, **attributes))
        return [Value(self, result, inputs[0].dtype) for result in results]

    def _next_name(self, operator: str) -> str:
        return f"{self._scope}/{operator}_{len(self._nodes)}"

    def reshape(self, value: Value, shape: Sequence[int]) -> Value:
        """Add a Reshape. Of several in a row only the last is kept, as each node costs time."""
        source = self._before_reshape.get(value.name, value)
        result = source.op("Reshape", self.integers(shape))
        self._before_reshape[result.name] = source
        return result

    def named(self, value: Value, name: str) -> Value:
        """Give a node's result a name in the finished graph, by which others can ask for it."""
        if value.name in self._new_names:
            value = value.op("Identity")  # A tensor has only one name.
        self._new_names[value.name] = name
        self._before_reshape.pop(value.name, None)  # Later nodes must not bypass it.
        return value

    def model(self, signature: Signature, outputs: Mapping[str, Value]) -> onnx.ModelProto:
        """Finish the graph, with these values as the signature's outputs."""
        for name in signature.outputs:
            self.named(outputs[name].cast(np.float32), name)
        for node in self._nodes:
            self._rename(node.input)
            self._rename(node.output)

        # Going back from the outputs leaves out whatever none of them reads.
        needed = set(signature.outputs)
        nodes = []
        for node in reversed(self._nodes):
            if needed.intersection(node.output):
                nodes.append(node)
                needed.update(node.input)
        graph = helper.make_graph(
            nodes=nodes[::-1],
            name="duet",
            inputs=_declared(signature.inputs),
            outputs=_declared(signature.outputs),
            initializer=[tensor for name, tensor in self._constants.items() if name in needed],
        )
        return helper.make_model(
            graph,
            opset_imports=[helper.make_opsetid("", self.opset)],
            ir_version=_IR_VERSIONS[self.opset],
            producer_name="duet-export",
        )

    def _rename(self, names: Any) -> None:
        for index, name in enumerate(names):
            if name in self._new_names:
                names[index] = self._new_names[name]


def _declared(shapes: Shapes) -> list[onnx.ValueInfoProto]:
    return [
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *shape])
        for name, shape in shapes.items()
    ]
