"""A checkpoint to a verified ONNX file."""

from typing import Any

from msgspec.structs import replace

from duet_core.checkpoint import Checkpoint
from duet_core.data.options import TableOptions
from duet_core.data.sources import Source
from duet_core.files import PathLike, check_writable, staged
from duet_export.checkpoints import as_checkpoint, describe
from duet_export.conversion import Graph, choose_limits, convert
from duet_export.graph.folding import fold
from duet_export.parity.exact import ExactGate
from duet_export.real_windows import read_windows
from duet_export.runtime.forecaster import Forecaster
from duet_export.runtime.metadata import Limits, Precision, Target


def export_onnx(
    checkpoint: Checkpoint | PathLike,
    output: PathLike,
    *,
    precision: Precision = "fp32",
    target: Target = "onnxruntime",
    threshold: float | None = None,
    data: Source | None = None,
    table: TableOptions | None = None,
    max_mse_increase: float | None = None,
    max_rms: float | None = None,
) -> dict[str, Any]:
    """Write `output` if it passes its gate, and return the gate's figures.

    Otherwise ParityError is raised and whatever was at `output` is untouched.
    """
    check_writable(output, checkpoint, data)
    limits = choose_limits(precision, max_mse_increase, max_rms)
    model = as_checkpoint(checkpoint).at_threshold(threshold)
    graph = gated_graph(model, precision, target, limits, data, table)
    with staged(output, graph.content) as written:
        Forecaster.load(written).self_test()  # the bytes on disk, before they replace anything
    return {
        "output": str(output),
        "bytes": len(graph.content),
        "precision": precision,
        "target": target,
        "distances": graph.metadata.distances,
    } | graph.report


def gated_graph(
    checkpoint: Checkpoint,
    precision: Precision,
    target: Target,
    limits: Limits | None,
    data: Source | None,
    table: TableOptions | None,
) -> Graph:
    metadata = describe(checkpoint)
    real = checkpoint.validation
    if data is not None:
        real = read_windows(data, table, replace(metadata, precision=precision, limits=limits))
    return convert(
        fold(checkpoint),
        metadata,
        precision,
        target,
        limits,
        real,
        lambda: ExactGate(checkpoint, real),
    )
