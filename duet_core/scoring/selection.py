"""Choosing the windows of a table that a backtest scores."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import get_args

from duet_core.data.arrays import Booleans
from duet_core.data.schema import Schema, Task
from duet_core.data.splits import Part, Shares
from duet_core.data.windows import Windows
from duet_core.errors import ConfigError, DataError
from duet_core.reports import Report
from duet_core.scoring.schedule import Schedule
from duet_core.table_options import TableOptions
from duet_core.tables import (
    Source,
    Table,
    at_or_before,
    read_table,
    rows_from,
    windows_in,
    windows_over,
)

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Scope:
    """The rows and channels that the user wants scored."""

    part: Part = "test"
    split: Shares | None = None
    rows: int | None = None
    target: Sequence[str] | None = None
    from_time: object = None
    schedule: Schedule = field(default_factory=Schedule)

    def __post_init__(self) -> None:
        if self.part not in get_args(Part):
            raise ConfigError(f"part must be one of {get_args(Part)}, got {self.part!r}")
        names_a_part = self.part not in ("test", "all") or self.split or self.rows
        if self.from_time is not None and names_a_part:
            raise ConfigError(
                "--from scores to the table's end, so it takes no --part, --split or --rows"
            )
        if self.part == "all" and (self.split is not None or self.rows is not None):
            raise ConfigError("--part all scores the whole table, so it takes no --split or --rows")


@dataclass(frozen=True)
class Selection:
    """A table, and the windows and channels of it that are scored."""

    table: Table
    windows: Windows
    channels: list[int]
    part: Part
    schedule: Schedule = field(default_factory=Schedule)

    @property
    def steps(self) -> slice:
        """The part of the horizon that is scored."""
        return self.schedule.span(self.windows.horizon)

    @property
    def names(self) -> list[str]:
        """The names of the scored channels."""
        return [self.table.channels[channel] for channel in self.channels]

    @property
    def period(self) -> list[str]:
        """The first and the last time that is forecast."""
        axis, windows = self.table.axis, self.windows
        origins = self.table.ticks[windows.starts + windows.lookback]
        first = int(origins.min()) + self.steps.start * axis.step
        last = int(origins.max()) + (self.steps.stop - 1) * axis.step
        return [axis.describe(first), axis.describe(last)]


def select_windows(
    task: Task, data: Source, options: TableOptions | None, scope: Scope
) -> Selection:
    """Read a table as the model reads it, and cut the windows that `scope` asks for."""
    schema, lookback, horizon, part = task.schema, task.lookback, task.horizon, scope.part
    split = schema.split.changed(scope.split, scope.rows)
    scope.schedule.span(horizon)  # refused before the table is read
    table = read_table(data, options, schema).for_lookback(lookback)
    table.check_rows(scope.rows)
    channels = table.reported(scope.target)
    if scope.from_time is not None:
        inside = rows_from(table, scope.from_time)
        windows = windows_over(table, lookback, horizon, inside, "all")
        if not len(windows):
            raise DataError(
                f"no window of {horizon} steps after {lookback} earlier ones lies from "
                f"{scope.from_time} on; the table ends at "
                + table.axis.describe(table.last_ticks.max())
            )
        windows = on_schedule(table, windows, scope.schedule, inside)
        return Selection(table, windows, channels, "all", scope.schedule)
    if scope.rows is None and part != "all" and split.rows not in (None, table.steps):
        used = min(split.rows or 0, table.steps)
        log.info(
            "the model recorded --rows %d; splitting %d of %d rows", split.rows, used, table.steps
        )
    windows = windows_in(table, lookback, horizon, split, part)
    if not len(windows):
        start, stop = split.bounds(table.steps, part)
        raise DataError(
            f"the {part} part has {stop - start:,} rows after {start:,} earlier ones, and a window "
            f"needs {horizon} after {lookback}. Give more rows or another --split, or score the "
            "whole table with --part all"
        )
    windows = on_schedule(table, windows, scope.schedule)
    return Selection(table, windows, channels, part, scope.schedule)


def on_schedule(
    table: Table, windows: Windows, schedule: Schedule, inside: Booleans | None = None
) -> Windows:
    """Keep the schedule's windows. It starts at the first row `inside`, or the first origin."""
    if schedule.every == 1 or not len(windows):
        return windows
    origins = table.step_of_row[windows.starts + windows.lookback]
    first = (origins if inside is None else table.step_of_row[inside]).min()
    return windows[schedule.kept(origins, int(first))]


class Seen(Report, frozen=True):
    """How many scored windows begin in rows that the model has seen."""

    training_end: str
    validation_end: str
    windows: int
    training_windows: int  # those of them that begin by the end of training


def count_seen(selection: Selection, schema: Schema) -> Seen | None:
    """Count the scored windows that the model has seen, and warn of any. None if unknown."""
    table, windows = selection.table, selection.windows
    if schema.refit and not (selection.part == "all" and schema.training_end):
        log.warning(
            "this model, or one that it learned from, was trained on its test part too, as --refit "
            "does; score the .before-refit model"
        )
    if not (schema.training_end and schema.validation_end and table.axis.frequency):
        return None
    origins = table.ticks[windows.starts + windows.lookback]
    trained, validated = (
        at_or_before(table, origins, end) for end in (schema.training_end, schema.validation_end)
    )
    seen = Seen(
        schema.training_end,
        schema.validation_end,
        int((trained | validated).sum()),
        int(trained.sum()),
    )
    if seen.windows and selection.part in ("test", "all"):
        log.warning(
            "%s of %s scored windows lie in rows that the model has seen, so the scores flatter it",
            *(f"{seen.windows:,}", f"{len(windows):,}"),
        )
    return seen
