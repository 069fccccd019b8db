"""Comparing an engine with its ONNX file, where there is no checkpoint to prove it against."""

from collections.abc import Callable
from typing import Any

import numpy as np

from duet_core.data.arrays import Float32
from duet_core.data.windows import Windows
from duet_core.errors import ParityError
from duet_export.parity import probes
from duet_export.runtime.metadata import Limits, Metadata


def check_agreement(
    runner: Callable[[Float32], Float32],
    source: Callable[[Float32], Float32],
    real: Windows | None,
    metadata: Metadata,
) -> dict[str, Any]:
    """Finite on odd windows, and within the RMS limit on the rest, or ParityError.

    Without the eager model a flipped decision cannot be told from a fault, so the strict
    tolerance is left to the self-test, whose decisions are far from their boundaries.
    """
    config, scaler = metadata.model, metadata.scaling
    probes.check_finite(runner, metadata)
    if real is None:
        scaled = probes.ordinary(config, 8, np.random.default_rng(1))
        history = scaler.unscale(scaled).astype(np.float32)
    else:
        history = real.spread_out(64).history()
    gaps = (runner(history).astype(np.float64) - source(history)) / scaler.std
    rms, limit = (
        float(np.sqrt(np.square(gaps).mean((0, 1))).max()),
        (metadata.limits or Limits()).max_rms,
    )
    if not rms <= limit:
        raise ParityError(f"a channel is {rms:.4f} RMS from the ONNX file (limit {limit:g})")
    return {"windows": len(history), "rms": rms, "max_rms": limit}
