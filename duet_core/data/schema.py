"""What a model remembers: its table and how that was split, its scaler and its teachers."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from fractions import Fraction
from typing import Literal

import numpy as np
from msgspec import Struct

from duet_core.data.arrays import Floats
from duet_core.data.calendar import Holidays
from duet_core.data.known import Feature
from duet_core.data.names import locate
from duet_core.errors import ConfigError, DataError
from duet_core.keywords import check_number

Part = Literal["train", "validation", "test", "all"]
Shares = str | Sequence[float]


class Split(Struct, frozen=True):
    """The first `rows` time steps (None: all of them), cut in three `shares`."""

    shares: tuple[float, float, float] = (0.7, 0.1, 0.2)
    rows: int | None = None

    def __post_init__(self) -> None:
        if not all(0 <= share <= 1 for share in self.shares) or sum(self._exact()) != 1:
            raise ConfigError(
                "--split needs three shares that add up to 1, such as 0.7,0.1,0.2; got "
                + ",".join(f"{share:g}" for share in self.shares)
            )
        check_number("--rows", self.rows, "a whole number", whole=True)
        if self.rows is not None and self.rows < 1:
            raise ConfigError(f"--rows must be at least 1, got {self.rows}")

    def _exact(self) -> list[Fraction]:
        return [Fraction(share).limit_denominator(10**6) for share in self.shares]

    def changed(self, shares: Shares | None, rows: int | None) -> "Split":
        """This split with whatever the user gave in place of its own values."""
        if shares is None:
            return Split(self.shares, self.rows if rows is None else rows)
        try:
            parts = shares.split(",") if isinstance(shares, str) else shares
            train, validation, test = (float(Fraction(share)) for share in parts)
        except (ValueError, TypeError, ArithmeticError) as error:
            raise ConfigError(
                f"--split needs three numbers, such as 0.7,0.1,0.2; got {shares!r}"
            ) from error
        return Split((train, validation, test), self.rows if rows is None else rows)

    def bounds(self, steps: int, part: Part) -> tuple[int, int]:
        """The half-open range of time steps in `part`, rounded as in the paper's protocol."""
        if part == "all":
            return 0, steps
        used = min(steps, self.rows or steps)
        train, validation, _ = self._exact()
        test_start = int((train + validation) * used)
        train_end = int(test_start * train / (train + validation)) if train else 0
        edges, index = (0, train_end, test_start, used), ("train", "validation", "test").index(part)
        return edges[index], edges[index + 1]


@dataclass(frozen=True)
class Scaler:
    """Each channel's mean and standard deviation in the training part."""

    mean: Floats
    std: Floats
    known: "Scaler | None" = None  # of the values that are known ahead

    @classmethod
    def fit(cls, rows: Floats) -> "Scaler":
        """Population statistics of complete `[rows, channels]`; a constant channel gets std 1."""
        constant = rows.min(0) == rows.max(0)
        # Models read float32, so a constant must scale to exactly zero from its float32 value.
        mean = np.where(constant, rows[0].astype(np.float32), rows.mean(0, dtype=np.float64))
        return cls(mean, np.where(constant, 1.0, rows.std(0, dtype=np.float64)))

    @classmethod
    def identity(cls, channels: int) -> "Scaler":
        return cls(np.zeros(channels), np.ones(channels))

    def with_known(self, features: Sequence[Feature]) -> "Scaler":
        if not features:
            return self
        mean, std = np.array([(feature.mean, feature.std) for feature in features], np.float64).T
        return Scaler(self.mean, self.std, Scaler(mean, std))

    def scale(self, raw: Floats) -> Floats:
        """Convert raw values to scaled units."""
        return (raw - self.mean) / self.std

    def unscale(self, scaled: Floats) -> Floats:
        """Convert scaled values to raw units."""
        return scaled * self.std + self.mean


class Teacher(Struct, frozen=True):
    """One of the models that a student was distilled from."""

    name: str  # a file's, without its folder; or a candidate's description
    weight: float  # its share of the blend
    sha256: str | None = None  # of the file
    revision: str | None = None  # of a pretrained model: its commit, or its weights' SHA-256


class Origin(Struct, frozen=True):
    """The command that made a student, and its teachers. Files keep it under the key `origin`."""

    command: Literal["tune", "compress"]
    teachers: tuple[Teacher, ...]


class SavedReadOptions(Struct, frozen=True, kw_only=True):
    """Whatever settled the meaning of the training table's values, by a flag or by their looks."""

    missing: tuple[str, ...] = ()
    time_format: str | None = None
    hour_ending: bool = False
    times_across: bool = False
    sheet: str | None = None
    resample: str | None = None
    timezone: str | None = None
    date_order: str | None = None
    decimal: str | None = None  # None where numbers were plain, as is the next
    delimiter: str | None = None  # of the file that had this decimal mark
    thousands: bool = False  # whether the other mark grouped digits
    percent: tuple[str, ...] = ()  # the columns whose cells had a percent sign
    pad: bool = False


class Range(Struct, frozen=True):
    """What one column's values were like in the rows that a model learned from."""

    low: float
    high: float
    small: float  # the lower quartile of the sizes that are not zero, in the smallest entity
    flat: int | None = None  # the longest run of one value; None where such runs are usual


class Schema(Struct, frozen=True, kw_only=True):
    """The layout of a model's table, and which of its rows the model has seen."""

    channels: tuple[str, ...]
    named: bool = True  # False: the names are made up, and columns are taken in order
    frequency: str | None = None
    time_column: str | None = None
    id_columns: tuple[str, ...] = ()  # which tell a panel's entities apart
    series_column: str | None = None  # with value_column, for a long table
    value_column: str | None = None
    ignore_time: bool = False
    targets: tuple[str, ...] | None = None  # the channels reported by default; None is all
    split: Split = Split()
    # The last times that the model learned from and was chosen on; None where they are not known.
    training_end: str | None = None
    validation_end: str | None = None
    refit: bool = False  # it, or a model that it learned from, was trained on the test part too
    known: tuple[Feature, ...] = ()
    timezone: str | None = None  # of the calendar's clock
    holidays: Holidays | None = None
    reading: SavedReadOptions | None = None
    ranges: tuple[Range, ...] | None = None  # of the channels, then of the known columns
    # An entity's usual spread in each channel: a constant, and a share of the entity's level.
    spreads: tuple[tuple[float, float], ...] | None = None

    @property
    def target_channels(self) -> list[int]:
        """The places of the channels that are scored and reported by default."""
        return locate(self.targets or self.channels, self.channels)

    def check_zone(self, zone: str, advice: str) -> None:
        """Refuse times in a zone, if the calendar was learned on a clock that has no name."""
        had_zone = datetime.fromisoformat(self.training_end or "2000-01-01").tzinfo is not None
        if any(one.kind == "calendar" for one in self.known) and not (self.timezone or had_zone):
            raise DataError(
                f"the model learned its calendar from times with no zone, and these are in {zone}, "
                f"which may be another clock; {advice}"
            )

    @classmethod
    def unnamed(cls, channels: int) -> "Schema":
        return cls(channels=tuple(f"channel_{index}" for index in range(channels)), named=False)


@dataclass(frozen=True)
class Task:
    """What a model forecasts: the table that it reads, and the sizes of its windows."""

    schema: Schema
    lookback: int
    horizon: int
    clipped: tuple[int, ...] = ()  # the channels that training chose to clip at zero
