"""The one protocol that every backend meets, and a runner together with its metadata."""

from dataclasses import dataclass
from typing import Protocol, Self, runtime_checkable

from duet_core.data.arrays import Float32
from duet_core.data.tensors import FORECAST, Tensors
from duet_export.formats.metadata import Metadata
from duet_export.formats.selftest import SelfTestResult

BASELINE = "pytorch-literal"  # the backend that speed-ups are measured against


class Runner(Protocol):
    """Safe to call from several threads."""

    backend: str

    def __call__(self, inputs: Tensors) -> dict[str, Float32]:
        """Contiguous inputs of at least one window in; arrays that the caller owns out."""

    def close(self) -> None: ...


@runtime_checkable
class TimedOnGpu(Protocol):
    def device_seconds(self, batch: int) -> float:
        """Time one more run on inputs that are on the GPU already."""


@dataclass(frozen=True)
class LoadedModel:
    runner: Runner
    metadata: Metadata
    device: str = "cpu"

    def forecast(self, inputs: Tensors) -> Float32:
        return self.runner(inputs)[FORECAST]

    def self_test(self) -> SelfTestResult:
        test, limits = self.metadata.self_test, self.metadata.limits
        max_rms = limits.max_rms if limits else None
        return test.judge(self.forecast(test.inputs()), self.metadata.scaling, max_rms)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.runner.close()
