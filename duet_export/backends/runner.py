"""The one protocol that every backend meets, and a runner together with its metadata."""

from dataclasses import dataclass
from typing import Protocol, Self, runtime_checkable

import numpy as np

from duet_core.data.arrays import Float32
from duet_core.data.forecast import Forecast, interval_quantiles
from duet_core.data.tensors import HISTORY, LOWER, UPPER, Tensors
from duet_core.errors import ParityError
from duet_export.formats.metadata import Metadata
from duet_export.formats.selftest import SelfTestResult, allowed_error

BASELINE = "pytorch-literal"  # the backend that speed-ups are measured against


class Runner(Protocol):
    """Runs a model on named arrays. It is safe to call from several threads."""

    backend: str

    def __call__(self, inputs: Tensors) -> dict[str, Float32]:
        """Contiguous inputs of at least one window in; arrays that the caller owns out."""

    def close(self) -> None:
        """Release what the runner holds."""


@runtime_checkable
class TimedOnGpu(Protocol):
    """A runner that can time its work on the GPU apart from the transfers."""

    def device_seconds(self, batch: int) -> float:
        """Time one more run on inputs that are on the GPU already."""


@runtime_checkable
class ChecksItself(Protocol):
    """A runner whose model has a self-test in its own code."""

    def check_itself(self) -> None:
        """Run that test, and raise ParityError if it fails."""


@dataclass(frozen=True)
class LoadedModel:
    """A runner, and the metadata of the model that it runs."""

    runner: Runner
    metadata: Metadata
    device: str = "cpu"

    def run(self, inputs: Tensors) -> Forecast:
        """Forecast inputs that are already checked and contiguous."""
        return Forecast.from_tensors(self.runner(inputs), self.metadata.model.quantiles)

    def checked_run(self, inputs: Tensors) -> Forecast:
        """For gates: any bounds in the graph must be those of its own forecast, or ParityError."""
        metadata, outputs = self.metadata, self.runner(inputs)
        scaler, made = metadata.scaling, Forecast.from_tensors(outputs, metadata.model.quantiles)
        for index, level in enumerate(metadata.levels):
            wanted = interval_quantiles([level])
            expected = metadata.quantiles_of(made, inputs[HISTORY], wanted).interval(level)
            # Both are sums of the same terms, whose rounding the larger one shows.
            allowed = np.maximum(*(allowed_error(one, scaler) for one in expected)) * scaler.std
            for name, bound in zip((LOWER, UPPER), expected, strict=True):
                actual = outputs[name][:, index]
                both_empty = np.isnan(actual) & np.isnan(bound)
                if not ((np.abs(actual - bound) <= allowed) | both_empty).all():
                    raise ParityError(
                        f"the graph's {name} bound at {level:g}% is not its forecast's"
                    )
        return made

    def self_test(self) -> SelfTestResult:
        """Run the file's self-test, and raise ParityError if it fails."""
        test, limits = self.metadata.self_test, self.metadata.limits
        max_rms = limits.max_rms if limits else None
        made = self.checked_run(test.inputs())
        result = test.judge(made.stacked(), self.metadata.scaling, max_rms)
        if isinstance(self.runner, ChecksItself):
            self.runner.check_itself()
        return result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.runner.close()
