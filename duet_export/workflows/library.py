"""A checkpoint to a verified C library, or to its C source."""

import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple, Unpack

from msgspec.structs import replace

from duet_core.errors import BackendError, ConfigError
from duet_core.files import PathLike, check_writable, claiming, reporting_output, write_model
from duet_core.keywords import public
from duet_core.messages import option
from duet_export.backends.registry import open_model
from duet_export.formats.file import ModelFile, ModelSource, as_checkpoint
from duet_export.formats.framing import framed, suffix_for, this_machine
from duet_export.formats.metadata import LibraryInfo, Metadata
from duet_export.native.compiler import compile_library, find_compiler
from duet_export.native.low_precision import rounded_layers
from duet_export.native.source import CSource, check_prefix, check_size, write_source
from duet_export.parity.gate import Gate, GateReport, pass_gate
from duet_export.workflows.pipeline import GraphKeywords, GraphOptions, checkpoint_source, lowered


class LibraryReport(GateReport):
    """The report of `native`. The gate's figures are always of a build for this machine."""

    output: str | None
    files: list[str]  # These are the header, and any source.
    bytes: int | None
    target: str
    ran: bool  # This is true if the very code that was written passed the gate.


class _Translation(NamedTuple):
    """A model in C, and the gate that its compiled code must pass."""

    code: CSource
    metadata: Metadata
    gate: Gate


@public
def build_library(
    checkpoint: ModelSource,
    output: PathLike | None = None,
    *,
    source: PathLike | None = None,
    target: str | None = None,
    prefix: str = "duet",
    force: bool = False,
    **keywords: Unpack[GraphKeywords],
) -> LibraryReport:
    """Compile a checkpoint to a C library that needs no runtime, or write its C source, or both.

    The library maps `[batch, lookback, channels]`, and any known values, to
    `[batch, arrays, horizon, channels]`. Its header says which arrays those are. The code is first
    compiled for this machine and passed through its gate.

    Args:
        checkpoint: A checkpoint's path, a `Checkpoint`, or a `Forecaster` from `fit`.
        output: The library to write. Its header goes beside it.
        source: A folder for `PREFIX.c` and `PREFIX.h`. Writing only those needs no compiler.
        target: "wasm", "aarch64-linux" or "x86_64-linux". The default is this machine.
        prefix: The start of every public name, so that several models can be linked together.
        force: Whether to replace a file that is no library or C file of ours.
        **keywords: Those of `export_onnx`, such as `precision`, `level` and `data`.

    Raises:
        ParityError: The code failed its gate. Nothing was written.
        BackendError: No compiler was found, or it failed.
        ConfigError: An argument is wrong, or the model is too large to gain from C.
        ModelFileError: `checkpoint` is no checkpoint.
        OutputError: A file cannot be written.
    """
    options = GraphOptions.from_keywords("onnxruntime", keywords)
    target = target or this_machine()
    check_prefix(prefix)
    _check_output(output, source, target)
    # A missing compiler is reported now, before the slow work.
    compiler = None if output is None else find_compiler(target)
    text_paths = _text_paths(output, source, prefix)
    for path in text_paths:
        check_writable(path, checkpoint, options.data, kind="C file", force=force)

    with ExitStack() as stack:
        if output is not None:
            claim = claiming(output, checkpoint, options.data, kind="library", force=force)
            stack.enter_context(claim)
        # Only an assembler for ELF can include the weights as a file, and users get no such file.
        blob_as_file = source is None and target.endswith("linux") and sys.platform == "linux"
        info = LibraryInfo(target=target, prefix=prefix)
        translation = _translated(checkpoint, options, info, blob_as_file)

        name = Path(output or "model").stem
        is_for_this_machine = output is not None and target == this_machine()
        library, figures = _gated_on_this_machine(translation, name, portable=is_for_this_machine)
        ran = library is not None and target == this_machine()
        if compiler is not None and not ran:
            library = _compiled(translation, target, compiler, name)
        _write(output, library, text_paths, translation.code)

    return LibraryReport(
        output=None if output is None else str(output),
        files=[str(path) for path in text_paths],
        bytes=len(library) if output and library else None,
        target=target,
        ran=ran,
        **figures,
    )


def _check_output(output: PathLike | None, source: PathLike | None, target: str) -> None:
    if output is None:
        if source is None or target != this_machine():
            raise ConfigError(
                f"name a library to write. Only {option('source')} needs none, and it then takes "
                f"no {option('target', flag='for')}"
            )
    elif Path(output).suffix != suffix_for(target):
        raise ConfigError(f"a library for {target} must end in {suffix_for(target)}; got {output}")


def _text_paths(output: PathLike | None, source: PathLike | None, prefix: str) -> list[Path]:
    """Return the paths of the headers and of any source, and make the source's folder."""
    paths = []
    if output is not None:
        paths.append(Path(output).with_suffix(".h"))
    if source is not None:
        with reporting_output(source):
            Path(source).mkdir(parents=True, exist_ok=True)
        paths.append(Path(source, f"{prefix}.h"))
        paths.append(Path(source, f"{prefix}.c"))
    return paths


def _translated(
    checkpoint: ModelSource, options: GraphOptions, info: LibraryInfo, blob_as_file: bool
) -> _Translation:
    loaded = as_checkpoint(checkpoint)
    check_size(loaded.config)
    model = checkpoint_source(loaded, options)
    assert isinstance(model.weights, dict)
    metadata = model.metadata
    gate = model.gate
    rounded = {}
    if options.limits():
        low = lowered(model, options)
        metadata = low.metadata
        gate = low.gate
        rounded = rounded_layers(model.weights, low.statistics, metadata)
    metadata = replace(metadata, library=info)
    code = write_source(model.weights, metadata, rounded, blob_as_file)
    return _Translation(code, metadata, gate)


def _compiled(
    translation: _Translation, target: str, compiler: list[str], name: str, portable: bool = True
) -> bytes:
    """Return a library's whole file: its machine code, and then its metadata."""
    info = LibraryInfo(target=target, prefix=translation.code.prefix)
    machine_code = compile_library(translation.code, target, compiler, name, portable)
    return replace(translation.metadata, library=info).to_file(partial(framed, machine_code))


def _gated_on_this_machine(
    translation: _Translation, name: str, portable: bool
) -> tuple[bytes | None, GateReport]:
    """Return a library for this machine and its gate's figures, if there is a compiler.

    It must be `portable` if it is the one that the user gets.
    """
    try:
        compiler = find_compiler(this_machine())
    except BackendError:
        # Only the source was asked for, and the report will say that it has not run.
        return None, {}
    library = _compiled(translation, this_machine(), compiler, name, portable)
    with open_model(ModelFile("library", library, trusted=True)) as model:
        return library, pass_gate(model, translation.gate)


def _write(
    output: PathLike | None, library: bytes | None, text_paths: list[Path], code: CSource
) -> None:
    """Write all of the files, or none."""
    texts = {
        path: (code.header if path.suffix == ".h" else code.code).encode() for path in text_paths
    }
    if output is not None and library is not None:
        write_model(output, library, beside=texts)
        return
    header_path, code_path = text_paths
    write_model(code_path, texts[code_path], beside={header_path: texts[header_path]})
