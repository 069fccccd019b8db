"""A table on its regular time grid, with its gaps known."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from duet_core.data.arrays import Booleans, Floats, Integers
from duet_core.data.known import Feature
from duet_core.data.names import locate
from duet_core.data.schema import Part, Split
from duet_core.data.windows import FEWEST_ROWS, touching
from duet_core.errors import DataError
from duet_core.keywords import check_number
from duet_core.messages import listing
from duet_core.table_options import TableOptions
from duet_core.tables.columns.entities import Entities
from duet_core.tables.context import ReadContext
from duet_core.tables.grid.timeaxis import TimeAxis
from duet_core.tables.values.cells import Column

# Why a cell is a gap.
OK, EMPTY, INFINITE, ABSENT, DUPLICATE = range(5)


@dataclass(frozen=True, kw_only=True)
class Table:
    """A table on its grid. Entities lie one after another; one without ids is one entity."""

    cells: Floats  # [rows, channels + known columns], NaN at every gap that was not filled
    faults: Integers | None  # why a cell is a gap, or was before filling; None if none is
    offsets: Integers  # entity e has rows offsets[e]:offsets[e + 1]
    first_ticks: Integers  # the time of each entity's first row
    axis: TimeAxis
    channels: tuple[str, ...]
    known: tuple[Feature, ...]
    entities: Entities | None
    time_source: Column | None
    typed: bool  # whether the source's cells have types of their own
    context: ReadContext
    stray: str | None = None  # about a first time that lies far before the others
    sentinel: str | None = None  # about a value that was taken for a gap
    ahead: "Table | None" = None  # each entity's trailing rows that hold no channel's value
    ignored_ends: pd.Series | None = None  # each entity's last time, which --ignore-time set aside
    padding: Integers | None = None  # how many of each entity's first rows are only placeholders

    @property
    def values(self) -> Floats:
        """The channels' cells, `[rows, channels]`."""
        return self.cells[:, : len(self.channels)]

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of the channels, and then of the known columns."""
        return (*self.channels, *(feature.name for feature in self.known))

    @property
    def options(self) -> TableOptions:
        return self.context.options

    @property
    def ids(self) -> "pd.Index[Any] | None":
        """The entities' names, or None outside a panel."""
        return None if self.entities is None else self.entities.names

    @property
    def time_column(self) -> str | None:
        return None if self.time_source is None else self.time_source.name

    @cached_property
    def entity_of_row(self) -> Integers:
        return np.repeat(np.arange(len(self.first_ticks)), np.diff(self.offsets))

    @cached_property
    def ticks(self) -> Integers:
        """Each row's time, in ticks of the axis."""
        within = np.arange(len(self.cells)) - self.offsets[self.entity_of_row]
        return self.first_ticks[self.entity_of_row] + within * self.axis.step

    @cached_property
    def last_ticks(self) -> Integers:
        return np.asarray(self.first_ticks + (np.diff(self.offsets) - 1) * self.axis.step)

    @cached_property
    def step_of_row(self) -> Integers:
        """Each row's place on the time axis that all entities share."""
        padding = 0 if self.padding is None else self.padding
        if self.axis.unit == "row":  # with no times to go by, histories end together
            ends, longest = self.offsets[1:], (np.diff(self.offsets) - padding).max()
            return np.asarray(np.arange(len(self.cells)) - ends[self.entity_of_row] + longest)
        first = (self.first_ticks + padding * self.axis.step).min()
        return np.asarray((self.ticks - first) // self.axis.step)

    @cached_property
    def is_padding(self) -> Booleans | None:
        """Marks the rows that are only placeholders, if there are any."""
        if self.padding is None:
            return None
        first_real = self.offsets[:-1] + self.padding
        return np.asarray(np.arange(len(self.cells)) < first_real[self.entity_of_row])

    @cached_property
    def complete(self) -> Booleans:
        """Marks the rows that have no unfilled gap."""
        return np.asarray(~np.isnan(self.cells).any(1))

    @cached_property
    def observed(self) -> Booleans | None:
        """False at the channels' filled and padded cells; None if there are none."""
        masks = [] if self.is_padding is None else [~self.is_padding[:, None]]
        if self.options.fill and self.faults is not None:
            masks.append(self.faults[:, : len(self.channels)] == OK)
        return reduce(np.logical_and, masks, np.ones(self.values.shape, bool)) if masks else None

    @property
    def measured(self) -> Floats:
        """The cells as they were read, with NaN at every gap, filled or not."""
        if self.faults is None:
            return self.cells
        return np.where(self.faults == OK, self.cells, np.nan)

    @property
    def steps(self) -> int:
        """The number of time steps from the earliest row to the latest."""
        return int(self.step_of_row.max()) + 1

    def reported(self, target: str | Sequence[str] | None) -> list[int]:
        """Return the places of the channels to report: `target`, the model's targets, or all."""
        schema = self.context.schema
        wanted = target or (schema.targets if schema else None)
        return locate(wanted, self.channels, "channel") if wanted else [*range(len(self.channels))]

    def check_rows(self, rows: int | None) -> None:
        """Refuse a `--rows` that asks for more time steps than there are."""
        check_number("--rows", rows, "a whole number", whole=True)
        if rows is not None and rows > self.steps:
            raise DataError(f"--rows is {rows:,}, and the table has only {self.steps:,} time steps")

    def in_entities(self, entities: Integers) -> str:
        """Return " in 'a', 'b'" for a message about these entities, or nothing outside a panel."""
        return "" if self.ids is None else f" in {listing(self.ids[entities], 20)}"

    def place(self, row: int) -> str:
        """Return a row's time and entity, for a message."""
        return str(RowPlaces(self)[np.array([row])][0])

    def rows_in(self, split: Split, part: Part) -> Booleans:
        start, stop = split.bounds(self.steps, part)
        return (self.step_of_row >= start) & (self.step_of_row < stop)

    def entity(self, entity: int) -> "Table":
        """One entity alone, so that describing each of many takes linear time."""
        start, stop = self.offsets[entity : entity + 2]
        return replace(
            self,
            cells=self.cells[start:stop],
            faults=None if self.faults is None else self.faults[start:stop],
            offsets=np.array([0, stop - start]),
            padding=None,
            first_ticks=self.first_ticks[entity : entity + 1],
            entities=None if self.entities is None else self.entities.take(np.array([entity])),
        )

    def stretch(self, starts: Integers, stops: Integers) -> "Table":
        """Each entity's rows from its start to its stop, both counted within it."""
        within = np.arange(len(self.cells)) - self.offsets[self.entity_of_row]
        kept = (within >= starts[self.entity_of_row]) & (within < stops[self.entity_of_row])
        return replace(
            self,
            cells=self.cells[kept],
            faults=None if self.faults is None else self.faults[kept],
            offsets=np.concatenate([[0], np.cumsum(stops - starts)]),
            first_ticks=self.first_ticks + starts * self.axis.step,
        )

    def padded(self, rows: Integers | int) -> "Table":
        """Put so many placeholder rows before each entity, for windows to pad over."""
        padding, lengths = np.broadcast_arrays(np.maximum(rows, 0), np.diff(self.offsets))
        if not padding.any():
            return self
        repeats = np.ones(len(self.cells), np.int64)
        repeats[self.offsets[:-1]] += padding  # each is a copy of the entity's first row
        longer = replace(
            self,
            cells=self.cells.repeat(repeats, 0),
            faults=None if self.faults is None else self.faults.repeat(repeats, 0),
            offsets=np.concatenate([[0], np.cumsum(lengths + padding)]),
            first_ticks=self.first_ticks - padding * self.axis.step,
            padding=padding,
        )
        if longer.faults is not None:  # a gap is reported at its own time
            longer.faults[longer.is_padding] = OK
            longer.cells[longer.is_padding] = np.nan_to_num(longer.cells[longer.is_padding])
        return longer

    def for_lookback(self, lookback: int) -> "Table":
        """Return the table that windows are cut from, which --pad extends backwards."""
        return self.padded(lookback - FEWEST_ROWS) if self.options.pad else self

    def touch_gaps(self, starts: Integers, length: int) -> Booleans:
        if self.faults is None:
            return np.zeros(len(starts), bool)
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
        owners = np.array([f" in {name!r}" for name in table.ids], object)
        return np.asarray(places + owners[table.entity_of_row[rows]])
