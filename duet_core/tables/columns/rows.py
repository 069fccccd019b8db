"""A source's rows with their meaning: an entity, a time and values. They lie on no grid yet."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from duet_core.data.arrays import Booleans, Floats, Integers
from duet_core.data.known import Feature
from duet_core.errors import DataError
from duet_core.messages import option
from duet_core.tables.columns.entities import Entities
from duet_core.tables.columns.timecolumn import Times
from duet_core.tables.values.cells import Column, first_marked


@dataclass(frozen=True)
class Rows:
    """A table's rows as numbers. Its columns are the channels, and then the known values.

    A wide table has all its columns in each row. A long one has one cell in each, and `column`
    says which.
    """

    values: Floats  # This is [rows, columns] for a wide table, and [rows, 1] for a long one.
    column: Integers | None  # This is None for a wide table.
    entity: Integers  # This is 0 throughout outside a panel.
    lines: "pd.Index[Any]"  # This has each row's line in the source, for messages.
    channels: tuple[str, ...]
    known: tuple[Feature, ...]
    times: Times | None = None
    entities: Entities | None = None
    time_source: Column | None = None  # This is the time column, under the name to give back.
    typed: bool = False  # This is true if the source's cells came with types, as in a frame.
    given: Booleans | None = None  # After a pivot, this marks the cells that the source had.

    @property
    def width(self) -> int:
        """The number of channels and known columns."""
        return len(self.channels) + len(self.known)

    @property
    def column_names(self) -> list[str]:
        """The names of the channels, and then of the known columns."""
        return [*self.channels, *(feature.name for feature in self.known)]

    @property
    def series(self) -> Integers:
        """A label for each row's series, within which no time should repeat."""
        return self.entity if self.column is None else self.entity * self.width + self.column

    @property
    def has_value(self) -> Booleans:
        """Marks the rows that hold a value of some channel."""
        if self.column is None:
            return np.asarray(~np.isnan(self.values[:, : len(self.channels)]).all(axis=1))
        return np.asarray((self.column < len(self.channels)) & ~np.isnan(self.values[:, 0]))

    def cells_of(self, column: int) -> tuple[slice | Integers, int]:
        """Return the index into `values` of one channel's or known column's cells."""
        if self.column is None:
            return slice(None), column
        return np.flatnonzero(self.column == column), 0

    def take(self, which: Booleans | Integers) -> "Rows":
        """Return some of the rows. The entities keep their numbers."""
        return replace(
            self,
            values=self.values[which],
            column=None if self.column is None else self.column[which],
            entity=self.entity[which],
            lines=self.lines[which],
            times=None if self.times is None else self.times[which],
            given=None if self.given is None else self.given[which],
        )

    def pivoted(self) -> "Rows":
        """Return a long table as a wide one. A repeated time keeps a row for each repeat.

        This comes after any resampling, since a list of events would be nearly empty if wide.
        Raises `DataError` if a known column has two values for one time.
        """
        if self.column is None:
            return self
        rows = self._with_known_values_once() if self.known and self.times is not None else self
        assert rows.column is not None
        moment = rows._moments()
        cell = pd.Series(moment * self.width + rows.column)
        wide_row = moment
        if not cell.is_unique:
            # The second value of a cell goes to a second row for its moment, and so on.
            repeat = cell.groupby(cell).cumcount().to_numpy()
            wide_row = pd.factorize(moment * (repeat.max() + 1) + repeat)[0]

        # Wide rows are numbered as they first appear, so each raises the running maximum by one.
        first_rows = np.flatnonzero(np.diff(np.maximum.accumulate(wide_row), prepend=-1))
        values = np.full((len(first_rows), self.width), np.nan)
        values[wide_row, rows.column] = rows.values[:, 0]
        given = np.zeros(values.shape, bool)
        given[wide_row, rows.column] = True
        return replace(rows.take(first_rows), values=values, column=None, given=given)

    def _moments(self) -> Integers:
        """Number each row's pair of entity and time, in order of appearance."""
        if self.times is None:
            return pd.factorize(self.entity)[0]
        time, distinct_times = pd.factorize(self.times)
        if self.entities is None:
            return time
        return pd.factorize(self.entity * len(distinct_times) + time)[0]

    def _with_known_values_once(self) -> "Rows":
        """Keep one copy of each known value, which a long table repeats beside every series."""
        assert self.column is not None
        known_rows = np.flatnonzero(self.column >= len(self.channels))
        cells = pd.DataFrame(
            {
                "moment": self._moments()[known_rows],
                "column": self.column[known_rows],
                "value": self.values[known_rows, 0],
            }
        )
        is_copy = cells.duplicated().to_numpy()
        differs = cells.duplicated(["moment", "column"]).to_numpy() & ~is_copy
        if differs.any():
            row = known_rows[first_marked(differs)]
            raise DataError(
                f"the known column {self.column_names[self.column[row]]!r} has two values for one "
                f"time ({self.lines.name} {self.lines[row]}). Keep one or, if each series has its "
                f"own, read the table as a panel with {option('id_column')}"
            )
        is_kept = np.ones(len(self.column), bool)
        is_kept[known_rows[is_copy]] = False
        return self.take(is_kept)
