"""The one protocol that every backend meets."""

from typing import Protocol, runtime_checkable

from duet_core.data.arrays import Float32


class Runner(Protocol):
    """Safe to call from several threads."""

    backend: str

    def __call__(self, history: Float32) -> Float32:
        """Contiguous `[batch >= 1, lookback, channels]` in; an array that the caller owns out."""

    def close(self) -> None: ...


@runtime_checkable
class GpuRunner(Protocol):
    def device_seconds(self, batch: int) -> float:
        """Time one more run on inputs that are on the GPU already."""
