"""A checkpoint in PyTorch: eager, under CUDA graphs, and as the baseline for speed-ups."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

from duet_core.data.arrays import Float32, Floats, Tensors, batch_size, select
from duet_core.model.devices import torch_device, without_tf32
from duet_core.model.duet import Duet
from duet_core.model.module import DuetModule
from duet_core.training.checkpoint import Checkpoint
from duet_export.backends.gpu.cuda import CAPTURING, Gpu, Launch
from duet_export.backends.gpu.cuda_runner import CudaRunner, Program, batch_sizes
from duet_export.backends.runner import BASELINE, LoadedModel
from duet_export.formats.file import ModelFile
from duet_export.formats.signature import Signature
from duet_export.graph.mask_form import default_max_batch, for_target
from duet_export.reference.self_test import describe

# Eager code runs this many series at a time, so that its memory does not grow with the batch.
_CHUNK_SERIES = 4096

# cuBLAS and torch.compile set themselves up during their first runs, which a capture forbids.
_WARM_UP_RUNS = 3


def load(file: ModelFile, device: str, threads: int) -> LoadedModel:
    """Load a checkpoint: eagerly on the CPU, and under CUDA graphs on a GPU."""
    checkpoint = file.checkpoint()
    if device == "cpu":
        return eager_model(checkpoint)
    return captured_model(checkpoint, device)


def eager_model(checkpoint: Checkpoint, module: Duet | None = None) -> LoadedModel:
    """Wrap a checkpoint as a loaded model. `module` is its model in another form or place."""
    metadata = describe(checkpoint)
    outputs = checkpoint.raw_module(module).outputs
    return LoadedModel(EagerRunner(outputs, metadata.signature, _chunk_for(checkpoint)), metadata)


def _chunk_for(checkpoint: Checkpoint) -> int:
    return max(_CHUNK_SERIES // checkpoint.config.channels, 1)


class EagerRunner:
    """Runs a function of named arrays, `chunk` windows at a time."""

    backend = "pytorch"

    def __init__(
        self, run: Callable[[Tensors], Mapping[str, Floats]], signature: Signature, chunk: int
    ) -> None:
        self._run = run
        self._signature = signature
        self._chunk = chunk

    def __call__(self, inputs: Tensors) -> dict[str, Float32]:
        """Run a batch, and round its outputs to float32."""
        batch = batch_size(inputs)
        outputs = self._signature.empty_outputs(batch)
        # The rounding may overflow. The caller reports values that are not finite.
        with np.errstate(all="ignore"):
            for start in range(0, batch, self._chunk):
                span = slice(start, start + self._chunk)
                for name, array in self._run(select(inputs, span)).items():
                    outputs[name][span] = array
        return outputs

    def close(self) -> None:
        """Do nothing, since nothing is held but memory."""


def reference_model(checkpoint: Checkpoint, device: str, module: Duet | None = None) -> LoadedModel:
    """Load the baseline for speed-ups. `module` stands in for it, as a compiled copy may."""
    module = module or checkpoint.module(reference=True)
    module = module.to(torch_device(device))
    if device == "cpu":
        model = eager_model(checkpoint, module)
        model.runner.backend = BASELINE
        return model
    metadata = describe(checkpoint)
    raw_module = checkpoint.raw_module(module)
    runner = _EagerGpuRunner(raw_module, metadata.signature, _chunk_for(checkpoint), device)
    return LoadedModel(runner, metadata, device)


class _EagerGpuRunner(EagerRunner):
    """Eager code allocates and waits as it goes, so it keeps clear of other runners' captures."""

    backend = BASELINE

    def __init__(self, module: DuetModule, signature: Signature, chunk: int, device: str) -> None:
        super().__init__(module.outputs, signature, chunk)
        self._module = module
        self._device = torch_device(device)
        self._last_inputs: Tensors = {
            name: np.zeros((1, *shape), np.float32) for name, shape in signature.inputs.items()
        }

    def __call__(self, inputs: Tensors) -> dict[str, Float32]:
        self._last_inputs = inputs
        with CAPTURING, without_tf32():
            return super().__call__(inputs)

    @torch.inference_mode()
    def device_seconds(self, batch: int) -> float:
        """Time the same module on the last call's windows, which decide how rows are routed."""
        windows = np.arange(batch) % batch_size(self._last_inputs)
        inputs = {name: array[windows] for name, array in self._last_inputs.items()}
        with CAPTURING, without_tf32(), torch.cuda.device(self._device):
            history, known = self._module.tensors(inputs)
            return cuda_seconds(lambda: self._module.run(history, known))


def cuda_seconds(work: Callable[[], object]) -> float:
    """Return how long `work` occupies the current CUDA stream."""
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    # An untimed run keeps the stream busy while the host launches the timed one.
    work()
    start.record()
    work()
    end.record()
    end.synchronize()
    milliseconds = float(start.elapsed_time(end))
    return milliseconds / 1000


def captured_model(checkpoint: Checkpoint, device: str) -> LoadedModel:
    """Load a checkpoint on a GPU, and capture a CUDA graph for each batch size."""
    # This names a CPU-only build of PyTorch as the cause, which the driver's error would not.
    torch_device(device)
    metadata = describe(checkpoint)
    # Under a host program's inference mode, the module's buffers could never be written again.
    with torch.inference_mode(False):
        module = checkpoint.raw_module().requires_grad_(False)
    sizes = batch_sizes(1, default_max_batch(for_target(metadata, "onnxruntime")))
    runner = CudaRunner(TorchProgram(module), device, metadata.signature, sizes)
    return LoadedModel(runner, metadata, device)


@cache
def _warm_up_stream(gpu_index: int) -> torch.cuda.Stream:
    """Return the one stream on which every module of this GPU warms up.

    PyTorch gives cuBLAS a workspace for each stream, of 32 MiB on an H100, and never frees it.
    """
    return torch.cuda.Stream(gpu_index)


class TorchProgram(Program):
    """`module` takes the inputs as keywords, and gives a tensor or the outputs in their order."""

    backend = "pytorch-cuda-graph"

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._graphs: list[torch.cuda.CUDAGraph] = []

    @contextmanager
    def _on_our_stream(self) -> Iterator[None]:
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            yield

    @torch.inference_mode(False)
    def load(self, gpu: Gpu, signature: Signature, largest: int) -> None:
        """Move the module to the GPU, and allocate its buffers."""
        self._signature = signature
        self._device = torch.device("cuda", gpu.index)
        self._stream = torch.cuda.ExternalStream(int(gpu.stream), self._device)
        with self._on_our_stream():
            self._module.to(self._device)
            self._buffers: dict[str, Tensor] = {
                name: torch.empty(largest, *shape, dtype=torch.float32, device=self._device)
                for name, shape in signature.tensors.items()
            }
        self.addresses = {name: buffer.data_ptr() for name, buffer in self._buffers.items()}
        # Results are copied out inside each graph, so all graphs can share one memory pool.
        self._pool = torch.cuda.graph_pool_handle()
        gpu.on_close(self._release)

    def _run(self, size: int) -> None:
        """Run the module from the input buffers to the output buffers."""
        inputs = {name: self._buffers[name][:size] for name in self._signature.inputs}
        results = self._module(**inputs)
        if not isinstance(results, tuple):
            results = (results,)
        for name, result in zip(self._signature.outputs, results, strict=True):
            self._buffers[name][:size].copy_(result)

    def _warm_up(self, size: int) -> None:
        """Run on another stream than ours.

        Our stream's cuBLAS workspace is then first needed during the capture. So it lies in the
        graphs' memory pool, where a host program's torch.compile cannot free it.
        """
        stream = _warm_up_stream(self._device.index)
        stream.wait_stream(self._stream)
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UP_RUNS):
                self._run(size)
        stream.synchronize()

    @torch.inference_mode(False)
    def capture(self, size: int) -> Launch:
        """Record one batch size as a CUDA graph."""
        graph = torch.cuda.CUDAGraph()
        with self._on_our_stream(), without_tf32(), torch.autocast("cuda", enabled=False):
            self._warm_up(size)
            # The usual `torch.cuda.graph` would first wait on the whole device.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                self._run(size)
            finally:
                graph.capture_end()
        self._graphs.append(graph)

        def launch() -> None:
            with self._on_our_stream():
                graph.replay()

        return launch

    def _release(self) -> None:
        self._graphs.clear()
        del self._module
        del self._buffers
        torch.cuda.empty_cache()
