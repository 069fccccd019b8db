"""A checkpoint in PyTorch: eager, under CUDA graphs, and as the reference for speed-ups."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from duet_core.data.arrays import Float32, Floats, Tensors, batch_size, select
from duet_core.model.devices import torch_device, without_tf32
from duet_core.model.duet import Duet
from duet_core.training.checkpoint import Checkpoint
from duet_export.backends.gpu.cuda import CAPTURING, Gpu, Launch
from duet_export.backends.gpu.cuda_runner import CudaRunner, Program, batch_sizes
from duet_export.backends.runner import BASELINE, LoadedModel
from duet_export.formats.file import ModelFile
from duet_export.formats.metadata import Signature
from duet_export.graph.mask_form import default_max_batch, for_target
from duet_export.reference.oracle import describe

_CHUNK_ROWS = 4096


def load(file: ModelFile, device: str, threads: int) -> LoadedModel:
    checkpoint = file.checkpoint()
    return eager_model(checkpoint) if device == "cpu" else captured_model(checkpoint, device)


def eager_model(checkpoint: Checkpoint, module: Duet | None = None) -> LoadedModel:
    """Wrap a checkpoint as a loaded model. `module` is its model in another form or place."""
    metadata, model = describe(checkpoint), checkpoint.raw_module(module)
    chunk = max(_CHUNK_ROWS // checkpoint.config.channels, 1)
    return LoadedModel(EagerRunner(model.outputs, metadata.signature, chunk), metadata)


class EagerRunner:
    """Runs a function of named arrays a chunk at a time."""

    backend = "pytorch"

    def __init__(
        self, run: Callable[[Tensors], Mapping[str, Floats]], signature: Signature, chunk: int
    ) -> None:
        self._run, self._signature, self._chunk = run, signature, chunk

    def __call__(self, inputs: Tensors) -> dict[str, Float32]:
        outputs = self._signature.empty_outputs(batch_size(inputs))
        with np.errstate(all="ignore"):  # the caller reports values that are not finite
            for start in range(0, batch_size(inputs), self._chunk):
                span = slice(start, start + self._chunk)
                for name, array in self._run(select(inputs, span)).items():
                    outputs[name][span] = array
        return outputs

    def close(self) -> None:
        """Nothing is held but memory."""


def reference_model(checkpoint: Checkpoint, device: str, module: Duet | None = None) -> LoadedModel:
    """Load the reference model. `module` stands in for it, as a compiled copy may."""
    module = (module or checkpoint.module(reference=True)).to(torch_device(device))
    plain = eager_model(checkpoint, module)
    plain.runner.backend = BASELINE
    if device == "cpu":
        return plain
    return LoadedModel(_OnGpu(plain, module), plain.metadata, device)


@dataclass
class _OnGpu:
    """Eager code allocates and waits as it goes, so it keeps clear of other runners' captures."""

    plain: LoadedModel
    module: Duet
    backend: str = BASELINE

    def __call__(self, inputs: Tensors) -> dict[str, Float32]:
        with CAPTURING, without_tf32():
            return self.plain.runner(inputs)

    @torch.inference_mode()
    def device_seconds(self, batch: int) -> float:
        device, shapes = self.module.router.mix.device, self.plain.metadata.signature.inputs
        with CAPTURING, without_tf32(), torch.cuda.device(device):
            inputs = {name: torch.rand(batch, *shapes[name], device=device) for name in shapes}
            return cuda_seconds(lambda: self.module(**inputs))

    def close(self) -> None:
        """Nothing is held but memory."""


def cuda_seconds(work: Callable[[], object]) -> float:
    """How long `work` occupies the current CUDA stream."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000


def captured_model(checkpoint: Checkpoint, device: str) -> LoadedModel:
    torch_device(device)  # names a CPU-only build, which the driver would not
    metadata = describe(checkpoint)
    with torch.inference_mode(False):  # or a host's mode would lock the buffers
        module = checkpoint.raw_module().requires_grad_(False)
    sizes = batch_sizes(1, default_max_batch(for_target(metadata, "onnxruntime")))
    runner = CudaRunner(TorchProgram(module), device, metadata.signature, sizes)
    return LoadedModel(runner, metadata, device)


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
        self._device, self._inputs = torch.device("cuda", gpu.index), list(signature.inputs)
        self._outputs = list(signature.outputs)
        self._stream = torch.cuda.ExternalStream(int(gpu.stream), self._device)
        with self._on_our_stream():
            self._module.to(self._device)
            self._buffers = {
                name: torch.empty(largest, *shape, dtype=torch.float32, device=self._device)
                for name, shape in signature.tensors.items()
            }
        self.addresses = {name: buffer.data_ptr() for name, buffer in self._buffers.items()}
        # Results are copied out inside each graph, so all graphs can share one memory pool.
        self._pool = torch.cuda.graph_pool_handle()
        gpu.on_close(self._release)

    @torch.inference_mode(False)
    def capture(self, size: int) -> Launch:
        def run() -> None:
            inputs = {name: self._buffers[name][:size] for name in self._inputs}
            results = self._module(**inputs)
            results = results if isinstance(results, tuple) else (results,)
            for name, result in zip(self._outputs, results, strict=True):
                self._buffers[name][:size].copy_(result)

        graph = torch.cuda.CUDAGraph()
        with self._on_our_stream(), without_tf32(), torch.autocast("cuda", enabled=False):
            # cuBLAS and the compiler set up on first use. That is on another stream, so that our
            # workspace lies in the graphs' own pool, which a host's torch.compile cannot free.
            warming = torch.cuda.Stream(self._device)
            warming.wait_stream(self._stream)
            with torch.cuda.stream(warming):
                for _ in range(3):
                    run()
            warming.synchronize()
            # Not torch.cuda.graph, which first waits on the whole device.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                run()
            finally:
                graph.capture_end()
        self._graphs.append(graph)

        def launch() -> None:
            with self._on_our_stream():
                graph.replay()

        return launch

    def _release(self) -> None:
        self._graphs.clear()
        del self._module, self._buffers
        torch.cuda.empty_cache()
