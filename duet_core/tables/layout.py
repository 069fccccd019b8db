"""Which column is the time, which the id, and which hold the channels."""

import logging
import re
from dataclasses import dataclass
from itertools import takewhile

import numpy as np
import pandas as pd

from duet_core.data.names import locate, loose
from duet_core.data.schema import Schema
from duet_core.errors import DataError
from duet_core.tables.dates import holds_clock, holds_dates
from duet_core.tables.numbers import as_text
from duet_core.tables.options import TableOptions

log = logging.getLogger(__name__)

_TIME_NAMES = (
    "date",
    "datetime",
    "timestamp",
    "time",
    "ds",
    "ts",
    "epoch",
    "period",
    "step",
    "year",
)
_CALENDAR = ("month", "day", "hour", "minute")
_LONG_FORMS: tuple[tuple[str, str], ...] = (("cols", "data"), ("unique id", "y"))  # TFB, Nixtla
_UNNAMED = re.compile(r"|unnamed: \d+(\.\d+)?|index|index level 0")


@dataclass(frozen=True)
class Layout:
    """Positions of columns. A long table has `series`, and one column in `values`."""

    time: int | None
    clock: int | None  # a time of day, kept apart from its date
    calendar: dict[str, int]  # month, day and so on, kept apart from their year
    entity: int | None
    series: int | None
    values: list[int]


def find_layout(frame: pd.DataFrame, options: TableOptions, schema: Schema | None) -> Layout:
    names = [str(name) for name in frame.columns]
    keys = [loose(name) for name in names]

    def given(name: str | None) -> int | None:
        return None if name is None else locate([name], names)[0]

    def remembered(name: str | None) -> int | None:
        return keys.index(loose(name)) if name and loose(name) in keys else None

    entity = given(options.id_column)
    if entity is None and schema:
        entity = remembered(schema.id_column)

    series, value = given(options.series_column), given(options.value_column)
    forms = list(_LONG_FORMS)
    if schema and schema.series_column:
        forms.insert(0, (loose(schema.series_column), loose(schema.value_column)))
    for series_name, value_name in forms:
        if series is None and series_name in keys and value_name in keys:
            if keys.index(series_name) != entity:
                series, value = keys.index(series_name), keys.index(value_name)
            break

    known = schema.channels if schema and schema.named else options.columns or ()
    channels = {loose(name) for name in known}
    excluded = {loose(name) for name in options.exclude or ()}
    free = [index for index in range(len(names)) if index not in (entity, series, value)]
    time = given(options.time_column)
    if time is None:
        candidates = [index for index in free if keys[index] not in channels | excluded]
        time = _find_time(
            frame, keys, candidates, remembered(schema.time_column if schema else None)
        )
    free = [index for index in free if index != time]
    calendar = {}
    if time is not None and keys[time] == "year":
        usable = {keys[index]: index for index in free if keys[index] not in channels | excluded}
        calendar = {part: usable[part] for part in takewhile(usable.__contains__, _CALENDAR)}
        free = [index for index in free if index not in calendar.values()]
    clock = None
    if time is not None:
        clocks = (i for i in free if keys[i] not in excluded and holds_clock(frame.iloc[:, i]))
        clock = next(clocks, None)
    free = [i for i in free if i != clock and not _is_filler(frame.iloc[:, i], keys[i], channels)]

    if value is None:
        return Layout(time, clock, calendar, entity, None, free)
    if schema is None and (unread := [names[i] for i in free if keys[i] not in excluded]):
        raise DataError(
            f"this long table has a further column, {unread[0]!r}. Leave it out with --exclude, "
            f"or read the table as a panel with --id-column {names[series or 0]!r}"
        )
    return Layout(time, clock, calendar, entity, series, [value])


def _find_time(
    frame: pd.DataFrame, keys: list[str], candidates: list[int], remembered: int | None
) -> int | None:
    if remembered in candidates:
        return remembered
    likely = sorted(candidates, key=lambda index: keys[index] not in _TIME_NAMES)
    dated = next((index for index in likely if holds_dates(frame.iloc[:, index])), None)
    if dated is not None:
        return dated
    return next((i for name in _TIME_NAMES for i in candidates if keys[i] == name), None)


def _is_filler(column: pd.Series, key: str, channels: set[str]) -> bool:
    """Whether the column is a saved index, or an empty one from a trailing delimiter."""
    if not _UNNAMED.fullmatch(key) or key in channels:
        return False
    text = as_text(column)
    if (text == "").all():
        return True
    if not text.str.fullmatch(r"\d*").all():
        return False
    # "Index" can also be a price index, so that name must count rows as well.
    if key == "index" and not (np.abs(np.diff(text[text != ""].astype(np.int64))) == 1).all():
        return False
    log.info("left out the saved row index (column %r)", column.name)
    return True
