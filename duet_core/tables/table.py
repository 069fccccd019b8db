"""A table on its regular time grid, with its gaps known."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from duet_core.data.arrays import Booleans, Floats, Integers
from duet_core.data.splits import Part, Split
from duet_core.data.windows import touching
from duet_core.tables.faults import SOUND
from duet_core.tables.options import TableOptions
from duet_core.tables.timeaxis import TimeAxis


@dataclass(frozen=True)
class Table:
    """Entities lie one after another in `values`; a table without ids is one entity."""

    values: Floats  # [rows, channels], NaN at every gap that was not filled
    faults: Integers  # [rows, channels]: why a cell is a gap, or was before filling
    bounds: Integers  # entity e has rows bounds[e]:bounds[e + 1]
    first_ticks: Integers  # the time of each entity's first row
    axis: TimeAxis
    channels: tuple[str, ...]
    ids: "pd.Index[Any] | None"
    time_column: str | None
    id_column: str | None
    options: TableOptions

    @cached_property
    def entity_of_row(self) -> Integers:
        return np.repeat(np.arange(len(self.first_ticks)), np.diff(self.bounds))

    @cached_property
    def ticks(self) -> Integers:
        within = np.arange(len(self.values)) - self.bounds[self.entity_of_row]
        return self.first_ticks[self.entity_of_row] + within * self.axis.step

    @cached_property
    def step_of_row(self) -> Integers:
        """Each row's place on the time axis that all entities share."""
        if self.axis.unit == "row":  # with no times to go by, histories end together
            ends = self.bounds[1:][self.entity_of_row]
            return np.asarray(np.arange(len(self.values)) - ends + np.diff(self.bounds).max())
        return np.asarray((self.ticks - self.first_ticks.min()) // self.axis.step)

    @cached_property
    def complete(self) -> Booleans:
        return np.asarray(~np.isnan(self.values).any(1))

    @property
    def steps(self) -> int:
        return int(self.step_of_row.max()) + 1

    def rows_in(self, split: Split, part: Part) -> Booleans:
        start, stop = split.bounds(self.steps, part)
        return (self.step_of_row >= start) & (self.step_of_row < stop)

    def entity(self, entity: int) -> "Table":
        """One entity alone, so that describing each of many takes linear time."""
        start, stop = self.bounds[entity : entity + 2]
        return replace(
            self,
            values=self.values[start:stop],
            faults=self.faults[start:stop],
            bounds=np.array([0, stop - start]),
            first_ticks=self.first_ticks[entity : entity + 1],
            ids=None if self.ids is None else self.ids[entity : entity + 1],
        )

    @cached_property
    def observed(self) -> Booleans | None:
        """False at filled cells; None if there are none."""
        if not self.options.fill or not self.faults.any():
            return None
        return np.asarray(self.faults == SOUND)

    def touch_gaps(self, starts: Integers, length: int) -> Booleans:
        return touching(~self.complete, starts, length)


@dataclass(frozen=True)
class RowPlaces:
    """Each row's time and entity as text, made only for the rows that are asked for."""

    table: Table

    def __getitem__(self, rows: Integers) -> NDArray[Any]:
        table = self.table
        ticks, tick_of_row = np.unique(table.ticks[rows], return_inverse=True)
        places = np.array(table.axis.texts(ticks), object)[tick_of_row]
        if table.ids is None:
            return places
        owners = np.array([f" in {str(name)!r}" for name in table.ids], object)
        return np.asarray(places + owners[table.entity_of_row[rows]])
