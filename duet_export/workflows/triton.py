"""Writing a Triton Inference Server model repository."""

import json
import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path
from typing import Literal, TypedDict

from filelock import FileLock

from duet_core.data.arrays import KNOWN
from duet_core.devices import gpu_index
from duet_core.errors import ConfigError
from duet_core.files import PathLike, reporting_output, staged
from duet_core.logs import export_log
from duet_export.backends.registry import checked_metadata
from duet_export.formats.file import ModelFile, ModelSource
from duet_export.formats.metadata import Metadata, Signature
from duet_export.graph.mask_form import default_max_batch

Backend = Literal["onnxruntime", "tensorrt", "python"]
Labels = Mapping[str, object]  # what the tensors' axes mean, for clients to read as JSON


class TritonReport(TypedDict):
    """The report of `triton`."""

    name: str
    version: int
    backend: Backend
    folder: str


@dataclass(frozen=True, kw_only=True)
class Serving:
    """How Triton should run a model."""

    name: str
    backend: Backend
    gpu: int | None
    max_batch: int
    instances: int = 1
    threads: int = 1
    queue_delay_us: int = 100

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]*", self.name):
            raise ConfigError(
                f"{self.name!r} cannot be a Triton model's name; give one with --name"
            )
        if min(self.instances, self.threads) < 1 or self.queue_delay_us < 0:
            raise ConfigError(
                "--instances and --threads must be at least 1, and --queue-delay-us at least 0"
            )


def write_triton_repository(
    model: ModelSource,
    repository: PathLike,
    *,
    name: str | None = None,
    backend: Backend | None = None,
    device: str | None = None,
    max_batch: int | None = None,
    **more: int,
) -> TritonReport:
    """Add `model` to the repository as the next version of `name`. `more` is for `Serving`."""
    file = ModelFile.read(model)
    if file.kind == "library":
        raise ConfigError(f"{file.name} is a library, and Triton serves ONNX files and engines")
    if file.kind == "checkpoint":
        raise ConfigError("Triton serves exported models: run duet-export onnx, or export_onnx")
    backend = backend or ("tensorrt" if file.kind == "engine" else "onnxruntime")
    gpu = gpu_index(device or file.default_device)
    name = name or Path(file.path or "model").stem
    limit = _batch_limit(file, backend, gpu, max_batch)
    serving = Serving(name=name, backend=backend, gpu=gpu, max_batch=limit, **more)
    return _add_version(file, Path(repository) / serving.name, serving, max_batch)


def _add_version(
    file: ModelFile, folder: Path, serving: Serving, asked_batch: int | None
) -> TritonReport:
    signature, labels = file.metadata.signature, _labels(file.metadata)
    backend = serving.backend
    with reporting_output(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
    # One lock over the check, the numbering and the write, between threads and processes alike.
    with reporting_output(folder), FileLock(folder.with_name(f".{folder.name}.lock")):
        present = folder / "config.pbtxt"
        if present.exists() and not fits(present.read_text("utf-8"), signature, labels, backend):
            raise ConfigError(
                f"the versions in {folder} have another backend, other tensors or other channels, "
                "and would stop working. Choose another --name"
            )
        if backend == "tensorrt":
            serving = _within_earlier_engines(serving, folder, asked_batch)
        config = model_config(signature, labels, serving)
        folder.mkdir(exist_ok=True)
        versions = [int(entry.name) for entry in folder.iterdir() if entry.name.isdigit()]
        version = max(versions, default=0) + 1
        # A polling server must never see half a version, so it appears by one rename.
        with tempfile.TemporaryDirectory(prefix=".incoming-", dir=folder) as scratch:
            (incoming := Path(scratch, "version")).mkdir()
            for filename, content in _files(file, backend).items():
                (incoming / filename).write_bytes(content)
            with staged(present, config.encode()):
                incoming.rename(folder / str(version))
    return TritonReport(name=serving.name, version=version, backend=backend, folder=str(folder))


def _labels(metadata: Metadata) -> Labels:
    """What a client needs to fill and read the tensors."""
    labels: dict[str, object] = {"channels": metadata.table.channels}
    if metadata.table.known:
        labels["known"] = [
            {"name": feature.name, "kind": feature.kind, "categories": feature.categories}
            for feature in metadata.table.known
        ]
    if metadata.table.timezone:
        labels["timezone"] = metadata.table.timezone
    if metadata.model.quantiles:
        labels["quantiles"] = metadata.model.quantiles
    if metadata.model.sums:
        labels["sum_quantiles"] = metadata.model.quantiles
    if metadata.levels:
        labels["levels"] = metadata.levels
    return labels


def _within_earlier_engines(serving: Serving, folder: Path, asked: int | None) -> Serving:
    """All versions share one max_batch_size, and an engine with a smaller profile fails to load."""
    for path in sorted(folder.glob("[0-9]*/model.plan.json")):
        engine = Metadata.from_json(path.read_bytes(), str(path)).engine
        if engine is None or engine.max_batch >= serving.max_batch:
            continue
        reason = f"version {path.parent.name} takes batches of at most {engine.max_batch}"
        if asked is not None:
            raise ConfigError(f"{reason}, and would stop loading. Remove it, or lower --max-batch")
        export_log.warning("%s, so that stays the model's limit", reason)
        serving = replace(serving, max_batch=engine.max_batch)
    return serving


def _batch_limit(file: ModelFile, backend: str, gpu: int | None, max_batch: int | None) -> int:
    """Refuse what Triton could not serve, and return the batch limit."""
    metadata = checked_metadata(file)
    engine = metadata.engine
    allowed = ("tensorrt" if engine else "onnxruntime", "python")
    if backend not in allowed:
        raise ConfigError(f"{file.name} needs the {' or '.join(allowed)} backend, not {backend}")
    if max_batch is not None and max_batch < 1:
        raise ConfigError(f"--max-batch must be at least 1, got {max_batch}")
    if engine is None:
        if gpu is not None and metadata.precision == "int8":
            raise ConfigError("an int8 ONNX file is for CPUs; on a GPU use fp16, or an int8 engine")
        # The Python backend cuts a batch into chunks; ONNX Runtime's runs it whole.
        return max_batch or (64 if backend == "python" else default_max_batch(metadata))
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
        if engine.version_compatible:
            export_log.warning(
                "Triton loads a version-compatible engine only if it is started with "
                "--backend-config=tensorrt,version-compatible=true"
            )
    return max_batch or engine.max_batch


def _files(file: ModelFile, backend: str) -> dict[str, bytes]:
    files = {"model.onnx": file.content}
    if file.sidecar is not None:
        files = {"model.plan": file.content, "model.plan.json": file.sidecar}
    if backend == "python":
        files["model.py"] = resources.files(__package__).joinpath("triton_model.py").read_bytes()
    return files


def model_config(signature: Signature, labels: Labels, serving: Serving) -> str:
    backend, gpu = serving.backend, serving.gpu
    place = "kind: KIND_CPU" if gpu is None else f"kind: KIND_GPU gpus: [ {gpu} ]"
    lines = [
        f'name: "{serving.name}"',
        f"max_batch_size: {serving.max_batch}",
        *_interface(signature, labels, backend),
        "version_policy { all { } }",
        f"instance_group [ {{ count: {serving.instances} {place} }} ]",
    ]
    if serving.max_batch > 1:
        delay = serving.queue_delay_us
        lines.append(f"dynamic_batching {{ max_queue_delay_microseconds: {delay} }}")
    # Zeros need not be valid known values, which the Python backend refuses. It warms itself up.
    if backend != "python" or KNOWN not in signature.inputs:
        lines += [_warm_up(signature, size) for size in sorted({1, serving.max_batch})]
    if backend == "onnxruntime" and gpu is not None:
        # Engines are built with TF32 off, and Forecaster turns it off for the Python backend.
        lines.append(
            'optimization { execution_accelerators { gpu_execution_accelerator [ { name: "cuda" '
            'parameters { key: "use_tf32" value: "0" } } ] } }'
        )
    # The tensorrt backend gets no CUDA graphs: with them it is reported to repeat earlier answers.
    if backend != "tensorrt":
        key = "threads" if backend == "python" else "intra_op_thread_count"
        lines.append(_parameter(key, str(serving.threads)))
    return "\n".join(lines) + "\n"


def fits(config: str, signature: Signature, labels: Labels, backend: Backend) -> bool:
    """Whether the versions that `config` serves have these very tensors and this backend."""
    present = re.sub(r"\s", "", config)
    wanted = [re.sub(r"\s", "", line) for line in _interface(signature, labels, backend)]
    tensors = len(re.findall(r"(?:input|output)\[\{name:", present))
    return tensors == len(signature.tensors) and all(line in present for line in wanted)


def _interface(signature: Signature, labels: Labels, backend: Backend) -> list[str]:
    lines = [f'backend: "{backend}"']
    for side, shapes in (("input", signature.inputs), ("output", signature.outputs)):
        for name, shape in shapes.items():
            lines.append(f'{side} [ {{ name: "{name}" {_typed(shape)} }} ]')
    return lines + [_parameter(key, json.dumps(value)) for key, value in labels.items()]


def _typed(shape: tuple[int, ...]) -> str:
    return f"data_type: TYPE_FP32 dims: [ {', '.join(map(str, shape))} ]"


def _warm_up(signature: Signature, size: int) -> str:
    samples = " ".join(
        f'inputs {{ key: "{name}" value {{ {_typed(shape)} zero_data: true }} }}'
        for name, shape in signature.inputs.items()
    )
    return f'model_warmup {{ name: "batch_{size}" batch_size: {size} {samples} }}'


def _parameter(key: str, text: str) -> str:
    # JSON's quoting of ASCII text is protobuf's as well.
    return f'parameters {{ key: "{key}" value {{ string_value: {json.dumps(text)} }} }}'
