"""A table on its regular time grid, with its gaps known."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from duet_core.data.arrays import Booleans, Floats, Integers
from duet_core.data.gaps import SOUND, gap_message, has_repeats, in_entities, touching
from duet_core.data.options import TableOptions
from duet_core.data.splits import Part, Split
from duet_core.data.timeaxis import TimeAxis
from duet_core.data.windows import Windows
from duet_core.errors import DataError

log = logging.getLogger(__name__)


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

    def windows(self, lookback: int, horizon: int, split: Split, part: Part) -> Windows:
        """Every window whose future lies in `part`. Its history may come from earlier rows."""
        length = lookback + horizon
        starts = np.arange(max(len(self.values) - length + 1, 0))
        inside, ends = self.rows_in(split, part), starts + length - 1
        one_entity = self.entity_of_row[starts] == self.entity_of_row[ends]
        firsts = np.minimum(starts + lookback, ends)  # with no horizon, the last row of history
        starts = starts[one_entity & inside[firsts] & inside[ends]]

        broken = self.touch_gaps(starts, length)
        if broken.any():
            # A series that starts late has nothing to fill from; --fill accepts losing its start.
            unfillable = self.options.fill and not has_repeats(self, starts[broken], length)
            if broken.all() or not (self.options.skip_invalid or unfillable):
                raise DataError(gap_message(self, starts[broken], length, bool(broken.all())))
            log.warning(
                "left out %s of %s windows%s, which touch a gap%s",
                *(f"{broken.sum():,}", f"{len(starts):,}", "" if part == "all" else f" ({part})"),
                in_entities(self, np.unique(self.entity_of_row[starts[broken]])),
            )
        observed = self.faults == SOUND if self.options.fill else None
        return Windows(self.values, starts[~broken], lookback, horizon, observed)

    def latest(self, lookback: int) -> Windows:
        """Each entity's last `lookback` rows."""
        lengths = np.diff(self.bounds)
        starts = self.bounds[1:] - lookback
        short = lengths < lookback
        invalid = short.copy()
        invalid[~short] = self.touch_gaps(starts[~short], lookback)

        def reason(entity: int) -> str:
            if not short[entity]:
                return gap_message(
                    self._one(entity), np.array([lengths[entity] - lookback]), lookback, None
                )
            name = "the table" if self.ids is None else f"entity {str(self.ids[entity])!r}"
            return f"{name} has {lengths[entity]:,} rows, and the model needs {lookback:,}"

        if invalid.all() or (invalid.any() and not self.options.skip_invalid):
            hint = "" if invalid.all() else ". To forecast the other entities, pass --skip-invalid"
            raise DataError(reason(int(invalid.argmax())) + hint)
        for entity in np.flatnonzero(invalid):
            log.warning("skipped: %s", reason(int(entity)))
        rows = starts[~invalid, None] + np.arange(lookback)
        invented = (self.faults[rows] != SOUND).sum(1)
        if invented.max() > lookback / 4:
            window, channel = np.unravel_index(invented.argmax(), invented.shape)
            log.warning(
                "%d of the last %d rows of %r%s are filled in; its forecast rests on little data",
                *(invented.max(), lookback, self.channels[channel]),
                in_entities(self, self.entity_of_row[rows[window, :1]]),
            )
        return Windows(self.values, starts[~invalid], lookback, 0)

    def _one(self, entity: int) -> "Table":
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

    def touch_gaps(self, starts: Integers, length: int) -> Booleans:
        return touching(~self.complete, starts, length)
