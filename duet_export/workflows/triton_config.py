"""The text of a model's config.pbtxt for Triton Inference Server."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from duet_core.data.arrays import KNOWN
from duet_core.errors import ConfigError
from duet_core.messages import option
from duet_export.formats.metadata import Metadata
from duet_export.formats.signature import Signature

Backend = Literal["onnxruntime", "tensorrt", "python"]

# Labels say what the tensors' axes mean. Clients read them as JSON from the config's parameters.
Labels = Mapping[str, object]

# TF32 would break the fp32 tolerance. Engines are built without it, and Forecaster turns it off for
# the Python backend, so only Triton's own ONNX Runtime needs this.
_WITHOUT_TF32 = (
    'optimization { execution_accelerators { gpu_execution_accelerator [ { name: "cuda" '
    'parameters { key: "use_tf32" value: "0" } } ] } }'
)


@dataclass(frozen=True, kw_only=True)
class Serving:
    """How Triton should run a model."""

    name: str
    backend: Backend
    gpu: int | None  # None is the CPU.
    max_batch: int
    instances: int = 1
    threads: int = 1
    queue_delay_us: int = 100

    def __post_init__(self) -> None:
        # The name is also a folder's, so it must not lead out of the repository or be hidden.
        if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]*", self.name):
            raise ConfigError(
                f"{self.name!r} cannot be a Triton model's name; give one with {option('name')}"
            )
        _check_at_least("instances", self.instances, 1)
        _check_at_least("threads", self.threads, 1)
        _check_at_least("queue_delay_us", self.queue_delay_us, 0)


def _check_at_least(keyword: str, value: int, least: int) -> None:
    if value < least:
        raise ConfigError(f"{option(keyword)} must be at least {least}, got {value}")


def labels_of(metadata: Metadata) -> Labels:
    """Return what a client needs to fill and read the tensors."""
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


def model_config(signature: Signature, labels: Labels, serving: Serving) -> str:
    """Return the whole of config.pbtxt."""
    backend = serving.backend
    place = "kind: KIND_CPU" if serving.gpu is None else f"kind: KIND_GPU gpus: [ {serving.gpu} ]"
    lines = [f'name: "{serving.name}"', f"max_batch_size: {serving.max_batch}"]
    lines += _interface_lines(signature, labels, backend)
    lines.append("version_policy { all { } }")
    lines.append(f"instance_group [ {{ count: {serving.instances} {place} }} ]")
    if serving.max_batch > 1:
        delay = serving.queue_delay_us
        lines.append(f"dynamic_batching {{ max_queue_delay_microseconds: {delay} }}")

    # Triton warms up with zeros, which need not be valid known values. The Python backend would
    # refuse those, and its self-test warms it up instead.
    refuses_zeros = backend == "python" and KNOWN in signature.inputs
    if not refuses_zeros:
        lines += [_warm_up(signature, batch) for batch in sorted({1, serving.max_batch})]

    # The tensorrt backend gets no CUDA graphs: with them it is reported to repeat earlier answers.
    if backend == "onnxruntime":
        if serving.gpu is not None:
            lines.append(_WITHOUT_TF32)
        lines.append(_parameter("intra_op_thread_count", str(serving.threads)))
    elif backend == "python":
        lines.append(_parameter("threads", str(serving.threads)))
    return "\n".join(lines) + "\n"


def fits(config: str, signature: Signature, labels: Labels, backend: Backend) -> bool:
    """Tell whether the versions that `config` serves have these tensors, labels and backend."""
    present = _without_spaces(config)
    tensor_count = len(re.findall(r"(?:input|output)\[\{name:", present))
    if tensor_count != len(signature.tensors):
        return False
    # Every other label goes with a tensor, so only this one can be dropped unnoticed.
    if 'key:"timezone"' in present and "timezone" not in labels:
        return False
    wanted = _interface_lines(signature, labels, backend)
    return all(_without_spaces(line) in present for line in wanted)


def _without_spaces(text: str) -> str:
    return re.sub(r"\s", "", text)


def _interface_lines(signature: Signature, labels: Labels, backend: Backend) -> list[str]:
    """Return the lines that all versions of one model must agree on."""
    lines = [f'backend: "{backend}"']
    for side, shapes in (("input", signature.inputs), ("output", signature.outputs)):
        for name, shape in shapes.items():
            lines.append(f'{side} [ {{ name: "{name}" {_type_and_shape(shape)} }} ]')
    lines += [_parameter(key, json.dumps(value)) for key, value in labels.items()]
    return lines


def _type_and_shape(shape: tuple[int, ...]) -> str:
    return f"data_type: TYPE_FP32 dims: [ {', '.join(map(str, shape))} ]"


def _warm_up(signature: Signature, batch: int) -> str:
    samples = " ".join(
        f'inputs {{ key: "{name}" value {{ {_type_and_shape(shape)} zero_data: true }} }}'
        for name, shape in signature.inputs.items()
    )
    return f'model_warmup {{ name: "batch_{batch}" batch_size: {batch} {samples} }}'


def _parameter(key: str, text: str) -> str:
    # JSON quotes ASCII text as protobuf's text format does.
    return f'parameters {{ key: "{key}" value {{ string_value: {json.dumps(text)} }} }}'
