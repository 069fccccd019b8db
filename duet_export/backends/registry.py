"""From a file to a loaded model. The file's kind and the device decide the backend."""

import importlib
from collections.abc import Sequence
from functools import partial
from typing import Any

from duet_core.devices import available_threads, gpu_index
from duet_core.errors import ConfigError, ModelFileError, ParityError
from duet_core.extras import require_extras
from duet_core.logs import export_log
from duet_core.messages import option
from duet_export.backends.runner import LoadedModel, Provider, SessionChoices
from duet_export.formats.file import ModelFile, ModelSource
from duet_export.formats.metadata import Metadata

# Each module has `load(file, device, threads)`, and is imported only when it is needed.
_BACKENDS = {
    ("onnx", "cpu"): "duet_export.backends.onnx_cpu",
    ("onnx", "cuda"): "duet_export.backends.onnx_cuda",
    ("checkpoint", "cpu"): "duet_export.backends.pytorch",
    ("checkpoint", "cuda"): "duet_export.backends.pytorch",
    ("library", "cpu"): "duet_export.backends.library",
    ("engine", "cuda"): "duet_export.backends.engine",
}

# No machine has more cores, so a larger number is a mistake that would exhaust the memory.
_MOST_THREADS = 4096

_TF32_ADVICE = (
    "On a GPU the usual cause is TF32, which rounds the inputs of every product. The CUDA provider "
    "must keep use_tf32 at 0. The TensorRT provider has no such option, so set "
    "NVIDIA_TF32_OVERRIDE=0 before the process starts. For an engine, run 'trtexec --noTF32'"
)


class _FailedEditError(ModelFileError, ParityError):
    """An edited file failed its self-test. `load` reports a bad file, and `verify` a failure."""


def open_model(
    source: ModelSource,
    device: str | None = None,
    threads: int | None = None,
    *,
    providers: str | Sequence[Provider] | None = None,
    session_options: Any = None,
) -> LoadedModel:
    """Load a model, by default on the CPU or, if it is an engine, on the first GPU.

    `providers` and `session_options` go to ONNX Runtime. The self-test runs now wherever the
    gate ran on other bytes or other kernels than those that will serve.
    """
    file = ModelFile.read(source)
    device = device or file.default_device
    hardware = "cpu" if gpu_index(device) is None else "cuda"
    choices = SessionChoices(providers, session_options)
    _check_arguments(file, hardware, threads, choices)
    with require_extras():
        backend = importlib.import_module(_BACKENDS[file.kind, hardware])

    load = partial(backend.load, choices=choices) if choices else backend.load
    model: LoadedModel = load(file, device, threads or available_threads())

    was_edited = file.kind != "checkpoint" and file.edited
    differs_from_gate = was_edited or bool(choices) or hardware == "cuda"
    # A graph that was written for one forecast has no self-test, and never reaches the disk.
    if differs_from_gate and (was_edited or model.metadata.self_test is not None):
        try:
            _run_self_test(model, file, was_edited)
        except BaseException:
            model.runner.close()
            raise
    return model


def _check_arguments(
    file: ModelFile, hardware: str, threads: int | None, choices: SessionChoices
) -> None:
    if threads is not None and not (isinstance(threads, int) and 1 <= threads <= _MOST_THREADS):
        raise ConfigError(
            f"{option('threads')} must be a whole number from 1 to {_MOST_THREADS}, got {threads!r}"
        )
    if file.kind == "library" and hardware == "cuda":
        raise ConfigError(f"{file.name} is a compiled library, and runs only on a CPU")
    if file.kind == "engine" and hardware == "cpu":
        raise ConfigError(f"{file.name} is a TensorRT engine, and runs only on a GPU")
    if choices and (file.kind != "onnx" or hardware != "cpu"):
        raise ConfigError(
            f"{option('providers')} and {option('session_options')} are for an ONNX file, with no "
            f"{option('device')}"
        )


def _run_self_test(model: LoadedModel, file: ModelFile, was_edited: bool) -> None:
    """Run the self-test, and add its likely cause to any failure."""
    try:
        model.self_test()
    except ParityError as error:
        failure = str(error)
        # Only the runner for a user's own providers can have TF32 on.
        if getattr(model.runner, "may_use_tf32", False):
            failure = f"{failure}. {_TF32_ADVICE}"
        if was_edited:
            raise _FailedEditError(
                f"{file.name} was changed after export, and {failure}"
            ) from error
        raise ParityError(failure) from error
    if was_edited:
        export_log.warning(
            "%s was changed after export, so its checksum no longer applies. It passes its "
            "self-test; duet-export verify --against runs the whole gate",
            file.name,
        )


def checked_metadata(file: ModelFile) -> Metadata:
    """Return the metadata for a command that does not run the file.

    An edited file must still pass its self-test.
    """
    if file.kind == "onnx" and file.edited:
        open_model(file, threads=1).runner.close()
    return file.metadata
