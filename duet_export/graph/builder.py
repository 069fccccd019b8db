"""Writing ONNX nodes as expressions: `distances - nearest * reach` appends a Mul and a Sub."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

from duet_export.formats.metadata import Shapes, Signature

# The first opset with LayerNormalization. Newer numbers would only shut out older runtimes.
OPSET = 17
FP16_SCALES_OPSET = 19  # the first whose quantisation takes them
_IR_VERSIONS = {OPSET: 8, FP16_SCALES_OPSET: 9}


@dataclass(frozen=True)
class Value:
    """A tensor in a graph. A number or array beside it becomes a constant of its type."""

    graph: "Builder"
    name: str
    dtype: DTypeLike

    __array_ufunc__ = None  # so that NumPy leaves `array @ value` to this class

    def op(self, operator: str, *others: "Operand", **attributes: Any) -> "Value":
        """Any operator whose first input and whose result have this value's type."""
        return self.graph.node(operator, [self, *map(self._like, others)], self.dtype, attributes)

    def _like(self, other: "Operand") -> "Value":
        return other if isinstance(other, Value) else self.graph.constant(other, self.dtype)

    def __add__(self, other: "Operand") -> "Value":
        return self.op("Add", other)

    def __sub__(self, other: "Operand") -> "Value":
        return self.op("Sub", other)

    def __mul__(self, other: "Operand") -> "Value":
        return self.op("Mul", other)

    def __truediv__(self, other: "Operand") -> "Value":
        return self.op("Div", other)

    def __matmul__(self, other: "Operand") -> "Value":
        return self.op("MatMul", other)

    def __rmatmul__(self, other: ArrayLike) -> "Value":
        return self._like(other) @ self

    def __lt__(self, other: "Operand") -> "Value":
        return self.op("Less", other).typed(np.bool_)

    def __gt__(self, other: "Operand") -> "Value":
        return self.op("Greater", other).typed(np.bool_)

    def equals(self, other: "Operand") -> "Value":
        return self.op("Equal", other).typed(np.bool_)

    def typed(self, dtype: DTypeLike) -> "Value":
        """The result of an operator that changes the type. Writes no node."""
        return replace(self, dtype=dtype)

    def cast(self, dtype: DTypeLike) -> "Value":
        """Convert to another type, with no node if the type is the same."""
        if np.dtype(dtype) == np.dtype(self.dtype):
            return self
        return self.op("Cast", to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype))).typed(dtype)

    def reshape(self, *shape: int) -> "Value":
        """Give another shape, in which -1 stands for the batch."""
        return self.op("Reshape", self.graph.constant(shape, np.int64))

    def transpose(self, *order: int) -> "Value":
        return self.op("Transpose", perm=order)

    def time_last(self, channels: int, steps: int) -> "Value":
        """`[batch, steps, channels]` as `[batch, channels, steps]`."""
        # Without the idle reshape, ONNX Runtime moves the transpose past later operators, which
        # then work on strips only as long as there are channels.
        return self.transpose(0, 2, 1).reshape(-1, channels, steps)

    def slice(self, axis: int, start: int, stop: int, step: int = 1) -> "Value":
        bounds = (self.graph.constant([n], np.int64) for n in (start, stop, axis, step))
        return self.op("Slice", *bounds)

    def reduce(self, how: str, axis: int = -1, keep: bool = True) -> "Value":
        """Reduce one axis by its Mean, Min, Max, Sum or SumSquare."""
        if self.graph.opset == OPSET and how != "Sum":  # which took its axes as an input sooner
            return self.op(f"Reduce{how}", axes=[axis], keepdims=int(keep))
        return self.op(f"Reduce{how}", self.graph.constant([axis], np.int64), keepdims=int(keep))

    def sqrt(self) -> "Value":
        return self.op("Sqrt")

    def relu(self) -> "Value":
        return self.op("Relu")

    def softmax(self) -> "Value":
        """Take the softmax over the last axis."""
        return self.op("Softmax", axis=-1)


Operand = Value | ArrayLike


class Builder:
    """Collects the nodes and constants of one ONNX graph."""

    def __init__(self, opset: int = OPSET) -> None:
        self.opset = opset
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[str, onnx.TensorProto] = {}
        self._scope = ""

    @contextmanager
    def scope(self, name: str) -> Iterator[None]:
        """Name nodes after their block, for profiles and viewers."""
        outer, self._scope = self._scope, name
        yield
        self._scope = outer

    def input(self, name: str) -> Value:
        return Value(self, name, np.float32)

    def constant(
        self, value: ArrayLike, dtype: DTypeLike = np.float32, name: str | None = None
    ) -> Value:
        """Add a constant, which is named after its scope unless it is given a name."""
        name = name or f"{self._scope}/constant_{len(self._constants)}"
        self._constants[name] = numpy_helper.from_array(np.asarray(value).astype(dtype), name)
        return Value(self, name, dtype)

    def node(
        self, operator: str, inputs: list[Value], dtype: DTypeLike, attributes: Mapping[str, Any]
    ) -> Value:
        name = f"{self._scope}/{operator}_{len(self._nodes)}"
        taken = [value.name for value in inputs]
        self._nodes.append(helper.make_node(operator, taken, [name], name, **attributes))
        return Value(self, name, dtype)

    def named(self, value: Value, name: str) -> Value:
        """Give a node's result a name that others can ask for."""
        for node in self._nodes:
            for names in (node.input, node.output):
                names[:] = [name if one == value.name else one for one in names]
        return replace(value, name=name)

    def model(self, signature: Signature, outputs: Mapping[str, Value]) -> onnx.ModelProto:
        """Finish the graph, with these values as the signature's outputs."""
        for name in signature.outputs:
            self.named(outputs[name], name)
        inputs, results = _declared(signature.inputs), _declared(signature.outputs)
        nodes, needed = [], set(signature.outputs)
        for node in reversed(self._nodes):  # which leaves out whatever no output reads
            if needed.intersection(node.output):
                nodes.append(node)
                needed.update(node.input)
        constants = [one for name, one in self._constants.items() if name in needed]
        return helper.make_model(
            helper.make_graph(nodes[::-1], "duet", inputs, results, constants),
            opset_imports=[helper.make_opsetid("", self.opset)],
            ir_version=_IR_VERSIONS[self.opset],
            producer_name="duet-export",
        )


def _declared(shapes: Shapes) -> list[onnx.ValueInfoProto]:
    return [
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *shape])
        for name, shape in shapes.items()
    ]
