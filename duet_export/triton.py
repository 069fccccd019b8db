"""Writing a Triton Inference Server model repository."""

import json
import re
import shutil
import tempfile
from importlib import resources
from pathlib import Path
from typing import Any, Literal

from duet_core.devices import gpu_index
from duet_core.errors import ConfigError
from duet_core.files import PathLike, reporting_output, staged
from duet_export.runtime.loading import ModelFile
from duet_export.runtime.metadata import INPUT, OUTPUT, Metadata

Backend = Literal["onnxruntime", "tensorrt", "python"]


def write_triton_repository(
    model: PathLike,
    repository: PathLike,
    *,
    name: str | None = None,
    backend: Backend | None = None,
    device: str | None = None,
    max_batch: int | None = None,
    instances: int = 1,
    threads: int = 1,
    queue_delay_us: int = 100,
) -> dict[str, Any]:
    """Add `model` to the repository as the next version of `name`, keeping earlier ones."""
    file = ModelFile.read(model)
    if file.kind == "checkpoint":
        raise ConfigError(f"Triton serves exported models. First run: duet-export onnx {file.name}")
    metadata = file.metadata()
    backend = backend or ("tensorrt" if file.kind == "engine" else "onnxruntime")
    gpu = gpu_index(device or file.default_device)
    max_batch = _check(file, metadata, backend, gpu, max_batch)
    name = name or Path(file.name).stem
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]*", name):
        raise ConfigError(f"{name!r} cannot be a Triton model's name; choose one with --name")
    if min(instances, threads) < 1 or queue_delay_us < 0:
        raise ConfigError(
            "--instances and --threads must be at least 1, and --queue-delay-us at least 0"
        )

    folder = Path(repository) / name
    config = _config(name, metadata, backend, gpu, max_batch, instances, threads, queue_delay_us)
    with reporting_output(folder):
        _check_same_interface(folder / "config.pbtxt", metadata, backend)
        folder.mkdir(parents=True, exist_ok=True)
        versions = [int(entry.name) for entry in folder.iterdir() if entry.name.isdigit()]
        version = max(versions, default=0) + 1
        # A polling server must never see half a version, so it appears by one rename.
        scratch = Path(tempfile.mkdtemp(prefix=".incoming-", dir=folder))
        try:
            (scratch / "version").mkdir()
            for filename, content in _files(file, backend).items():
                (scratch / "version" / filename).write_bytes(content)
            with staged(folder / "config.pbtxt", config.encode()):
                (scratch / "version").rename(folder / str(version))
        finally:
            shutil.rmtree(scratch)
    return {"name": name, "version": version, "backend": backend, "folder": str(folder)}


def _check(
    file: ModelFile, metadata: Metadata, backend: str, gpu: int | None, max_batch: int | None
) -> int:
    """Refuse what Triton could not serve, and return the batch limit."""
    engine = metadata.engine
    allowed = ("tensorrt" if engine else "onnxruntime", "python")
    if backend not in allowed:
        raise ConfigError(f"{file.name} needs the {' or '.join(allowed)} backend, not {backend}")
    if max_batch is not None and max_batch < 1:
        raise ConfigError(f"--max-batch must be at least 1, got {max_batch}")
    if engine is None:
        if gpu is not None and metadata.precision == "int8":
            raise ConfigError("an int8 ONNX file is for CPUs; on a GPU use fp16, or an int8 engine")
        return max_batch or 64
    if gpu is None:
        raise ConfigError("an engine runs only on a GPU")
    if backend == "tensorrt":
        if engine.builder == "rtx":
            raise ConfigError(
                f"{file.name} is a TensorRT-RTX engine, which Triton's tensorrt backend cannot "
                "load. Rebuild it with --builder tensorrt, or use --backend python"
            )
        if engine.min_batch > 1 or (max_batch or 0) > engine.max_batch:
            raise ConfigError(
                f"Triton sends batches of 1 to {max_batch or engine.max_batch}, and this engine "
                f"takes {engine.min_batch} to {engine.max_batch}. Rebuild it, or lower --max-batch"
            )
    return max_batch or engine.max_batch


def _interface(metadata: Metadata, backend: str) -> list[str]:
    config = metadata.model
    tensors = (("input", INPUT, config.lookback), ("output", OUTPUT, config.horizon))
    return [
        f'backend: "{backend}"',
        *(
            f'{side} [ {{ name: "{name}" data_type: TYPE_FP32 '
            f"dims: [ {steps}, {config.channels} ] }} ]"
            for side, name, steps in tensors
        ),
    ]


def _channels_line(metadata: Metadata) -> str:
    """The names, for clients to read. JSON's quoting of ASCII text is protobuf's as well."""
    names = json.dumps(json.dumps(metadata.table.channels))
    return f'parameters {{ key: "channels" value {{ string_value: {names} }} }}'


def _check_same_interface(path: Path, metadata: Metadata, backend: str) -> None:
    if not path.exists():
        return
    present = re.sub(r"\s", "", path.read_text(encoding="utf-8"))
    lines = [*_interface(metadata, backend), _channels_line(metadata)]
    if not all(re.sub(r"\s", "", line) in present for line in lines):
        raise ConfigError(
            f"the versions in {path.parent} have another backend, other sizes or other channels, "
            "and would stop working. Choose another --name"
        )


def _config(
    name: str,
    metadata: Metadata,
    backend: str,
    gpu: int | None,
    max_batch: int,
    instances: int,
    threads: int,
    queue_delay_us: int,
) -> str:
    config = metadata.model
    place = "kind: KIND_CPU" if gpu is None else f"kind: KIND_GPU gpus: [ {gpu} ]"
    sample = f"data_type: TYPE_FP32 dims: [ {config.lookback}, {config.channels} ] zero_data: true"
    lines = [
        f'name: "{name}"',
        f"max_batch_size: {max_batch}",
        *_interface(metadata, backend),
        "version_policy { all { } }",
        f"instance_group [ {{ count: {instances} {place} }} ]",
        _channels_line(metadata),
    ]
    if max_batch > 1:
        lines.append(f"dynamic_batching {{ max_queue_delay_microseconds: {queue_delay_us} }}")
    lines += [
        f'model_warmup {{ name: "batch_{size}" batch_size: {size} '
        f'inputs {{ key: "{INPUT}" value {{ {sample} }} }} }}'
        for size in sorted({1, max_batch})
    ]
    if backend == "onnxruntime" and gpu is not None:
        # Engines are built with TF32 off, and Forecaster turns it off for the Python backend.
        lines.append(
            'optimization { execution_accelerators { gpu_execution_accelerator [ { name: "cuda" '
            'parameters { key: "use_tf32" value: "0" } } ] } }'
        )
    if backend != "tensorrt":
        key = "threads" if backend == "python" else "intra_op_thread_count"
        lines.append(f'parameters {{ key: "{key}" value {{ string_value: "{threads}" }} }}')
    return "\n".join(lines) + "\n"


def _files(file: ModelFile, backend: str) -> dict[str, bytes]:
    files = {"model.onnx": file.content}
    if file.sidecar is not None:
        files = {"model.plan": file.content, "model.plan.json": file.sidecar}
    if backend == "python":
        files["model.py"] = resources.files("duet_export").joinpath("triton_model.py").read_bytes()
    return files
