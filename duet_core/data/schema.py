"""What a model remembers: its table and how that was split, its scaler and its teachers."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from fractions import Fraction
from typing import Literal

import numpy as np
from msgspec import Struct

from duet_core.config import ModelConfig
from duet_core.data.arrays import Floats
from duet_core.data.calendar import Holidays
from duet_core.data.known import Feature
from duet_core.data.names import locate
from duet_core.errors import ConfigError, DataError
from duet_core.keywords import check_number
from duet_core.messages import option

Part = Literal["train", "validation", "test", "all"]
Shares = str | Sequence[float]

# A share is taken as the nearest fraction with at most this denominator, so that 0.7, 0.1 and 0.2
# add up to exactly 1, as they do not in floating point.
_LARGEST_DENOMINATOR = 10**6


class Split(Struct, frozen=True):
    """The first `rows` time steps, or all of them for None, cut in three `shares`."""

    shares: tuple[float, float, float] = (0.7, 0.1, 0.2)
    rows: int | None = None

    def __post_init__(self) -> None:
        if not all(0 <= share <= 1 for share in self.shares) or sum(self._exact_shares()) != 1:
            given = ",".join(f"{share:g}" for share in self.shares)
            raise ConfigError(
                f"{option('split')} needs three shares that add up to 1, such as 0.7,0.1,0.2; "
                f"got {given}"
            )
        check_number(option("rows"), self.rows, "a whole number", whole=True)
        if self.rows is not None and self.rows < 1:
            raise ConfigError(f"{option('rows')} must be at least 1, got {self.rows}")

    def _exact_shares(self) -> list[Fraction]:
        return [Fraction(share).limit_denominator(_LARGEST_DENOMINATOR) for share in self.shares]

    def changed(self, shares: Shares | None, rows: int | None) -> "Split":
        """Return this split with whatever the user gave in place of its own values."""
        if rows is None:
            rows = self.rows
        if shares is None:
            return Split(self.shares, rows)
        try:
            parts = shares.split(",") if isinstance(shares, str) else shares
            train, validation, test = (float(Fraction(share)) for share in parts)
        except (ValueError, TypeError, ArithmeticError) as error:
            raise ConfigError(
                f"{option('split')} needs three numbers, such as 0.7,0.1,0.2; got {shares!r}"
            ) from error
        return Split((train, validation, test), rows)

    def bounds(self, steps: int, part: Part) -> tuple[int, int]:
        """Return the half-open range of time steps in `part`, rounded as in the paper's protocol.

        That protocol cuts off the test part first, and then divides the rest.
        """
        if part == "all":
            return 0, steps
        used = min(steps, self.rows or steps)
        train, validation, _ = self._exact_shares()
        test_start = int((train + validation) * used)
        validation_start = int(test_start * train / (train + validation)) if train else 0
        bounds_of_part = {
            "train": (0, validation_start),
            "validation": (validation_start, test_start),
            "test": (test_start, used),
        }
        return bounds_of_part[part]


@dataclass(frozen=True)
class Scaler:
    """Each channel's mean and standard deviation in the training part."""

    mean: Floats
    std: Floats
    known: "Scaler | None" = None  # The scaler of any known values.

    @classmethod
    def fit(cls, rows: Floats) -> "Scaler":
        """Measure `[rows, channels]`, in which NaN is an absent cell.

        A constant channel gets a standard deviation of 1. So does one with no reading, at mean 0.
        """
        lowest = np.fmin.reduce(rows)
        varies = lowest < np.fmax.reduce(rows)
        # A channel that does not vary is measured whole, and that result is never used.
        is_counted = ~(np.isnan(rows) & varies)
        counted = True if is_counted.all() else is_counted
        mean = rows.mean(axis=0, dtype=np.float64, where=counted)
        std = rows.std(axis=0, dtype=np.float64, where=counted)
        # Models read float32, so a constant must scale to exactly zero from its float32 value.
        constant = np.nan_to_num(lowest.astype(np.float32))
        return cls(np.where(varies, mean, constant), np.where(varies, std, 1.0))

    @classmethod
    def identity(cls, channels: int) -> "Scaler":
        """Return the scaler that leaves values as they are."""
        return cls(np.zeros(channels), np.ones(channels))

    def with_known(self, features: Sequence[Feature]) -> "Scaler":
        """Return this scaler together with that of these known values."""
        if not features:
            return self
        mean = np.array([feature.mean for feature in features], np.float64)
        std = np.array([feature.std for feature in features], np.float64)
        return Scaler(self.mean, self.std, Scaler(mean, std))

    def scale(self, raw: Floats) -> Floats:
        """Convert raw values to scaled units."""
        return (raw - self.mean) / self.std

    def unscale(self, scaled: Floats) -> Floats:
        """Convert scaled values to raw units."""
        return scaled * self.std + self.mean


class Teacher(Struct, frozen=True):
    """One of the models that a student was distilled from."""

    name: str  # A file's name without its folder, or a candidate's description.
    weight: float  # Its share of the mean that the student learned.
    sha256: str | None = None  # The digest of its file.
    revision: str | None = None  # A pretrained model's commit, or the SHA-256 of its weights.


class Origin(Struct, frozen=True):
    """The command that made a student, and its teachers. Files keep it under the key `origin`."""

    command: Literal["tune", "compress"]
    teachers: tuple[Teacher, ...]


class SavedReadOptions(Struct, frozen=True, kw_only=True):
    """Whatever settled the meaning of the training table's values, by a flag or by their looks.

    A field without a comment is the table option of the same name.
    """

    missing: tuple[str, ...] = ()
    real: tuple[str, ...] = ()
    time_format: str | None = None
    hour_ending: bool = False
    times_across: bool = False
    sheet: str | None = None
    resample: str | None = None
    rows_are: Literal["events", "readings"] | None = None
    rows_seemed: Literal["events", "readings"] | None = None  # What they were by their looks.
    timezone: str | None = None
    date_order: str | None = None
    decimal: str | None = None  # This is None where the numbers were plain.
    delimiter: str | None = None  # The delimiter of the file that had that decimal mark.
    thousands: bool = False  # Whether the other mark grouped digits.
    percent: tuple[str, ...] = ()  # The columns whose cells had a percent sign.
    percent_as: str | None = None
    similar_ids: str | None = None
    duplicates: Literal["first", "last", "mean"] | None = None
    fill: bool = False
    fill_zero: bool = False
    pad: bool = False


class Range(Struct, frozen=True):
    """What one column's values were like in the rows that a model learned from."""

    low: float
    high: float
    small: float  # The lower quartile of the sizes that are not zero, in the smallest entity.
    flat: int | None = None  # The longest run of one value, or None where such runs are usual.


class Schema(Struct, frozen=True, kw_only=True):
    """The layout of a model's table, and which of its rows the model has seen."""

    channels: tuple[str, ...]
    named: bool = True  # If False, the names are made up, and columns are taken in order.
    frequency: str | None = None
    time_column: str | None = None
    id_columns: tuple[str, ...] = ()  # These tell a panel's entities apart.
    series_column: str | None = None  # A long table has this and the next.
    value_column: str | None = None
    ignore_time: bool = False
    targets: tuple[str, ...] | None = None  # The channels reported by default; None is all.
    split: Split = Split()
    # The last times that the model learned from and was chosen on, or None where not known.
    training_end: str | None = None
    validation_end: str | None = None
    refit: bool = False  # Whether it, or a model that it learned from, saw the test part too.
    known: tuple[Feature, ...] = ()
    timezone: str | None = None  # The zone of the calendar's clock.
    holidays: Holidays | None = None
    reading: SavedReadOptions | None = None
    ranges: tuple[Range, ...] | None = None  # Those of the channels, then of the known columns.
    # An entity's usual spread in each channel: a constant, and a share of the entity's level.
    spreads: tuple[tuple[float, float], ...] | None = None

    @property
    def target_channels(self) -> list[int]:
        """The places of the channels that are scored and reported by default."""
        return locate(self.targets or self.channels, self.channels)

    def check_zone(self, zone: str, advice: str) -> None:
        """Refuse times in a zone, if the calendar was learned on a clock that has no name."""
        has_calendar = any(feature.kind == "calendar" for feature in self.known)
        if not has_calendar or self.timezone:
            return
        if self.training_end and datetime.fromisoformat(self.training_end).tzinfo is not None:
            return
        raise DataError(
            f"the model learned its calendar from times with no zone, and these are in {zone}, "
            f"which may be another clock; {advice}"
        )

    @classmethod
    def unnamed(cls, channels: int) -> "Schema":
        """Return the schema of a model whose table is not known."""
        return cls(channels=tuple(f"channel_{index}" for index in range(channels)), named=False)


@dataclass(frozen=True)
class Task:
    """What a model forecasts: the table that it reads, and the sizes of its windows."""

    schema: Schema
    lookback: int
    horizon: int
    clipped: tuple[int, ...] = ()  # The channels that training chose to clip at zero.
    reads_raw_windows: bool = False  # Whether the model takes NaN for an absent cell.
    season: int | None = None  # The seasonal head's season. The linear head has none.
    idle_known: tuple[int, ...] = ()  # The places of the known values that change no forecast.

    @classmethod
    def of(cls, config: ModelConfig, schema: Schema) -> "Task":
        """Return the task of the model that has this config and schema."""
        return cls(
            schema=schema,
            lookback=config.lookback,
            horizon=config.horizon,
            clipped=config.clipped_channels,
            reads_raw_windows=config.reads_raw_windows,
            season=config.season if config.is_seasonal else None,
            idle_known=_idle_known(config),
        )


def _idle_known(config: ModelConfig) -> tuple[int, ...]:
    """Return the places of the known values that neither a network nor a regression reads."""
    if config.has_known_network:
        return ()
    regressed = config.head_config.regression.features
    return tuple(place for place in range(len(config.cardinalities)) if place not in regressed)
