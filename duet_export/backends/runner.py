"""The one protocol that every backend meets, and a runner together with its metadata."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np

from duet_core.data import arrays
from duet_core.data.arrays import HISTORY, LOWER, UPPER, Float32, Forecast, Tensors
from duet_core.errors import ParityError
from duet_export.formats.metadata import Metadata
from duet_export.formats.self_test import SelfTestResult, allowed_error

# This names the backend that speed-ups are measured against: the reference model, run eagerly.
BASELINE = "pytorch-literal"

# ONNX Runtime takes a provider as its name, or as its name and its options.
Provider = str | tuple[str, dict[str, Any]]


@dataclass(frozen=True)
class SessionChoices:
    """What a user chose for an ONNX Runtime session, in place of our defaults."""

    providers: str | Sequence[Provider] | None = None
    session_options: Any = None  # This is an `onnxruntime.SessionOptions`.

    def __bool__(self) -> bool:
        return bool(self.providers) or self.session_options is not None


NO_CHOICES = SessionChoices()


class Runner(Protocol):
    """Runs a model on named arrays. It is safe to call from several threads."""

    backend: str

    def __call__(self, inputs: Tensors) -> dict[str, Float32]:
        """Take contiguous inputs of at least one window, and return arrays that the caller owns."""

    def close(self) -> None:
        """Release what the runner holds."""


@runtime_checkable
class TimedOnGpu(Protocol):
    """A runner that can time its work on the GPU apart from the transfers."""

    def device_seconds(self, batch: int) -> float:
        """Time one more run on the inputs that the last call left on the GPU."""


@runtime_checkable
class TestsItself(Protocol):
    """A runner whose compiled code has a self-test, beside the one in the metadata."""

    def check_itself(self) -> None:
        """Raise ParityError if that test fails."""


@dataclass(frozen=True)
class LoadedModel:
    """A runner, and the metadata of the model that it runs."""

    runner: Runner
    metadata: Metadata
    device: str = "cpu"

    def run(self, inputs: Tensors) -> Forecast:
        """Forecast named arrays, with no check of the inputs or the outputs."""
        return Forecast.from_tensors(self.runner(inputs), self.metadata.model.quantiles)

    def checked_run(self, inputs: Tensors) -> Forecast:
        """Forecast for a gate, and raise ParityError unless the graph's bounds fit its forecast."""
        outputs = self.runner(inputs)
        forecast = Forecast.from_tensors(outputs, self.metadata.model.quantiles)
        for index, level in enumerate(self.metadata.levels):
            bounds = {name: outputs[name][:, index] for name in (LOWER, UPPER)}
            self._check_bounds(bounds, level, forecast, inputs)
        return forecast

    def _check_bounds(
        self, bounds: Tensors, level: float, forecast: Forecast, inputs: Tensors
    ) -> None:
        """Compare the graph's bounds at one level with those that NumPy makes of its forecast."""
        scaler = self.metadata.scaling
        quantile_levels = arrays.interval_quantiles([level])
        banded = self.metadata.bands.around(forecast, inputs[HISTORY], quantile_levels)
        lower, upper = banded.interval(level)
        # Both bounds are sums of the same terms, so the larger one shows how those were rounded.
        allowed = np.maximum(allowed_error(lower, scaler), allowed_error(upper, scaler))
        for name, expected in ((LOWER, lower), (UPPER, upper)):
            is_close = np.abs(bounds[name] - expected) <= allowed * scaler.std
            both_absent = np.isnan(bounds[name]) & np.isnan(expected)
            if not (is_close | both_absent).all():
                raise ParityError(f"the graph's {name} bound at {level:g}% is not its forecast's")

    def self_test(self) -> SelfTestResult:
        """Run the file's self-test, and raise ParityError if it fails."""
        test = self.metadata.required_self_test
        limits = self.metadata.limits
        max_rms = limits.max_rms if limits else None
        forecast = self.checked_run(test.inputs())
        result = test.judge(forecast.stacked(), self.metadata.model, self.metadata.scaling, max_rms)
        if isinstance(self.runner, TestsItself):
            self.runner.check_itself()
        return result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.runner.close()
