"""The metadata that travels with an exported model: in an ONNX file or library, or by an engine."""

from collections.abc import Callable
from typing import Annotated, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct

from duet_core.config import ModelConfig
from duet_core.data import arrays
from duet_core.data.bands import Bands, Intervals, QuantileCalibration
from duet_core.data.known import cardinalities, from_columns
from duet_core.data.schema import Origin, Scaler, Schema, Task
from duet_core.errors import ModelFileError
from duet_core.migrate import FORMAT_VERSION, upgraded
from duet_export.formats.framing import Checksum, sealed
from duet_export.formats.self_test import SelfTest
from duet_export.formats.signature import Shapes, Signature

# No runner takes more windows in one call. It also bounds what a damaged file can ask for.
MAX_BATCH = 65_536

_FLOAT32_BYTES = 4

Precision = Literal["fp32", "fp16", "int8"]
Target = Literal["onnxruntime", "tensorrt"]
Distances = Literal["direct", "gram", "float64"]
Batch = Annotated[int, Meta(ge=1, le=MAX_BATCH)]
Positive = Annotated[float, Meta(gt=0)]


class ScalerValues(Struct, frozen=True):
    """Each channel's mean and standard deviation."""

    mean: list[float]
    std: list[Positive]


class Limits(Struct, frozen=True):
    """What an fp16 or int8 file was held to, beside the fp32 model."""

    max_mse_increase: float = 0.5  # This is in percent.
    max_rms: float = 0.03  # This is in scaled units, and holds for every channel.


class EngineInfo(Struct, frozen=True, kw_only=True):
    """How and where an engine was built."""

    builder: Literal["tensorrt", "rtx"]
    version: str
    gpu: str | None  # TensorRT-RTX can build without a GPU, and then this is None.
    min_batch: Batch
    opt_batch: Batch
    max_batch: Batch
    version_compatible: bool
    hardware_compatible: bool
    sha256: str  # The plan's digest ties it to this metadata.


class LibraryInfo(Struct, frozen=True, kw_only=True):
    """What a compiled library was built for."""

    target: str  # Examples are x86_64-linux and wasm.
    prefix: str  # The name of each of its functions starts with this.


class ModuleInfo(Struct, frozen=True, kw_only=True):
    """The user's own PyTorch module that a graph was traced from."""

    name: str  # This is the name of its class.
    parameters: int
    rewrites: tuple[str, ...]  # Each says what was replaced before the trace.
    scaled: bool  # If False, it reads raw values, and `scaler` only gives errors their unit.
    torch_version: str

    def multiplications(self, channels: int) -> int:
        """Estimate one window's work. Most forecasters use each weight once for each channel."""
        return max(self.parameters * channels, 1)


class Metadata(Struct, frozen=True, kw_only=True):
    """All that a host needs to know of a model. docs/formats.md describes each key."""

    format_version: int = FORMAT_VERSION
    written_by: str
    model: ModelConfig
    table: Schema
    scaler: ScalerValues
    precision: Precision = "fp32"
    target: Target = "onnxruntime"

    # These three say how the graph computes the channel mask's distances.
    distances: Distances = "direct"
    split_distances: bool = False  # If true, float32 products of split numbers replace differences.
    distance_floor: Positive | None = None
    # The whole graph computes in float64. It is the last resort, where only that passes the gate.
    in_float64: bool = False

    limits: Limits | None = None
    intervals: Intervals | None = None  # A point model's bands come from these.
    calibration: QuantileCalibration | None = None  # This corrects a model's learned quantiles.
    levels: tuple[float, ...] = ()  # The graph gives the bounds of these bands, in percent.
    origin: Origin | None = None
    # This says why a setting has its value. One that is not listed has its recipe's value.
    reasons: dict[str, str] = {}
    self_test: SelfTest | None  # Only the graph that `forecast` keeps in memory has none.
    module: ModuleInfo | None = None
    engine: EngineInfo | None = None
    library: LibraryInfo | None = None
    checksum: Checksum | None = None  # It comes last, so that its digits end the file.

    def __post_init__(self) -> None:
        """Raise ValueError where the parts contradict one another, as they may in a bad file."""
        self._check_columns()
        self._check_bands()
        if (self.precision == "fp32") != (self.limits is None):
            raise ValueError("fp16 and int8, and only they, have limits")
        if self.model.traced != (self.module is not None):
            raise ValueError("a traced model, and only that, names its module")
        if self.self_test is not None:
            self.self_test.check_sizes(self.model)

    def _check_columns(self) -> None:
        counts = {len(self.table.channels), len(self.scaler.mean), len(self.scaler.std)}
        if counts != {self.model.channels}:
            raise ValueError("names, scaler and sizes disagree on the number of channels")
        if not set(self.table.targets or ()) <= set(self.table.channels):
            raise ValueError("a target is not among the channels")
        if cardinalities(self.table.known) != self.model.cardinalities:
            raise ValueError("the known values and the sizes disagree")
        columns = self.model.channels + len(from_columns(self.table.known))
        if self.table.ranges is not None and len(self.table.ranges) != columns:
            raise ValueError("the ranges do not fit the columns")

    def _check_bands(self) -> None:
        config = self.model
        if self.intervals is not None:
            cells = len(self.intervals.levels) * config.horizon * config.channels
            if len(self.intervals.quantiles) != _FLOAT32_BYTES * cells:
                raise ValueError("the intervals do not fit the model's sizes")
        if self.calibration is not None and not self.calibration.fits(config):
            raise ValueError("the quantiles' calibration does not fit the model's sizes")
        if self.levels and self.intervals is None and not config.quantiles:
            raise ValueError("it has bounds, and no intervals")

    @property
    def required_self_test(self) -> SelfTest:
        """The self-test, for a caller that cannot do without one."""
        if self.self_test is None:
            raise ModelFileError("the model has no self-test, so it cannot be checked")
        return self.self_test

    @property
    def scaling(self) -> Scaler:
        """The scaler of the channels and of the known values, as arrays."""
        scaler = Scaler(np.array(self.scaler.mean), np.array(self.scaler.std))
        return scaler.with_known(self.table.known)

    @property
    def task(self) -> Task:
        """What the model reads and forecasts, for checking its inputs."""
        return Task.of(self.model, self.table)

    @property
    def signature(self) -> Signature:
        """The model's tensors, in the order in which every form of it has them."""
        config = self.model
        inputs: Shapes = {arrays.HISTORY: (config.lookback, config.channels)}
        if self.table.known:
            inputs[arrays.KNOWN] = (config.lookback + config.horizon, len(self.table.known))

        forecast_shape = (config.horizon, config.channels)
        outputs: Shapes = {arrays.FORECAST: forecast_shape}
        if config.quantiles:
            outputs[arrays.QUANTILES] = (len(config.quantiles), *forecast_shape)
        if config.sums:
            outputs[arrays.SUM_QUANTILES] = (len(config.quantiles), *forecast_shape)
        if self.levels:
            outputs[arrays.LOWER] = (len(self.levels), *forecast_shape)
            outputs[arrays.UPPER] = (len(self.levels), *forecast_shape)
        return Signature(inputs, outputs)

    @property
    def bands(self) -> Bands:
        """What turns the model's outputs into bands of any level."""
        return Bands(self.model, self.table, np.array(self.scaler.std), self.intervals)

    def half_widths(self) -> arrays.Floats:
        """Return a point model's raw half widths, `[levels, horizon, channels]`.

        They are for a window whose spread is 1 in scaled units.
        """
        assert self.intervals is not None
        scaled = [self.intervals.quantile(level, self.model.channels) for level in self.levels]
        return np.asarray(np.stack(scaled) * self.scaling.std)

    def to_file(self, around: Callable[[bytes], bytes] = bytes) -> bytes:
        """Return a whole file that ends in this metadata, with its checksum.

        `around` takes the JSON, and returns it behind whatever else the file holds.
        """
        length = 0
        # The file records its own length, whose digits count too. Two or three rounds settle it.
        while True:
            stamped = msgspec.structs.replace(
                self, format_version=FORMAT_VERSION, checksum=Checksum(length)
            )
            content = around(msgspec.json.encode(stamped))
            if len(content) == length:
                return sealed(content)
            length = len(content)

    @classmethod
    def from_json(cls, text: str | bytes, name: str) -> "Metadata":
        """Parse the metadata of the file `name`. Raise ModelFileError if damaged or too new."""
        try:
            stored = msgspec.json.decode(text)
            return msgspec.convert(upgraded(stored, stored["format_version"], name), cls)
        except (msgspec.MsgspecError, UnicodeError, KeyError, TypeError, AttributeError) as error:
            raise ModelFileError(f"{name} has damaged metadata: {error}") from error
