"""The folded model as one ONNX graph, from the raw history to the raw outputs."""

import onnx

from duet_export.formats.metadata import Metadata
from duet_export.graph.full_window import forecast_full_windows
from duet_export.graph.outputs import write_outputs
from duet_export.graph.precision import Float32Layers
from duet_export.graph.raw_window import forecast_raw_windows


def write_network(layers: Float32Layers, metadata: Metadata) -> onnx.ModelProto:
    """Write the whole graph that `metadata` describes, with its heavy layers in `layers`' form."""
    if metadata.model.reads_raw_windows:
        steps = forecast_raw_windows(layers, metadata)
    else:
        steps = forecast_full_windows(layers, metadata)
    with layers.graph.scope("output"):
        outputs = write_outputs(metadata, steps)
    return layers.graph.model(metadata.signature, outputs)
