"""The options for reading a table, which are the command line's table flags."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, TypedDict

from duet_core.config import Flag, choices, flags
from duet_core.errors import ConfigError
from duet_core.messages import listing

TIME_WORDS = ("steps", "spreadsheet")
USUAL_IDS = ("unique id", "item id")  # as `id_column`, it takes whichever of these a table has

Text = str | None
Names = Sequence[str] | None
Values = Sequence[str | float] | str | float | None


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """Each field is the command-line flag of the same name. None means: work it out."""

    time_column: Annotated[Text, Flag("The column of times.", metavar="NAME")] = None
    id_column: Annotated[Text | Names, Flag("What names a panel's entities.", metavar="A,B")] = None
    columns: Annotated[Names, Flag("The channels to use.")] = None
    exclude: Annotated[Names, Flag("Columns to leave out.")] = None
    series_column: Annotated[Text, Flag("A long table's channel names.", metavar="NAME")] = None
    value_column: Annotated[Text, Flag("A long table's values.", metavar="NAME")] = None
    fill: Annotated[bool, Flag("Fill gaps with the last earlier value.")] = False
    skip_invalid: Annotated[bool, Flag("Skip windows and entities with gaps.")] = False
    pad: Annotated[bool, Flag("Pad entities that are shorter than the lookback.")] = False
    duplicates: Annotated[Literal["first", "last", "mean"] | None, Flag("Which to keep.")] = None
    ignore_time: Annotated[bool, Flag("Take rows as consecutive steps.")] = False
    timezone: Annotated[Text, Flag("The times' zone, as in Europe/Berlin.", metavar="ZONE")] = None
    date_order: Annotated[Literal["day", "month"] | None, Flag("What leads in 01/02/2024.")] = None
    decimal: Annotated[Literal[".", ","] | None, Flag("The decimal mark.")] = None
    delimiter: Annotated[Text, Flag("One character, or tab.", metavar="CHAR")] = None
    header_row: Annotated[int | None, Flag("The line of column names.", metavar="LINE")] = None
    missing: Annotated[Values, Flag("Stands for a gap; repeatable.", metavar="VALUE")] = None
    time_format: Annotated[Text, Flag("As in strftime; or steps, or spreadsheet.")] = None
    hour_ending: Annotated[bool, Flag("Hour 1 runs from 00:00 to 01:00.")] = False
    times_across: Annotated[bool, Flag("A row for each series, a column for each time.")] = False
    resample: Annotated[Text, Flag("Snap to a step (15min), or gather bins (D:sum).")] = None
    sheet: Annotated[Text, Flag("The sheet of a workbook.", metavar="NAME")] = None
    other_category: Annotated[bool, Flag('Take an unseen category as "other".')] = False
    encoding: Annotated[Text, Flag("The text encoding.  [default: utf-8]", metavar="NAME")] = None

    def __post_init__(self) -> None:
        for name, allowed in _CHOICES.items():
            if (value := getattr(self, name)) not in (None, *allowed):
                raise ConfigError(f"{name} must be one of {allowed}, got {value!r}")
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
        given = [self.missing] if isinstance(self.missing, str | int | float) else self.missing
        return tuple(str(value).strip() for value in (() if given is None else given))


class TableKeywords(TypedDict, total=False):
    """The table options as keywords, which every function that reads a table takes."""

    time_column: Text
    id_column: Text | Names
    columns: Names
    exclude: Names
    series_column: Text
    value_column: Text
    fill: bool | None
    skip_invalid: bool | None
    pad: bool | None
    duplicates: Literal["first", "last", "mean"] | None
    ignore_time: bool | None
    timezone: Text
    date_order: Literal["day", "month"] | None
    decimal: Literal[".", ","] | None
    delimiter: Text
    header_row: int | None
    missing: Values
    time_format: Text
    hour_ending: bool | None
    times_across: bool | None
    resample: Text
    sheet: Text
    other_category: bool | None
    encoding: Text


_CHOICES = {name: choices(kind) for name, (kind, _) in flags(TableOptions).items() if choices(kind)}


def checked(options: object, **shortcuts: object) -> TableOptions:
    """Return the options, or the defaults for None, with any `shortcuts` that are given."""
    if options is not None and not isinstance(options, TableOptions):
        raise ConfigError(f"table must be a duet_core.TableOptions, got {type(options).__name__}")
    if unknown := shortcuts.keys() - TableOptions.__annotations__:
        raise ConfigError(f"there is no keyword {listing(sorted(unknown))}")
    given: dict[str, Any] = {k: v for k, v in shortcuts.items() if v is not None and v is not False}
    return replace(options or TableOptions(), **given) if given else options or TableOptions()
