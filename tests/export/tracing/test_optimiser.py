"""The optimiser keeps what a graph computes."""

import numpy as np
import onnx
import onnx_ir
import pytest

from duet_export.backends.onnx_session import cpu_session
from duet_export.tracing.optimiser import optimise

SERIES = np.random.default_rng(0).normal(size=(3, 2, 12)).astype(np.float32)


def before_and_after(body, series=SERIES):
    """Run a graph as it is and optimised, and return both results and the second's operators."""
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 20]>'
        f"graph (float[batch, 2, 12] x) => (float[batch, 2, rows] y) {{ {body} }}"
    )
    optimised = onnx_ir.from_proto(onnx.ModelProto.FromString(model.SerializeToString()))
    optimise(optimised)
    results = [
        cpu_session(graph.SerializeToString(), threads=1).run(None, {"x": series})[0]
        for graph in (model, onnx_ir.to_proto(optimised))
    ]
    return *results, {node.op_type for node in optimised.graph}


@pytest.mark.parametrize(
    ("operator", "constant"), [("Add", 1e-10), ("Sub", 1e-9), ("Mul", 1.000005), ("Div", 0.999995)]
)
def test_a_constant_near_zero_or_one_is_kept(operator, constant):
    body = f"c = Constant<value = float {{{constant:.12f}}}>() y = {operator}(x, c)"
    tiny = SERIES * np.float32(1e-9)
    before, after, _ = before_and_after(body, tiny)
    assert np.array_equal(before, after)
    assert not np.array_equal(after, tiny)


@pytest.mark.parametrize(
    ("attributes", "is_a_product"),
    [
        ("kernel_shape = [5]", True),
        ("kernel_shape = [5], strides = [3]", True),
        ("kernel_shape = [5], pads = [2, 2]", False),
        ("kernel_shape = [5], strides = [3], ceil_mode = 1", False),
        ("kernel_shape = [3], dilations = [2]", False),
    ],
)
def test_only_a_plain_moving_average_becomes_a_product(attributes, is_a_product):
    before, after, operators = before_and_after(f"y = AveragePool<{attributes}>(x)")
    np.testing.assert_allclose(after, before, rtol=0, atol=1e-6)
    assert ("MatMul" in operators) == is_a_product
