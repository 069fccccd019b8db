"""The options for reading a table, which are the command line's table flags."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from duet_core.errors import ConfigError

CHOICES = {
    "decimal": (".", ","),
    "date_order": ("day", "month"),
    "duplicates": ("first", "last", "mean"),
}
TIME_WORDS = ("steps", "spreadsheet")


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """Each field is the command-line flag of the same name. None means: work it out."""

    time_column: str | None = None
    id_column: str | Sequence[str] | None = None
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
    missing: Sequence[str | float] | str | float | None = None
    time_format: str | None = None
    hour_ending: bool = False
    times_across: bool = False
    sheet: str | None = None
    resample: str | None = None
    other_category: bool = False
    pad: bool = False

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
        if self.time_format not in (None, *TIME_WORDS) and "%" not in str(self.time_format):
            raise ConfigError(
                f"--time-format takes {', '.join(TIME_WORDS)}, or codes as in strftime, such as "
                f"'%d.%m.%Y %H:%M'; got {self.time_format!r}"
            )

    @property
    def missing_texts(self) -> tuple[str, ...]:
        """The values of `missing`, each as text."""
        given = [self.missing] if isinstance(self.missing, str | int | float) else self.missing
        return tuple(str(value).strip() for value in (() if given is None else given))


def checked(options: object, **shortcuts: object) -> TableOptions:
    """Return the options, or the defaults for None, with any `shortcuts` that are given."""
    if options is not None and not isinstance(options, TableOptions):
        raise ConfigError(f"table must be a duet_core.TableOptions, got {type(options).__name__}")
    given: dict[str, Any] = {name: value for name, value in shortcuts.items() if value}
    return replace(options or TableOptions(), **given) if given else options or TableOptions()
