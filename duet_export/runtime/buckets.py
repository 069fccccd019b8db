"""What the GPU runners share: a bounded set of batch sizes, each with its own CUDA graph."""

import bisect
import os
import threading
from abc import ABC, abstractmethod

import numpy as np

from duet_core.config import ModelConfig
from duet_core.data.arrays import Float32
from duet_core.errors import BackendError


def batch_sizes(smallest: int, largest: int, *also: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12 and so on: padding up to one wastes under a third of a run."""
    ladder = {base << shift for base in (1, 3) for shift in range(largest.bit_length())}
    return sorted(
        size for size in {smallest, largest, *also} | ladder if smallest <= size <= largest
    )


def default_max_batch(config: ModelConfig, direct: bool) -> int:
    """The largest power of two, up to 64, whose biggest tensor stays under 1 GiB."""
    per_pair = max(config.heads, config.bins if direct else 2)
    per_row = max(config.lookback, config.experts * config.width, config.ff_width)
    fitting = 2**28 // (config.channels * max(config.channels * per_pair, per_row))
    return 1 << (min(max(fitting, 1), 64).bit_length() - 1)


class BucketedRunner(ABC):
    """Splits and pads batches to fixed sizes, one caller at a time."""

    def __init__(self, config: ModelConfig, sizes: list[int]) -> None:
        self._config, self._sizes = config, sizes
        self._lock = threading.Lock()
        self._closed = False
        self._process = os.getpid()

    def _pieces(self, batch: int) -> list[tuple[slice, int]]:
        if self._closed:
            raise BackendError("this model has been closed")
        largest = self._sizes[-1]
        spans = [slice(start, min(start + largest, batch)) for start in range(0, batch, largest)]
        return [(s, self._sizes[bisect.bisect_left(self._sizes, s.stop - s.start)]) for s in spans]

    def __call__(self, history: Float32) -> Float32:
        if self._process != os.getpid():
            raise BackendError("CUDA does not survive fork; start workers with spawn")
        config = self._config
        forecast = np.empty((len(history), config.horizon, config.channels), np.float32)
        with self._lock:
            for span, size in self._pieces(len(history)):
                self._run(history[span], forecast[span], size)
        return forecast

    def device_seconds(self, batch: int) -> float:
        with self._lock:
            return sum(self._time(size) for _, size in self._pieces(batch))

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self._closed = True
                self._release()

    @abstractmethod
    def _run(self, history: Float32, forecast: Float32, size: int) -> None:
        """Fill `forecast` through the graph for `size`. Windows past `history` are ignored."""

    @abstractmethod
    def _time(self, size: int) -> float: ...

    @abstractmethod
    def _release(self) -> None: ...
