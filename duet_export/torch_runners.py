"""Runners for checkpoints: the eager model, and the folded module under a CUDA graph."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from duet_core import eager
from duet_core.checkpoint import Checkpoint
from duet_core.data.arrays import Float32
from duet_core.devices import torch_device
from duet_export.graph.folding import fold
from duet_export.graph.module import FoldedDuet
from duet_export.runtime.buckets import BucketedRunner, batch_sizes, default_max_batch

_CHUNK_ROWS = 4096
_CAPTURING = threading.Lock()  # PyTorch allows one capture at a time in a process


@contextmanager
def without_tf32() -> Iterator[None]:
    """TF32 can flip routing and mask decisions, whatever the host program has chosen."""
    matmul = torch.backends.cuda.matmul
    if matmul.fp32_precision != "tf32":
        yield
        return
    matmul.fp32_precision = "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = "tf32"


class EagerRunner:
    backend = "pytorch"

    def __init__(self, checkpoint: Checkpoint, literal: bool = False, device: str = "cpu") -> None:
        self.model = checkpoint.module(literal).to(torch_device(device))
        self._scaler = checkpoint.scaler
        self._chunk = max(_CHUNK_ROWS // checkpoint.config.channels, 1)

    def __call__(self, history: Float32) -> Float32:
        chunks = (history[at : at + self._chunk] for at in range(0, len(history), self._chunk))
        with np.errstate(all="ignore"):  # the caller reports values that are not finite
            parts = [eager.forecast(self.model, self._scaler, chunk) for chunk in chunks]
            return np.ascontiguousarray(np.concatenate(parts), np.float32)

    def close(self) -> None:
        """Nothing is held but memory."""


class EagerCudaRunner(EagerRunner):
    def __call__(self, history: Float32) -> Float32:
        with without_tf32():
            return super().__call__(history)

    @torch.inference_mode()
    def device_seconds(self, batch: int) -> float:
        config, device = self.model.config, self.model.head.weight.device
        history = torch.randn(batch, config.lookback, config.channels, device=device)
        with without_tf32(), torch.cuda.device(device):
            return cuda_seconds(lambda: self.model(history))


def literal_runner(checkpoint: Checkpoint, device: str) -> EagerRunner:
    """The model that parity uses, in float32: the baseline for every speed-up."""
    return (EagerRunner if device == "cpu" else EagerCudaRunner)(checkpoint, True, device)


class FoldedCudaRunner(BucketedRunner):
    backend = "pytorch-cuda-graph"

    @torch.inference_mode(False)  # or a host's mode would lock the buffers
    def __init__(self, checkpoint: Checkpoint, device: str, compiled: bool = False) -> None:
        config = checkpoint.config
        self._device = torch_device(device)
        super().__init__(config, batch_sizes(1, default_max_batch(config, direct=False)))
        module = FoldedDuet(fold(checkpoint), config, checkpoint.scaler).to(self._device)
        self._module: Callable[[Tensor], Tensor] = (
            torch.compile(module, dynamic=False) if compiled else module
        )
        self._stream = torch.cuda.Stream(self._device)
        self._history, self._forecast = (
            torch.zeros(self._sizes[-1], steps, config.channels, pin_memory=True)
            for steps in (config.lookback, config.horizon)
        )
        self._input = self._history.to(self._device)
        self._output = self._forecast.to(self._device)
        torch.cuda.synchronize(self._device)
        # Results are copied out inside each graph, so all graphs can share one memory pool.
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}

    @torch.inference_mode(False)
    def _graph(self, size: int) -> torch.cuda.CUDAGraph:
        if size not in self._graphs:
            graph = torch.cuda.CUDAGraph()
            with _CAPTURING, without_tf32(), torch.autocast("cuda", enabled=False):
                for _ in range(3):  # cuBLAS and the compiler set up on first use
                    self._module(self._input[:size])
                with torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                    self._output[:size].copy_(self._module(self._input[:size]))
            self._graphs[size] = graph
        return self._graphs[size]

    def _run(self, history: Float32, forecast: Float32, size: int) -> None:
        count = len(history)
        self._history.numpy()[:count] = history
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            graph = self._graph(size)
            self._input[:count].copy_(self._history[:count], non_blocking=True)
            graph.replay()
            self._forecast[:count].copy_(self._output[:count], non_blocking=True)
            self._stream.synchronize()
        forecast[:] = self._forecast.numpy()[:count]

    def _time(self, size: int) -> float:
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            return cuda_seconds(self._graph(size).replay)

    def _release(self) -> None:
        self._graphs.clear()
        del self._module, self._input, self._output, self._history, self._forecast
        torch.cuda.empty_cache()


def cuda_seconds(work: Callable[[], object]) -> float:
    """How long `work` occupies the current CUDA stream."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000
