"""What a model remembers of the table that it was trained on."""

from dataclasses import dataclass

from msgspec import Struct

from duet_core.data.features import Feature
from duet_core.data.holidays import Holidays
from duet_core.data.names import locate
from duet_core.data.scaler import Scaler
from duet_core.data.splits import Split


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

    @property
    def needs_format_2(self) -> bool:
        """Whether it holds any of the flags that format 2 added."""
        flags = (self.missing, self.time_format, self.hour_ending, self.times_across)
        return any((*flags, self.sheet, self.resample))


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
    id_column: str | None = None
    id_columns: tuple[str, ...] | None = None  # in place of id_column, if there are several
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
    ranges: tuple[Range, ...] | None = None  # of the channels, then of the covariate columns

    @property
    def ids(self) -> tuple[str, ...]:
        """The names of the columns that tell a panel's entities apart."""
        return self.id_columns or ((self.id_column,) if self.id_column else ())

    @property
    def target_channels(self) -> list[int]:
        """The places of the channels that are scored and reported by default."""
        return locate(self.targets or self.channels, self.channels)

    @property
    def needs_format_2(self) -> bool:
        """Whether a release that reads only format 1 would misread this model's tables."""
        return bool(self.known or self.id_columns or (self.reading and self.reading.needs_format_2))

    @classmethod
    def unnamed(cls, channels: int) -> "Schema":
        """Return the schema of a model whose channels have no names."""
        return cls(channels=tuple(f"channel_{index}" for index in range(channels)), named=False)


@dataclass(frozen=True)
class Task:
    """What a model forecasts: the table that it reads, and the sizes of its windows."""

    schema: Schema
    scaler: Scaler
    lookback: int
    horizon: int
