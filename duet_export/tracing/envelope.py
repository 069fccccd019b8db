"""The nodes around a traced module: the scaler before and after it, and the bounds.

This needs no PyTorch, so that an engine with other bounds can be built from the ONNX file alone.
"""

import numpy as np
import onnx
from onnx import compose

from duet_core.data.arrays import FORECAST, HISTORY, Floats
from duet_core.errors import ConfigError, ModelFileError
from duet_export.formats.metadata import Metadata
from duet_export.graph.builder import FP16_SCALES_OPSET, Builder, Value
from duet_export.graph.folding import split_mean
from duet_export.graph.outputs import conformal_bounds
from duet_export.graph.writer import serialised

# This is the first opset with Gelu. ONNX Runtime does not fuse the exporter's earlier form of it.
OPSET = 20

# Every name in the module's own graph starts with this, by which it can be found again.
_PREFIX = "module/"

# This node holds the module's place while the rest is written.
_PLACEHOLDER = "Module"

# A remainder of the mean under this, in scaled units, is less than one rounding of a scaled value.
_NEGLIGIBLE_REMAINDER = 1e-7

_INVALID_GRAPH = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError)


def write_traced(traced: onnx.GraphProto, metadata: Metadata) -> bytes:
    """Return the whole file for a module's graph, whose tensors are `history` and `forecast`."""
    try:
        return _enveloped(compose.add_prefix_graph(traced, _PREFIX), metadata)
    except _INVALID_GRAPH as error:
        cause = " ".join(str(error).split())
        raise ConfigError(
            f"the module cannot be traced, as PyTorch writes an invalid graph for it: {cause}"
        ) from error


def with_other_bounds(content: bytes, metadata: Metadata) -> bytes:
    """Return a traced file again, with the bounds of `metadata.levels` as its outputs."""
    whole = onnx.load_from_string(content).graph
    inner = onnx.GraphProto(
        node=[node for node in whole.node if node.name.startswith(_PREFIX)],
        initializer=[tensor for tensor in whole.initializer if tensor.name.startswith(_PREFIX)],
        value_info=[value for value in whole.value_info if value.name.startswith(_PREFIX)],
    )
    try:
        return _enveloped(inner, metadata)
    except _INVALID_GRAPH as error:
        raise ModelFileError(
            "another tool has rewritten this graph, so its bounds cannot be changed. Use the file "
            "that export_module wrote"
        ) from error


def _enveloped(inner: onnx.GraphProto, metadata: Metadata) -> bytes:
    model = _envelope(metadata)
    nodes = []
    for node in model.graph.node:
        if node.op_type == _PLACEHOLDER:
            nodes.append(_identity(node.input[0], _PREFIX + HISTORY))
            nodes.extend(inner.node)
            nodes.append(_identity(_PREFIX + FORECAST, node.output[0]))
        else:
            nodes.append(node)
    graph = onnx.GraphProto(
        name="traced",
        node=nodes,
        input=model.graph.input,
        output=model.graph.output,
        initializer=[*model.graph.initializer, *inner.initializer],
        value_info=inner.value_info,
    )
    model.graph.CopyFrom(graph)
    return serialised(model, metadata)


def _identity(source: str, result: str) -> onnx.NodeProto:
    """Join two names. Every runtime drops such a node as it loads the graph."""
    return onnx.helper.make_node("Identity", [source], [result], f"join/{result}")


def _envelope(metadata: Metadata) -> onnx.ModelProto:
    """Write the whole graph, with one placeholder for the module."""
    assert metadata.module is not None
    # The operators used here are the same in both opsets, and so is the file format.
    graph = Builder(FP16_SCALES_OPSET)
    history = graph.input(HISTORY)
    with graph.scope("scaler"):
        if metadata.module.scaled:
            forecast = _unscaled(_scaled(history, metadata).op(_PLACEHOLDER), metadata)
        else:
            forecast = history.op(_PLACEHOLDER)
    outputs = {FORECAST: forecast}
    if metadata.levels:
        with graph.scope("output"):
            outputs |= conformal_bounds(metadata, forecast, _scaled_variance(history, metadata))
    model = graph.model(metadata.signature, outputs)
    model.opset_import[0].version = OPSET
    return model


def _scaled(history: Value, metadata: Metadata) -> Value:
    scaler = metadata.scaling
    rows = metadata.model.lookback
    mean, remainder = split_mean(scaler.mean)
    centred = history - _for_each_row(history, mean, rows)
    if (np.abs(remainder) > _NEGLIGIBLE_REMAINDER * scaler.std).any():
        centred = centred - _for_each_row(history, remainder, rows)
    return centred * _for_each_row(history, 1 / scaler.std, rows)


def _unscaled(forecast: Value, metadata: Metadata) -> Value:
    scaler = metadata.scaling
    rows = metadata.model.horizon
    change = forecast * _for_each_row(forecast, scaler.std, rows)
    return change + _for_each_row(forecast, scaler.mean, rows)


def _for_each_row(like: Value, by_channel: Floats, rows: int) -> Value:
    """Repeat a constant to `[rows, channels]`, which the runtime does once, as it loads.

    ONNX Runtime would otherwise work on strips only as long as there are channels.
    """
    return like.like(by_channel).op("Expand", like.graph.integers([rows, len(by_channel)]))


def _scaled_variance(history: Value, metadata: Metadata) -> Value:
    """Write each series' variance in scaled units, `[batch, channels, 1]`."""
    config = metadata.model
    series = history.time_last(config.channels, config.lookback)
    # Counting from a value of the window is exact for a stuck channel, at any level.
    changes = (series - series.slice(2, 0, 1)) * (1 / metadata.scaling.std[:, None])
    centred = changes - changes.reduce("Mean")
    return (centred * centred).reduce("Mean")
