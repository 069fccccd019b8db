"""The literal eager model in float32: the baseline for every speed-up."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from duet_core.data.arrays import Float32
from duet_core.data.tensors import Tensors
from duet_core.model.devices import torch_device, without_tf32
from duet_core.model.duet import Duet
from duet_core.training.checkpoint import Checkpoint
from duet_export.backends.gpu.cuda import CAPTURING
from duet_export.backends.pytorch import eager_model
from duet_export.backends.runner import BASELINE, LoadedModel


def literal_model(checkpoint: Checkpoint, device: str, module: Duet | None = None) -> LoadedModel:
    """Load the literal model. `module` stands in for it, as a compiled copy may."""
    module = (module or checkpoint.module(literal=True)).to(torch_device(device))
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
        device, shapes = self.module.head.weight.device, self.plain.metadata.signature.inputs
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
