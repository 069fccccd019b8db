"""A checkpoint's eager model."""

from collections.abc import Callable, Mapping

import numpy as np

from duet_core.data.arrays import Float32, Floats
from duet_core.data.tensors import Tensors, batch_size, select
from duet_core.model.duet import Duet
from duet_core.training.checkpoint import Checkpoint
from duet_export.backends.runner import LoadedModel
from duet_export.formats.checkpoints import as_checkpoint
from duet_export.formats.file import ModelFile
from duet_export.formats.signature import Signature
from duet_export.reference.describe import describe

_CHUNK_ROWS = 4096


def load(file: ModelFile, device: str, threads: int) -> LoadedModel:
    """Load a checkpoint for the CPU."""
    return eager_model(as_checkpoint(file))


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
        """Run a batch, and return its outputs in float32."""
        outputs = self._signature.empty_outputs(batch_size(inputs))
        with np.errstate(all="ignore"):  # the caller reports values that are not finite
            for start in range(0, batch_size(inputs), self._chunk):
                span = slice(start, start + self._chunk)
                for name, array in self._run(select(inputs, span)).items():
                    outputs[name][span] = array
        return outputs

    def close(self) -> None:
        """Nothing is held but memory."""
