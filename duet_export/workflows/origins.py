"""The forecast origins that two models share in one table."""

import logging
from dataclasses import dataclass

import numpy as np
import pandas as pd

from duet_core.data.arrays import Booleans
from duet_core.data.names import locate
from duet_core.data.schema import Schema
from duet_core.data.windows import Windows
from duet_core.errors import DataError
from duet_core.tables.options import TableOptions
from duet_core.tables.reader import read_table
from duet_core.tables.seen import at_or_before, rows_from
from duet_core.tables.sources import Source, rereadable
from duet_core.tables.table import Table
from duet_core.tables.windowing import windows_over
from duet_export.formats.metadata import Metadata
from duet_export.runtime.frames import Names, reported_channels
from duet_export.workflows.selection import Selection

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Question:
    data: Source
    table: TableOptions | None
    from_time: object
    target: Names


def shared_origins(old: Metadata, new: Metadata, question: Question) -> tuple[Selection, Selection]:
    """Windows that start at the same times in the same entities, with OLD's channels."""
    source = rereadable(question.data)
    first, second = (read_table(source(), question.table, one.table) for one in (old, new))
    if (first.axis.frequency, first.ids is None) != (second.axis.frequency, second.ids is None):
        raise DataError("the two models read this table at different steps, or only one as a panel")
    channels = reported_channels(first, old.table, question.target)
    names = [first.channels[index] for index in channels]
    their_channels = locate(names, second.channels, "channel of the new model")

    horizon = min(old.model.horizon, new.model.horizon)
    if old.model.horizon != new.model.horizon:
        log.warning("the horizons differ, so the first %d steps are compared", horizon)
    if question.from_time is None:
        inside = _unseen(first, old.table, new.table)
    else:
        inside = rows_from(first, question.from_time)
    ours = windows_over(first, old.model.lookback, horizon, inside, "all")
    also_inside = _places(second).isin(_places(first)[inside])
    theirs = windows_over(second, new.model.lookback, horizon, np.asarray(also_inside), "all")
    match = _origins(second, theirs).get_indexer(_origins(first, ours))
    if not (match >= 0).any():
        raise DataError(_none_left(first, horizon, question))
    return (
        Selection(first, ours[np.flatnonzero(match >= 0)], channels, "all"),
        Selection(second, theirs[match[match >= 0]], their_channels, "all"),
    )


def _unseen(table: Table, old: Schema, new: Schema) -> Booleans:
    ends = [one.validation_end if table.axis.frequency else None for one in (old, new)]
    inside = np.ones(len(table.cells), bool)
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


def _places(table: Table) -> pd.MultiIndex:
    ids = np.zeros(1) if table.ids is None else table.ids
    return pd.MultiIndex.from_arrays([ids[table.entity_of_row], table.axis.times(table.ticks)])


def _origins(table: Table, windows: Windows) -> pd.MultiIndex:
    return _places(table)[windows.starts + windows.lookback]


def _none_left(table: Table, horizon: int, question: Question) -> str:
    end = table.axis.describe(table.last_ticks.max())
    if question.from_time is not None:
        return f"no {horizon} steps lie between {question.from_time} and the table's end, {end}"
    return (
        f"the table ends at {end}, and has no {horizon} steps that are surely new to both "
        "models. Wait for newer rows, compare the .before-refit model of a refit, or name "
        "rows with --from"
    )
