"""What travels with a model, in an ONNX file or beside an engine: its metadata and self-test."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Literal, TypedDict

import msgspec
import numpy as np
from msgspec import Meta, Struct

from duet_core.config import ModelConfig
from duet_core.data import arrays
from duet_core.data.bands import Bands, Intervals, QuantileCalibration
from duet_core.data.known import cardinalities, from_columns
from duet_core.data.schema import Origin, Scaler, Schema, Task
from duet_core.errors import ModelFileError, ParityError
from duet_core.migrate import FORMAT_VERSION, upgraded
from duet_export.formats.framing import Checksum, sealed

TOLERANCE = 1e-4
_MAX_WINDOWS = _MAX_FACTORS = 16
MAX_BATCH = 65_536

Precision = Literal["fp32", "fp16", "int8"]
Target = Literal["onnxruntime", "tensorrt"]
Distances = Literal["direct", "gram", "float64"]
Batch = Annotated[int, Meta(ge=1, le=MAX_BATCH)]
Shapes = dict[str, tuple[int, ...]]  # of one window, by name


def allowed_error(expected: arrays.Floats, scaler: Scaler) -> arrays.Floats:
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
    absent: list[tuple[int, int]] = []  # the row and the channel of each NaN in the history

    def inputs(self) -> dict[str, arrays.Float32]:
        products = (np.outer(t, c) for t, c in zip(self.time, self.channel, strict=True))
        inputs = {arrays.HISTORY: np.asarray(sum(products), np.float32)[None]}
        for row, channel in self.absent:
            inputs[arrays.HISTORY][0, row, channel] = np.nan
        if self.known is not None:
            inputs[arrays.KNOWN] = np.array([self.known], np.float32)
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
            and all(
                0 <= row < config.lookback and 0 <= channel < config.channels
                for window in self.windows
                for row, channel in window.absent
            )
            and len(self.steps) > 0
            and all(0 <= step < config.horizon * config.arrays for step in self.steps)
            and len(self.forecast) == 4 * len(self.windows) * len(self.steps) * config.channels
        )
        if not sound:
            raise ValueError("the self-test does not fit the model's sizes")

    def inputs(self) -> dict[str, arrays.Float32]:
        return arrays.join([factors.inputs() for factors in self.windows])

    @property
    def expected(self) -> arrays.Floats:
        """The stored forecasts, `[windows, steps, channels]`."""
        return np.frombuffer(self.forecast, "<f4").reshape(len(self.windows), len(self.steps), -1)

    def judge(
        self, forecast: arrays.Floats, scaler: Scaler, max_rms: float | None
    ) -> SelfTestResult:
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


class ScalerValues(Struct, frozen=True):
    """Each channel's mean and standard deviation."""

    mean: list[float]
    std: list[Annotated[float, Meta(gt=0)]]


class Limits(Struct, frozen=True):
    """What an fp16 or int8 file was held to."""

    max_mse_increase: float = 0.5  # percent
    max_rms: float = 0.03  # from fp32, in scaled units, for any channel


class EngineInfo(Struct, frozen=True, kw_only=True):
    """How and where an engine was built."""

    builder: Literal["tensorrt", "rtx"]
    version: str
    gpu: str | None
    min_batch: Batch
    opt_batch: Batch
    max_batch: Batch
    version_compatible: bool
    hardware_compatible: bool
    sha256: str


class LibraryInfo(Struct, frozen=True, kw_only=True):
    """What a compiled library was built for."""

    target: str  # such as x86_64-linux or wasm
    prefix: str  # of its functions' names


@dataclass(frozen=True)
class Signature:
    """The shapes of one window's inputs and outputs, by name."""

    inputs: Shapes
    outputs: Shapes

    @property
    def tensors(self) -> Shapes:
        return self.inputs | self.outputs

    @property
    def values(self) -> int:
        """How many numbers go in and come out for one window."""
        return sum(math.prod(shape) for shape in self.tensors.values())

    @property
    def stacked_outputs(self) -> dict[str, int | slice]:
        """Where each output lies along the second axis of a library's one array of outputs."""
        places: dict[str, int | slice] = {arrays.FORECAST: 0}
        start = 1
        for name, shape in list(self.outputs.items())[1:]:
            places[name], start = slice(start, start + shape[0]), start + shape[0]
        return places

    @property
    def stacked_shape(self) -> tuple[int, ...]:
        """The shape of one window in that array."""
        others = sum(shape[0] for name, shape in self.outputs.items() if name != arrays.FORECAST)
        return (1 + others, *self.outputs[arrays.FORECAST])

    def empty_outputs(self, batch: int) -> dict[str, arrays.Float32]:
        return {name: np.empty((batch, *shape), np.float32) for name, shape in self.outputs.items()}


class Metadata(Struct, frozen=True, kw_only=True):
    """All that a host needs to know of a model. The manual's page on formats lists the keys."""

    format_version: int = FORMAT_VERSION
    written_by: str
    model: ModelConfig
    table: Schema
    scaler: ScalerValues
    precision: Precision = "fp32"
    target: Target = "onnxruntime"
    distances: Distances = "direct"
    split_distances: bool = False  # the float32 form is split products, not differences
    distance_floor: Annotated[float, Meta(gt=0)] | None = None  # as the graph was written
    limits: Limits | None = None
    intervals: Intervals | None = None
    calibration: QuantileCalibration | None = None  # of the learned quantiles
    levels: tuple[float, ...] = ()  # of the bounds that the graph gives
    origin: Origin | None = None
    reasons: dict[str, str] = {}  # why each setting has its value; the others are the recipe's
    self_test: SelfTest | None  # None only in the graph that `forecast` keeps in memory
    engine: EngineInfo | None = None
    library: LibraryInfo | None = None
    checksum: Checksum | None = None  # last, so that its digits end the file

    def __post_init__(self) -> None:
        config = self.model
        counts = {len(self.table.channels), len(self.scaler.mean), len(self.scaler.std)}
        if counts != {config.channels}:
            raise ValueError("names, scaler and sizes disagree on the number of channels")
        if not set(self.table.targets or ()) <= set(self.table.channels):
            raise ValueError("a target is not among the channels")
        if (self.precision == "fp32") != (self.limits is None):
            raise ValueError("fp16 and int8, and only they, have limits")
        if self.intervals is not None:
            cells = len(self.intervals.levels) * config.horizon * config.channels
            if len(self.intervals.quantiles) != 4 * cells:
                raise ValueError("the intervals do not fit the model's sizes")
        if cardinalities(self.table.known) != config.cardinalities:
            raise ValueError("the known values and the sizes disagree")
        columns = config.channels + len(from_columns(self.table.known))
        if self.table.ranges is not None and len(self.table.ranges) != columns:
            raise ValueError("the ranges do not fit the columns")
        if self.calibration is not None and not self.calibration.fits(config):
            raise ValueError("the quantiles' calibration does not fit the model's sizes")
        if self.levels and self.intervals is None and not config.quantiles:
            raise ValueError("it has bounds, and no intervals")
        if self.self_test is not None:
            self.self_test.check_sizes(config)

    @property
    def required_self_test(self) -> SelfTest:
        """The self-test, for a caller that cannot do without one."""
        if self.self_test is None:
            raise ModelFileError("the model has no self-test, so it cannot be checked")
        return self.self_test

    @property
    def scaling(self) -> Scaler:
        return Scaler(np.array(self.scaler.mean), np.array(self.scaler.std)).with_known(
            self.table.known
        )

    @property
    def task(self) -> Task:
        config = self.model
        return Task(self.table, config.lookback, config.horizon, config.clipped_channels)

    @property
    def signature(self) -> Signature:
        config = self.model
        inputs: Shapes = {arrays.HISTORY: (config.lookback, config.channels)}
        outputs: Shapes = {arrays.FORECAST: (config.horizon, config.channels)}
        if self.table.known:
            inputs[arrays.KNOWN] = (config.lookback + config.horizon, len(self.table.known))
        if config.quantiles:
            names = (arrays.QUANTILES, arrays.SUM_QUANTILES) if config.sums else (arrays.QUANTILES,)
            outputs |= dict.fromkeys(names, (len(config.quantiles), *outputs[arrays.FORECAST]))
        if self.levels:
            outputs |= dict.fromkeys(
                (arrays.LOWER, arrays.UPPER), (len(self.levels), *outputs[arrays.FORECAST])
            )
        return Signature(inputs, outputs)

    @property
    def bands(self) -> Bands:
        return Bands(self.model, self.table, np.array(self.scaler.std), self.intervals)

    def half_widths(self) -> arrays.Floats:
        """Return the raw half widths at a spread of 1, `[levels, horizon, channels]`."""
        assert self.intervals is not None
        tables = [self.intervals.quantile(level, self.model.channels) for level in self.levels]
        return np.asarray(np.stack(tables) * self.scaling.std)

    def to_file(self, around: Callable[[bytes], bytes] = bytes) -> bytes:
        """A whole file with its checksum. `around` puts the JSON at the end of what else it has."""
        length = 0
        while True:  # the length counts its own digits
            stamped = msgspec.structs.replace(
                self, format_version=FORMAT_VERSION, checksum=Checksum(length)
            )
            content = around(msgspec.json.encode(stamped))
            if len(content) == length:
                return sealed(content)
            length = len(content)

    @classmethod
    def from_json(cls, text: str | bytes, name: str) -> "Metadata":
        """Parse metadata, and refuse any that is damaged or of a newer format."""
        try:
            stored = msgspec.json.decode(text)
            return msgspec.convert(upgraded(stored, stored["format_version"], name), cls)
        except (msgspec.MsgspecError, UnicodeError, KeyError, TypeError, AttributeError) as error:
            raise ModelFileError(f"{name} has damaged metadata: {error}") from error
