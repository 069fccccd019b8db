"""The onnx, tensorrt, native, verify and triton commands."""

from pathlib import Path
from typing import Any

import click

from duet_export.cli import options, printing
from duet_export.cli.printing import emit

_PRECISIONS = click.Choice(["fp32", "fp16", "int8"])
_RUNTIMES = ("onnxruntime", "tensorrt")
_GRAPH = options.stack(
    click.option("--threshold", type=float, help="The channel mask's threshold.  [default: 0.5]"),
    *(options.level, options.data),
    click.option("--max-mse-increase", type=float, help="fp16 and int8: percent.  [default: 0.5]"),
    click.option("--max-rms", type=float, help="fp16 and int8: from fp32.  [default: 0.03]"),
)


def _beside(model: str, precision: str | None, suffix: str) -> str:
    """ckpt.pt gives ckpt.onnx, or ckpt.int8.onnx, so that one precision spares another."""
    path = Path(str(model))
    is_plain = precision in (None, "fp32") or path.stem.endswith(f".{precision}")
    tag = "" if is_plain else f".{precision}"
    return str(path.parent / f"{path.stem}{tag}{suffix}")


@options.command()
@click.argument("checkpoint")
@options.output("The ONNX file to write.  [default: beside the checkpoint]")
@click.option("--precision", type=_PRECISIONS, default="fp32", show_default=True)
@click.option("--for", "target", type=click.Choice(_RUNTIMES), default=_RUNTIMES[0])
@_GRAPH
@options.stack(options.as_json, options.table)
def onnx(checkpoint: str, output: str | None, as_json: bool, **arguments: Any) -> None:
    """Export a checkpoint, ours or the DUET authors', to a verified ONNX file."""
    from duet_export.workflows.onnx_file import export_onnx

    output = output or _beside(checkpoint, arguments["precision"], ".onnx")
    emit(export_onnx(checkpoint, output, **arguments), as_json, printing.export_lines)


@options.command()
@click.argument("model")
@options.output("The engine to write.  [default: beside the model]")
@click.option("--precision", type=_PRECISIONS, help="[default: the model's own]")
@click.option("--builder", type=click.Choice(["tensorrt", "rtx"]), help="[default: as installed]")
@click.option("--min-batch", type=int, default=1, show_default=True)
@click.option("--opt-batch", type=int, help="The size to tune for.  [default: the smallest]")
@click.option("--max-batch", type=int, help="Larger batches are split.  [default: up to 64]")
@click.option("--workspace-mib", type=int, default=4096, show_default=True)
@click.option("--timing-cache", metavar="FILE", help="Reuse kernel timings between builds.")
@click.option("--version-compatible", is_flag=True, help="Load in later TensorRT releases.")
@click.option("--hardware-compatible", is_flag=True, help="Load on any GPU from Ampere on.")
@options.stack(_GRAPH, options.device, options.as_json, options.table)
def tensorrt(model: str, output: str | None, as_json: bool, **arguments: Any) -> None:
    """Build a TensorRT engine from a checkpoint or an ONNX file."""
    from duet_export.workflows.engine import build_engine

    output = output or _beside(model, arguments["precision"], ".engine")
    emit(build_engine(model, output, **arguments), as_json, printing.engine_lines)


@options.command()
@click.argument("checkpoint")
@options.output("The library to write, with its header.  [default: beside the checkpoint]")
@click.option("--source", metavar="DIR", help="Write the two C files here; a library needs -o.")
@click.option("--for", "target", metavar="TARGET", help="wasm, aarch64-linux or x86_64-linux.")
@click.option("--prefix", default="duet", show_default=True, help="Of every name in the header.")
@click.option("--precision", type=_PRECISIONS, default="fp32", show_default=True)
@options.stack(_GRAPH, options.as_json, options.table)
def native(checkpoint: str, output: str | None, as_json: bool, **arguments: Any) -> None:
    """Compile a checkpoint to a verified C library that needs no runtime."""
    from duet_export.formats.framing import suffix_for, this_machine
    from duet_export.workflows.library import build_library

    target = arguments["target"] or this_machine()
    if not output and (arguments["target"] or not arguments["source"]):
        tag = "" if target in ("wasm", this_machine()) else f".{target}"
        output = _beside(checkpoint, arguments["precision"], tag + suffix_for(target))
    emit(build_library(checkpoint, output, **arguments), as_json, printing.library_lines)


@options.command()
@click.argument("model")
@click.option("--against", metavar="CKPT", help="Also run the full gate against this checkpoint.")
@options.stack(options.data, options.device, options.trust, options.as_json, options.table)
def verify(model: str, as_json: bool, **arguments: Any) -> None:
    """Check a file that is already written. Without --against this needs no PyTorch."""
    from duet_export.workflows.verify import verify as run

    emit(run(model, **arguments), as_json, printing.verify_lines)


@options.command(takes_checkpoints=False)
@click.argument("model")
@options.output("The model repository.", False, required=True)
@click.option("--name", help="The model's name in Triton.  [default: the file's]")
@click.option("--backend", type=click.Choice(["onnxruntime", "tensorrt", "python"]))
@click.option("--max-batch", type=int, help="1 turns batching off.  [default: up to 64]")
@click.option("--instances", type=int, default=1, show_default=True)
@click.option("--threads", type=int, default=1, show_default=True, help="For each instance.")
@click.option("--queue-delay-us", type=int, default=100, show_default=True)
@options.stack(options.device, options.as_json)
def triton(model: str, output: str, as_json: bool, **arguments: Any) -> None:
    """Add a model to a Triton Inference Server repository, as its next version."""
    from duet_export.workflows.triton import write_triton_repository

    line = "wrote version {version} of {folder} ({backend} backend)"
    emit(write_triton_repository(model, output, **arguments), as_json, lambda r: [line.format(**r)])
