"""The forecast origins that two models share in one table."""

import logging

import numpy as np
import pandas as pd

from duet_core.data.arrays import Booleans
from duet_core.data.names import locate
from duet_core.data.schema import Schema, Task
from duet_core.errors import DataError
from duet_core.scoring.selection import Scope, Selection, on_schedule
from duet_core.table_options import TableOptions
from duet_core.tables import (
    Source,
    Table,
    at_or_before,
    read_table,
    rereadable,
    rows_from,
    windows_over,
)

log = logging.getLogger(__name__)


def shared_origins(
    old: Task, new: Task, data: Source, options: TableOptions | None, scope: Scope
) -> tuple[Selection, Selection]:
    """Return each model's windows, at the same times and entities and on OLD's channels."""
    source = rereadable(data)
    first, second = (
        read_table(source(), options, one.schema).for_lookback(one.lookback) for one in (old, new)
    )
    if (first.axis.frequency, first.ids is None) != (second.axis.frequency, second.ids is None):
        raise DataError("the two models read this table at different steps, or only one as a panel")
    channels = first.reported(scope.target)
    names = [first.channels[index] for index in channels]
    their_channels = locate(names, second.channels, "channel of the new model")

    horizon = min(old.horizon, new.horizon)
    if old.horizon != new.horizon:
        log.warning("the horizons differ, so the first %d steps are compared", horizon)
    if scope.from_time is None:
        inside = _unseen(first, old.schema, new.schema)
    else:
        inside = rows_from(first, scope.from_time)
    ours = windows_over(first, old.lookback, horizon, inside, "all")
    ours = on_schedule(first, ours, scope.schedule, inside)
    places, their_places = _places(first, second)
    theirs = windows_over(second, new.lookback, horizon, their_places.isin(places[inside]), "all")
    theirs = theirs[np.flatnonzero(~their_places[theirs.starts + theirs.lookback].duplicated())]
    origins = places[ours.starts + ours.lookback]
    match = their_places[theirs.starts + theirs.lookback].get_indexer(origins)
    if not (match >= 0).any():
        raise DataError(_none_left(first, horizon, scope))
    if (lost := match < 0).any():
        log.warning(
            "left out %s of OLD's origins%s, where NEW lacks its %d rows of history",
            f"{lost.sum():,}",
            first.in_entities(np.unique(first.entity_of_row[ours.starts[lost]])),
            new.lookback,
        )
    selections = (
        Selection(first, ours[np.flatnonzero(~lost)], channels, "all", scope.schedule),
        Selection(second, theirs[match[~lost]], their_channels, "all", scope.schedule),
    )
    _check_same_outcomes(*selections)
    return selections


def _check_same_outcomes(old: Selection, new: Selection) -> None:
    """Each model reads the table by the flags that it remembers."""
    size = old.windows.batch_size
    for start in range(0, len(old.windows), size):
        batch = slice(start, start + size)
        ours, theirs = (one.windows[batch].outcomes()[..., one.channels] for one in (old, new))
        if (differs := ~np.isclose(ours, theirs, equal_nan=True)).any():
            window, step, channel = np.argwhere(differs)[0]
            row = old.windows.starts[start + window] + old.windows.lookback + step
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
        inside = inside & ~at_or_before(table, table.ticks, end)
    return inside


def _places(*tables: Table) -> list[pd.MultiIndex]:
    """Each row's entity and time: on the wall clock, unless every table has a zone."""
    on_the_wall = not all(table.axis.zone for table in tables)
    places = []
    for table in tables:
        ids, times = np.zeros(1) if table.ids is None else table.ids, table.axis.times(table.ticks)
        if on_the_wall and isinstance(times, pd.DatetimeIndex):
            times = times.tz_localize(None)
        places.append(pd.MultiIndex.from_arrays([ids[table.entity_of_row], times]))
    return places


def _none_left(table: Table, horizon: int, scope: Scope) -> str:
    end = table.axis.describe(table.last_ticks.max())
    if scope.from_time is not None:
        return f"no {horizon} steps lie between {scope.from_time} and the table's end, {end}"
    return (
        f"the table ends at {end}, and has no {horizon} steps that are surely new to both "
        "models. Wait for newer rows, compare the .before-refit model of a refit, or name "
        "rows with --from"
    )
