"""What travels with a model: the JSON object in an ONNX file, or beside an engine."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct

from duet_core.config import ModelConfig
from duet_core.data.arrays import (
    FORECAST,
    HISTORY,
    KNOWN,
    LOWER,
    QUANTILES,
    SUM_QUANTILES,
    UPPER,
    Float32,
    Floats,
)
from duet_core.data.bands import Bands, Intervals, QuantileCalibration
from duet_core.data.known import cardinalities, from_columns
from duet_core.data.schema import Origin, Scaler, Schema, Task
from duet_core.errors import ModelFileError
from duet_core.migrate import FORMAT_VERSION, upgraded
from duet_export.formats.framing import Checksum, sealed
from duet_export.formats.selftest import SelfTest

MAX_BATCH = 65_536

Precision = Literal["fp32", "fp16", "int8"]
Target = Literal["onnxruntime", "tensorrt"]
Distances = Literal["direct", "gram", "float64"]
Batch = Annotated[int, Meta(ge=1, le=MAX_BATCH)]
Shapes = dict[str, tuple[int, ...]]  # of one window, by name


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
        places: dict[str, int | slice] = {FORECAST: 0}
        start = 1
        for name, shape in list(self.outputs.items())[1:]:
            places[name], start = slice(start, start + shape[0]), start + shape[0]
        return places

    @property
    def stacked_shape(self) -> tuple[int, ...]:
        """The shape of one window in that array."""
        others = sum(shape[0] for name, shape in self.outputs.items() if name != FORECAST)
        return (1 + others, *self.outputs[FORECAST])

    def empty_outputs(self, batch: int) -> dict[str, Float32]:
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
    self_test: SelfTest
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
        self.self_test.check_sizes(config)

    @property
    def scaling(self) -> Scaler:
        return Scaler(np.array(self.scaler.mean), np.array(self.scaler.std)).with_known(
            self.table.known
        )

    @property
    def task(self) -> Task:
        return Task(self.table, self.model.lookback, self.model.horizon)

    @property
    def signature(self) -> Signature:
        config = self.model
        inputs: Shapes = {HISTORY: (config.lookback, config.channels)}
        outputs: Shapes = {FORECAST: (config.horizon, config.channels)}
        if self.table.known:
            inputs[KNOWN] = (config.lookback + config.horizon, len(self.table.known))
        if config.quantiles:
            names = (QUANTILES, SUM_QUANTILES) if config.sums else (QUANTILES,)
            outputs |= dict.fromkeys(names, (len(config.quantiles), *outputs[FORECAST]))
        if self.levels:
            outputs |= dict.fromkeys((LOWER, UPPER), (len(self.levels), *outputs[FORECAST]))
        return Signature(inputs, outputs)

    @property
    def bands(self) -> Bands:
        return Bands(self.model, self.table, np.array(self.scaler.std), self.intervals)

    def half_widths(self) -> Floats:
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
