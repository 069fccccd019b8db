"""What travels with a model: the JSON object in an ONNX file, or beside an engine."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct

from duet_core.config import ModelConfig
from duet_core.data.arrays import Booleans, Floats
from duet_core.data.features import cardinalities, from_columns
from duet_core.data.forecast import Forecast, interval_level
from duet_core.data.intervals import Intervals, filled_widening
from duet_core.data.provenance import Provenance
from duet_core.data.quantiles import QuantileCalibration, between
from duet_core.data.scaler import Scaler
from duet_core.data.schema import Schema, Task
from duet_core.data.tensors import FORECAST, HISTORY, KNOWN, LOWER, QUANTILES, SUM_QUANTILES, UPPER
from duet_core.errors import ModelFileError
from duet_export.formats.checksum import Checksum, sealed
from duet_export.formats.selftest import SelfTest
from duet_export.formats.signature import Shapes, Signature

FORMAT_VERSIONS = (1, 2, 3)
METADATA_KEY = "duet_export"
MAX_BATCH = 65_536

Precision = Literal["fp32", "fp16", "int8"]
Target = Literal["onnxruntime", "tensorrt"]
Distances = Literal["direct", "gram", "float64"]
Batch = Annotated[int, Meta(ge=1, le=MAX_BATCH)]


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


class Metadata(Struct, frozen=True, kw_only=True):
    """All that a host needs to know of a model. The manual's page on formats lists the keys."""

    format_version: int = 1
    written_by: str
    model: ModelConfig
    table: Schema
    scaler: ScalerValues
    precision: Precision = "fp32"
    target: Target = "onnxruntime"
    distances: Distances = "direct"
    split_distances: bool = False  # the float32 form is split products, not differences
    distance_floor: Annotated[float, Meta(gt=0)] | None = None  # None in the first release's files
    limits: Limits | None = None
    intervals: Intervals | None = None
    calibration: QuantileCalibration | None = None  # of the learned quantiles
    levels: tuple[float, ...] = ()  # of the bounds that the graph gives
    origin: Provenance | None = None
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
        if cardinalities(self.table.known) != config.known_levels:
            raise ValueError("the known values and the sizes disagree")
        columns = config.channels + len(from_columns(self.table.known))
        if self.table.ranges is not None and len(self.table.ranges) != columns:
            raise ValueError("the ranges do not fit the columns")
        if self.calibration is not None and not self.calibration.fits(config):
            raise ValueError("the quantiles' calibration does not fit the model's sizes")
        if self.levels and self.intervals is None and not config.quantiles:
            raise ValueError("it has bounds, and no intervals")
        self.self_test.check_sizes(config)
        needs_2 = config.needs_format_2 or self.table.needs_format_2 or self.levels
        version = 3 if config.quantiles or self.table.holidays else 2 if needs_2 else 1
        msgspec.structs.force_setattr(self, "format_version", version)

    @property
    def scaling(self) -> Scaler:
        """The scaler of the channels and the covariates."""
        return Scaler(np.array(self.scaler.mean), np.array(self.scaler.std)).with_known(
            self.table.known
        )

    @property
    def task(self) -> Task:
        """What the model forecasts."""
        return Task(self.table, self.scaling, self.model.lookback, self.model.horizon)

    @property
    def signature(self) -> Signature:
        """The names and shapes of the model's tensors."""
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

    def quantiles_of(
        self,
        made: Forecast,
        history: Floats,
        wanted: Sequence[float],
        observed: Booleans | None = None,
    ) -> Forecast:
        """Return the model's forecast with the `wanted` quantiles, and NaN where there are none.

        They lie between its learned ones or, for a point model, at its intervals' bounds. `made`
        may stop short of the horizon.
        """
        if self.model.quantiles:
            found = between(made, wanted)
            if observed is not None:
                found = found.widened(filled_widening(history, observed, self.model.horizon))
        else:
            std, steps, quantiles = np.array(self.scaler.std), made.point.shape[1], {}
            for share in wanted:
                quantiles[share] = made.point
                if share != 0.5:
                    assert self.intervals is not None
                    half = self.intervals.half_width(history, std, interval_level(share), observed)
                    quantiles[share] = made.point + np.sign(share - 0.5) * half[:, :steps]
            found = Forecast(made.point, quantiles)
        return self.clipped(found)

    def half_widths(self) -> Floats:
        """Return the raw half widths at a spread of 1, `[levels, horizon, channels]`."""
        assert self.intervals is not None
        tables = [self.intervals.quantile(level, self.model.channels) for level in self.levels]
        return np.asarray(np.stack(tables) * self.scaling.std)

    def clipped(self, forecast: Forecast) -> Forecast:
        """Return the forecast with nothing below zero, if the model promises that."""
        return forecast.apply(partial(np.maximum, 0)) if self.model.non_negative else forecast

    def to_file(self, around: Callable[[bytes], bytes] = bytes) -> bytes:
        """A whole file with its checksum. `around` puts the JSON at the end of what else it has."""
        length = 0
        while True:  # the length counts its own digits
            stamped = msgspec.structs.replace(self, checksum=Checksum(length))
            content = around(msgspec.json.encode(stamped))
            if len(content) == length:
                return sealed(content)
            length = len(content)

    @classmethod
    def from_json(cls, text: str | bytes, name: str) -> "Metadata":
        """Parse metadata, and refuse any that is damaged or of a newer format."""
        try:
            version = msgspec.json.decode(text, type=_Version).format_version
            if version not in FORMAT_VERSIONS:
                raise ModelFileError(
                    f"{name} has metadata format {version}, and this release reads up to "
                    f"format {FORMAT_VERSIONS[-1]}. Upgrade duet-export"
                )
            return msgspec.json.decode(text, type=cls)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise ModelFileError(f"{name} has damaged metadata: {error}") from error


class _Version(Struct):
    """The one key that every format has."""

    format_version: int
