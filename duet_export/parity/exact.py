"""The fp32 gate: every value within tolerance of the literal model, at several batch sizes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from duet_core.checkpoint import Checkpoint
from duet_core.data.arrays import Float32
from duet_core.data.windows import Windows
from duet_core.errors import ParityError, listing
from duet_export.parity import probes
from duet_export.parity.oracle import MARGIN, Oracle, Truth

_WORK = 4e11  # multiply-adds of the oracle to spend on real and ordinary windows
_MAX_WINDOWS = 256
_ALIKE = 3e-4  # relative distance
# A forecast is a float32 number times its window's spread, so rounding grows with the spread.
_WIDE_SPREAD = 30  # in scaled units


class ExactGate:
    """Computes the oracle's answers once; `check` then judges any runner against them."""

    def __init__(self, checkpoint: Checkpoint, real: Windows | None) -> None:
        config, scaler = checkpoint.config, checkpoint.scaler
        self._channels = checkpoint.schema.channels
        self._oracle = Oracle(checkpoint)
        count = int(np.clip(_WORK / self._oracle.work, 4, _MAX_WINDOWS))
        histories = [] if real is None else list(real.spread_out(count).history())
        self._real = len(histories)
        synthetic = probes.ordinary(config, max(count // 8, 2), np.random.default_rng(1))
        named = {f"real window {index}": window for index, window in enumerate(histories)}
        for index, window in enumerate(scaler.unscale(synthetic).astype(np.float32)):
            named[f"synthetic window {index}"] = window
        named |= probes.degenerate(config, scaler)
        named |= self._oracle.windows_for_idle_experts(np.stack(list(named.values())))
        self._names, self._windows = list(named), np.stack(list(named.values()))
        # Eager float32 often misses the tolerance on the huge spike's own channel. That probe
        # shows that the spike overflows nothing and spoils no other channel.
        self._truths = [
            self._oracle.truth(window, slice(1 if name == probes.HUGE_SPIKE else 0, None))
            for name, window in named.items()
        ]

    def check(self, runner: Callable[[Float32], Float32]) -> dict[str, Any]:
        """The figures of a pass, or ParityError."""
        oracle, total = self._oracle, len(self._windows)
        sizes = sorted({1, 3, total})
        flipped: dict[str, dict[str, Any]] = {}
        max_error = max_used = 0.0
        for size in sizes:
            batches = (self._windows[start : start + size] for start in range(0, total, size))
            forecasts = np.concatenate([runner(batch) for batch in batches])
            for name, truth, actual in zip(self._names, self._truths, forecasts, strict=True):
                if actual.shape != truth.forecast.shape or not np.isfinite(actual).all():
                    raise ParityError(f"parity failed on {name}: the forecast is not finite")
                used = oracle.tolerance_used(actual, truth.forecast, truth.compared).max()
                errors = np.abs(oracle.scaler.scale(actual) - truth.forecast)
                error = errors[:, truth.compared].max(initial=0)
                if used <= 1:
                    max_used, max_error = max(max_used, used), max(max_error, error)
                    continue
                flips = oracle.explain(truth, actual)
                if flips is None:
                    raise ParityError(self._failure(name, size, truth, actual))
                flipped[name] = {
                    "window": name,
                    "error": float(error),
                    "routing_flips": sum(not flip.in_mask for flip in flips),
                    "mask_flips": sum(flip.in_mask for flip in flips),
                    "largest_margin": max(flip.margin for flip in flips),
                }
        reached = np.any([truth.chosen.any(0).numpy() for truth in self._truths], axis=0)
        return {
            "real_windows": self._real,
            "synthetic_windows": total - self._real,
            "batch_sizes": sizes,
            "oracle": "literal" if oracle.literal else "float64 Gram",
            "max_error": float(max_error),
            "tolerance_used": float(max_used),
            "experts": oracle.config.experts,
            "experts_reached": np.flatnonzero(reached).tolist(),
            "boundary_windows": list(flipped.values()),
        }

    def _failure(self, name: str, batch: int, truth: Truth, actual: Float32) -> str:
        used = self._oracle.tolerance_used(actual, truth.forecast, truth.compared)
        step, channel = np.unravel_index(used.argmax(), used.shape)
        error = abs(self._oracle.scaler.scale(actual) - truth.forecast)[step, channel]
        message = (
            f"parity failed on {name} at batch size {batch}: channel {self._channels[channel]!r}, "
            f"step {step + 1} is off by {error:.3g} in scaled units, {used.max():.3g} times the "
            f"tolerance, and no decision within {MARGIN:g} of its boundary explains it"
        )
        spread = float(truth.history[0, :, channel].std(correction=0))
        if spread <= _WIDE_SPREAD:
            return message
        return (
            f"{message}. In that window the channel varies {spread:,.0f} times as much as in "
            "training, where float32 rounding alone can pass the tolerance. Look for an outlier "
            "such as -9999 in it, or name other rows with --data"
        )

    def indistinguishable(self) -> str | None:
        """Channels whose mask float32 cannot decide: three or more that are nearly one."""
        for truth in self._truths:
            series = truth.history[0].T
            spectra = torch.fft.rfft(series).abs()  # shifted or negated copies are alike too
            gaps = torch.cdist(spectra, spectra) / spectra.norm(dim=1, keepdim=True).clamp(
                min=1e-30
            )
            alike = (gaps < _ALIKE) & (series.std(1, correction=0) > 0)
            if (counts := alike.sum(1)).max() >= 3:
                return listing(self._channels[i] for i in alike[counts.argmax()].nonzero()[:, 0])
        return None
