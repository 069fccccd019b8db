"""The runner for every GPU backend: fixed buffers, and a CUDA graph for each of a few sizes."""

import bisect
import math
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from duet_core.data.arrays import Float32, Tensors, batch_size, select
from duet_core.errors import BackendError, DataError
from duet_export.backends.gpu.cuda import CAPTURING, Gpu, Launch
from duet_export.backends.gpu.dlpack import DeviceArray
from duet_export.formats.metadata import Signature

Result = TypeVar("Result")


def batch_sizes(smallest: int, largest: int, *also: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12 and so on: padding up to one wastes under a third of a run."""
    ladder = {base << shift for base in (1, 3) for shift in range(largest.bit_length())}
    return sorted(
        size for size in {smallest, largest, *also} | ladder if smallest <= size <= largest
    )


class Program(ABC):
    """What a backend puts on the GPU's stream. It reads and writes the buffers at `addresses`."""

    backend: str
    addresses: dict[str, int]

    @abstractmethod
    def load(self, gpu: Gpu, signature: Signature, largest: int) -> None:
        """Set up for batches up to `largest`, leaving every release to `gpu.on_close`."""

    @abstractmethod
    def capture(self, size: int) -> Launch:
        """Prepare one batch size, and return the function that launches it."""

    def finish(self) -> None:  # noqa: B027
        """Called once every size is captured."""

    def dispatch(self, work: Callable[[], Result]) -> Result:
        """Do `work` on a thread that may use this program."""
        return work()


def allocate_buffers(gpu: Gpu, signature: Signature, batch: int) -> dict[str, int]:
    shapes = signature.tensors
    return {name: gpu.allocate(4 * batch * math.prod(shape)) for name, shape in shapes.items()}


def _whole_windows(arrays: Mapping[str, DeviceArray], signature: Signature) -> int:
    """The batch size, once every shape is known to be right. A wrong one would be read past."""
    batch = next(iter(arrays.values())).shape[:1]
    for name, shape in signature.inputs.items():
        if not batch or arrays[name].shape != (*batch, *shape):
            raise DataError(
                f"{name} on the GPU must be {['batch', *shape]}, got {list(arrays[name].shape)}"
            )
    return batch[0]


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
            program.finish()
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
        """Run a batch from the host's memory, and return its outputs there."""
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

    def on_device(self, inputs: Mapping[str, Any], wanted: str) -> DeviceArray:
        """One output, from DLPack arrays on this GPU. Nothing passes through the host."""
        # On the caller's thread, whose current stream is the one that made them.
        stream = int(self._gpu.stream)
        arrays = {name: DeviceArray.borrow(array, stream) for name, array in inputs.items()}
        batch = _whole_windows(arrays, self._signature)

        def run() -> DeviceArray:
            gpu, addresses = self._gpu, self._program.addresses
            result = gpu.hand_out((batch, *self._signature.outputs[wanted]))
            for span, launch in self._pieces(batch):
                count = span.stop - span.start
                for name, array in arrays.items():
                    size = array.window_bytes
                    gpu.copy(addresses[name], array.address + span.start * size, count * size)
                launch()
                size = result.window_bytes
                gpu.copy(result.address + span.start * size, addresses[wanted], count * size)
            gpu.synchronize()
            return result

        return self._in_turn(run)

    def device_seconds(self, batch: int) -> float:
        """Time a batch on the GPU alone, without the transfers."""
        return self._in_turn(lambda: sum(self._gpu.time(one) for _, one in self._pieces(batch)))

    def close(self) -> None:
        """Free the GPU's memory, once any running call has ended."""
        with self._lock:
            self._release()
