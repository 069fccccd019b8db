"""Choosing the windows, channels and steps on which one model or two are scored.

A window's origin is given here by the first row that it forecasts, which follows its history.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, get_args

import numpy as np
import pandas as pd

from duet_core import tables
from duet_core.data.arrays import Booleans, Integers
from duet_core.data.calendar import calendar_value
from duet_core.data.names import locate
from duet_core.data.schema import Part, Shares, Task
from duet_core.data.windows import Windows
from duet_core.errors import ConfigError, DataError
from duet_core.keywords import check_number
from duet_core.logs import log
from duet_core.messages import option
from duet_core.scoring.leakage import rows_unseen_by_both
from duet_core.table_options import TableOptions
from duet_core.tables import Source, Table

# Scores can be broken down by these periods of the local clock.
PERIODS = ("day", "week", "month")
# A range of steps is "13:36" or (13, 36). It counts from 1, and includes both ends.
StepRange = str | Sequence[int]

_MICROSECONDS_IN_A_DAY = 24 * 3600 * 10**6
_STEP_RANGE = re.compile(r"\s*(?P<first>\d+)\s*(?::\s*(?P<last>\d+)\s*)?")


@dataclass(frozen=True, kw_only=True)
class BacktestOptions:
    """The rows, channels and steps to score."""

    part: Part | None = None  # None means the rows that neither of two models has seen.
    split: Shares | None = None
    rows: int | None = None
    target: Sequence[str] | None = None
    from_time: object = None
    every: int = 1  # A forecast is made once in so many rows.
    steps: StepRange | None = None

    def __post_init__(self) -> None:
        check_number(option("every"), self.every, "a whole number", whole=True)
        if self.every is None or self.every < 1:
            raise ConfigError(f"{option('every')} must be at least 1, got {self.every}")
        if self.part is not None and self.part not in get_args(Part):
            raise ConfigError(f"part must be one of {get_args(Part)}, got {self.part!r}")

        changes_split = self.split is not None or self.rows is not None
        split_or_rows = f"{option('split')} or {option('rows')}"
        if self.from_time is not None and (changes_split or self.part in ("train", "validation")):
            raise ConfigError(
                f"{option('from_time')} scores to the table's end, so it takes no "
                f"{option('part')}, {split_or_rows}"
            )
        if self.part == "all" and changes_split:
            raise ConfigError(
                f"{option('part', 'all')} scores the whole table, so it takes no {split_or_rows}"
            )

    def scored_steps(self, horizon: int) -> slice:
        """Return the part of a horizon that is scored."""
        if self.steps is None:
            return slice(0, horizon)
        text = ":".join(map(str, np.ravel(self.steps)))
        found = _STEP_RANGE.fullmatch(text)
        if found is None:
            raise ConfigError(
                f"{option('steps')} takes a first and a last step, such as 13:36; got {text!r}"
            )
        first = int(found["first"])
        last = int(found["last"] or first)
        if not 1 <= first <= last <= horizon:
            raise ConfigError(
                f"{option('steps')} must run upwards within the horizon, from 1 to {horizon}; "
                f"got {text}"
            )
        return slice(first - 1, last)


@dataclass(frozen=True)
class Selection:
    """A table as one model reads it, and the windows, channels and steps that are scored."""

    table: Table
    windows: Windows
    channels: list[int]
    steps: slice
    part: Part = "all"

    @property
    def names(self) -> list[str]:
        """The names of the scored channels."""
        return [self.table.channels[channel] for channel in self.channels]

    @property
    def origins(self) -> Integers:
        """The first row that each window forecasts."""
        return self.windows.last_rows + 1

    @property
    def period(self) -> list[str]:
        """The first and the last time that is scored."""
        axis = self.table.axis
        ticks = self.table.ticks[self.origins]
        first = int(ticks.min()) + self.steps.start * axis.step
        last = int(ticks.max()) + (self.steps.stop - 1) * axis.step
        return [axis.describe(first), axis.describe(last)]


def read_for(task: Task, data: Source, options: TableOptions | None) -> Table:
    """Read a table as a model needs it, so that the model's windows can be cut from it."""
    table = tables.read_table(data, options, task.schema, raw_windows=task.reads_raw_windows)
    return table.for_lookback(task.lookback, task.season)


def select_windows(
    tasks: Sequence[Task],
    data: Source,
    table_options: TableOptions | None,
    options: BacktestOptions,
) -> list[Selection]:
    """Return each model's windows, at the same times and entities, and on the first's channels."""
    horizon = min(task.horizon for task in tasks)
    steps = options.scored_steps(horizon)  # A mistake here is refused before the table is read.
    if any(task.horizon != horizon for task in tasks):
        log.warning("the horizons differ, so the first %d steps are compared", horizon)

    # Each model remembers its own way to read the table.
    open_source = tables.rereadable(data)
    readings = [read_for(task, open_source(), table_options) for task in tasks]
    if len({(reading.axis.frequency, reading.ids is None) for reading in readings}) > 1:
        raise DataError("the two models read this table at different steps, or only one as a panel")
    table = readings[0]
    channels = table.reported(options.target)

    named_part = options.part if options.from_time is None else None
    part = named_part or "all"
    rows = _rows_to_score(table, tasks, horizon, options)
    windows = tables.windows_over(table, tasks[0].lookback, horizon, rows.marked, part)
    if len(windows) and options.every > 1:
        # A schedule starts at a part's first window, or else at the first of the chosen rows.
        candidates = windows.last_rows + 1 if named_part else np.flatnonzero(rows.marked)
        first_row = candidates[table.step_of_row[candidates].argmin()]
        windows = _on_schedule(table, windows, first_row, options.every)

    selections = [Selection(table, windows, channels, steps, part)]
    for task, reading in zip(tasks[1:], readings[1:], strict=True):
        selections = _with_another_model(selections, reading, task.lookback, rows.marked)
    if len(selections[0].windows) == 0:
        raise DataError(rows.message_if_too_few)
    return selections


class _Rows(NamedTuple):
    """The rows whose outcomes count, and what to say if they hold no whole window."""

    marked: Booleans
    message_if_too_few: str


def _rows_to_score(
    table: Table, tasks: Sequence[Task], horizon: int, options: BacktestOptions
) -> _Rows:
    lookback = tasks[0].lookback
    end = table.axis.describe(table.last_ticks.max())
    if options.from_time is not None:
        return _Rows(
            tables.rows_from(table, options.from_time),
            f"no window of {horizon} steps after {lookback} earlier ones lies from "
            f"{options.from_time} on; the table ends at {end}",
        )
    if options.part is None:
        old, new = tasks
        return _Rows(
            rows_unseen_by_both(table, old.schema, new.schema),
            f"the table ends at {end}, and has no {horizon} steps that are surely new to both "
            "models. Wait for newer rows, compare the .before-refit model of a refit, or name "
            f"rows with {option('from_time')}",
        )

    table.check_rows(options.rows)
    split = tasks[0].schema.split.changed(options.split, options.rows)
    if options.rows is None and options.part != "all" and split.rows and split.rows != table.steps:
        log.info(
            "the model recorded %s; splitting %d of %d rows",
            option("rows", split.rows),
            min(split.rows, table.steps),
            table.steps,
        )
    start, stop = split.bounds(table.steps, options.part)
    return _Rows(
        table.rows_in(split, options.part),
        f"the {options.part} part has {stop - start:,} rows after {start:,} earlier ones, and a "
        f"window needs {horizon} after {lookback}. Give more rows or another {option('split')}, "
        f"or score the whole table with {option('part', 'all')}",
    )


def _on_schedule(table: Table, windows: Windows, first_row: int, every: int) -> Windows:
    """Keep the windows whose origin lies a multiple of `every` rows after `first_row`."""
    clock = table.step_of_row
    interval = every
    if table.axis.unit == "time" and every * table.axis.step % _MICROSECONDS_IN_A_DAY == 0:
        # A daily job runs at the same local time, also after the clocks have changed.
        clock = tables.local_clock(table, table.ticks, None).view(np.int64)
        interval = every * table.axis.step

    times = clock[windows.last_rows + 1]
    is_due = (times - clock[first_row]) % interval == 0
    # The hour that comes twice in autumn has one forecast.
    is_repeat = pd.MultiIndex.from_arrays([windows.entities(), times]).duplicated()
    due = np.flatnonzero(is_due & ~is_repeat)
    if len(due) == 0:
        raise ConfigError(
            f"{option('every', every)} leaves no whole window; try a later {option('from_time')}"
        )
    return windows[due]


def _with_another_model(
    selections: list[Selection], table: Table, lookback: int, scored_rows: Booleans
) -> list[Selection]:
    """Add the windows of a model that reads `table`, and leave out the origins that it lacks.

    `scored_rows` marks rows of the first model's table.
    """
    old = selections[0]
    old_places, new_places = _places(old.table, table)
    new_rows = new_places.isin(old_places[scored_rows])
    windows = tables.windows_over(table, lookback, old.windows.horizon, new_rows, "all")
    # On a wall clock, the hour that comes twice cannot be matched, so only its first is kept.
    windows = windows[np.flatnonzero(~new_places[windows.last_rows + 1].duplicated())]

    match = new_places[windows.last_rows + 1].get_indexer(old_places[old.origins])
    is_lost = match < 0
    if is_lost.any() and not is_lost.all():
        log.warning(
            "left out %s of OLD's origins%s, where NEW lacks its %d rows of history",
            f"{is_lost.sum():,}",
            old.table.in_entities(np.unique(old.windows.entities()[is_lost])),
            lookback,
        )
    shared = np.flatnonzero(~is_lost)
    kept = [replace(selection, windows=selection.windows[shared]) for selection in selections]
    channels = locate(old.names, table.channels, "channel of the new model")
    new = replace(old, table=table, windows=windows[match[shared]], channels=channels)
    _check_same_outcomes(kept[0], new)
    return [*kept, new]


def _places(*readings: Table) -> list[pd.MultiIndex]:
    """Return each row's entity and time. Times are on the wall clock, unless all have a zone."""
    all_have_zones = all(table.axis.zone for table in readings)
    places = []
    for table in readings:
        ids = np.zeros(1) if table.ids is None else table.ids
        times = table.axis.times(table.ticks)
        if isinstance(times, pd.DatetimeIndex) and not all_have_zones:
            times = times.tz_localize(None)
        places.append(pd.MultiIndex.from_arrays([ids[table.entity_of_row], times]))
    return places


def _check_same_outcomes(old: Selection, new: Selection) -> None:
    """Refuse two models whose remembered table options give them different outcomes."""
    for span in old.windows.spans():
        old_outcomes = old.windows[span].outcomes()[..., old.channels]
        new_outcomes = new.windows[span].outcomes()[..., new.channels]
        differs = ~np.isclose(old_outcomes, new_outcomes, equal_nan=True)
        if differs.any():
            window, step, channel = np.argwhere(differs)[0]
            place = old.table.place(old.origins[span][window] + step)
            raise DataError(
                f"the two models read {old.names[channel]!r} differently at {place}, as each "
                f"remembers its own flags. Pass those, such as {option('missing')} or "
                f"{option('resample')}, so that both read it alike"
            )


class Periods(NamedTuple):
    """The days, weeks or months that a table spans."""

    names: list[str]  # A week is named by its Monday.
    of_row: Integers  # This is the place among the names of each row's period.


def periods_of(table: Table, unit: str) -> Periods:
    """Return the table's periods on the local clock. The `unit` is one of `PERIODS`."""
    if table.axis.frequency is None:
        raise ConfigError(
            f"{option('by', unit)} needs dates; this table has none, or "
            f"{option('ignore_time', True)} sets them aside"
        )
    times = tables.local_clock(table, table.ticks, None)
    starts = times.astype("datetime64[M]" if unit == "month" else "datetime64[D]")
    if unit == "week":
        starts -= calendar_value("weekday", starts)
    names, of_row = np.unique(starts, return_inverse=True)
    return Periods(names.astype(str).tolist(), of_row)
