"""The `onnx` command: from a checkpoint to a verified ONNX file."""

from typing import Unpack

from duet_core.files import PathLike, claiming, write_model
from duet_core.keywords import public
from duet_export.formats.file import ModelSource
from duet_export.formats.metadata import Distances, Precision, Target
from duet_export.parity.gate import GateReport
from duet_export.workflows.pipeline import (
    GraphKeywords,
    GraphOptions,
    checkpoint_source,
    gated_graph,
)


class ExportReport(GateReport):
    """The report of `onnx`."""

    output: str
    bytes: int
    precision: Precision
    target: Target
    distances: Distances
    in_float64: bool


@public
def export_onnx(
    checkpoint: ModelSource,
    output: PathLike,
    *,
    target: Target = "onnxruntime",
    force: bool = False,
    **keywords: Unpack[GraphKeywords],
) -> ExportReport:
    """Write a checkpoint as one self-contained ONNX file, if that file passes its gate.

    The file takes `history`, `[batch, lookback, channels]`, and any `known` values,
    `[batch, lookback + horizon, features]`. It gives `forecast`, `[batch, horizon, channels]`, and
    any quantiles and bounds, `[batch, count, horizon, channels]`. All are float32 in raw units.

    Args:
        checkpoint: A checkpoint's path or bytes, a `Checkpoint`, or a `Forecaster` from `fit`.
        output: The file to write. An earlier model of other channels is kept as `NAME.previous`.
        target: The runtime that the graph is shaped for: "onnxruntime" or "tensorrt".
        force: Whether to replace a file that is no ONNX file of duet-export's.
        precision: "fp32", which is the default, "fp16" or "int8".
        threshold: The channel mask's threshold, in place of the checkpoint's.
        level: One or more levels in percent, such as 80, whose bounds the file should also give.
        data: A table whose windows the gate uses, in place of those that the checkpoint keeps.
        table: How to read `data`. Each of its options is a keyword too.
        max_mse_increase: By how many percent fp16 or int8 may raise the loss; 0.5 by default.
        max_rms: How far fp16 or int8 may move a channel, in scaled units; 0.03 by default.

    Returns:
        The file's size and form, and the figures of each gate that it passed.

    Raises:
        ParityError: The file fails its gate. Whatever was at `output` is then untouched.
        ConfigError: A keyword is unknown or invalid, or the model cannot give a `level`.
        DataError: `data` cannot be read, or there are too few windows to check fp16 or int8.
        ModelFileError: `checkpoint` is missing, damaged or no checkpoint.
        OutputError: `output` cannot be written, or is a file of another kind.
    """
    options = GraphOptions.from_keywords(target, keywords)
    with claiming(output, checkpoint, options.data, kind="ONNX file", force=force):
        graph = gated_graph(checkpoint_source(checkpoint, options), options)
        write_model(output, graph.content)
    return ExportReport(
        output=str(output),
        bytes=len(graph.content),
        precision=graph.metadata.precision,
        target=graph.metadata.target,
        distances=graph.metadata.distances,
        in_float64=graph.metadata.in_float64,
        **graph.report,
    )
