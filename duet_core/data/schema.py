"""What a model remembers of the table that it was trained on."""

from dataclasses import dataclass

from msgspec import Struct

from duet_core.data.features import Feature
from duet_core.data.names import locate
from duet_core.data.splits import Split


class SavedReadOptions(Struct, frozen=True, kw_only=True):
    """How the table was read in training. Each field is the flag of the same name."""

    missing: tuple[str, ...] = ()
    time_format: str | None = None
    hour_ending: bool = False
    times_across: bool = False
    sheet: str | None = None
    resample: str | None = None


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
    refit: bool = False  # it then learned from all rows, after its intervals were measured
    known: tuple[Feature, ...] = ()
    timezone: str | None = None  # of the calendar's clock
    reading: SavedReadOptions | None = None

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
        return bool(self.known or self.id_columns or self.reading)

    @classmethod
    def unnamed(cls, channels: int) -> "Schema":
        """Return the schema of a model whose channels have no names."""
        return cls(channels=tuple(f"channel_{index}" for index in range(channels)), named=False)


@dataclass(frozen=True)
class Task:
    """What a model forecasts: the table that it reads, and the sizes of its windows."""

    schema: Schema
    lookback: int
    horizon: int
