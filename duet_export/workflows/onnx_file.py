"""A checkpoint to a verified ONNX file."""

from typing import Any

from duet_core.files import PathLike, claiming, write_whole
from duet_core.training.checkpoint import Checkpoint
from duet_export.formats.file import ModelSource
from duet_export.formats.metadata import Distances, Precision, Target
from duet_export.graph.folding import fold
from duet_export.graph.mask_form import for_target
from duet_export.graph.writer import write_onnx
from duet_export.parity.gate import GateReport
from duet_export.reference.oracle import describe
from duet_export.workflows.pipeline import GraphOptions, checkpoint_source, gated_graph


class ExportReport(GateReport):
    """The report of `onnx`."""

    output: str
    bytes: int
    precision: Precision
    target: Target
    distances: Distances


def export_onnx(
    checkpoint: ModelSource,
    output: PathLike,
    *,
    target: Target = "onnxruntime",
    force: bool = False,
    **keywords: Any,
) -> ExportReport:
    """Write `output` if it passes its gate, and return the gate's figures.

    Otherwise ParityError is raised and whatever was at `output` is untouched. The keywords are
    `precision`, `threshold`, `level`, `data`, `table`, `max_mse_increase` and `max_rms`.
    """
    options = GraphOptions(target, **keywords)
    with claiming(output, checkpoint, options.data, kind="ONNX file", force=force):
        graph = gated_graph(checkpoint_source(checkpoint, options), options)
        write_whole(output, graph.content)
    return ExportReport(
        output=str(output),
        bytes=len(graph.content),
        precision=graph.metadata.precision,
        target=graph.metadata.target,
        distances=graph.metadata.distances,
        **graph.report,
    )


def ungated_onnx(checkpoint: Checkpoint) -> bytes:
    """Return a graph to time or to look into. It has passed no gate, so it is never written."""
    return write_onnx(fold(checkpoint), for_target(describe(checkpoint), "onnxruntime"))
