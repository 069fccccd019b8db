"""The gate for fp16 and int8: accuracy on real windows that calibration did not see."""

from collections.abc import Callable
from typing import Any

import numpy as np

from duet_core.data.arrays import Float32
from duet_core.data.windows import Windows
from duet_core.errors import DataError, ParityError
from duet_export.parity import probes
from duet_export.runtime.metadata import Metadata

MIN_SCORED = 256
_MIN_CALIBRATION, _MAX_CALIBRATION = 32, 256
_WORK = 2e12  # multiply-adds to spend beyond the minimum


def divide(windows: Windows | None, metadata: Metadata) -> tuple[Windows, Windows]:
    """Earlier windows to calibrate on, and later ones to score."""
    calibrates = metadata.precision == "int8"
    needed = MIN_SCORED + _MIN_CALIBRATION * calibrates
    if windows is None or len(windows) < needed:
        config = metadata.model
        raise DataError(
            f"{metadata.precision} is checked on at least {needed} real windows, and "
            f"{len(windows or ()):,} are at hand. Pass --data with at least "
            f"{needed + config.lookback + config.horizon - 1:,} rows"
        )
    cut = min(len(windows) // 2, len(windows) - MIN_SCORED) * calibrates
    affordable = _WORK / (metadata.model.channels * metadata.model.parameters)
    calibration = int(np.clip(affordable / 8, _MIN_CALIBRATION, _MAX_CALIBRATION))
    scored = int(np.clip(affordable, MIN_SCORED, 4096))
    return windows[:cut].spread_out(calibration), windows[cut:].spread_out(scored)


def check_reduced(
    runner: Callable[[Float32], Float32],
    fp32: Callable[[Float32], Float32],
    windows: Windows,
    metadata: Metadata,
) -> dict[str, Any]:
    """The figures of a pass, or ParityError."""
    limits, scaler, precision = metadata.limits, metadata.scaling, metadata.precision
    assert limits is not None
    probes.check_finite(runner, metadata)

    sums = np.zeros((3, metadata.model.channels))
    for batch in windows.batches():
        history, future = batch.history(), batch.future().astype(np.float64)
        actual, reference = runner(history).astype(np.float64), fp32(history)
        if not np.isfinite(actual).all():
            raise ParityError(f"{precision} gives a value that is not finite on real windows")
        gaps = np.stack([actual - future, reference - future, actual - reference]) / scaler.std
        sums += np.square(gaps).sum((1, 2))
    own, baseline, distance = sums / (len(windows) * windows.horizon)
    increase = float(100 * (own.sum() - baseline.sum()) / max(baseline.sum(), 1e-30))
    rms, channel = float(np.sqrt(distance.max())), metadata.table.channels[distance.argmax()]
    if increase > limits.max_mse_increase or rms > limits.max_rms:
        raise ParityError(
            f"{precision} loses too much accuracy on {len(windows):,} windows: MSE changes by "
            f"{increase:+.3f}% (limit {limits.max_mse_increase:g}%), and channel {channel!r} is "
            f"{rms:.4f} RMS from fp32 (limit {limits.max_rms:g}). Use a higher precision or, if "
            "that is acceptable, raise --max-mse-increase or --max-rms"
        )
    return {
        "windows": len(windows),
        "mse": float(own.mean()),
        "fp32_mse": float(baseline.mean()),
        "mse_increase": increase,
        "max_mse_increase": limits.max_mse_increase,
        "rms": rms,
        "rms_channel": channel,
        "max_rms": limits.max_rms,
    }
