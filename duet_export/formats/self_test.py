"""The self-test that travels with an exported model, and the tolerance that it is held to."""

from typing import TypedDict

import numpy as np
from msgspec import Struct

from duet_core.config import ModelConfig
from duet_core.data import arrays
from duet_core.data.arrays import Float32, Floats
from duet_core.data.schema import Scaler
from duet_core.errors import ParityError

# An fp32 forecast may differ from the float64 model's by this much, in scaled units. It is about
# a thousand float32 roundings, and far below any model's own error.
TOLERANCE = 1e-4

# A raw value is rounded to float32 on its way in and on its way out, so two steps are allowed.
_ROUNDING_STEPS = 2

# Our self-tests are smaller than this. The limits stop a damaged file from asking for much memory.
_MAX_WINDOWS = 16
_MAX_FACTORS = 16

_FLOAT32_BYTES = 4


def allowed_error(expected: Floats, scaler: Scaler) -> Floats:
    """Return the fp32 tolerance, in scaled units, of raw values `[..., channels]`.

    It is relative for a value over one standard deviation from the mean, and absolute otherwise.
    """
    size = np.maximum(1, np.abs(scaler.scale(expected)))
    float32_step = np.spacing(np.abs(expected).astype(np.float32)) / scaler.std
    return np.asarray(TOLERANCE * size + _ROUNDING_STEPS * float32_step)


class SelfTestResult(TypedDict):
    """The figures of a self-test that passed."""

    windows: int
    max_error: float  # This is in scaled units.
    tolerance_used: float  # At 1 the test would only just pass.


class Factors(Struct, frozen=True, omit_defaults=True):
    """A window as a sum of outer products, which keeps it small at any number of channels."""

    time: list[list[float]]  # [factors, lookback]
    channel: list[list[float]]  # [factors, channels]
    known: list[list[float]] | None = None  # [lookback + horizon, features], stored in full
    absent: list[tuple[int, int]] = []  # Each is the row and the channel of a NaN in the history.

    def inputs(self) -> dict[str, Float32]:
        """Return the window as a model's inputs, in a batch of one."""
        pairs = zip(self.time, self.channel, strict=True)
        products = (np.outer(over_time, over_channels) for over_time, over_channels in pairs)
        history = np.asarray(sum(products), np.float32)
        for row, channel in self.absent:
            history[row, channel] = np.nan
        inputs = {arrays.HISTORY: history[None]}
        if self.known is not None:
            inputs[arrays.KNOWN] = np.array([self.known], np.float32)
        return inputs

    def fits(self, config: ModelConfig) -> bool:
        """Tell whether this is a window for a model of these sizes."""
        features = len(config.cardinalities)
        known_rows = config.lookback + config.horizon if features else 0
        known = self.known or []
        return (
            0 < len(self.time) <= _MAX_FACTORS
            and len(self.channel) == len(self.time)
            and all(len(factor) == config.lookback for factor in self.time)
            and all(len(factor) == config.channels for factor in self.channel)
            and len(known) == known_rows
            and all(len(row) == features for row in known)
            and all(0 <= row < config.lookback for row, _ in self.absent)
            and all(0 <= channel < config.channels for _, channel in self.absent)
        )


class WorkedCase(Struct, frozen=True, kw_only=True):
    """Times and texts, and the rows of `known` that they must become, for a port to check."""

    # These are ISO 8601. For a model with a zone they are in UTC, and cross a change of the clock.
    times: list[str]
    local_times: list[str]  # These are the same times on the table's clock.
    columns: dict[str, list[str | float]]
    known: list[list[float]]


class SelfTest(Struct, frozen=True, kw_only=True):
    """Synthetic windows, and what the eager model forecasts for them."""

    windows: list[Factors]
    # These steps are checked. They count through the forecast, and then each quantile in turn.
    steps: list[int]
    forecast: bytes  # little-endian float32 [windows, steps, channels]
    worked_case: WorkedCase | None = None

    def check_sizes(self, config: ModelConfig) -> None:
        """Raise ValueError unless the test fits a model of these sizes."""
        stored_values = len(self.windows) * len(self.steps) * config.channels
        fits = (
            0 < len(self.windows) <= _MAX_WINDOWS
            and all(window.fits(config) for window in self.windows)
            and len(self.steps) > 0
            and all(0 <= step < config.horizon * config.arrays for step in self.steps)
            and len(self.forecast) == _FLOAT32_BYTES * stored_values
        )
        if not fits:
            raise ValueError("the self-test does not fit the model's sizes")

    def inputs(self) -> dict[str, Float32]:
        """Return all the windows as one batch of a model's inputs."""
        return arrays.join([window.inputs() for window in self.windows])

    @property
    def expected(self) -> Floats:
        """The stored forecasts, `[windows, steps, channels]`."""
        return np.frombuffer(self.forecast, "<f4").reshape(len(self.windows), len(self.steps), -1)

    def judge(self, forecast: Floats, scaler: Scaler, max_rms: float | None) -> SelfTestResult:
        """Compare a forecast of `inputs()` with the stored one, and raise ParityError if it is off.

        `forecast` is `[windows, arrays x horizon, channels]`. Each value is held to the fp32
        tolerance, unless `max_rms` gives a limit for each window's root mean square error.
        """
        actual = forecast[:, self.steps].astype(np.float64)
        # A channel with no reading must be NaN on both sides. Any other NaN fails the test.
        rightly_nan = np.isnan(self.expected) & np.isnan(actual)
        expected = np.where(rightly_nan, np.float32(0), self.expected)
        error = np.where(rightly_nan, 0, np.abs(actual - expected) / scaler.std)
        if max_rms is None:
            tolerance_used = (error / allowed_error(expected, scaler)).max()
        else:
            window_rms = np.sqrt(np.square(error).mean(axis=(1, 2)))
            tolerance_used = window_rms.max() / max_rms
        if np.isnan(tolerance_used) or tolerance_used > 1:
            raise ParityError(
                f"the self-test failed: forecasts are off by up to {error.max():.3g} in scaled "
                f"units, {tolerance_used:.3g} times the tolerance. The file is damaged, or this "
                "runtime computes it wrongly"
            )
        return SelfTestResult(
            windows=len(self.windows),
            max_error=float(error.max()),
            tolerance_used=float(tolerance_used),
        )
