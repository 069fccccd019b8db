"""The runner for every GPU backend: fixed buffers, and a CUDA graph for each of a few sizes."""

import bisect
import math
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeVar

from duet_core.config import ModelConfig
from duet_core.data.arrays import Float32
from duet_core.data.tensors import Tensors, batch_size, select
from duet_core.errors import BackendError
from duet_export.backends.cuda import CAPTURING, Gpu, Launch
from duet_export.formats.signature import Signature

Result = TypeVar("Result")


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


class Program(ABC):
    """What a backend puts on the GPU's stream. It reads and writes the buffers at `addresses`."""

    backend: str
    addresses: dict[str, int]

    @abstractmethod
    def load(self, gpu: Gpu, signature: Signature, largest: int) -> None:
        """Set up for batches up to `largest`, leaving every release to `gpu.on_close`."""

    @abstractmethod
    def capture(self, size: int) -> Launch: ...

    def dispatch(self, work: Callable[[], Result]) -> Result:
        """Do `work` on a thread that may use this program."""
        return work()


def allocate_buffers(gpu: Gpu, signature: Signature, batch: int) -> dict[str, int]:
    shapes = signature.tensors
    return {name: gpu.allocate(4 * batch * math.prod(shape)) for name, shape in shapes.items()}


class CudaRunner:
    """Splits and pads batches to fixed sizes, one caller at a time."""

    def __init__(
        self, program: Program, device: str, signature: Signature, sizes: list[int]
    ) -> None:
        self.backend = program.backend
        self._program, self._signature, self._sizes = program, signature, sizes
        self._lock = threading.Lock()
        self._process = os.getpid()
        self._gpu = Gpu(device)
        self._release = weakref.finalize(self, self._gpu.close)
        self._release.atexit = False  # by then the driver may be gone
        try:
            program.dispatch(self._load)
        except BaseException:
            self._release()
            raise

    def _load(self) -> None:
        """Capture every size now, so that no forecast ever waits for a capture or disturbs one."""
        gpu, program, largest = self._gpu, self._program, self._sizes[-1]
        shapes = self._signature.tensors
        with CAPTURING, gpu.current():
            program.load(gpu, self._signature, largest)
            self._staging = {name: gpu.pinned((largest, *shapes[name])) for name in shapes}
            for name in self._signature.inputs:  # zeros, for the runs that capturing makes
                gpu.upload(program.addresses[name], self._staging[name])
            gpu.synchronize()
            self._launches = {size: program.capture(size) for size in reversed(self._sizes)}
        gpu.on_close(self._launches.clear)

    def _pieces(self, batch: int) -> list[tuple[slice, Launch]]:
        """Each stretch of a batch, and the smallest graph that holds it."""
        pieces = []
        for start in range(0, batch, self._sizes[-1]):
            count = min(batch - start, self._sizes[-1])
            size = self._sizes[bisect.bisect_left(self._sizes, count)]
            pieces.append((slice(start, start + count), self._launches[size]))
        return pieces

    def _in_turn(self, work: Callable[[], Result]) -> Result:
        def on_the_gpu() -> Result:
            with self._gpu.current():
                return work()

        if self._process != os.getpid():
            raise BackendError("CUDA does not survive fork; start workers with spawn")
        with self._lock:
            if not self._release.alive:
                raise BackendError("this model has been closed")
            return self._program.dispatch(on_the_gpu)

    def __call__(self, inputs: Tensors) -> dict[str, Float32]:
        outputs = self._signature.empty_outputs(batch_size(inputs))

        def run() -> None:
            for span, launch in self._pieces(batch_size(inputs)):
                self._run_piece(select(inputs, span), select(outputs, span), launch)

        self._in_turn(run)
        return outputs

    def _run_piece(self, inputs: Tensors, outputs: Tensors, launch: Launch) -> None:
        gpu, addresses = self._gpu, self._program.addresses
        staging = select(self._staging, slice(batch_size(inputs)))
        for name, array in inputs.items():
            staging[name][:] = array
            gpu.upload(addresses[name], staging[name])
        launch()
        for name in outputs:
            gpu.download(staging[name], addresses[name])
        gpu.synchronize()
        for name, array in outputs.items():
            array[:] = staging[name]

    def device_seconds(self, batch: int) -> float:
        return self._in_turn(lambda: sum(self._gpu.time(one) for _, one in self._pieces(batch)))

    def close(self) -> None:
        with self._lock:
            self._release()
