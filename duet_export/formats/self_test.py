"""The self-test that travels with an exported model, and the tolerance that it is held to."""

from typing import TypedDict

import numpy as np
from msgspec import Struct

from duet_core.config import ModelConfig
from duet_core.data import arrays
from duet_core.data.arrays import Booleans, Float32, Floats
from duet_core.data.schema import Scaler
from duet_core.errors import ParityError

# An fp32 forecast may differ from the float64 model's by this much, in scaled units. It is about
# a thousand float32 roundings, and far below any model's own error.
TOLERANCE = 1e-4

# A raw value is rounded to float32 on its way in and on its way out, so two steps are allowed.
_ROUNDING_STEPS = 2

# A quantile outside the band of this level is in the tails. Those may lie hundreds of standard
# deviations out, where no narrow precision can keep a limit in scaled units.
_WIDEST_USUAL_BAND = 95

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


def tail_rows(config: ModelConfig) -> Booleans:
    """Mark the rows of a stacked forecast, `[arrays * horizon]`, whose quantile is in the tails."""
    in_tails = [arrays.interval_level(level) > _WIDEST_USUAL_BAND for level in config.quantiles]
    of_each_array = [False, *in_tails * config.quantile_kinds]  # The point comes first.
    return np.repeat(of_each_array, config.horizon)


def rms_units(distances: Floats, is_tail: Booleans) -> Floats:
    """Return the unit in which fp16 or int8 errs, for values `[..., rows, channels]`.

    It is one scaled unit, except that a value in the tails counts its error against its own
    distance from the centre, where that is larger. Both are in scaled units.
    """
    return np.where(is_tail[:, None], np.fmax(np.abs(distances), 1), 1)


class SelfTestResult(TypedDict):
    """The figures of a self-test that passed."""

    windows: int
    max_error: float  # This is in scaled units, and leaves out the tails.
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
            and min(self.steps) >= 0
            and max(self.steps) < config.horizon * config.arrays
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

    def tolerances(self, config: ModelConfig, scaler: Scaler, max_rms: float | None) -> Floats:
        """Return each stored value's tolerance in scaled units. With no `max_rms` it is fp32's."""
        expected = np.nan_to_num(self.expected)
        if max_rms is None:
            return allowed_error(expected, scaler)
        # A step's median may not be stored. The windows lie around the mean, so that stands in.
        return max_rms * rms_units(scaler.scale(expected), tail_rows(config)[self.steps])

    def judge(
        self, forecast: Floats, config: ModelConfig, scaler: Scaler, max_rms: float | None
    ) -> SelfTestResult:
        """Compare a forecast of `inputs()` with the stored one, and raise ParityError if it is off.

        `forecast` is `[windows, arrays x horizon, channels]`. Each value is held to the fp32
        tolerance, unless `max_rms` gives a limit for each window's root mean square error.
        """
        actual = forecast[:, self.steps].astype(np.float64)
        # A channel with no reading must be NaN on both sides. Any other NaN fails the test.
        rightly_nan = np.isnan(self.expected) & np.isnan(actual)
        error = np.where(rightly_nan, 0, np.abs(actual - self.expected) / scaler.std)
        used = error / self.tolerances(config, scaler, max_rms)
        if max_rms is not None:
            used = np.sqrt(np.square(used).mean(axis=(1, 2)))
        tolerance_used = used.max()
        if np.isnan(tolerance_used) or tolerance_used > 1:
            raise ParityError(
                f"the self-test failed: forecasts are off by up to {error.max():.3g} in scaled "
                f"units, {tolerance_used:.3g} times the tolerance. The file is damaged, or this "
                "runtime computes it wrongly"
            )
        is_usual = ~tail_rows(config)[self.steps]
        return SelfTestResult(
            windows=len(self.windows),
            max_error=float(error[:, is_usual].max(initial=0)),
            tolerance_used=float(tolerance_used),
        )
