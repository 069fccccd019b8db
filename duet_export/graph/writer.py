"""Whole ONNX files: the network at a precision, with its metadata."""

from collections.abc import Iterable

import numpy as np
import onnx
from onnx import numpy_helper

from duet_core import __version__
from duet_core.data.arrays import Float32
from duet_core.errors import ConfigError
from duet_export.graph.builder import Builder
from duet_export.graph.folding import Folded, with_hidden_width
from duet_export.graph.network import write_network
from duet_export.graph.precision import CalibrationLayers, Float16Layers, Float32Layers, Int8Layers
from duet_export.graph.quantization import InputStatistics, QuantizedLayer, quantize
from duet_export.runtime.metadata import INPUT, METADATA_KEY, Distances, Metadata, Target
from duet_export.runtime.sessions import cpu_session

_DIRECT_CHANNELS = 12
# Tiny, or straight before the output, where an error is not averaged away.
_KEPT_IN_FLOAT = ("row", "head")


def choose_distances(channels: int, target: Target) -> Distances:
    """TensorRT computes float64 in float32 without a word, which ruins the Gram form."""
    return "direct" if target == "tensorrt" or channels <= _DIRECT_CHANNELS else "gram"


def write_onnx(weights: Folded, metadata: Metadata, calibration: Iterable[Float32] = ()) -> bytes:
    """The file that `metadata` describes. int8 needs batches of `calibration` windows."""
    weights = with_hidden_width(weights, _hidden_width(metadata))
    layers: Float32Layers
    if metadata.precision == "int8":
        quantized = _calibrate(weights, metadata, calibration)
        layers = Int8Layers(Builder(), weights, quantized, qdq=metadata.target == "tensorrt")
    elif metadata.precision == "fp16":
        if any(np.abs(value).max() > np.finfo(np.float16).max for value in weights.values()):
            raise ConfigError("some weights exceed the range of fp16; export in fp32")
        layers = Float16Layers(Builder(), weights)
    else:
        layers = Float32Layers(Builder(), weights)
    model = write_network(layers, metadata.model, metadata.scaling, metadata.distances)
    model.producer_version = __version__
    model.metadata_props.add(key=METADATA_KEY, value=metadata.to_json())
    content: bytes = model.SerializeToString()
    onnx.checker.check_model(content, full_check=True)
    return content


def _hidden_width(metadata: Metadata) -> int:
    """Rows a multiple of 4 KiB apart evict each other from a CPU's cache, so those get padding."""
    width = metadata.model.ff_width
    plain = (metadata.precision, metadata.target) == ("fp32", "onnxruntime")
    return width + 16 if plain and width % 1024 == 0 else width


def read_weights(content: bytes) -> Folded:
    """The folded weights in an fp32 file, from which any other graph can be written."""
    tensors = onnx.load_from_string(content).graph.initializer
    return {
        t.name: numpy_helper.to_array(t).astype(np.float32) for t in tensors if "/" not in t.name
    }


def with_outputs(model: onnx.ModelProto, tensors: Iterable[str]) -> bytes:
    """`model` with these float32 tensors as further outputs."""
    for name in tensors:
        model.graph.output.append(
            onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
        )
    content: bytes = model.SerializeToString()
    return content


def _calibrate(
    weights: Folded, metadata: Metadata, batches: Iterable[Float32]
) -> dict[str, QuantizedLayer]:
    layers = CalibrationLayers(Builder(), weights)
    distances = choose_distances(metadata.model.channels, "onnxruntime")
    model = write_network(layers, metadata.model, metadata.scaling, distances)
    inputs = {n: rows for n, rows in layers.inputs.items() if not n.endswith(_KEPT_IN_FLOAT)}
    seen = {rows: InputStatistics(len(weights[f"{n}.weight"])) for n, rows in inputs.items()}
    session = cpu_session(with_outputs(model, seen))
    for batch in batches:
        for tensor, rows in zip(seen, session.run(list(seen), {INPUT: batch}), strict=True):
            seen[tensor].add(rows)
    seen[inputs["experts"]].low, seen[inputs["experts"]].high = -1.0, 1.0  # true of any window
    symmetric = metadata.target == "tensorrt"
    return {
        n: quantize(weights[f"{n}.weight"], seen[rows], symmetric) for n, rows in inputs.items()
    }
