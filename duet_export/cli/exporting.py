"""The onnx, tensorrt, native, verify and triton commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from duet_export.cli import options
from duet_export.cli.printing import emit
from duet_export.cli.reports import exports

if TYPE_CHECKING:
    from duet_export.formats.file import ModelSource

_PRECISIONS = click.Choice(["fp32", "fp16", "int8"])

# These flags shape a graph and its gate, whatever is then made of it.
_graph_options = options.stack(
    click.option("--threshold", type=float, help="The channel mask's threshold.  [default: 0.5]"),
    options.level,
    options.data,
    click.option(
        "--max-mse-increase",
        type=float,
        help="How many percent fp16 or int8 may add to the MSE.  [default: 0.5]",
    ),
    click.option(
        "--max-rms",
        type=float,
        help="How far fp16 or int8 may lie from fp32, in scaled units.  [default: 0.03]",
    ),
)


def _beside(model: "ModelSource", precision: str | None, suffix: str) -> str:
    """Name an output after its model. A low precision is in the name, as in ckpt.int8.onnx."""
    path = Path(str(model))
    name = path.stem
    if precision not in (None, "fp32") and not name.endswith(f".{precision}"):
        name += f".{precision}"
    return str(path.parent / f"{name}{suffix}")


@options.command()
@click.argument("checkpoint")
@options.output("The ONNX file to write.  [default: beside the checkpoint]")
@click.option("--precision", type=_PRECISIONS, default="fp32", show_default=True)
@click.option(
    "--for",
    "target",
    type=click.Choice(["onnxruntime", "tensorrt"]),
    default="onnxruntime",
    help="What will run the graph.  [default: onnxruntime]",
)
@_graph_options
@options.as_json
@options.table
def onnx(checkpoint: "ModelSource", output: str | None, as_json: bool, **arguments: Any) -> None:
    """Export a checkpoint, ours or the DUET authors', to a verified ONNX file."""
    from duet_export.workflows.onnx_file import export_onnx

    output = output or _beside(checkpoint, arguments["precision"], ".onnx")
    emit(export_onnx(checkpoint, output, **arguments), as_json, exports.export_lines)


@options.command()
@click.argument("model")
@options.output("The engine to write.  [default: beside the model]")
@click.option("--precision", type=_PRECISIONS, help="[default: the model's own]")
@click.option("--builder", type=click.Choice(["tensorrt", "rtx"]), help="[default: as installed]")
@click.option("--min-batch", type=int, default=1, help="The smallest batch.  [default: 1]")
@click.option("--opt-batch", type=int, help="The size to tune for.  [default: the smallest]")
@click.option("--max-batch", type=int, help="Larger batches are split.  [default: up to 64]")
@click.option("--workspace-mib", type=int, default=4096, show_default=True)
@click.option("--timing-cache", metavar="FILE", help="Reuse kernel timings between builds.")
@click.option("--version-compatible", is_flag=True, help="Load in later TensorRT releases.")
@click.option("--hardware-compatible", is_flag=True, help="Load on any GPU from Ampere on.")
@_graph_options
@options.device
@options.as_json
@options.table
def tensorrt(model: "ModelSource", output: str | None, as_json: bool, **arguments: Any) -> None:
    """Build a TensorRT engine from a checkpoint or an ONNX file."""
    from duet_export.workflows.engine import build_engine

    output = output or _beside(model, arguments["precision"], ".engine")
    emit(build_engine(model, output, **arguments), as_json, exports.engine_lines)


@options.command()
@click.argument("checkpoint")
@options.output("The library to write, with its header.  [default: beside the checkpoint]")
@click.option("--source", metavar="DIR", help="Write the two C files here; a library needs -o.")
@click.option("--for", "target", metavar="TARGET", help="wasm, aarch64-linux or x86_64-linux.")
@click.option("--prefix", default="duet", help="Starts every name in the header.  [default: duet]")
@click.option("--precision", type=_PRECISIONS, default="fp32", show_default=True)
@_graph_options
@options.as_json
@options.table
def native(checkpoint: "ModelSource", output: str | None, as_json: bool, **arguments: Any) -> None:
    """Compile a checkpoint to a verified C library that needs no runtime."""
    from duet_export.workflows.library import build_library

    wants_source_alone = arguments["source"] and not arguments["target"]
    if not output and not wants_source_alone:
        output = _beside(checkpoint, arguments["precision"], _library_suffix(arguments["target"]))
    emit(build_library(checkpoint, output, **arguments), as_json, exports.library_lines)


def _library_suffix(target: str | None) -> str:
    """Return how a library's name ends. One for another machine names it, and so spares ours."""
    from duet_export.formats.framing import suffix_for, this_machine

    target = target or this_machine()
    if target in ("wasm", this_machine()):
        return suffix_for(target)
    return f".{target}{suffix_for(target)}"


@options.command()
@click.argument("model")
@click.option("--against", metavar="CKPT", help="Also run the full gate against this checkpoint.")
@options.data
@options.device
@options.trust
@options.as_json
@options.table
def verify(model: "ModelSource", as_json: bool, **arguments: Any) -> None:
    """Check a file that is already written. Without --against this needs no PyTorch."""
    from duet_export.workflows.verify import verify as verify_file

    emit(verify_file(model, **arguments), as_json, exports.verify_lines)


@options.command(takes_checkpoints=False)
@click.argument("model")
@options.output("The model repository.", forcible=False, required=True)
@click.option("--name", help="The model's name in Triton.  [default: the file's]")
@click.option(
    "--backend",
    type=click.Choice(["onnxruntime", "tensorrt", "python"]),
    help="Triton's backend.  [default: by the kind of file]",
)
@click.option("--max-batch", type=int, help="1 turns batching off.  [default: up to 64]")
@click.option("--instances", type=int, default=1, help="Copies that run at once.  [default: 1]")
@click.option("--threads", type=int, default=1, help="Threads for each instance.  [default: 1]")
@click.option(
    "--queue-delay-us",
    type=int,
    default=100,
    help="How many microseconds a request may wait for a batch.  [default: 100]",
)
@options.device
@options.as_json
def triton(model: str, output: str, as_json: bool, **arguments: Any) -> None:
    """Add a model to a Triton Inference Server repository, as its next version."""
    from duet_export.workflows.triton import write_triton_repository

    emit(write_triton_repository(model, output, **arguments), as_json, exports.triton_lines)
