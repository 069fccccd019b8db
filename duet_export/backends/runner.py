"""The one protocol that every backend meets, and the sharing of a batch among cores."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Protocol, Self, runtime_checkable

import numpy as np

from duet_core.data import arrays
from duet_core.data.arrays import HISTORY, LOWER, UPPER, Float32, Forecast, Tensors
from duet_core.devices import available_threads
from duet_core.errors import ParityError
from duet_export.formats.metadata import Metadata, SelfTestResult, allowed_error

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


@dataclass(frozen=True)
class LoadedModel:
    """A runner, and the metadata of the model that it runs."""

    runner: Runner
    metadata: Metadata
    device: str = "cpu"

    def run(self, inputs: Tensors) -> Forecast:
        return Forecast.from_tensors(self.runner(inputs), self.metadata.model.quantiles)

    def checked_run(self, inputs: Tensors) -> Forecast:
        """For gates: any bounds in the graph must be those of its own forecast, or ParityError."""
        metadata, outputs = self.metadata, self.runner(inputs)
        scaler, made = metadata.scaling, Forecast.from_tensors(outputs, metadata.model.quantiles)
        for index, level in enumerate(metadata.levels):
            wanted = arrays.interval_quantiles([level])
            expected = metadata.bands.around(made, inputs[HISTORY], wanted).interval(level)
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
        if hasattr(self.runner, "check_itself"):  # a library has a self-test in its own code
            self.runner.check_itself()
        return result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.runner.close()


def run_on_workers(work: Callable[[slice], None], batch: int, size: int, workers: int) -> None:
    """Call `work` on each chunk of `size` windows, from this thread and `workers - 1` others."""
    starts = iter(range(0, batch, size))  # shared: each worker takes the next chunk

    def drain() -> None:
        for start in starts:
            work(slice(start, start + size))

    helpers = []
    with suppress(RuntimeError):  # no new threads while Python shuts down
        for _ in range(workers - 1):
            helpers.append(_helpers().submit(drain))
    drain()
    for helper in helpers:
        if not helper.cancel():  # still queued behind other callers, with nothing left to do
            helper.result()


@cache
def _helpers() -> ThreadPoolExecutor:
    """Shared by every model. Its threads start on first need, and sleep when idle."""
    return ThreadPoolExecutor(max(available_threads() - 1, 1), "duet-export")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_helpers.cache_clear)
