"""A thin way to write ONNX nodes as expressions."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

# The first opset with LayerNormalization. Newer numbers would only shut out older runtimes.
OPSET = 17
IR_VERSION = 8


class Builder:
    """Values are tensor names. `graph.Add(a, b)` appends a node and returns its output."""

    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[str, onnx.TensorProto] = {}
        self._scope = ""

    @contextmanager
    def scope(self, name: str) -> Iterator[None]:
        """Name nodes after their block, for profiles and viewers."""
        outer, self._scope = self._scope, name
        yield
        self._scope = outer

    def __getattr__(self, operator: str) -> Any:
        def node(*inputs: str, output: str | None = None, **attributes: Any) -> str:
            name = f"{self._scope}/{operator}_{len(self._nodes)}"
            self._nodes.append(
                helper.make_node(operator, inputs, [output or name], name, **attributes)
            )
            return output or name

        return node

    def constant(
        self, value: ArrayLike, dtype: DTypeLike = np.float32, name: str | None = None
    ) -> str:
        name = name or f"{self._scope}/constant_{len(self._constants)}"
        self._constants[name] = numpy_helper.from_array(np.asarray(value).astype(dtype), name)
        return name

    def integers(self, *values: int) -> str:
        return self.constant(values, np.int64)

    def reshape(self, value: str, *shape: int) -> str:
        return str(self.Reshape(value, self.integers(*shape)))

    def slice(self, value: str, axis: int, start: int, stop: int, step: int = 1) -> str:
        return str(self.Slice(value, *(self.integers(n) for n in (start, stop, axis, step))))

    def cast(self, value: str, dtype: DTypeLike, output: str | None = None) -> str:
        to = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return str(self.Cast(value, to=to, output=output))

    def model(
        self, inputs: Mapping[str, list[int | str]], outputs: Mapping[str, list[int | str]]
    ) -> onnx.ModelProto:
        """The finished model, with float32 inputs and outputs of these shapes."""
        taken, given = (
            [helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, s) for n, s in side.items()]
            for side in (inputs, outputs)
        )
        graph = helper.make_graph(self._nodes, "duet", taken, given, list(self._constants.values()))
        return helper.make_model(
            graph,
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
            producer_name="duet-export",
        )
