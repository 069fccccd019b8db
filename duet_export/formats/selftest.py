"""The self-test that a model file carries: synthetic windows and the eager model's forecasts."""

from typing import TypedDict

import numpy as np
from msgspec import Struct

from duet_core.config import ModelConfig
from duet_core.data.arrays import HISTORY, KNOWN, Float32, Floats, join
from duet_core.data.schema import Scaler
from duet_core.errors import ParityError

TOLERANCE = 1e-4
_MAX_WINDOWS = _MAX_FACTORS = 16


def allowed_error(expected: Floats, scaler: Scaler) -> Floats:
    """The fp32 tolerance of raw values in scaled units: 1e-4 x max(1, |value|), plus two steps."""
    float32_step = np.spacing(np.abs(expected).astype(np.float32)) / scaler.std
    return np.asarray(TOLERANCE * np.maximum(1, np.abs(scaler.scale(expected))) + 2 * float32_step)


class SelfTestResult(TypedDict):
    """The figures of a self-test that passed."""

    windows: int
    max_error: float
    tolerance_used: float


class Factors(Struct, frozen=True, omit_defaults=True):
    """A window as a sum of outer products, which keeps it small at any number of channels."""

    time: list[list[float]]  # [factors, lookback]
    channel: list[list[float]]  # [factors, channels]
    known: list[list[float]] | None = None  # [lookback + horizon, features], as it is

    def inputs(self) -> dict[str, Float32]:
        products = (np.outer(t, c) for t, c in zip(self.time, self.channel, strict=True))
        inputs = {HISTORY: np.asarray(sum(products), np.float32)[None]}
        if self.known is not None:
            inputs[KNOWN] = np.array([self.known], np.float32)
        return inputs


class WorkedCase(Struct, frozen=True, kw_only=True):
    """Times and texts, and the rows of `known` that they must become, for a port to check."""

    times: list[str]  # ISO 8601; in UTC if the model has a zone, and then across a clock change
    local_times: list[str]  # the same, on the table's clock
    columns: dict[str, list[str | float]]
    known: list[list[float]]


class SelfTest(Struct, frozen=True, kw_only=True):
    """Synthetic windows, and what the eager model forecasts for them."""

    windows: list[Factors]
    steps: list[int]  # those that are checked, of the forecast and then of each quantile in turn
    forecast: bytes  # little-endian float32 [windows, steps, channels]
    worked_case: WorkedCase | None = None

    def check_sizes(self, config: ModelConfig) -> None:
        """Raise ValueError unless the test fits a model of these sizes."""
        rows, features = config.lookback + config.horizon, len(config.cardinalities)
        row_lengths = [features] * rows if features else []
        sound = (
            0 < len(self.windows) <= _MAX_WINDOWS
            and all(0 < len(w.time) == len(w.channel) <= _MAX_FACTORS for w in self.windows)
            and {len(t) for w in self.windows for t in w.time} == {config.lookback}
            and {len(c) for w in self.windows for c in w.channel} == {config.channels}
            and all(list(map(len, w.known or ())) == row_lengths for w in self.windows)
            and len(self.steps) > 0
            and all(0 <= step < config.horizon * config.arrays for step in self.steps)
            and len(self.forecast) == 4 * len(self.windows) * len(self.steps) * config.channels
        )
        if not sound:
            raise ValueError("the self-test does not fit the model's sizes")

    def inputs(self) -> dict[str, Float32]:
        return join([factors.inputs() for factors in self.windows])

    @property
    def expected(self) -> Floats:
        """The stored forecasts, `[windows, steps, channels]`."""
        return np.frombuffer(self.forecast, "<f4").reshape(len(self.windows), len(self.steps), -1)

    def judge(self, forecast: Floats, scaler: Scaler, max_rms: float | None) -> SelfTestResult:
        """Hold a stacked forecast of `inputs()` to the fp32 tolerance, or to `max_rms`."""
        expected = self.expected
        error = np.abs(forecast[:, self.steps].astype(np.float64) - expected) / scaler.std
        if max_rms is None:
            used = (error / allowed_error(expected, scaler)).max()
        else:
            used = np.sqrt(np.square(error).mean((1, 2))).max() / max_rms
        if not used <= 1:
            raise ParityError(
                f"the self-test failed: forecasts are off by up to {error.max():.3g} in scaled "
                f"units, {used:.3g} times the tolerance. The file is damaged, or this runtime "
                "computes it wrongly"
            )
        return SelfTestResult(
            windows=len(self.windows), max_error=float(error.max()), tolerance_used=float(used)
        )
