"""Whole ONNX files: writing one at a precision, reading its weights, and recalibrating it."""

from collections.abc import Mapping

import numpy as np
import onnx
from msgspec.structs import replace
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper

from duet_core.config import ModelConfig
from duet_core.data.arrays import QUANTILES, SUM_QUANTILES
from duet_core.errors import ModelFileError
from duet_core.migrate import names_of_interval_constants
from duet_core.version import __version__
from duet_export.formats.file import ModelFile
from duet_export.formats.framing import METADATA_KEY, with_outputs
from duet_export.formats.metadata import Metadata
from duet_export.graph import outputs, precision
from duet_export.graph.description import metadata_for
from duet_export.graph.folding import Model, fold, quantile_mix
from duet_export.graph.mask_form import for_target
from duet_export.graph.network import write_network
from duet_export.graph.quantization import InputStatistics, quantize
from duet_export.graph.weights import Weights, picked

# These layers are tiny, or lie straight before the output, where an error is not averaged away.
_KEPT_IN_FLOAT = ("row", "head", "read", "steer")

# Rows that lie a multiple of 4 KiB apart evict each other from a CPU's cache. A feed-forward layer
# of such a width gets one vector of idle units, whose weights are zero.
_FLOATS_IN_4_KIB = 1024
_IDLE_UNITS = 16

_UNCLIPPED_OUTPUTS = {QUANTILES: "unclipped_quantiles", SUM_QUANTILES: "unclipped_sum_quantiles"}


def write_onnx(
    weights: Weights, metadata: Metadata, statistics: Mapping[str, InputStatistics] | None = None
) -> bytes:
    """Return the file that `metadata` describes. int8 needs the `statistics` of layers' inputs."""
    layers = _layers(weights, metadata, statistics or {})
    return serialised(write_network(layers, metadata), metadata)


def ungated_graph(model: Model) -> bytes:
    """Return a model's fp32 file for ONNX Runtime, quickly and with no PyTorch.

    It has passed no gate and carries no self-test, so it is for running in this process only.
    """
    metadata = for_target(metadata_for(model), "onnxruntime")
    layers = _layers(fold(model), metadata, {})
    return _with_metadata(write_network(layers, metadata), metadata)


def serialised(model: onnx.ModelProto, metadata: Metadata) -> bytes:
    """Return a graph's whole file, once ONNX's own checker has passed it."""
    content = _with_metadata(model, metadata)
    onnx.checker.check_model(content, full_check=True)
    return content


def _with_metadata(model: onnx.ModelProto, metadata: Metadata) -> bytes:
    """Return a graph's bytes, which end in its metadata and their checksum."""
    model.producer_version = __version__
    graph: bytes = model.SerializeToString()

    def after_the_graph(json: bytes) -> bytes:
        # Protobuf messages merge when they are joined, so the graph is serialised only once.
        entry = onnx.StringStringEntryProto(key=METADATA_KEY, value=json.decode())
        ending: bytes = onnx.ModelProto(metadata_props=[entry]).SerializeToString()
        return graph + ending

    return metadata.to_file(after_the_graph)


def _layers(
    weights: Weights, metadata: Metadata, statistics: Mapping[str, InputStatistics]
) -> precision.Float32Layers:
    """Return the writer of the heavy layers, for the metadata's precision and target."""
    for_tensorrt = metadata.target == "tensorrt"
    if metadata.in_float64:
        return precision.Float64Layers(weights)
    if metadata.precision == "fp32":
        padded = weights if for_tensorrt else _with_idle_units(weights, metadata.model)
        return precision.Float32Layers(padded)
    if metadata.precision == "fp16":
        return precision.Float16Layers(weights, for_tensorrt)
    quantized = {
        layer: quantize(weights[f"{layer}.weight"], inputs, for_tensorrt)
        for layer, inputs in statistics.items()
    }
    if for_tensorrt:
        return precision.Int8PairLayers(weights, quantized, for_tensorrt)
    return precision.Int8Layers(weights, quantized)


def _with_idle_units(weights: Weights, config: ModelConfig) -> Weights:
    if not config.has_layers or config.ff_width % _FLOATS_IN_4_KIB:
        return weights
    longer = (0, _IDLE_UNITS)
    same = (0, 0)
    padding = {
        "expand.weight": [same, longer],
        "expand.bias": [longer],
        "contract.weight": [longer, same],
    }
    padded = dict(weights)
    for index in range(config.layers):
        for part, widths in padding.items():
            padded[f"layer{index}.{part}"] = np.pad(weights[f"layer{index}.{part}"], widths)
    return padded


def write_calibration_graph(weights: Weights, metadata: Metadata) -> tuple[bytes, dict[str, str]]:
    """Return a float32 graph that also gives each int8 layer's input, and those tensors' names."""
    layers = precision.CalibrationLayers(weights)
    model = write_network(layers, for_target(metadata, "onnxruntime"))
    tensor_of_layer = {
        layer: rows.name
        for layer, rows in layers.inputs.items()
        if not layer.endswith(_KEPT_IN_FLOAT)
    }
    return with_outputs(model.SerializeToString(), set(tensor_of_layer.values())), tensor_of_layer


def read_weights(content: bytes) -> Weights:
    """Return the folded weights in an fp32 file, from which any other graph can be written."""
    tensors = onnx.load_from_string(content).graph.initializer
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in tensors}
    return picked(arrays, ModelFile("onnx", content).metadata.model)


def with_calibration(content: bytes, metadata: Metadata) -> bytes:
    """Return the file with this metadata, and with the constants that follow from it."""
    return serialised(_recalibrated(content, metadata), metadata)


def _recalibrated(content: bytes, metadata: Metadata) -> onnx.ModelProto:
    """Return the file's model with the constants of this metadata, and without its old metadata."""
    model = onnx.load_from_string(content)
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    try:
        for name, values in _calibrated_constants(model.graph, metadata).items():
            stored = numpy_helper.to_array(constants[name])
            shaped = np.asarray(values, stored.dtype).reshape(stored.shape)
            constants[name].CopyFrom(numpy_helper.from_array(shaped, name))
    except (KeyError, IndexError, ValueError) as error:
        raise _rewritten() from error
    of_other_tools = [entry for entry in model.metadata_props if entry.key != METADATA_KEY]
    del model.metadata_props[:]
    model.metadata_props.extend(of_other_tools)
    return model


def _rewritten() -> ModelFileError:
    return ModelFileError(
        "another tool has rewritten this graph, so its calibration cannot be found. Calibrate the "
        "file that duet-export wrote"
    )


def _calibrated_constants(graph: onnx.GraphProto, metadata: Metadata) -> dict[str, ArrayLike]:
    if metadata.model.quantiles:
        mixes = quantile_mix(metadata.model, metadata.calibration)
        return {outputs.MIXES[kind]: mix for kind, mix in enumerate(mixes)}
    if not metadata.levels or metadata.intervals is None:
        return {}
    half_widths = outputs.HALF_WIDTHS
    floor = outputs.INTERVAL_FLOOR
    if not any(tensor.name == half_widths for tensor in graph.initializer):
        inputs_of = {node.output[0]: node.input for node in graph.node}
        half_widths, floor = names_of_interval_constants(inputs_of)
    return {half_widths: metadata.half_widths(), floor: metadata.intervals.floor}


def as_learned(content: bytes, metadata: Metadata) -> tuple[bytes, dict[str, str]]:
    """Return a quantile model's file without its calibration, and the tensor for each output.

    For quantiles, that tensor is not yet clipped at zero, nor made consistent.
    """
    metadata = replace(metadata, calibration=None)
    model = _recalibrated(content, metadata)
    tensors = {name: name for name in metadata.signature.outputs}
    unclipped = {name: tensor for name, tensor in _UNCLIPPED_OUTPUTS.items() if name in tensors}
    present = {tensor for node in model.graph.node for tensor in node.output}
    if outputs.UNCLIPPED in present:
        _add_unclipped_outputs(model.graph, metadata.model, list(unclipped.values()))
    elif not present.issuperset(unclipped.values()):
        # Where a graph clips nothing, the outputs themselves will do.
        if any(metadata.model.clipped) or metadata.model.window_decides_floor:
            raise _rewritten()
        unclipped = {}
    return with_outputs(serialised(model, metadata), unclipped.values()), tensors | unclipped


def _add_unclipped_outputs(graph: onnx.GraphProto, config: ModelConfig, names: list[str]) -> None:
    """Add the nodes that cut the unclipped arrays into tensors with the outputs' layout."""
    turned = f"{outputs.UNCLIPPED}/channels_last"
    counts = numpy_helper.from_array(np.array(outputs.array_counts(config), np.int64), "counts")
    graph.initializer.append(counts)
    graph.node.append(
        helper.make_node("Transpose", [outputs.UNCLIPPED], [turned], perm=[0, 2, 3, 1])
    )
    parts = [f"{outputs.UNCLIPPED}/point", *names]
    graph.node.append(helper.make_node("Split", [turned, counts.name], parts, axis=1))
