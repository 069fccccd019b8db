"""A table's columns as they came, before any of them means anything."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from duet_core.data.arrays import Booleans, Integers
from duet_core.data.names import match_key

_SAMPLE = 30


@dataclass(frozen=True)
class Column:
    """One named column. It is converted only when read, as a pandas call outlasts a forecast."""

    name: str
    given: Any  # a pandas or Polars Series, or an array
    lines: "pd.Index[Any]"  # named "line" or "row", for messages

    @cached_property
    def key(self) -> str:
        """The name in the form under which spellings are compared."""
        return match_key(self.name)

    @cached_property
    def values(self) -> Any:
        """A NumPy array where NumPy has the type, and otherwise one of pandas' own."""
        given = self.given
        if isinstance(given, pd.Series | pd.Index):
            return given.to_numpy() if isinstance(given.dtype, np.dtype) else given.array
        if not hasattr(given, "to_arrow"):
            return given
        kind = type(given.dtype).__name__  # of Polars
        if kind == "String":
            return pd.arrays.ArrowExtensionArray(given.to_arrow())
        is_plain_time = kind in ("Date", "Datetime") and not getattr(given.dtype, "time_zone", None)
        if is_plain_time or given.dtype.is_float() or given.dtype.is_integer():
            return given.to_numpy()
        return Column(self.name, given.to_pandas(), self.lines).values

    @property
    def kind(self) -> str:
        """NumPy's letter for the type, which pandas' types have too."""
        return str(self.values.dtype.kind)

    @property
    def is_numeric(self) -> bool:
        """Whether the cells came as numbers or booleans."""
        return self.kind in "biuf"

    @cached_property
    def arrow_text(self) -> Any:
        """The cells as stripped Arrow text, in which a missing cell is empty."""
        is_text = pd.api.types.is_string_dtype(self.values.dtype) and self.values.dtype != object
        text = pa.array(self.values if is_text else pd.Series(self.values).astype("string"))
        return pc.utf8_trim_whitespace(text.fill_null(""))

    @cached_property
    def text(self) -> pd.Series:
        """The cells as stripped text, indexed by their lines."""
        text = self.arrow_text.cast(pa.large_string())
        return pd.Series(pd.arrays.ArrowStringArray(text), self.lines, name=self.name)

    @cached_property
    def sample(self) -> list[str]:
        """The first cells that are not empty."""
        head = Column(self.name, self.values[:_SAMPLE], self.lines)
        return [cell for cell in head.arrow_text.to_pylist() if cell]

    def take(self, rows: Booleans | Integers, lines: "pd.Index[Any]") -> "Column":
        return Column(self.name, self.values[rows], lines)

    def with_values(self, values: Any) -> "Column":
        return replace(self, given=values)

    def place(self, row: int) -> str:
        """Say where a cell stands, as in "line 12"."""
        return f"{self.lines.name} {self.lines[row]}"

    def quote(self, row: int) -> str:
        """Quote a cell with its place, as in "'n/k' on line 12"."""
        return f"{str(self.values[row])[:60]!r} on {self.place(row)}"


@dataclass(frozen=True)
class Cells:
    """All the columns of a source."""

    columns: list[Column]
    lines: "pd.Index[Any]"
    delimiter: str | None = None  # None where the cells have types of their own

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    def take(self, rows: Booleans) -> "Cells":
        lines = self.lines[rows]
        return Cells([column.take(rows, lines) for column in self.columns], lines, self.delimiter)
