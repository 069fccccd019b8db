"""A checkpoint to a verified C library, or to its C source."""

import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from duet_core import files
from duet_core.errors import BackendError, ConfigError
from duet_core.files import PathLike, check_writable, claiming, write_whole
from duet_export.backends.registry import open_model
from duet_export.formats.file import ModelFile, ModelSource
from duet_export.formats.framing import framed, suffix_for, this_machine
from duet_export.formats.metadata import LibraryInfo, Metadata
from duet_export.native.compiler import compile_library, find_compiler
from duet_export.native.source import CSource, check_prefix, check_size, write_source
from duet_export.native.weights import narrowed
from duet_export.parity.gate import Gate, GateReport, pass_gate
from duet_export.workflows.pipeline import GraphOptions, checkpoint_source, lowered


class LibraryReport(GateReport):
    """The report of `native`. The gate's figures are always of a build for this machine."""

    output: str | None
    files: list[str]  # the header, and any source
    bytes: int | None
    target: str
    ran: bool  # whether the very code that was written passed the gate


def build_library(
    checkpoint: ModelSource,
    output: PathLike | None = None,
    *,
    source: PathLike | None = None,
    target: str | None = None,
    prefix: str = "duet",
    force: bool = False,
    **keywords: Any,
) -> LibraryReport:
    """Write a library and its header to `output`, its C files to the folder `source`, or both.

    The code is first compiled for this machine and passed through its gate. If that fails,
    ParityError is raised and nothing is written. The other keywords are those of `export_onnx`.
    """
    target, options = target or this_machine(), GraphOptions("onnxruntime", **keywords)
    check_prefix(prefix)
    if output is None and (source is None or target != this_machine()):
        raise ConfigError("name a library to write; only the C source needs none, and no target")
    if output is not None and Path(output).suffix != suffix_for(target):
        raise ConfigError(f"a library for {target} must end in {suffix_for(target)}; got {output}")
    compiler = None if output is None else find_compiler(target)
    texts = [] if output is None else [Path(output).with_suffix(".h")]
    if source is not None:
        with files.reporting_output(source):
            Path(source).mkdir(parents=True, exist_ok=True)
        texts += [Path(source, prefix + suffix) for suffix in (".h", ".c")]
    for path in texts:
        check_writable(path, checkpoint, options.data, kind="C file", force=force)
    with ExitStack() as stack:
        if output is not None:
            claim = claiming(output, checkpoint, options.data, kind="library", force=force)
            stack.enter_context(claim)
        model = checkpoint_source(checkpoint, options)
        check_size(model.metadata.model)
        assert isinstance(model.weights, dict)
        weights, metadata, gate = model.weights, model.metadata, model.gate
        if options.limits():
            _, metadata, gate, statistics = lowered(model, options)
            weights = narrowed(weights, statistics, metadata.precision)
        metadata = replace(metadata, library=LibraryInfo(target=target, prefix=prefix))
        # Only an ELF assembler can include the weights as a file, which is far quicker than text.
        is_linked = source is None and target.endswith("linux") and sys.platform == "linux"
        code = write_source(weights, metadata, is_linked)
        content, figures = _gated_here(code, metadata, gate, Path(output or "model").stem)
        ran = content is not None and target == this_machine()
        if compiler is not None and not ran:
            content = metadata.to_file(partial(framed, compile_library(code, target, compiler)))
        for path in texts:  # all are on the disk before any replaces a file
            text = code.header if path.suffix == ".h" else code.code
            stack.enter_context(files.staged(path, text.encode()))
        if output is not None and content is not None:
            write_whole(output, content)
    return LibraryReport(
        output=None if output is None else str(output),
        files=[str(path) for path in texts],
        bytes=len(content) if output and content else None,
        target=target,
        ran=ran,
        **figures,
    )


def _gated_here(
    code: CSource, metadata: Metadata, gate: Gate, name: str
) -> tuple[bytes | None, GateReport]:
    """Return a library for this machine and its gate's figures, if there is a compiler."""
    try:
        compiler = find_compiler(this_machine())
    except BackendError:  # only the source was asked for, and the report says that it has not run
        return None, {}
    here = replace(metadata, library=LibraryInfo(target=this_machine(), prefix=code.prefix))
    content = here.to_file(partial(framed, compile_library(code, this_machine(), compiler, name)))
    with open_model(ModelFile("library", content, trusted=True)) as loaded:
        return content, pass_gate(loaded, gate)
