"""From a file to a loaded model. The file's kind and the device decide the backend."""

import importlib
from typing import Any

from duet_core.devices import available_threads, gpu_index
from duet_core.errors import ConfigError, ModelFileError, ParityError
from duet_core.extras import require_extras
from duet_core.logs import export_log
from duet_export.backends.runner import LoadedModel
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


class _FailedEdit(ModelFileError, ParityError):
    """To `load` it is a bad file, and to `verify` a failed self-test."""


def open_model(
    source: "ModelFile | ModelSource",
    device: str | None = None,
    threads: int | None = None,
    **chosen: Any,
) -> LoadedModel:
    """By default on the CPU or, for an engine, on the first GPU. ONNX Runtime takes `chosen`."""
    file = ModelFile.read(source)
    device = device or file.default_device
    hardware = "cpu" if gpu_index(device) is None else "cuda"
    if threads is not None and not (isinstance(threads, int) and 1 <= threads <= 4096):
        raise ConfigError(f"threads must be a whole number from 1 to 4096, got {threads!r}")
    if (file.kind, hardware) not in _BACKENDS:
        what = "compiled library" if hardware == "cuda" else "TensorRT engine"
        where = "CPU" if hardware == "cuda" else "GPU"
        raise ConfigError(f"{file.name} is a {what}, and runs only on a {where}")
    if chosen and (file.kind, hardware) != ("onnx", "cpu"):
        raise ConfigError("providers= and session_options= are for an ONNX file, with no device=")
    with require_extras():
        backend = importlib.import_module(_BACKENDS[file.kind, hardware])
    model: LoadedModel = backend.load(file, device, threads or available_threads(), **chosen)
    edited = file.kind != "checkpoint" and file.edited
    if edited or chosen or hardware == "cuda":  # its gate ran on other bytes or other kernels
        try:
            model.self_test()
        except BaseException as error:
            model.runner.close()
            if edited and isinstance(error, ParityError):
                raise _FailedEdit(f"{file.name} was changed after export, and {error}") from error
            raise
    if edited:
        export_log.warning(
            "%s was changed after export, so its checksum no longer applies. It passes its "
            "self-test; duet-export verify --against runs the whole gate",
            file.name,
        )
    return model


def checked_metadata(file: ModelFile) -> Metadata:
    """For a command that does not run the file: an edited one must still pass its self-test."""
    if file.kind == "onnx" and file.edited:
        open_model(file, threads=1).runner.close()
    return file.metadata
