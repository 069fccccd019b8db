"""The one backtest: the origins at which models are scored, and the guards against leakage."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypedDict, get_args

import numpy as np
import pandas as pd
from msgspec.structs import replace as replace_fields

from duet_core import tables
from duet_core.data.arrays import Booleans, Integers
from duet_core.data.names import locate
from duet_core.data.schema import Part, Schema, Shares, Split, Task
from duet_core.data.windows import Windows
from duet_core.errors import ConfigError, DataError
from duet_core.files import before_refit
from duet_core.keywords import check_number
from duet_core.logs import log
from duet_core.table_options import TableOptions
from duet_core.tables import Source, Table, at_or_before, rows_from

_DAY = 24 * 3600 * 10**6  # in ticks
PERIODS = ("day", "week", "month")
StepRange = str | Sequence[int]  # "13:36" or (13, 36), counted from 1 and with both ends


@dataclass(frozen=True, kw_only=True)
class BacktestOptions:
    """The rows, channels and steps to score. A forecast is made `every` so many rows."""

    part: Part | None = None  # None is the rows that no model has seen
    split: Shares | None = None
    rows: int | None = None
    target: Sequence[str] | None = None
    from_time: object = None
    every: int = 1
    steps: StepRange | None = None

    def __post_init__(self) -> None:
        check_number("--every", self.every, "a whole number", whole=True)
        if self.every is None or self.every < 1:
            raise ConfigError(f"--every must be at least 1, got {self.every}")
        if self.part not in (None, *get_args(Part)):
            raise ConfigError(f"part must be one of {get_args(Part)}, got {self.part!r}")
        names_a_part = self.part in ("train", "validation") or self.split or self.rows
        if self.from_time is not None and names_a_part:
            raise ConfigError(
                "--from scores to the table's end, so it takes no --part, --split or --rows"
            )
        if self.part == "all" and (self.split is not None or self.rows is not None):
            raise ConfigError("--part all scores the whole table, so it takes no --split or --rows")

    def span(self, horizon: int) -> slice:
        """Return the scored part of a horizon."""
        text = f"1:{horizon}" if self.steps is None else ":".join(map(str, np.ravel(self.steps)))
        if not (found := re.fullmatch(r"\s*(\d+)\s*(?::\s*(\d+)\s*)?", text)):
            raise ConfigError(f"--steps takes a first and a last step, such as 13:36; got {text!r}")
        first, last = int(found[1]), int(found[2] or found[1])
        if not 1 <= first <= last <= horizon:
            raise ConfigError(
                f"--steps must run upwards within the horizon, from 1 to {horizon}; got {text}"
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
        return [self.table.channels[channel] for channel in self.channels]

    @property
    def origins(self) -> Integers:
        return self.windows.starts + self.windows.lookback

    @property
    def period(self) -> list[str]:
        """The first and the last time that is forecast."""
        axis, ticks = self.table.axis, self.table.ticks[self.origins]
        first = int(ticks.min()) + self.steps.start * axis.step
        last = int(ticks.max()) + (self.steps.stop - 1) * axis.step
        return [axis.describe(first), axis.describe(last)]


def select_windows(
    tasks: Sequence[Task], data: Source, table: TableOptions | None, options: BacktestOptions
) -> list[Selection]:
    """Return each model's windows, at the same times and entities, and on the first's channels."""
    horizon = min(task.horizon for task in tasks)
    steps = options.span(horizon)  # refused before the table is read
    if any(task.horizon != horizon for task in tasks):
        log.warning("the horizons differ, so the first %d steps are compared", horizon)
    source = tables.rereadable(data)
    first, *others = (
        tables.read_table(source(), table, one.schema).for_lookback(one.lookback) for one in tasks
    )
    kinds = {(one.axis.frequency, one.ids is None) for one in (first, *others)}
    if len(kinds) > 1:
        raise DataError("the two models read this table at different steps, or only one as a panel")
    channels = first.reported(options.target)
    part: Part = options.part if options.part and options.from_time is None else "all"
    inside, if_none = _rows_to_score(first, tasks, horizon, options)
    windows = tables.windows_over(first, tasks[0].lookback, horizon, inside, part)
    if len(windows) and options.every > 1:
        origins = windows.starts + windows.lookback
        rows = np.flatnonzero(inside) if options.part is None or options.from_time else origins
        start = rows[first.step_of_row[rows].argmin()]
        windows = windows[_on_schedule(first, origins, start, options.every)]
        if not len(windows):
            raise ConfigError(f"--every {options.every} leaves no whole window; try a later --from")
    selections = [Selection(first, windows, channels, steps, part)]
    for task, other in zip(tasks[1:], others, strict=True):
        selections = _joined_by(selections, other, task.lookback, inside)
    if not len(selections[0].windows):
        raise DataError(if_none)
    return selections


def _on_schedule(table: Table, origins: Integers, first: int, every: int) -> Integers:
    """Find the origins that lie `every` so many rows on. Whole days follow the local clock."""
    interval, clock = every, table.step_of_row
    if table.axis.unit == "time" and every * table.axis.step % _DAY == 0:
        interval = every * table.axis.step
        clock = tables.local_clock(table, table.ticks, None).view(np.int64)
    is_due = (clock[origins] - clock[first]) % interval == 0
    twice = pd.MultiIndex.from_arrays([table.entity_of_row[origins], clock[origins]]).duplicated()
    return np.flatnonzero(is_due & ~twice)


def _rows_to_score(
    table: Table, tasks: Sequence[Task], horizon: int, options: BacktestOptions
) -> tuple[Booleans, str]:
    """Return the rows whose outcomes count, and what to say if they hold no window."""
    lookback, end = tasks[0].lookback, table.axis.describe(table.last_ticks.max())
    if options.from_time is not None:
        return tables.rows_from(table, options.from_time), (
            f"no window of {horizon} steps after {lookback} earlier ones lies from "
            f"{options.from_time} on; the table ends at {end}"
        )
    if options.part is None:
        return _unseen(table, *(task.schema for task in tasks)), (
            f"the table ends at {end}, and has no {horizon} steps that are surely new to both "
            "models. Wait for newer rows, compare the .before-refit model of a refit, or name "
            "rows with --from"
        )
    table.check_rows(options.rows)
    split = tasks[0].schema.split.changed(options.split, options.rows)
    if options.rows is None and options.part != "all" and split.rows not in (None, table.steps):
        used = min(split.rows or 0, table.steps)
        log.info(
            "the model recorded --rows %d; splitting %d of %d rows", split.rows, used, table.steps
        )
    start, stop = split.bounds(table.steps, options.part)
    return table.rows_in(split, options.part), (
        f"the {options.part} part has {stop - start:,} rows after {start:,} earlier ones, and a "
        f"window needs {horizon} after {lookback}. Give more rows or another --split, or score the "
        "whole table with --part all"
    )


def _joined_by(
    selections: list[Selection], table: Table, lookback: int, inside: Booleans
) -> list[Selection]:
    """Add another model's windows, and leave out the origins at which it has none."""
    first = selections[0]
    places, own_places = _places(first.table, table)
    own_inside = own_places.isin(places[inside])
    own = tables.windows_over(table, lookback, first.windows.horizon, own_inside, "all")
    own = own[np.flatnonzero(~own_places[own.starts + lookback].duplicated())]
    match = own_places[own.starts + lookback].get_indexer(places[first.origins])
    if (lost := match < 0).any() and not lost.all():
        where = first.table.in_entities(np.unique(first.windows.entities()[lost]))
        message = "left out %s of OLD's origins%s, where NEW lacks its %d rows of history"
        log.warning(message, f"{lost.sum():,}", where, lookback)
    kept = [replace(one, windows=one.windows[np.flatnonzero(~lost)]) for one in selections]
    channels = locate(first.names, table.channels, "channel of the new model")
    added = replace(first, table=table, windows=own[match[~lost]], channels=channels)
    _check_same_outcomes(kept[0], added)
    return [*kept, added]


def _check_same_outcomes(old: Selection, new: Selection) -> None:
    """Each model reads the table by the flags that it remembers."""
    for batch in old.windows.spans():
        ours, theirs = (one.windows[batch].outcomes()[..., one.channels] for one in (old, new))
        if (differs := ~np.isclose(ours, theirs, equal_nan=True)).any():
            window, step, channel = np.argwhere(differs)[0]
            row = old.origins[batch][window] + step
            raise DataError(
                f"the two models read {old.names[channel]!r} differently at "
                f"{old.table.place(row)}, as each remembers its own flags. "
                "Pass those, such as --missing or --resample, so that both read it alike"
            )


def _unseen(table: Table, old: Schema, new: Schema) -> Booleans:
    ends = [one.validation_end if table.axis.frequency else None for one in (old, new)]
    inside = np.ones(len(table.cells), bool)
    if any(one.refit and end is None for one, end in zip((old, new), ends, strict=True)):
        raise DataError(
            "a refitted model has learned from all its rows, and with no dates it is not known "
            "where they end. Compare its .before-refit model, or name newer rows with --from"
        )
    if None in ends:
        unknown = [name for name, end in zip(("OLD", "NEW"), ends, strict=True) if end is None]
        log.warning(
            "what %s has seen is not known, so this scores OLD's test part; --from names others",
            " or ".join(unknown),
        )
        inside = table.rows_in(old.split, "test")
    for end in filter(None, ends):
        inside = inside & ~tables.at_or_before(table, table.ticks, end)
    return inside


def _places(*readings: Table) -> list[pd.MultiIndex]:
    """Each row's entity and time: on the wall clock, unless every table has a zone."""
    on_the_wall = not all(table.axis.zone for table in readings)
    places = []
    for table in readings:
        ids, times = np.zeros(1) if table.ids is None else table.ids, table.axis.times(table.ticks)
        if on_the_wall and isinstance(times, pd.DatetimeIndex):
            times = times.tz_localize(None)
        places.append(pd.MultiIndex.from_arrays([ids[table.entity_of_row], times]))
    return places


def periods_of(table: Table, unit: str) -> tuple[list[str], Integers]:
    """Return the days, weeks or months on the local clock, and each row's. A week is its Monday."""
    if table.axis.frequency is None:
        raise ConfigError(
            f"--by {unit} needs dates; this table has none, or --ignore-time sets them aside"
        )
    times = tables.local_clock(table, table.ticks, None)
    starts = times.astype("datetime64[M]" if unit == "month" else "datetime64[D]")
    if unit == "week":
        starts -= (starts.astype(np.int64) + 3) % 7  # 1970 began on a Thursday
    names, of_row = np.unique(starts, return_inverse=True)
    return names.astype(str).tolist(), of_row


class Seen(TypedDict):
    """How many scored windows begin in rows that the model has seen."""

    training_end: str
    validation_end: str
    windows: int
    training_windows: int  # those of them that begin by the end of training


def count_seen(selection: Selection, schema: Schema) -> Seen | None:
    """Count the scored windows that the model has seen, and warn of any. None if unknown."""
    table, windows = selection.table, selection.windows
    if schema.refit and selection.part == "all" and not schema.training_end:
        log.warning("a refit has learned all of its table, and without dates these may be its rows")
    if not (schema.training_end and schema.validation_end and table.axis.frequency):
        return None
    origins = table.ticks[selection.origins]
    trained = tables.at_or_before(table, origins, schema.training_end)
    validated = tables.at_or_before(table, origins, schema.validation_end)
    seen = Seen(
        training_end=schema.training_end,
        validation_end=schema.validation_end,
        windows=int((trained | validated).sum()),
        training_windows=int(trained.sum()),
    )
    if seen["windows"] and selection.part in ("test", "all"):
        log.warning(
            "%s of %s scored windows lie in rows that the model has seen, so the scores flatter it",
            *(f"{seen['windows']:,}", f"{len(windows):,}"),
        )
    return seen


def check_not_refitted(
    selection: Selection, schema: Schema, seen: Seen | None, model: object
) -> None:
    """Refuse to score a refitted model on rows that it has learned."""
    if schema.refit and (seen["training_windows"] if seen else selection.part != "all"):
        kept = before_refit(Path(str(model)).with_suffix(".pt"))
        earlier = kept if kept.exists() else "the .before-refit model"
        newer = f"rows after {schema.training_end}" if seen else "newer rows"
        raise DataError(
            "this model was refitted on these rows, or learned from one that was, so its scores "
            f"would flatter it. Score {earlier}, name {newer} with "
            "--from, or pass --part train"
        )


def with_seen_times(schema: Schema, table: Table, earlier: Schema | None) -> Schema:
    """Record where the parts end. `earlier` is the schema of a model that is fine-tuned."""
    is_dated = table.axis.frequency is not None and not (earlier and earlier.validation_end is None)
    if earlier and _learned_the_test_part(earlier, schema.split, table, is_dated):
        schema = replace_fields(schema, refit=True)
    if not is_dated:
        return schema

    def end_of(part: Part, before: str | None) -> str:
        _, stop = schema.split.bounds(table.steps, part)
        last = table.ticks[table.step_of_row < stop].max(keepdims=True)
        if before is not None and at_or_before(table, last, before).all():
            return before
        return str(table.axis.times(last)[0].isoformat())

    return replace_fields(
        schema,
        training_end=end_of("train", earlier.training_end if earlier else None),
        validation_end=end_of("validation", earlier.validation_end if earlier else None),
    )


def _learned_the_test_part(earlier: Schema, split: Split, table: Table, is_dated: bool) -> bool:
    if is_dated and earlier.training_end:
        return earlier.refit and bool(at_or_before(table, table.ticks, earlier.training_end).all())
    # Without dates, this may be the very table that the earlier model learned from.
    _, learned_to = earlier.split.bounds(table.steps, "train")
    test_from, _ = split.bounds(table.steps, "test")
    return earlier.refit or learned_to > test_from


def unlearned(table: Table, windows: Windows, schema: Schema) -> tuple[Windows, bool | None]:
    """Return the windows after a model's training part and False, if there are enough of them.

    Otherwise return all the windows, and True, or None if what the model learned is not known.
    """
    if not (schema.training_end and table.axis.frequency):
        return windows, schema.refit or None
    origins = table.ticks[windows.starts + windows.lookback]
    later = np.flatnonzero(~at_or_before(table, origins, schema.training_end))
    return (windows[later], False) if len(later) >= min(32, len(windows)) else (windows, True)


def rows_to_calibrate_on(table: Table, schema: Schema, from_time: object) -> Booleans:
    """Mark the rows from a time on, or else those that a model has not seen. None is learned."""
    if not (schema.training_end and schema.validation_end and table.axis.frequency):
        if from_time is None:
            raise ConfigError(
                "the model or the table records no dates, so name the new rows with --from"
            )
        log.warning("with no dates, it cannot be checked that the model has not learned these rows")
        return rows_from(table, from_time)
    if from_time is None:
        return ~at_or_before(table, table.ticks, schema.validation_end)
    inside = rows_from(table, from_time)
    if at_or_before(table, table.ticks[inside], schema.training_end).any():
        raise DataError(
            f"the model learned from rows up to {schema.training_end}, and its errors there are "
            "too small to calibrate on. Name a later time with --from, or leave it out"
        )
    return inside


def with_calibration_rows(schema: Schema, table: Table) -> Schema:
    """Record that a model's intervals have seen this table to its end."""
    last = table.last_ticks.max(keepdims=True)
    if not (schema.validation_end and table.axis.frequency):
        return schema
    if at_or_before(table, last, schema.validation_end).all():
        return schema
    return replace_fields(schema, validation_end=str(table.axis.times(last)[0].isoformat()))


def note_seen_validation(table: Table, split: Split, earlier: Schema, whose: str) -> None:
    """Warn if an earlier model was trained on rows that now serve for validation."""
    validation, end = table.ticks[table.rows_in(split, "validation")], earlier.training_end
    if end and table.axis.frequency and at_or_before(table, validation, end).any():
        log.warning(
            "%s was trained on rows of the validation part, up to %s, which flatters its scores "
            "and narrows the intervals there; --split moves that part",
            *(whose, end),
        )
