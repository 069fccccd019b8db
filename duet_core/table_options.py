"""The options for reading a table, which are the command line's table flags."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Annotated, Any, Literal, TypedDict

from duet_core.config import Flag, choices, flags
from duet_core.errors import ConfigError
from duet_core.messages import listing, option

# These are the time formats that are words, and not codes of strftime.
TIME_WORDS = ("steps", "spreadsheet", "epiweeks")

# Given as `id_column`, this tuple stands for whichever of these columns a table has.
USUAL_IDS = ("unique id", "item id")

Text = str | None
Names = Sequence[str] | None
Values = Sequence[str | float] | str | float | None
Switch = bool | None
Duplicates = Literal["first", "last", "mean"]
RowKind = Literal["events", "readings"]


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """How to read a table. Each field is the command-line flag of the same name.

    None leaves an option to what the model remembers, or else to the table itself. Any other value
    is obeyed, so False turns off a switch that the model remembers.

    Raises `ConfigError` for a value of the wrong type, and for options that contradict each other.
    """

    time_column: Annotated[Text, Flag("The column of times.", metavar="NAME")] = None
    id_column: Annotated[Text | Names, Flag("What names a panel's entities.", metavar="A,B")] = None
    columns: Annotated[Names, Flag("The channels to use.")] = None
    exclude: Annotated[Names, Flag("Columns to leave out.")] = None
    series_column: Annotated[Text, Flag("A long table's channel names.", metavar="NAME")] = None
    value_column: Annotated[Text, Flag("A long table's values.", metavar="NAME")] = None
    fill: Annotated[Switch, Flag("Forecast across gaps, whose values are unknown.")] = None
    fill_zero: Annotated[Switch, Flag("Count absent rows as 0, as for days with no sale.")] = None
    skip_invalid: Annotated[Switch, Flag("Skip windows and entities with gaps.")] = None
    pad: Annotated[Switch, Flag("Pad entities that are shorter than the lookback.")] = None
    duplicates: Annotated[Duplicates | None, Flag("Which value of a repeated time to keep.")] = None
    ignore_time: Annotated[Switch, Flag("Take rows as consecutive steps.")] = None
    timezone: Annotated[Text, Flag("The times' zone, as in Europe/Berlin.", metavar="ZONE")] = None
    date_order: Annotated[Literal["day", "month"] | None, Flag("What leads in 01/02/2024.")] = None
    decimal: Annotated[Literal[".", ","] | None, Flag("The decimal mark.")] = None
    delimiter: Annotated[Text, Flag("One character, or tab.", metavar="CHAR")] = None
    header_row: Annotated[int | None, Flag("The line of column names.", metavar="LINE")] = None
    missing: Annotated[Values, Flag("Stands for a gap; repeatable.", metavar="VALUE")] = None
    real: Annotated[
        Values, Flag("Looks like a code for a gap, and is real; repeatable.", metavar="VALUE")
    ] = None
    percent_as: Annotated[
        Literal["points", "fractions"] | None, Flag("Whether 40% without its sign is 40 or 0.4.")
    ] = None
    similar_ids: Annotated[
        Literal["join", "apart"] | None, Flag("Whether North and NORTH are one entity.")
    ] = None
    time_format: Annotated[Text, Flag("As in strftime; or steps, spreadsheet or epiweeks.")] = None
    hour_ending: Annotated[Switch, Flag("Hour 1 runs from 00:00 to 01:00.")] = None
    times_across: Annotated[Switch, Flag("A row for each series, a column for each time.")] = None
    resample: Annotated[Text, Flag("Snap to a step (15min), or gather bins (D:sum).")] = None
    rows_are: Annotated[
        RowKind | None, Flag("In a bin, an absent event is 0 and an absent reading is a gap.")
    ] = None
    sheet: Annotated[Text, Flag("The sheet of a workbook.", metavar="NAME")] = None
    other_category: Annotated[Switch, Flag('Take an unseen category as "other".')] = None
    encoding: Annotated[Text, Flag("The text encoding.  [default: utf-8]", metavar="NAME")] = None

    def __post_init__(self) -> None:
        for name in ("columns", "exclude"):
            if isinstance(names := getattr(self, name), str):
                # A bare string is one name, and not a sequence of letters.
                object.__setattr__(self, name, [names])
        for name in ("id_column", "columns", "exclude", "missing", "real"):
            values = getattr(self, name)
            if isinstance(values, Iterable) and not isinstance(values, str | list | tuple):
                # A pandas Index has no truth value, and a generator can be read only once.
                object.__setattr__(self, name, list(values))
        if self.delimiter in ("tab", "\\t"):
            object.__setattr__(self, "delimiter", "\t")
        self._check_types()
        self._check_values()

    def _check_types(self) -> None:
        for name, allowed in _CHOICES.items():
            value = getattr(self, name)
            if value is not None and value not in allowed:
                raise ConfigError(f"{option(name)} must be one of {allowed}, got {value!r}")
        for name in _SWITCHES:
            value = getattr(self, name)
            # NumPy has a bool of its own, and this module must load without NumPy.
            if value is not None and type(value).__name__ not in ("bool", "bool_"):
                raise ConfigError(_not_a_switch(name, value))
        for name in ("missing", "real"):
            for value in _as_list(getattr(self, name)):
                if not isinstance(value, str | Real):
                    raise ConfigError(f"{option(name)} takes texts and numbers, got {value!r}")
        for name in ("id_column", "columns", "exclude"):
            value = getattr(self, name)
            if value is not None and not isinstance(value, Iterable):
                raise ConfigError(f"{option(name)} takes a name or a list of names, got {value!r}")
        for name in _TEXTS:
            value = getattr(self, name)
            if value is not None and not isinstance(value, str):
                raise ConfigError(f"{option(name)} takes text, got {value!r}")

    def _check_values(self) -> None:
        if (self.series_column is None) != (self.value_column is None):
            raise ConfigError(
                f"a long table needs both {option('series_column')} and {option('value_column')}"
            )
        if self.delimiter is not None and len(self.delimiter) != 1:
            raise ConfigError(f"the delimiter must be one character, got {self.delimiter!r}")
        line = self.header_row
        if line is not None and not (isinstance(line, Integral) and line >= 1):
            raise ConfigError(f"{option('header_row')} counts lines from 1, got {line!r}")
        if self.time_format not in (None, *TIME_WORDS) and "%" not in str(self.time_format):
            raise ConfigError(
                f"{option('time_format')} takes {', '.join(TIME_WORDS)}, or codes as in strftime, "
                f"such as '%d.%m.%Y %H:%M'; got {self.time_format!r}"
            )

    @property
    def missing_texts(self) -> tuple[str, ...]:
        """The values that stand for a gap, as cells would spell them."""
        return _as_texts(self.missing)

    @property
    def real_texts(self) -> tuple[str, ...]:
        """The values that only look like codes for a gap, as cells would spell them."""
        return _as_texts(self.real)


class TableKeywords(TypedDict, total=False):
    """The table options as keywords, which every function that reads a table takes."""

    time_column: Text
    id_column: Text | Names
    columns: Names
    exclude: Names
    series_column: Text
    value_column: Text
    fill: bool | None
    fill_zero: bool | None
    skip_invalid: bool | None
    pad: bool | None
    duplicates: Duplicates | None
    ignore_time: bool | None
    timezone: Text
    date_order: Literal["day", "month"] | None
    decimal: Literal[".", ","] | None
    delimiter: Text
    header_row: int | None
    missing: Values
    real: Values
    percent_as: Literal["points", "fractions"] | None
    similar_ids: Literal["join", "apart"] | None
    time_format: Text
    hour_ending: bool | None
    times_across: bool | None
    resample: Text
    rows_are: RowKind | None
    sheet: Text
    other_category: bool | None
    encoding: Text


_TYPES = {name: kind for name, (kind, _) in flags(TableOptions).items()}
_CHOICES = {name: choices(kind) for name, kind in _TYPES.items() if choices(kind)}
_SWITCHES = [name for name, kind in _TYPES.items() if kind is bool]
# A frame's columns may be named by numbers, so the options that name columns are not listed.
_TEXTS = ("timezone", "delimiter", "time_format", "resample", "sheet", "encoding")


def _as_list(values: object) -> list[object]:
    """Return the values of an option that takes one or several."""
    if values is None:
        return []
    if isinstance(values, str) or not isinstance(values, Iterable):
        return [values]
    return list(values)


def _as_texts(values: Values) -> tuple[str, ...]:
    return tuple(str(value).strip() for value in _as_list(values))


def _not_a_switch(name: str, value: object) -> str:
    problem = f"{option(name)} is True or False, got {value!r}"
    if name == "fill":
        return f"{problem}. To count absent rows as 0, pass {option('fill_zero', True)}"
    return problem


def merge_options(table: TableOptions | None, keywords: TableKeywords) -> TableOptions:
    """Return the options of a call: its `table=`, overridden by each keyword that is not None."""
    if table is None:
        table = _NO_OPTIONS
    if not isinstance(table, TableOptions):
        raise ConfigError(f"table must be a duet_core.TableOptions, got {type(table).__name__}")
    if unknown := keywords.keys() - _TYPES.keys():
        raise ConfigError(f"there is no keyword {listing(sorted(unknown))}")
    given: dict[str, Any] = {name: value for name, value in keywords.items() if value is not None}
    return replace(table, **given) if given else table


def with_usual_ids(options: TableOptions) -> TableOptions:
    """Let a column named `unique_id` or `item_id` make a panel, unless a layout is given."""
    if options.id_column or options.series_column:
        return options
    return replace(options, id_column=USUAL_IDS)


# Building options checks them, so calls that give none share these.
_NO_OPTIONS = TableOptions()
