"""The self-test that a model file carries: synthetic windows and the eager model's forecasts."""

from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec import Struct

from duet_core.config import ModelConfig
from duet_core.data.arrays import Float32, Floats
from duet_core.errors import ParityError

TOLERANCE = 1e-4
_MAX_WINDOWS = _MAX_FACTORS = 16


def allowed_error(scaled: Floats, raw: Floats, std: Floats) -> Floats:
    """The fp32 tolerance in scaled units: 1e-4 x max(1, |value|), plus two float32 steps."""
    steps = np.spacing(np.abs(raw).astype(np.float32))
    return np.asarray(TOLERANCE * np.maximum(1, np.abs(scaled)) + 2 * steps / std)


class Factors(Struct, frozen=True):
    """A window as a sum of outer products, which keeps it small at any number of channels."""

    time: list[list[float]]  # [factors, lookback]
    channel: list[list[float]]  # [factors, channels]

    def window(self) -> Float32:
        products = (np.outer(t, c) for t, c in zip(self.time, self.channel, strict=True))
        return np.asarray(sum(products), np.float32)


class SelfTest(Struct, frozen=True, kw_only=True):
    windows: list[Factors]
    steps: list[int]  # the horizon steps that are checked
    forecast: bytes  # little-endian float32 [windows, steps, channels]

    def check_sizes(self, config: ModelConfig) -> None:
        sound = (
            0 < len(self.windows) <= _MAX_WINDOWS
            and all(0 < len(w.time) == len(w.channel) <= _MAX_FACTORS for w in self.windows)
            and {len(t) for w in self.windows for t in w.time} == {config.lookback}
            and {len(c) for w in self.windows for c in w.channel} == {config.channels}
            and len(self.steps) > 0
            and all(0 <= step < config.horizon for step in self.steps)
            and len(self.forecast) == 4 * len(self.windows) * len(self.steps) * config.channels
        )
        if not sound:
            raise ValueError("the self-test does not fit the model's sizes")

    def run(
        self, runner: Callable[[Float32], Floats], mean: Floats, std: Floats, max_rms: float | None
    ) -> dict[str, Any]:
        """Hold `runner` to the fp32 tolerance or, below fp32, to `max_rms` in each window."""
        expected = np.frombuffer(self.forecast, "<f4").reshape(len(self.windows), -1, len(std))
        actual = runner(np.stack([factors.window() for factors in self.windows]))[:, self.steps]
        error = np.abs(actual.astype(np.float64) - expected) / std
        if max_rms is None:
            used = (error / allowed_error((expected - mean) / std, expected, std)).max()
        else:
            used = np.sqrt((error**2).mean((1, 2))).max() / max_rms
        if not used <= 1:
            raise ParityError(
                f"the self-test failed: forecasts are off by up to {error.max():.3g} in scaled "
                f"units, {used:.3g} times the tolerance. The file is damaged, or this runtime "
                "computes it wrongly"
            )
        return {
            "windows": len(self.windows),
            "max_error": float(error.max()),
            "tolerance_used": float(used),
        }
