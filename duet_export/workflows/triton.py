"""Adding a model to a Triton Inference Server model repository."""

import tempfile
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import TypedDict

from filelock import FileLock

from duet_core.devices import gpu_index
from duet_core.errors import ConfigError
from duet_core.files import PathLike, reporting_output, staged
from duet_core.keywords import public
from duet_core.logs import export_log
from duet_core.messages import option
from duet_export.backends.registry import checked_metadata
from duet_export.formats.file import ModelFile, ModelSource
from duet_export.formats.metadata import EngineInfo, Metadata
from duet_export.graph.mask_form import default_max_batch
from duet_export.workflows.triton_config import Backend, Serving, fits, labels_of, model_config

# The Python backend cuts a batch into chunks itself, so a model of any size can take this many.
_PYTHON_MAX_BATCH = 64


class TritonReport(TypedDict):
    """The report of `triton`."""

    name: str
    version: int
    backend: Backend
    folder: str


@public
def write_triton_repository(
    model: ModelSource,
    repository: PathLike,
    *,
    name: str | None = None,
    backend: Backend | None = None,
    device: str | None = None,
    max_batch: int | None = None,
    instances: int = 1,
    threads: int = 1,
    queue_delay_us: int = 100,
) -> TritonReport:
    """Add an ONNX file or an engine to a repository, as the next version of the model `name`.

    Triton then takes `history` as `[batch, lookback, channels]`, and gives `forecast` as
    `[batch, horizon, channels]`, beside any other tensors that the file has. The config's
    parameters list the `channels`, and any `known` values, `quantiles` and `levels`, in order.

    Args:
        model: The file to serve.
        repository: The folder that Triton reads. It is made if it is absent.
        name: The model's name in Triton. The default is the file's.
        backend: "onnxruntime" for an ONNX file and "tensorrt" for an engine, or "python" for
            either. The last runs `Forecaster`, which checks each request.
        device: "cpu", "cuda" or "cuda:N". The default is the CPU, except for an engine.
        max_batch: The most windows in one run; 1 turns batching off. The default is up to 64.
        instances: How many copies of the model run at once.
        threads: The CPU threads of each copy.
        queue_delay_us: How many microseconds a request may wait for others to batch with.

    Raises:
        ConfigError: Triton could not serve this file, or the earlier versions would stop working.
        ModelFileError: The file is missing or damaged.
        OutputError: The repository cannot be written.
    """
    file = ModelFile.read(model)
    if file.kind == "library":
        raise ConfigError(f"{file.name} is a library, and Triton serves ONNX files and engines")
    if file.kind == "checkpoint":
        raise ConfigError("Triton serves exported models: run duet-export onnx, or export_onnx")
    metadata = checked_metadata(file)
    backend = _checked_backend(file, backend)
    gpu = gpu_index(device or file.default_device)
    if max_batch is not None and max_batch < 1:
        raise ConfigError(f"{option('max_batch')} must be at least 1, got {max_batch}")

    if metadata.engine is not None:
        _check_engine(file.name, metadata.engine, backend, gpu, max_batch)
    else:
        _check_onnx_file(file, backend, gpu)
    serving = Serving(
        name=name or Path(file.path or "model").stem,
        backend=backend,
        gpu=gpu,
        max_batch=max_batch or _usual_max_batch(metadata, backend),
        instances=instances,
        threads=threads,
        queue_delay_us=queue_delay_us,
    )
    folder = Path(repository) / serving.name
    version = _add_version(file, folder, serving, batch_was_given=max_batch is not None)
    return TritonReport(name=serving.name, version=version, backend=backend, folder=str(folder))


def _checked_backend(file: ModelFile, backend: Backend | None) -> Backend:
    usual: Backend = "tensorrt" if file.kind == "engine" else "onnxruntime"
    if backend not in (None, usual, "python"):
        raise ConfigError(f"{file.name} needs the {usual} or python backend, not {backend}")
    return backend or usual


def _usual_max_batch(metadata: Metadata, backend: Backend) -> int:
    if metadata.engine is not None:
        return metadata.engine.max_batch
    return _PYTHON_MAX_BATCH if backend == "python" else default_max_batch(metadata)


def _check_onnx_file(file: ModelFile, backend: Backend, gpu: int | None) -> None:
    """Refuse an ONNX file that Triton could not serve in this way."""
    if gpu is not None and file.metadata.precision == "int8":
        raise ConfigError("an int8 ONNX file is for CPUs; on a GPU use fp16, or an int8 engine")
    if backend == "python" or not file.edited:  # Only another tool gives a file a fixed batch.
        return
    from duet_export.backends.onnx_session import cpu_session, fixed_batch

    if batch := fixed_batch(cpu_session(file.content, threads=1)):
        raise ConfigError(
            f"{file.name} was edited to take batches of exactly {batch}, and Triton sends any "
            f"size. Give the original file, or use {option('backend', 'python')}"
        )


def _check_engine(
    name: str, engine: EngineInfo, backend: Backend, gpu: int | None, max_batch: int | None
) -> None:
    """Refuse an engine that Triton could not serve in this way."""
    if gpu is None:
        raise ConfigError("an engine runs only on a GPU")
    if backend == "python":  # Forecaster loads any engine, and fits batches to its profile.
        return
    if engine.builder == "rtx":
        raise ConfigError(
            f"{name} is a TensorRT-RTX engine, which Triton's tensorrt backend cannot load. "
            f"Rebuild it with {option('builder', 'tensorrt')}, or use {option('backend', 'python')}"
        )
    largest = max_batch or engine.max_batch
    if engine.min_batch > 1 or largest > engine.max_batch:
        raise ConfigError(
            f"Triton sends batches of 1 to {largest}, and this engine takes {engine.min_batch} to "
            f"{engine.max_batch}. Rebuild it, or lower {option('max_batch')}"
        )
    if engine.version_compatible:
        export_log.warning(
            "a version-compatible engine loads only if Triton is started as: "
            "tritonserver --backend-config=tensorrt,version-compatible=true"
        )


def _add_version(file: ModelFile, folder: Path, serving: Serving, batch_was_given: bool) -> int:
    """Write the model's next version and its config, and return the version's number."""
    signature = file.metadata.signature
    labels = labels_of(file.metadata)
    config_path = folder / "config.pbtxt"
    with reporting_output(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
    # One lock covers the check, the numbering and the write, for threads and processes alike.
    with reporting_output(folder), FileLock(folder.with_name(f".{folder.name}.lock")):
        if config_path.exists():
            earlier_config = config_path.read_text("utf-8")
            if not fits(earlier_config, signature, labels, serving.backend):
                raise ConfigError(
                    f"the versions in {folder} have another backend, other tensors, or other "
                    "channels, quantiles or time zone, and would stop working. Choose another "
                    f"{option('name')}"
                )
        if serving.backend == "tensorrt":
            serving = _within_earlier_engines(serving, folder, batch_was_given)
        config = model_config(signature, labels, serving)
        folder.mkdir(exist_ok=True)
        versions = [int(entry.name) for entry in folder.iterdir() if entry.name.isdigit()]
        version = max(versions, default=0) + 1
        # A polling server must never see half a version, so it appears by one rename.
        with tempfile.TemporaryDirectory(prefix=".incoming-", dir=folder) as scratch:
            incoming = Path(scratch, "version")
            incoming.mkdir()
            for filename, content in _files_of_version(file, serving.backend).items():
                (incoming / filename).write_bytes(content)
            with staged(config_path, config.encode()):
                incoming.rename(folder / str(version))
    return version


def _within_earlier_engines(serving: Serving, folder: Path, batch_was_given: bool) -> Serving:
    """Lower the batch limit to that of any earlier engine, which would otherwise fail to load.

    All versions of a model share one `max_batch_size`.
    """
    for path in sorted(folder.glob("[0-9]*/model.plan.json")):
        engine = Metadata.from_json(path.read_bytes(), str(path)).engine
        if engine is None or engine.max_batch >= serving.max_batch:
            continue
        reason = f"version {path.parent.name} takes batches of at most {engine.max_batch}"
        if batch_was_given:
            raise ConfigError(
                f"{reason}, and would stop loading. Remove it, or lower {option('max_batch')}"
            )
        export_log.warning("%s, so that stays the model's limit", reason)
        serving = replace(serving, max_batch=engine.max_batch)
    return serving


def _files_of_version(file: ModelFile, backend: Backend) -> dict[str, bytes]:
    """Return the contents of a version's folder, under the names that Triton looks for."""
    if file.sidecar is None:
        files = {"model.onnx": file.content}
    else:
        files = {"model.plan": file.content, "model.plan.json": file.sidecar}
    if backend == "python":
        files["model.py"] = resources.files(__package__).joinpath("triton_model.py").read_bytes()
    return files
