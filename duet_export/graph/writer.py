"""Whole ONNX files: the network at a precision, with its metadata."""

from collections.abc import Iterable, Mapping

import numpy as np
import onnx
from onnx import numpy_helper

from duet_core.errors import ConfigError
from duet_core.version import __version__
from duet_export.formats.file import ModelFile
from duet_export.formats.metadata import METADATA_KEY, Metadata
from duet_export.graph.folding import with_hidden_width
from duet_export.graph.mask_form import for_target
from duet_export.graph.network import write_network
from duet_export.graph.precision import (
    CalibrationLayers,
    Float16Layers,
    Float32Layers,
    Int8Layers,
    Int8PairLayers,
)
from duet_export.graph.quantization import InputStatistics, quantize
from duet_export.graph.weights import Folded

# Tiny, or straight before the output, where an error is not averaged away.
_KEPT_IN_FLOAT = ("row", "head")


def write_onnx(
    weights: Folded, metadata: Metadata, statistics: Mapping[str, InputStatistics] | None = None
) -> bytes:
    """The file that `metadata` describes. int8 needs the `statistics` of each layer's input."""
    weights = with_hidden_width(weights, metadata.model, _hidden_width(metadata))
    model = write_network(_layers(weights, metadata, statistics or {}), metadata)
    return serialised(model, metadata)


def serialised(model: onnx.ModelProto, metadata: Metadata) -> bytes:
    """Return a graph's whole file, which ends in its metadata and their checksum."""
    model.producer_version = __version__
    graph: bytes = model.SerializeToString()

    def after_the_graph(json: bytes) -> bytes:
        # Protobuf messages merge when joined, so the graph is serialised only once.
        entry = onnx.StringStringEntryProto(key=METADATA_KEY, value=json.decode())
        ending: bytes = onnx.ModelProto(metadata_props=[entry]).SerializeToString()
        return graph + ending

    content = metadata.to_file(after_the_graph)
    onnx.checker.check_model(content, full_check=True)
    return content


def _layers(
    weights: Folded, metadata: Metadata, statistics: Mapping[str, InputStatistics]
) -> Float32Layers:
    for_tensorrt, arrays = metadata.target == "tensorrt", weights.arrays()
    if metadata.precision == "fp32":
        return Float32Layers(weights)
    if metadata.precision == "fp16" or for_tensorrt:
        largest = max(np.abs(value).max() for value in arrays.values())
        if largest > np.finfo(np.float16).max:
            raise ConfigError("some weights exceed the range of fp16; export in fp32")
    if metadata.precision == "fp16":
        return Float16Layers(weights, for_tensorrt)
    quantized = {
        layer: quantize(arrays[f"{layer}.weight"], inputs, for_tensorrt)
        for layer, inputs in statistics.items()
    }
    return (Int8PairLayers if for_tensorrt else Int8Layers)(weights, quantized, for_tensorrt)


def _hidden_width(metadata: Metadata) -> int:
    """Rows a multiple of 4 KiB apart evict each other from a CPU's cache, so those get padding."""
    width = metadata.model.ff_width
    plain = (metadata.precision, metadata.target) == ("fp32", "onnxruntime")
    return width + 16 if plain and width % 1024 == 0 else width


def write_calibration_graph(weights: Folded, metadata: Metadata) -> tuple[bytes, dict[str, str]]:
    """A float32 graph that also gives the input of each int8 layer, and those tensors' names."""
    layers = CalibrationLayers(with_hidden_width(weights, metadata.model, metadata.model.ff_width))
    model = write_network(layers, for_target(metadata, "onnxruntime"))
    tensors = {
        layer: rows.name
        for layer, rows in layers.inputs.items()
        if not layer.endswith(_KEPT_IN_FLOAT)
    }
    return with_outputs(model.SerializeToString(), set(tensors.values())), tensors


def read_weights(content: bytes) -> Folded:
    """The folded weights in an fp32 file, from which any other graph can be written."""
    tensors = onnx.load_from_string(content).graph.initializer
    arrays = {one.name: numpy_helper.to_array(one).astype(np.float32) for one in tensors}
    return Folded.from_arrays(arrays, ModelFile("onnx", content).metadata.model)


def with_outputs(content: bytes, tensors: Iterable[str]) -> bytes:
    """The file with these float32 tensors as further outputs."""
    model = onnx.load_from_string(content)
    for name in tensors:
        model.graph.output.append(
            onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
        )
    extended: bytes = model.SerializeToString()
    return extended
