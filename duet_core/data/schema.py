"""What a model remembers of the table that it was trained on."""

from msgspec import Struct

from duet_core.data.splits import Split


class Schema(Struct, frozen=True, kw_only=True):
    channels: tuple[str, ...]
    named: bool = True  # False: the names are made up, and columns are taken in order
    frequency: str | None = None
    time_column: str | None = None
    id_column: str | None = None
    series_column: str | None = None  # with value_column, for a long table
    value_column: str | None = None
    ignore_time: bool = False
    targets: tuple[str, ...] | None = None  # the channels reported by default; None is all
    split: Split = Split()
    # The last times that the model learned from and was chosen on; None where they are not known.
    training_end: str | None = None
    validation_end: str | None = None

    @classmethod
    def unnamed(cls, channels: int) -> "Schema":
        return cls(channels=tuple(f"channel_{index}" for index in range(channels)), named=False)
