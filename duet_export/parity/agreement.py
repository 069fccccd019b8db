"""Comparing an engine with its ONNX file, where there is no checkpoint to test it against."""

from dataclasses import dataclass

import numpy as np

from duet_core.data.tensors import Tensors, batch_size
from duet_core.data.windows import Windows
from duet_core.errors import ParityError
from duet_export.backends.runner import LoadedModel
from duet_export.formats.metadata import Limits
from duet_export.parity.gate import Agreement, check_finite
from duet_export.reference import probes


@dataclass(frozen=True)
class AgreementGate:
    """Finite on odd windows, and within the RMS limit on the rest.

    Without the eager model a flipped decision cannot be told from a fault, so the strict
    tolerance is left to the self-test, whose decisions are far from their boundaries.
    """

    source: LoadedModel
    real: Windows | None

    def check(self, model: LoadedModel) -> Agreement:
        """Compare an engine with its ONNX file, and raise ParityError if they differ."""
        metadata = model.metadata
        check_finite(model)
        inputs: Tensors
        if self.real is None:
            inputs = probes.ordinary(metadata, 8, seed=1).inputs
        else:
            inputs = self.real.spread_out(64).inputs()
        gaps = model.run(inputs).stacked().astype(np.float64) - self.source.run(inputs).stacked()
        rms = float(np.sqrt(np.square(gaps / metadata.scaling.std).mean((0, 1))).max())
        limit = (metadata.limits or Limits()).max_rms
        if not rms <= limit:
            raise ParityError(f"a channel is {rms:.4f} RMS from the ONNX file (limit {limit:g})")
        return Agreement(batch_size(inputs), rms, limit)
