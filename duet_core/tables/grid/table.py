"""A table on its regular time grid, with its gaps known."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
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
from duet_core.messages import listing, option
from duet_core.table_options import TableOptions
from duet_core.tables.columns.entities import Entities
from duet_core.tables.context import ReadContext
from duet_core.tables.grid.runs import counting_from
from duet_core.tables.grid.timeaxis import TimeAxis
from duet_core.tables.values.cells import Column

# Each cell has one of these faults, which say why it holds no reading.
OK = 0
EMPTY = 1  # Its row is there, and the cell is empty or holds a sentinel.
INFINITE = 2  # It is infinite, or beyond float32.
ABSENT = 3  # It has no row.
DUPLICATE = 4  # It has several rows.

# A message about entities may name more of them than others do, since a user must find each.
MOST_ENTITIES_NAMED = 20

# NumPy masks one column far faster than it masks short rows, so a narrow table moves by columns.
_FEW_COLUMNS = 8


@dataclass(frozen=True, kw_only=True)
class Table:
    """A table on its grid. Entities lie one after another, and one without ids is one entity."""

    cells: Floats  # [rows, channels + known columns], with NaN for each that has no value
    faults: NDArray[np.uint8] | None  # of each cell as it was read; None if all are OK
    offsets: Integers  # entity e has the rows offsets[e]:offsets[e + 1]
    first_ticks: Integers  # the time of each entity's first row
    axis: TimeAxis
    channels: tuple[str, ...]
    known: tuple[Feature, ...]
    entities: Entities | None
    time_source: Column | None
    typed: bool  # whether the source's cells have types of their own
    context: ReadContext
    stray: str | None = None  # a message about a first time that lies far before the others
    sentinel: str | None = None  # a message about a value that was taken for a gap
    ahead: "Table | None" = None  # the rows after each entity's history, which hold the future
    ignored_ends: pd.Series | None = None  # each entity's last time, which `ignore_time` set aside
    padding: Integers | None = None  # how many rows were put before each entity's first
    padding_season: int | None = None  # by which windows pad those rows; None is the calendar's
    whole: "Table | None" = None  # the table that these entities were taken from

    @property
    def values(self) -> Floats:
        """The channels' cells, `[rows, channels]`."""
        return self.cells[:, : len(self.channels)]

    @property
    def known_cells(self) -> Floats:
        """The known columns' cells, `[rows, known columns]`."""
        return self.cells[:, len(self.channels) :]

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of the channels, and then of the known columns."""
        return (*self.channels, *(feature.name for feature in self.known))

    @property
    def options(self) -> TableOptions:
        """The options that the table was read with, given or remembered."""
        return self.context.options

    @property
    def raw_windows(self) -> bool:
        """Whether it was read for a model that takes NaN for an absent cell."""
        return self.context.raw_windows

    @property
    def ids(self) -> "pd.Index[Any] | None":
        """The entities' names, or None outside a panel."""
        return None if self.entities is None else self.entities.names

    @property
    def time_column(self) -> str | None:
        """The name of the column of times, if there is one."""
        return None if self.time_source is None else self.time_source.name

    @cached_property
    def lengths(self) -> Integers:
        """The number of rows in each entity."""
        return self.offsets[1:] - self.offsets[:-1]

    @cached_property
    def entity_of_row(self) -> Integers:
        """The number of each row's entity."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    @cached_property
    def ticks(self) -> Integers:
        """Each row's time, in ticks of the axis."""
        return counting_from(self.first_ticks, self.lengths, self.axis.step)

    @cached_property
    def last_ticks(self) -> Integers:
        """The time of each entity's last row."""
        return np.asarray(self.first_ticks + (self.lengths - 1) * self.axis.step)

    @property
    def earliest_tick(self) -> int:
        """The time of step 0, which is that of the earliest row that is no padding."""
        if self.whole is not None:
            return self.whole.earliest_tick
        padding = 0 if self.padding is None else self.padding
        return int((self.first_ticks + padding * self.axis.step)[self.lengths > 0].min())

    @property
    def steps(self) -> int:
        """The number of times on the table's grid, from the earliest row to the latest."""
        if self.whole is not None:
            return self.whole.steps
        if self.axis.unit == "row":
            padding = 0 if self.padding is None else self.padding
            return int((self.lengths - padding).max())
        latest_tick = int(self.last_ticks[self.lengths > 0].max())
        return (latest_tick - self.earliest_tick) // self.axis.step + 1

    @cached_property
    def _first_steps(self) -> Integers:
        """The step of each entity's first row."""
        if self.axis.unit == "row":
            # With no times to go by, histories end together.
            return self.steps - self.lengths
        return (self.first_ticks - self.earliest_tick) // self.axis.step

    @cached_property
    def step_of_row(self) -> Integers:
        """Each row's place on the time axis that all entities share."""
        return counting_from(self._first_steps, self.lengths)

    @cached_property
    def is_padding(self) -> Booleans | None:
        """Which rows were put before their entity's first, if any were."""
        if self.padding is None:
            return None
        return self._rows_between(np.zeros_like(self.padding), self.padding)

    @cached_property
    def complete(self) -> Booleans:
        """Which rows hold no NaN."""
        return np.asarray(~np.isnan(self.cells).any(1))

    @cached_property
    def gaps(self) -> Booleans | None:
        """The cells that no window may touch, `[rows, columns]`, or None if there are none."""
        if self.faults is None:
            return None
        gaps = np.isnan(self.cells)
        if self.raw_windows:
            gaps &= self._cells_in_doubt(self.faults)
        return gaps if gaps.any() else None

    def _cells_in_doubt(self, faults: NDArray[np.uint8]) -> Booleans:
        """Mark the faults that stay gaps even for a model that takes NaN.

        An empty cell plainly has no value, but an absent row may mean zero, so the user must say.
        With `skip_invalid` an empty cell is a gap too, unless `fill` is given. So is each cell of a
        column that has no value in its entity. A repeated time is always a gap.
        """
        in_doubt = np.zeros(faults.shape, bool)
        if not self.options.fill:
            in_doubt = (faults == ABSENT) | (faults == INFINITE)
            if self.options.skip_invalid:
                in_doubt |= faults == EMPTY
        if in_doubt.any():
            # A series that has not begun has no gap.
            in_doubt &= self.has_begun() | (faults == INFINITE)
        if self.options.skip_invalid:
            has_value = self.in_each_entity(np.logical_or, ~np.isnan(self.cells))
            in_doubt |= (faults != OK) & ~has_value.repeat(self.lengths, 0)
        return np.asarray(in_doubt | (faults == DUPLICATE))

    def has_begun(self) -> Booleans:
        """Mark each cell whose column has a value in it, or in an earlier row of its entity."""
        rows = np.arange(len(self.cells))[:, None]
        row_if_valued = np.where(np.isnan(self.cells), len(rows), rows)
        first_value = self.in_each_entity(np.minimum, row_if_valued)
        return np.asarray(rows >= first_value.repeat(self.lengths, 0))

    def in_each_entity(self, reduction: np.ufunc, of_rows: NDArray[Any]) -> NDArray[Any]:
        """Reduce `[rows, ...]` to `[entities, ...]`. An entity with no rows gets zeros."""
        has_rows = self.lengths > 0
        reduced = np.zeros((len(has_rows), *of_rows.shape[1:]), of_rows.dtype)
        reduced[has_rows] = reduction.reduceat(of_rows, self.offsets[:-1][has_rows])
        return reduced

    @cached_property
    def observed(self) -> Booleans | None:
        """Which of the channels' cells were not made up, or None if none was."""
        is_filled = self.options.fill and self.faults is not None
        if self.raw_windows or not (is_filled or self.padding is not None):
            return None
        observed = np.ones(self.values.shape, bool)
        if self.is_padding is not None:
            observed[self.is_padding] = False
        if self.options.fill and self.faults is not None:
            observed &= self.faults[:, : len(self.channels)] == OK
        return observed

    @property
    def measured(self) -> Floats:
        """The cells as they were read, with NaN in place of each one that was filled."""
        if self.faults is None:
            return self.cells
        return np.where(self.faults == OK, self.cells, np.nan)

    @cached_property
    def history_starts(self) -> Integers:
        """The row within each entity from which a forecast reads it.

        With `pad`, the rows before the first complete one count as padding, since nothing earlier
        can fill them.
        """
        if self.raw_windows or self.faults is None or not self.options.pad:
            return np.zeros_like(self.lengths)
        within = counting_from(np.zeros_like(self.lengths), self.lengths)
        never = len(within)
        starts = self.in_each_entity(np.minimum, np.where(self.complete, within, never))
        return np.where(starts == never, 0, starts)

    def reported(self, target: str | Sequence[str] | None) -> list[int]:
        """Return the places of the channels to report: `target`, the model's targets, or all."""
        schema = self.context.schema
        wanted = target or (schema.targets if schema else None)
        if not wanted:
            return list(range(len(self.channels)))
        return locate(wanted, self.channels, "channel")

    def check_rows(self, rows: int | None) -> None:
        """Refuse a `rows` that asks for more time steps than there are."""
        check_number(option("rows"), rows, "a whole number", whole=True)
        if rows is not None and rows > self.steps:
            raise DataError(
                f"{option('rows')} is {rows:,}, and the table has only {self.steps:,} time steps"
            )

    def in_entities(self, entities: Integers) -> str:
        """Return " in 'a', 'b'" for a message about these entities, or nothing outside a panel."""
        if self.ids is None:
            return ""
        return f" in {listing(self.ids[entities], MOST_ENTITIES_NAMED)}"

    def place(self, row: int) -> str:
        """Return a row's time and entity, for a message."""
        return str(RowPlaces(self)[np.array([row])][0])

    def rows_in(self, split: Split, part: Part) -> Booleans:
        """Mark the rows whose time lies in a part of the split."""
        start, stop = split.bounds(self.steps, part)
        return self._rows_between(start - self._first_steps, stop - self._first_steps)

    def _rows_between(self, starts: Integers, stops: Integers) -> Booleans:
        """Mark each entity's rows from its start to before its stop, both counted within it."""
        starts = starts.clip(0, self.lengths)
        stops = stops.clip(starts, self.lengths)
        before_within_after = np.stack([starts, stops - starts, self.lengths - stops], 1)
        marks = np.tile([False, True, False], len(starts))
        return marks.repeat(before_within_after.ravel())

    def entity(self, entity: int) -> "Table":
        """Return one entity alone, as a view."""
        start, stop = self.offsets[entity : entity + 2]
        return replace(
            self,
            cells=self.cells[start:stop],
            faults=None if self.faults is None else self.faults[start:stop],
            offsets=np.array([0, stop - start]),
            padding=None if self.padding is None else self.padding[entity : entity + 1],
            first_ticks=self.first_ticks[entity : entity + 1],
            entities=None if self.entities is None else self.entities.take(np.array([entity])),
        )

    def take_entities(self, entities: Integers) -> "Table":
        """Return a copy of some entities. A split cuts it at the same times as this table."""
        lengths = self.lengths[entities]
        rows = counting_from(self.offsets[entities], lengths)
        ignored_ends = self.ignored_ends
        if ignored_ends is not None:
            ignored_ends = ignored_ends.reindex(entities).reset_index(drop=True)
        return replace(
            self,
            cells=self.cells[rows],
            faults=None if self.faults is None else self.faults[rows],
            offsets=np.concatenate([[0], np.cumsum(lengths)]),
            first_ticks=self.first_ticks[entities],
            entities=None if self.entities is None else self.entities.take(entities),
            ahead=None if self.ahead is None else self.ahead.take_entities(entities),
            ignored_ends=ignored_ends,
            padding=None if self.padding is None else self.padding[entities],
            whole=self.whole or self,
        )

    def between(self, starts: Integers, stops: Integers, beyond: int = ABSENT) -> "Table":
        """Return each entity's rows from its start to before its stop, both counted within it.

        These may reach past the entity's own rows. Such rows hold NaN, with the fault `beyond`.
        """
        lengths = stops - starts
        table = replace(
            self,
            offsets=np.concatenate([[0], np.cumsum(lengths)]),
            first_ticks=self.first_ticks + starts * self.axis.step,
            whole=None,
        )
        is_kept = self._rows_between(starts, stops)
        # In the new table, the old rows begin at `-starts`.
        has_source = table._rows_between(-starts, self.lengths - starts)
        cells = _moved(self.cells, is_kept, has_source, np.nan)
        faults = self.faults
        if faults is None and beyond != OK and not has_source.all():
            faults = np.zeros(self.cells.shape, np.uint8)
        if faults is not None:
            faults = _moved(faults, is_kept, has_source, beyond)
        return replace(table, cells=cells, faults=faults)

    def padded(self, rows: Integers | int, season: int | None = None) -> "Table":
        """Put so many rows before each entity.

        For a model that takes NaN, they hold that. For any other, they are placeholders that
        windows overwrite, by the `season`.
        """
        padding = np.broadcast_to(np.maximum(rows, 0), self.lengths.shape)
        if not padding.any():
            return self
        longer = self.between(-padding, self.lengths, beyond=OK)
        longer = replace(longer, padding=padding, padding_season=season, whole=self.whole)
        if not self.raw_windows:
            # A placeholder must be no gap, so that a gap in the first row is named at its own time.
            # The clip is for a last entity that has no rows.
            first_rows = np.nan_to_num(self.cells.take(self.offsets[:-1], 0, mode="clip"))
            longer.cells[longer.is_padding] = first_rows.repeat(padding, 0)
        return longer

    def for_lookback(self, lookback: int, season: int | None = None) -> "Table":
        """Return the table to cut windows from, in which a history may begin before its entity.

        `season` is the seasonal head's. Without one, a history is padded by the calendar's.
        """
        if not self.context.takes_short_entities:
            return self
        return self.padded(lookback - FEWEST_ROWS, season)

    def touch_gaps(self, starts: Integers, length: int) -> Booleans:
        """Mark the windows that hold a gap."""
        if self.gaps is None:
            return np.zeros(len(starts), bool)
        return touching(np.asarray(self.gaps.any(1)), starts, length)


def _moved(
    source: NDArray[Any], is_kept: Booleans, has_source: Booleans, otherwise: float
) -> NDArray[Any]:
    """Put the kept rows in the places that have a source, and `otherwise` in the others."""
    if source.shape[1] > _FEW_COLUMNS:
        target = np.full((len(has_source), source.shape[1]), otherwise, source.dtype)
        target[has_source] = source[is_kept]
        return target
    target = np.full((source.shape[1], len(has_source)), otherwise, source.dtype).T
    for column in range(source.shape[1]):
        target[:, column][has_source] = source[:, column][is_kept]
    return target


@dataclass(frozen=True)
class RowPlaces:
    """Each row's time and entity as text, made only for the rows that are asked for."""

    table: Table

    def __getitem__(self, rows: Integers) -> NDArray[Any]:
        table = self.table
        entity = np.searchsorted(table.offsets, rows, "right") - 1
        row_ticks = table.first_ticks[entity] + (rows - table.offsets[entity]) * table.axis.step
        ticks, tick_of_row = np.unique(row_ticks, return_inverse=True)
        places = np.array(table.axis.texts(ticks), object)[tick_of_row]
        if table.ids is None:
            return places
        entities, entity_of_row = np.unique(entity, return_inverse=True)
        owners = np.array([f" in {name!r}" for name in table.ids[entities]], object)
        return np.asarray(places + owners[entity_of_row])
