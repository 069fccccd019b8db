"""Whole ONNX files: writing one at a precision, reading its weights, and recalibrating it."""

from collections.abc import Mapping

import numpy as np
import onnx
from msgspec.structs import replace as replace_fields
from numpy.typing import ArrayLike
from onnx import numpy_helper

from duet_core.config import ModelConfig
from duet_core.data.arrays import UPPER
from duet_core.errors import ConfigError, ModelFileError
from duet_core.version import __version__
from duet_export.formats.file import ModelFile
from duet_export.formats.framing import METADATA_KEY, with_outputs
from duet_export.formats.metadata import Metadata
from duet_export.graph import precision
from duet_export.graph.description import metadata_for
from duet_export.graph.folding import Model, fold, quantile_mix
from duet_export.graph.mask_form import for_target
from duet_export.graph.network import write_network
from duet_export.graph.outputs import MIXES, UNCLIPPED
from duet_export.graph.weights import Weights, picked

# Tiny, or straight before the output, where an error is not averaged away.
_KEPT_IN_FLOAT = ("row", "head", "read", "steer")


def write_onnx(
    weights: Weights,
    metadata: Metadata,
    statistics: Mapping[str, precision.InputStatistics] | None = None,
) -> bytes:
    """The file that `metadata` describes. int8 needs the `statistics` of each layer's input."""
    layers = _layers(weights, metadata, statistics or {})
    return serialised(write_network(layers, metadata), metadata)


def ungated_graph(model: Model) -> bytes:
    """Return a model's fp32 file for ONNX Runtime, quickly and with no PyTorch.

    It has passed no gate and carries no self-test, so it is for running in this process only.
    """
    metadata = for_target(metadata_for(model), "onnxruntime")
    return _with_metadata(write_network(_layers(fold(model), metadata, {}), metadata), metadata)


def serialised(model: onnx.ModelProto, metadata: Metadata) -> bytes:
    """Return a graph's whole file, once ONNX's own checker has passed it."""
    content = _with_metadata(model, metadata)
    onnx.checker.check_model(content, full_check=True)
    return content


def _with_metadata(model: onnx.ModelProto, metadata: Metadata) -> bytes:
    """Return a graph's whole file, which ends in its metadata and their checksum."""
    model.producer_version = __version__
    graph: bytes = model.SerializeToString()

    def after_the_graph(json: bytes) -> bytes:
        # Protobuf messages merge when joined, so the graph is serialised only once.
        entry = onnx.StringStringEntryProto(key=METADATA_KEY, value=json.decode())
        ending: bytes = onnx.ModelProto(metadata_props=[entry]).SerializeToString()
        return graph + ending

    return metadata.to_file(after_the_graph)


def _layers(
    weights: Weights, metadata: Metadata, statistics: Mapping[str, precision.InputStatistics]
) -> precision.Float32Layers:
    for_tensorrt = metadata.target == "tensorrt"
    if metadata.precision == "fp32":
        return precision.Float32Layers(
            weights if for_tensorrt else _with_idle_units(weights, metadata.model)
        )
    if metadata.precision == "fp16" or for_tensorrt:
        largest = max(np.abs(value).max() for value in weights.values())
        if largest > np.finfo(np.float16).max:
            raise ConfigError("some weights exceed the range of fp16; export in fp32")
    if metadata.precision == "fp16":
        return precision.Float16Layers(weights, for_tensorrt)
    quantized = {
        layer: precision.quantize(weights[f"{layer}.weight"], inputs, for_tensorrt)
        for layer, inputs in statistics.items()
    }
    return (precision.Int8PairLayers if for_tensorrt else precision.Int8Layers)(
        weights, quantized, for_tensorrt
    )


def _with_idle_units(weights: Weights, config: ModelConfig) -> Weights:
    """Rows a multiple of 4 KiB apart evict each other from a CPU's cache, so those get padding."""
    more, same = (0, 16 * (config.ff_width % 1024 == 0)), (0, 0)
    added = {"expand.weight": [same, more], "expand.bias": [more], "contract.weight": [more, same]}
    return {
        name: np.pad(one, added.get(name.partition(".")[2], 0)) for name, one in weights.items()
    }


def write_calibration_graph(weights: Weights, metadata: Metadata) -> tuple[bytes, dict[str, str]]:
    """A float32 graph that also gives the input of each int8 layer, and those tensors' names."""
    layers = precision.CalibrationLayers(weights)
    model = write_network(layers, for_target(metadata, "onnxruntime"))
    tensors = {
        layer: rows.name
        for layer, rows in layers.inputs.items()
        if not layer.endswith(_KEPT_IN_FLOAT)
    }
    return with_outputs(model.SerializeToString(), set(tensors.values())), tensors


def read_weights(content: bytes) -> Weights:
    """The folded weights in an fp32 file, from which any other graph can be written."""
    tensors = onnx.load_from_string(content).graph.initializer
    arrays = {one.name: numpy_helper.to_array(one) for one in tensors}
    return picked(arrays, ModelFile("onnx", content).metadata.model)


def with_calibration(content: bytes, metadata: Metadata) -> bytes:
    """Return the file with this metadata, and with the constants that follow from it."""
    model = onnx.load_from_string(content)
    constants = {one.name: one for one in model.graph.initializer}
    try:
        for name, values in _calibrated_constants(model.graph, metadata).items():
            shaped = np.asarray(values, np.float32).reshape(tuple(constants[name].dims))
            constants[name].CopyFrom(numpy_helper.from_array(shaped, name))
    except (KeyError, IndexError, ValueError) as error:
        raise ModelFileError(
            "another tool has rewritten this graph, so its calibration cannot be found. Calibrate "
            "the file that duet-export wrote"
        ) from error
    others = [entry for entry in model.metadata_props if entry.key != METADATA_KEY]
    del model.metadata_props[:]
    model.metadata_props.extend(others)
    return serialised(model, metadata)


def _calibrated_constants(graph: onnx.GraphProto, metadata: Metadata) -> dict[str, ArrayLike]:
    if metadata.model.quantiles:
        return dict(zip(MIXES, quantile_mix(metadata.model, metadata.calibration), strict=False))
    if not metadata.levels or metadata.intervals is None:
        return {}
    # Every release writes: upper = centre + reshape(spread + floor) * half_widths.
    inputs_of = {node.output[0]: node.input for node in graph.node}
    reshaped, half_widths = inputs_of[inputs_of[UPPER][1]]
    _, floor = inputs_of[inputs_of[reshaped][0]]
    return {half_widths: metadata.half_widths(), floor: metadata.intervals.floor}


def as_learned(content: bytes, metadata: Metadata) -> tuple[bytes, dict[str, str]]:
    """Return the file without its calibration, and the tensor that has each output unclipped."""
    content = with_calibration(content, replace_fields(metadata, calibration=None))
    tensors = {name: name for name in metadata.signature.outputs}
    clipped = tensors.keys() & UNCLIPPED.keys() if any(metadata.model.clipped) else set()
    hidden = {name: UNCLIPPED[name] for name in sorted(clipped)}
    return with_outputs(content, hidden.values()), tensors | hidden
