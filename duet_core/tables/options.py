"""How to read a table."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from duet_core.errors import ConfigError

CHOICES = {
    "decimal": (".", ","),
    "date_order": ("day", "month"),
    "duplicates": ("first", "last", "mean"),
}


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """Each field is the command-line flag of the same name. None means: work it out."""

    time_column: str | None = None
    id_column: str | None = None
    series_column: str | None = None
    value_column: str | None = None
    columns: Sequence[str] | None = None
    exclude: Sequence[str] | None = None
    ignore_time: bool = False
    timezone: str | None = None
    date_order: Literal["day", "month"] | None = None
    fill: bool = False
    duplicates: Literal["first", "last", "mean"] | None = None
    skip_invalid: bool = False
    encoding: str | None = None
    delimiter: str | None = None
    decimal: Literal[".", ","] | None = None
    header_row: int | None = None

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) not in (None, *choices):
                raise ConfigError(f"{name} must be one of {choices}, got {value!r}")
        for name in ("columns", "exclude"):
            if isinstance(value := getattr(self, name), str):
                object.__setattr__(self, name, [value])  # one name, not its letters
        if (self.series_column is None) != (self.value_column is None):
            raise ConfigError("a long table needs both --series-column and --value-column")
        if self.delimiter is not None and len(self.delimiter) != 1:
            raise ConfigError(f"the delimiter must be one character, got {self.delimiter!r}")
        if self.header_row is not None and self.header_row < 1:
            raise ConfigError(f"--header-row counts lines from 1, got {self.header_row}")


def checked(options: object) -> TableOptions:
    if options is None or isinstance(options, TableOptions):
        return options or TableOptions()
    raise ConfigError(f"table must be a duet_core.TableOptions, got {type(options).__name__}")
