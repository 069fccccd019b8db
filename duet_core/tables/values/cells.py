"""A table's columns as they came, before any of them has a meaning."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from duet_core.data.arrays import Booleans, Integers
from duet_core.data.names import locate, match_key

# So many first cells show what a column holds, even if a few of them are empty or wrong.
SAMPLE_SIZE = 30

# A longer cell would bury the rest of a message.
_LONGEST_QUOTE = 60

# Polars has these 128-bit integers, and NumPy has not.
_WIDE_POLARS_INTEGERS = ("Int128", "UInt128")


class Column:
    """One named column. Its cells are converted only when they are read, and then only once."""

    def __init__(self, name: str, given: Any, lines: "pd.Index[Any]") -> None:
        """`given` is an array, or a pandas or Polars Series. `lines` numbers its cells."""
        self.name = name
        self.key = match_key(name)  # Spellings of a name are compared in this form.
        self.lines = lines  # This index is named "line" or "row", for messages.
        self._given = given
        if isinstance(given, np.ndarray):
            # This fills the cached property below, as such cells need no conversion.
            self.values = given

    @cached_property
    def values(self) -> Any:
        """The cells as a NumPy array where NumPy has their type, and else as a pandas array."""
        if isinstance(self._given, pd.Series | pd.Index):
            return _from_pandas(self._given)
        if hasattr(self._given, "to_arrow"):
            return _from_polars(self._given)
        return self._given

    @property
    def kind(self) -> str:
        """NumPy's letter for the cells' type, such as "f" for floats and "M" for timestamps."""
        return str(self.values.dtype.kind)

    @property
    def is_numeric(self) -> bool:
        """Whether the cells came as numbers or booleans."""
        return self.values.dtype.kind in "biuf"

    @property
    def is_duration(self) -> bool:
        """Whether the cells came as spans of time."""
        return self.kind == "m"

    @cached_property
    def arrow_text(self) -> Any:
        """The cells as stripped Arrow text, in which a missing cell is empty."""
        return as_arrow_text(self.values)

    @cached_property
    def text(self) -> pd.Series:
        """The cells as stripped text, indexed by their lines."""
        text = self.arrow_text.cast(pa.large_string())
        return pd.Series(pd.arrays.ArrowStringArray(text), self.lines, name=self.name)

    @cached_property
    def sample(self) -> list[str]:
        """The first cells as text, without those that are empty."""
        return [cell for cell in as_arrow_text(self.values[:SAMPLE_SIZE]).to_pylist() if cell]

    def has_match(self, pattern: str) -> bool:
        """Tell whether any cell contains a match of a regular expression."""
        return bool(pc.any(pc.match_substring_regex(self.arrow_text, pattern)).as_py())

    def head(self, rows: int) -> "Column":
        """Return the column's first rows."""
        return Column(self.name, self.values[:rows], self.lines[:rows])

    def take(self, rows: Booleans | Integers, lines: "pd.Index[Any]") -> "Column":
        """Return some of the column's rows. `lines` numbers them, and columns can share it."""
        return Column(self.name, self.values[rows], lines)

    def with_values(self, values: Any) -> "Column":
        """Return a column of the same name and lines that holds other cells."""
        return Column(self.name, values, self.lines)

    def with_name(self, name: str) -> "Column":
        """Return the same cells under a name."""
        return self if name == self.name else Column(name, self.values, self.lines)

    def place(self, row: int) -> str:
        """Say where a cell stands, as in "line 12"."""
        return f"{self.lines.name} {self.lines[row]}"

    def quote(self, row: int) -> str:
        """Quote a cell with its place, as in "'n/k' on line 12"."""
        return f"{str(self.values[row])[:_LONGEST_QUOTE]!r} on {self.place(row)}"


@dataclass(frozen=True)
class Cells:
    """All the columns of a source."""

    columns: list[Column]
    lines: "pd.Index[Any]"
    delimiter: str | None = None  # This is None where the cells came with types, as in a frame.

    @property
    def names(self) -> list[str]:
        """The columns' names."""
        return [column.name for column in self.columns]

    def named(self, name: str) -> Column:
        """Return the column that an option names. Raises `DataError` if there is none."""
        (place,) = locate([name], self.names)
        return self.columns[place]

    def get(self, name: str | None) -> Column | None:
        """Return the first column whose name matches, if there is one."""
        key = match_key(name) if name else None
        for column in self.columns:
            if column.key == key:
                return column
        return None

    def replacing(self, old: Column, new: Column) -> "Cells":
        """Return these cells with one column exchanged."""
        columns = [new if column is old else column for column in self.columns]
        return Cells(columns, self.lines, self.delimiter)

    def take(self, rows: Booleans) -> "Cells":
        """Return the marked rows of every column."""
        lines = self.lines[rows]
        return Cells([column.take(rows, lines) for column in self.columns], lines, self.delimiter)


def without(columns: Sequence[Column], taken: Sequence[Column | None]) -> list[Column]:
    """Return the columns that are not among those `taken`."""
    gone = set(taken)
    return [column for column in columns if column not in gone]


def as_arrow_text(values: Any) -> Any:
    """Convert an array of any type to stripped Arrow text, in which a missing cell is empty."""
    is_text = values.dtype != object and pd.api.types.is_string_dtype(values.dtype)
    text = pa.array(values if is_text else pd.Series(values).astype("string"))
    if text.null_count:
        text = text.fill_null("")
    return pc.utf8_trim_whitespace(text)


def first_marked(marks: Any) -> int:
    """Return the position of the first true element."""
    return int(np.argmax(marks))


def _from_pandas(series: "pd.Series | pd.Index[Any]") -> Any:
    return series.to_numpy() if isinstance(series.dtype, np.dtype) else series.array


def _from_polars(series: Any) -> Any:
    # Types are told by their names, so that Polars is never imported.
    type_name = type(series.dtype).__name__
    if type_name == "String":
        return pd.arrays.ArrowExtensionArray(series.to_arrow())
    if type_name in _WIDE_POLARS_INTEGERS:
        return _from_polars(_narrowed(series))
    has_zone = getattr(series.dtype, "time_zone", None) is not None
    is_plain_time = type_name in ("Date", "Datetime") and not has_zone
    if is_plain_time or series.dtype.is_float() or series.dtype.is_integer():
        return series.to_numpy()
    return _from_pandas(series.to_pandas())


def _narrowed(series: Any) -> Any:
    """Convert Polars' 128-bit integers to 64 bits, or to text where that would lose digits.

    Floats would not do, since they would merge two long ids. Text is later read as any number is.
    """
    narrow = series.cast(int, strict=False)
    return narrow if narrow.null_count() == series.null_count() else series.cast(str)
