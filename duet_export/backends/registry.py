"""From a file to a loaded model. The file's kind and the device decide the backend."""

import importlib

from duet_core.devices import available_threads, gpu_index
from duet_core.errors import ConfigError
from duet_core.imports import naming_extras
from duet_export.backends.runner import LoadedModel
from duet_export.formats.file import ModelFile, ModelSource

# Each module has `load(file, device, threads)`, and is imported only when it is needed.
_BACKENDS = {
    ("onnx", "cpu"): "duet_export.backends.onnx_cpu",
    ("onnx", "cuda"): "duet_export.backends.onnx_cuda",
    ("checkpoint", "cpu"): "duet_export.backends.pytorch",
    ("checkpoint", "cuda"): "duet_export.backends.pytorch_cuda",
    ("engine", "cuda"): "duet_export.backends.engine",
}


def open_model(
    source: ModelFile | ModelSource, device: str | None = None, threads: int | None = None
) -> LoadedModel:
    """By default on the CPU or, for an engine, on the first GPU."""
    file = source if isinstance(source, ModelFile) else ModelFile.read(source)
    device = device or file.default_device
    hardware = "cpu" if gpu_index(device) is None else "cuda"
    if threads is not None and not (isinstance(threads, int) and 1 <= threads <= 4096):
        raise ConfigError(f"threads must be a whole number from 1 to 4096, got {threads!r}")
    if (file.kind, hardware) not in _BACKENDS:
        raise ConfigError(f"{file.name} is a TensorRT engine, and runs only on a GPU")
    with naming_extras():
        backend = importlib.import_module(_BACKENDS[file.kind, hardware])
    model: LoadedModel = backend.load(file, device, threads or available_threads())
    if hardware == "cuda":  # its gate may have run on other hardware
        try:
            model.self_test()
        except BaseException:
            model.runner.close()
            raise
    return model
