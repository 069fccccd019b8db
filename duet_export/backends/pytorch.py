"""A checkpoint's eager model: the fast form, and the reference that speed-ups are over."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from duet_core.data.arrays import Float32, Floats, Tensors, batch_size, select
from duet_core.model.devices import torch_device, without_tf32
from duet_core.model.duet import Duet
from duet_core.training.checkpoint import Checkpoint
from duet_export.backends.gpu.cuda import CAPTURING
from duet_export.backends.runner import BASELINE, LoadedModel
from duet_export.formats.file import ModelFile
from duet_export.formats.metadata import Signature
from duet_export.reference.oracle import describe

_CHUNK_ROWS = 4096


def load(file: ModelFile, device: str, threads: int) -> LoadedModel:
    return eager_model(file.checkpoint())


def eager_model(checkpoint: Checkpoint, module: Duet | None = None) -> LoadedModel:
    """Wrap a checkpoint as a loaded model. `module` is its model in another form or place."""
    metadata, model = describe(checkpoint), checkpoint.raw_module(module)
    chunk = max(_CHUNK_ROWS // checkpoint.config.channels, 1)
    return LoadedModel(EagerRunner(model.arrays, metadata.signature, chunk), metadata)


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
