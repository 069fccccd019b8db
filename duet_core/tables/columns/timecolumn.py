"""Reading each row's time from a table's time columns."""

import re

import numpy as np
import pandas as pd

from duet_core.data.arrays import Booleans, Floats
from duet_core.errors import DataError
from duet_core.logs import log
from duet_core.messages import option
from duet_core.table_options import TableOptions
from duet_core.tables.columns.time_parts import TimeColumns, joined
from duet_core.tables.context import ReadContext
from duet_core.tables.values.cells import Column, first_marked
from duet_core.tables.values.date_text import holds_dates, is_typed_time
from duet_core.tables.values.dates import (
    EPIDEMIOLOGICAL_WEEKS,
    FORMATS_OF_NUMBERS,
    ISO_WEEKS,
    NUMBERED_WEEK,
    format_for,
    to_timestamps,
)
from duet_core.tables.values.numbers import holds_words, to_numbers
from duet_core.tables.values.numeric_times import (
    compact_format,
    dates_from_numbers,
    fitting_compact_format,
    spreadsheet_dates,
)
from duet_core.tables.values.time_names import names_a_period_of_days

# Times are timestamps, or plain numbers that count steps.
Times = pd.DatetimeIndex | Floats

# The US Bureau of Labor Statistics calls a year's average its 13th month.
_WHOLE_YEAR = r"\d{4}(?:[- ]?M13|[- ](?i:total|annual|year).*)?"
_QUARTER = r"\d{4}[- ]?[Qq][1-4]|[Qq][1-4][- ]\d{4}"
_MONTH = r"\d{4}(?:[- ][A-Za-z]{3,9}|[-/M]\d\d?|-M\d\d)(?:-1)?|[A-Za-z]{3,9}[- ]\d{4}"
_ANY_PERIOD = re.compile(f"{_WHOLE_YEAR}|{_QUARTER}|{_MONTH}")

# Times are later held as 64-bit integers, and differences between them must fit too.
_LARGEST_TIME = 2**62

_ONE_HOUR = pd.Timedelta(hours=1)
_ONE_WEEK = np.timedelta64(7, "D")


def read_times(columns: TimeColumns, context: ReadContext, delimiter: str | None) -> Times:
    """Return each row's time. Raises `DataError` for a cell that is no time, or is in doubt."""
    column = joined(columns)
    form = "%Y-%j" if "day of year" in columns.parts else format_for(column, context)
    times = _parse(column, form, context, delimiter)
    if not isinstance(times, pd.DatetimeIndex):
        return times
    is_read_by_looks = form is None and not is_typed_time(column)
    if is_read_by_looks and _holds_weeks(column):
        _check_weeks_are_iso(column, times, context)
    if times.hasnans:
        problem = "is not a date" if form is None else f"does not fit the format {form!r}"
        raise DataError(
            f"column {column.name!r} has {column.quote(first_marked(times.isna()))}, which "
            f"{problem}. Correct it, remove that row, give the dates' format with "
            f"{option('time_format')}, or pass {option('ignore_time', True)}"
        )
    if is_read_by_looks and not context.options.ignore_time:
        _check_not_quarters(column, times)
        if columns.parts:
            _check_not_fiscal(column, times)
    if "hour" in columns.parts:
        return _with_hours(times, columns, context, delimiter)
    return times - _ONE_HOUR if _clock_shows_ends(columns, context) else times


def coarser_periods(columns: TimeColumns) -> Booleans | None:
    """Mark the rows of whole years or quarters that are published beside finer periods."""
    column = joined(columns)
    if column.is_numeric or is_typed_time(column):
        return None
    if not any(map(_ANY_PERIOD.fullmatch, column.sample)):
        return None
    codes, spellings = pd.factorize(column.text)
    is_year = np.asarray(spellings.str.fullmatch(_WHOLE_YEAR), bool)
    is_quarter = np.asarray(spellings.str.fullmatch(_QUARTER), bool)
    is_month = np.asarray(spellings.str.fullmatch(_MONTH), bool) & ~is_year
    if is_month.any():
        is_coarser = (is_year | is_quarter)[codes]
    elif is_quarter.any():
        is_coarser = is_year[codes]
    else:
        return None
    count = np.count_nonzero(is_coarser)
    if count < 2:
        # A lone one is more likely a cell that was cut short.
        return None
    log.warning("left out %d rows of years or quarters, which lie beside finer periods", count)
    return np.asarray(is_coarser)


def _parse(column: Column, form: str | None, context: ReadContext, delimiter: str | None) -> Times:
    if form in FORMATS_OF_NUMBERS:
        numbers = _read_numbers(column, context.options, delimiter)
        return numbers if form == "steps" else spreadsheet_dates(numbers)
    if form or holds_dates(column):
        return to_timestamps(column, context, form)
    dates_expected = context.frequency is not None
    if compact := compact_format(column, dates_expected):
        return to_timestamps(column, context, compact)
    numbers = _read_numbers(column, context.options, delimiter)
    # A model reads its numbers as it did in training, whatever their name suggests.
    name_suggests_dates = context.schema is None and names_a_period_of_days(column.key)
    dates = dates_from_numbers(numbers, column, dates_expected or name_suggests_dates)
    return numbers if dates is None else dates


def _read_numbers(column: Column, options: TableOptions, delimiter: str | None) -> Floats:
    # The other options are left behind, since a time is never one of the `missing` values.
    options = TableOptions(decimal=options.decimal)
    if holds_words(column, options):
        raise DataError(
            f"the time column {column.name!r} holds neither dates nor numbers throughout (it "
            f"starts with {str(column.values[0])!r}). Give its format with "
            f"{option('time_format')}, name another column with {option('time_column')}, or pass "
            f"{option('ignore_time', True)}"
        )
    numbers = to_numbers([column], ReadContext(options), delimiter)[:, 0]
    is_usable = np.abs(numbers) < _LARGEST_TIME
    if not is_usable.all():
        raise DataError(
            f"the time column {column.name!r} has no usable value on "
            f"{column.place(first_marked(~is_usable))}. Correct it, or remove that row"
        )
    return numbers


def _holds_weeks(column: Column) -> bool:
    first = column.sample[0] if column.sample else ""
    return bool(re.fullmatch(NUMBERED_WEEK, first)) or fitting_compact_format(column) == ISO_WEEKS


def _check_weeks_are_iso(column: Column, mondays: pd.DatetimeIndex, context: ReadContext) -> None:
    """Speak up if the weeks fit the epidemiologists' calendar better than ISO's."""
    sundays = to_timestamps(column, context, EPIDEMIOLOGICAL_WEEKS)
    if sundays.hasnans:
        return
    advice = (
        "If these are epidemiological weeks, which start on Sunday, pass "
        f"{option('time_format', EPIDEMIOLOGICAL_WEEKS)}"
    )
    if mondays.hasnans:
        raise DataError(
            f"column {column.name!r} has {column.quote(first_marked(mondays.isna()))}, and that "
            f"year has only 52 ISO weeks. {advice}"
        )
    if _has_no_gap(sundays) and not _has_no_gap(mondays):
        log.warning("column %r lacks a week 53 that ISO's calendar has. %s", column.name, advice)


def _has_no_gap(weeks: pd.DatetimeIndex) -> bool:
    return bool((np.diff(np.unique(weeks.values)) == _ONE_WEEK).all())


def _check_not_quarters(column: Column, times: pd.DatetimeIndex) -> None:
    """Refuse "months" such as 2008-1 if every year has only the first four."""
    if len(column.sample[0]) > len("2008-01"):
        return
    are_two_numbers = column.text.str.fullmatch(r"\d\d?\D\d{4}|\d{4}\D?\d\d?").all()
    if are_two_numbers and set(times.month) == {1, 2, 3, 4} and times.year.nunique() > 1:
        raise DataError(
            f"column {column.name!r} only counts from 1 to 4 in each year, as in "
            f"{column.sample[0]!r}, so it seems to hold quarters. Write them like 2008Q1; if they "
            f"are months, give their format with {option('time_format')}"
        )


def _check_not_fiscal(column: Column, times: pd.DatetimeIndex) -> None:
    """Refuse months that follow in turn, while their year jumps back and forth."""
    steps_in_months = np.diff(12 * times.year + times.month)
    months_are_in_turn = len(np.unique(steps_in_months % 12)) == 1
    if months_are_in_turn and (steps_in_months < 0).any() and (steps_in_months > 12).any():
        raise DataError(
            f"the year in {column.name!r} does not turn in January, so it seems to be fiscal. "
            f"Give calendar years, or take the rows in order with {option('ignore_time', True)}"
        )


def _with_hours(
    days: pd.DatetimeIndex, columns: TimeColumns, context: ReadContext, delimiter: str | None
) -> pd.DatetimeIndex:
    """Add a column of hours, and any of minutes. Hours may be numbered by their end."""
    column = columns.parts["hour"]
    hours = _read_numbers(column, context.options, delimiter)
    has_hour_0 = hours.min() <= 0
    shows_ends = context.given.hour_ending or (context.remembered.hour_ending and not has_hour_0)
    if shows_ends:
        hours = hours - 1
    elif hours.max() == 24 and not has_hour_0:
        raise DataError(
            f"column {column.name!r} counts hours up to 24. If hour 1 runs from 00:00 to 01:00, "
            f"pass {option('hour_ending', True)}"
        )
    is_outside = (hours < 0) | (hours >= 24)
    if is_outside.any():
        raise DataError(
            f"column {column.name!r} has {column.quote(first_marked(is_outside))}, which is not "
            f"an hour from {'1 to 24' if shows_ends else '0 to 23'}"
        )
    seconds = 3600 * hours
    if "minute" in columns.parts:
        seconds += 60 * _read_numbers(columns.parts["minute"], context.options, delimiter)
    return pd.DatetimeIndex(days + seconds.round().astype("timedelta64[s]"))


def _clock_shows_ends(columns: TimeColumns, context: ReadContext) -> bool:
    """Tell whether times of day in text name each hour by its end, from 01:00 to 24:00."""
    is_given = bool(context.given.hour_ending)
    if not is_given and not context.remembered.hour_ending:
        return False
    clock = columns.clock
    if clock is None:
        runs_to_24 = _runs_to_hour_24(columns.main, is_given)
        if is_given and not runs_to_24:
            log.warning(
                "%s is for a column of hours. There is none, so times stay as they are",
                option("hour_ending", True),
            )
        return runs_to_24
    is_hour_0 = clock.text.str.match(r"0?0\D").to_numpy(bool)
    if is_given and is_hour_0.any():
        raise DataError(
            f"column {clock.name!r} has {clock.quote(first_marked(is_hour_0))}, and "
            f"{option('hour_ending', True)} is for 01:00 to 24:00. Without it, the times stay as "
            "they are written"
        )
    return not is_hour_0.any()


def _runs_to_hour_24(column: Column, is_given: bool) -> bool:
    if is_typed_time(column) or column.has_match(r"[ T]0?0:\d\d|[AaPp][Mm]"):
        return False
    # Less than a day of rows may hold no 24:00, so a remembered option applies to any whole hours.
    return column.has_match(r"[ T]24:00" if is_given else r"[ T]\d\d?:00")
