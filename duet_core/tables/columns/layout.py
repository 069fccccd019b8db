"""Which columns hold the time, the id and the values, also where the times run across."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile

import numpy as np
import pandas as pd

from duet_core.data.names import locate, match_key
from duet_core.errors import DataError
from duet_core.logs import log
from duet_core.messages import listing
from duet_core.table_options import TIME_WORDS, USUAL_IDS
from duet_core.tables.context import ReadContext
from duet_core.tables.values import dates
from duet_core.tables.values.cells import Cells, Column
from duet_core.tables.values.numbers import holds_words

_HOUR_NAMES: tuple[str, ...] = ("hour", "hr", "he", "hour ending", "hourending", "hour of day")
_HOUR_NAMES += ("heure", "hora", "stunde")
# How each joins its year, and its digits. A period brings its own letter, as in M01 or Q01.
PARTS_OF_A_YEAR = {
    "week": ("-W", 2),
    "quarter": ("Q", 1),
    "day of year": ("-", 3),
    "period": ("", 1),
}
_SPELLINGS = dict.fromkeys(("wk", "week number", "week no", "week of year", "iso week"), "week")
_SPELLINGS |= {"qtr": "quarter", "doy": "day of year", "dayofyear": "day of year"}
# These name a part only beside a year, and only over small whole numbers: mm is also rain.
_SHORT = {"mo": "month", "mon": "month", "mm": "month", "dy": "day", "dd": "day", "hr": "hour"}
_LONG_FORMS: tuple[tuple[str, str], ...] = (("cols", "data"), ("unique id", "y"))  # TFB, Nixtla
_UNNAMED = re.compile(r"|unnamed: \d+(\.\d+)?|index|index level 0")
_NUMBERED = re.compile(r"(\D*?)[ _]?(\d+)(?: \[\w+\])?")  # d_1, Week 12, 2019 [YR2019]
_OF_TIME = {"", "d", "day", "t", "w", "wk", "week", "m", "month", "step", "period", "time", "year"}
_FEWEST = 4  # columns that show a pattern


@dataclass(frozen=True)
class TimeColumns:
    """The columns that together give each row's time."""

    main: Column
    clock: Column | None = None  # a time of day as text, kept apart from its date
    parts: dict[str, Column] = field(default_factory=dict)  # of a year or a day, by their names

    @property
    def all(self) -> list[Column]:
        return [self.main, *filter(None, [self.clock]), *self.parts.values()]


@dataclass(frozen=True)
class Layout:
    """The role of each column. Only a long table has `series` and `value`."""

    time: TimeColumns | None
    ids: list[Column]
    series: Column | None
    value: Column | None
    rest: list[Column]


def find_layout(cells: Cells, context: ReadContext) -> Layout:
    """Work out each column's role, from the flags, the model's memory and the cells."""
    options, schema = context.options, context.schema
    ids = id_columns(cells, context)
    series, value = _long_form(cells, context, ids)
    channels = schema.channels if schema and schema.named else options.columns or ()
    kept = {match_key(name) for name in (*channels, *context.known)}
    spoken_for = kept | {match_key(name) for name in options.exclude or ()}

    free = without(cells.columns, [*ids, series, value])
    candidates = [column for column in free if column.key not in spoken_for]
    main = _named(cells, options.time_column) or _find_time(candidates, context)
    time = None
    if main is not None:
        time = _time_columns(main, without(candidates, [main]), [*ids, *filter(None, [series])])
        free = without(free, time.all)
    rest = [column for column in free if column.key in kept or not is_filler(column)]
    return Layout(time, ids, series, value, rest)


def without(columns: Sequence[Column], taken: Sequence[Column | None]) -> list[Column]:
    gone = {id(column) for column in taken}
    return [column for column in columns if id(column) not in gone]


def _named(cells: Cells, name: str | None) -> Column | None:
    return None if name is None else cells.columns[locate([name], cells.names)[0]]


def _present(cells: Cells, name: str | None) -> Column | None:
    key = match_key(name) if name else None
    return next((column for column in cells.columns if column.key == key), None)


def id_columns(cells: Cells, context: ReadContext) -> list[Column]:
    """Return the id columns that were named, or else those that the model remembers."""
    given = context.options.id_column
    if isinstance(given, str):  # a column whose own name has the comma wins
        is_one_name = _present(cells, given)
        given = [given] if is_one_name else next(csv.reader([given], skipinitialspace=True))
    if given is USUAL_IDS:
        return [column for column in cells.columns if column.key in USUAL_IDS]
    if given:
        return [cells.columns[index] for index in locate(given, cells.names)]
    remembered = context.schema.id_columns if context.schema else ()
    return list(filter(None, (_present(cells, name) for name in remembered)))


def _long_form(
    cells: Cells, context: ReadContext, ids: list[Column]
) -> tuple[Column | None, Column | None]:
    options, schema = context.options, context.schema
    if options.series_column is not None:
        return _named(cells, options.series_column), _named(cells, options.value_column)
    remembered = [(schema.series_column, schema.value_column)] if schema else []
    for series_name, value_name in [*remembered, *_LONG_FORMS]:
        series, value = _present(cells, series_name), _present(cells, value_name)
        if series and value:
            return (series, value) if without([series], ids) else (None, None)
    return None, None


def _find_time(candidates: list[Column], context: ReadContext) -> Column | None:
    remembered = context.schema.time_column if context.schema else None
    for column in candidates:
        if remembered and column.key == match_key(remembered):
            return column
    likely = sorted(candidates, key=lambda column: column.key not in dates.TIME_NAMES)
    form = context.given.time_format
    for column in likely:
        if dates.holds_dates(column) or (
            form and form not in TIME_WORDS and _fits(column, context, form)
        ):
            return column
    return next((one for name in dates.TIME_NAMES for one in candidates if one.key == name), None)


def _fits(column: Column, context: ReadContext, form: str) -> bool:
    first = column.take(np.arange(min(len(column.lines), 1)), column.lines[:1])
    return not dates.to_timestamps(first, context, form).hasnans


def _time_columns(main: Column, others: list[Column], labels: list[Column]) -> TimeColumns:
    by_key = {_SPELLINGS.get(column.key, column.key): column for column in others}
    if main.key == "period" and "year" in by_key and main.text.str.fullmatch(r"[MQ]\d\d?").all():
        main, by_key["period"] = by_key["year"], main
    is_year = main.key in dates.YEAR_NAMES
    for column in others if is_year else ():
        if column.key in _SHORT and column.text.str.fullmatch(r"[0-3]?\d|[A-Za-z]{3}").all():
            by_key.setdefault(_SHORT[column.key], column)
    finer = [name for name in PARTS_OF_A_YEAR if name in by_key and is_year][:1]
    is_weekly = finer == ["week"] and not by_key["week"].text.str.fullmatch("[1-5]").all()
    if is_year and "month" in by_key and ("day" in by_key or not is_weekly):
        finer = ["month", "day"] if "day" in by_key else ["month"]
    if finer:
        clock_parts = ("hour", "minute") if finer[-1].startswith("day") else ()
        names = [*finer, *takewhile(by_key.__contains__, clock_parts)]
        return TimeColumns(main, parts={name: by_key[name] for name in names})
    clock = next(filter(dates.holds_clock, others), None)
    hour = next((by_key[name] for name in _HOUR_NAMES if name in by_key), None)
    if hour is None and "hours" in by_key and by_key["hours"].text.nunique() in (24, 25):
        hour = by_key["hours"]  # with other values, it is more likely an amount
    if clock is not None or hour is None or not _needs_hours(main, labels):
        return TimeColumns(main, clock)
    minute = {"minute": by_key["minute"]} if "minute" in by_key else {}
    return TimeColumns(main, parts={"hour": hour} | minute)


def _needs_hours(days: Column, labels: list[Column]) -> bool:
    """Whether these are bare dates, most of which a series has more than once."""
    if days.text.str.contains(r"[1-9]\d?:|:0?[1-9]").any():
        return False
    keys = pd.DataFrame({index: column.text for index, column in enumerate([days, *labels])})
    return bool(keys.duplicated().mean() >= 0.4)


def is_filler(column: Column) -> bool:
    """Whether the column is a saved index, or an empty one from a trailing delimiter."""
    if not _UNNAMED.fullmatch(column.key):
        return False
    text = column.text
    if (text == "").all():
        return True
    if not text.str.fullmatch(r"\d*").all():
        return False
    # "Index" can also be a price index, so that name must count rows as well.
    steps = np.diff(text[text != ""].astype(float))
    if column.key == "index" and not (np.abs(steps) == 1).all():
        return False
    log.info("left out the saved row index (column %r)", column.name)
    return True


def melt_if_across(cells: Cells, context: ReadContext) -> tuple[Cells, ReadContext]:
    """Turn a table whose times run across into a long one. A doubtful case is an error."""
    given, schema = context.given.times_across, context.schema
    if not given and schema and schema.named:
        has_channels = set(map(match_key, schema.channels)) <= {one.key for one in cells.columns}
        if has_channels or schema.series_column:
            return cells, context
    timed, times = _timed_columns(cells, context)
    labels = without(cells.columns, timed)
    if given and not (len(timed) > 1 and labels):
        raise DataError(
            "--times-across needs a column of names, and columns named by dates or by numbers "
            f"such as d_1; found {listing(cells.names)}"
        )
    if not given:
        if len(timed) < _FEWEST or not labels or any(map(_is_time, labels)):
            return cells, context
        if not context.remembered.times_across:
            _refuse_if_likely(timed, labels, context)
            return cells, context
    return _melted(cells, timed, times, context)


def _is_time(column: Column) -> bool:
    return column.key in dates.TIME_NAMES or dates.holds_dates(column)


def _timed_columns(cells: Cells, context: ReadContext) -> tuple[list[Column], Column]:
    """The columns whose names are times, and those times."""
    names = pd.Series(cells.names, dtype="string[pyarrow]")
    form = context.given.time_format or context.remembered.time_format
    is_time = np.array([dates.looks_like_date(name) for name in cells.names])
    times_across = context.given.times_across or context.remembered.times_across
    if times_across and form and form not in TIME_WORDS:
        is_time |= dates.to_timestamps(Column("", names, names.index), context, form).notna()
    title = "date"
    if is_time.sum() < 2:
        parts = names.str.extract(f"^{_NUMBERED.pattern}$")
        prefixes = parts[0].dropna()
        commonest = prefixes.mode()[0] if len(prefixes) else ""
        is_time = (parts[0] == commonest).fillna(False).to_numpy(bool)
        title, names = "step", parts[1]
    timed = [column for column, chosen in zip(cells.columns, is_time, strict=True) if chosen]
    return timed, Column(title, names[is_time], names.index[is_time])


def _refuse_if_likely(timed: list[Column], labels: list[Column], context: ReadContext) -> None:
    options = context.options
    if options.columns or options.time_column:
        return
    if not dates.looks_like_date(timed[0].name):
        # Numbered sensors look the same, but no column then gives each row a name of its own.
        names_rows = [one for one in labels if holds_words(one, options) and one.text.is_unique]
        prefix = _NUMBERED.sub(r"\1", timed[0].name).lower()
        excluded = {match_key(name) for name in options.exclude or ()}
        is_read = any(column.key not in excluded for column in names_rows)
        if not (is_read or (names_rows and prefix in _OF_TIME and len(timed) >= 12)):
            return
    raise DataError(
        f"the columns {timed[0].name!r} to {timed[-1].name!r} seem to be times, with a row for "
        "each series. If so, pass --times-across. If they are channels, name them with --columns"
    )


def _melted(
    cells: Cells, timed: list[Column], times: Column, context: ReadContext
) -> tuple[Cells, ReadContext]:
    options = context.options
    ids = id_columns(cells, context)
    excluded = {match_key(name) for name in options.exclude or ()}
    labels = [one for one in without(cells.columns, [*timed, *ids]) if one.key not in excluded]
    if len(labels) > 1:
        labels = [one for one in labels if not is_filler(one)]
    series = next((one for one in labels if _tell_rows_apart([*ids, one])), None)
    if ids and _tell_rows_apart(ids):
        series = None  # a panel of one channel
    elif series is None:
        raise DataError(
            f"no column among {listing(one.name for one in labels)} gives each row a name of its "
            "own. Name those that do so together with --id-column"
        )
    if unread := without(labels, [series]):
        log.info("left out %s, which only describe the rows", listing(one.name for one in unread))

    rows = np.tile(np.arange(len(cells.lines)), len(timed))
    lines = cells.lines[rows]
    columns = [one.take(rows, lines) for one in (*ids, *filter(None, [series]))]
    time = times.take(np.repeat(np.arange(len(timed)), len(cells.lines)), lines)
    cells_in_turn = pd.concat([pd.Series(one.values) for one in timed], ignore_index=True)
    present = set(map(match_key, cells.names))
    given = replace(
        context.given,
        time_column=time.name,
        series_column=series.name if series else None,
        value_column="value" if series else None,
        exclude=[name for name in options.exclude or () if match_key(name) not in present],
    )
    long = Cells([*columns, time, Column("value", cells_in_turn, lines)], lines, cells.delimiter)
    return long, replace(context, given=given)


def _tell_rows_apart(columns: list[Column]) -> bool:
    return not pd.DataFrame(dict(enumerate(one.text for one in columns))).duplicated().any()
