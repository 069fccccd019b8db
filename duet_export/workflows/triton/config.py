"""A Triton model's config.pbtxt."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from duet_core.data.tensors import KNOWN
from duet_core.errors import ConfigError
from duet_export.formats.signature import Signature

Backend = Literal["onnxruntime", "tensorrt", "python"]
Labels = Mapping[str, object]  # what the tensors' axes mean, for clients to read as JSON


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
                f"{self.name!r} cannot be a Triton model's name; choose one with --name"
            )
        if min(self.instances, self.threads) < 1 or self.queue_delay_us < 0:
            raise ConfigError(
                "--instances and --threads must be at least 1, and --queue-delay-us at least 0"
            )


def model_config(signature: Signature, labels: Labels, serving: Serving) -> str:
    """Return the text of a model's config.pbtxt."""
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
