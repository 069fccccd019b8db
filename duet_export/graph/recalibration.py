"""Changing the calibration inside a finished ONNX file, of any precision or released format."""

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import numpy_helper

from duet_core.data.tensors import UPPER
from duet_core.errors import ModelFileError
from duet_export.formats.metadata import METADATA_KEY, Metadata
from duet_export.graph.folding import quantile_mix
from duet_export.graph.outputs import MIXES
from duet_export.graph.writer import serialised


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
