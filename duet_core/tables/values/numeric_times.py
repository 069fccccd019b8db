"""Numbers that stand for dates: bare digits, Unix times and a spreadsheet's day numbers."""

from typing import Any

import numpy as np
import pandas as pd

from duet_core.data.arrays import Floats
from duet_core.errors import DataError
from duet_core.logs import log
from duet_core.messages import option
from duet_core.tables.values.cells import Column
from duet_core.tables.values.dates import EPIDEMIOLOGICAL_WEEKS, ISO_WEEKS
from duet_core.tables.values.time_names import names_a_date
from duet_core.tables.values.weeks import week_numbers
from duet_core.tables.values.zones import micros

_YEAR = r"(?:19|20)\d\d"
_MONTH = _YEAR + r"(?:0[1-9]|1[0-2])"
_DAY = _MONTH + r"(?:0[1-9]|[12]\d|3[01])"

# A column has the first of these formats whose pattern fits all its cells.
_COMPACT_PATTERNS = {
    "%Y%m": _MONTH,
    ISO_WEEKS: _YEAR + r"(?:0[1-9]|[1-4]\d|5[0-3])",
    "%Y%m%d": _DAY,
    "%Y%m%d%H": _DAY + r"(?:[01]\d|2[0-3])",
    "%Y%m%d%H%M": _DAY + r"\d{4}",
    "%Y%m%d%H%M%S": _DAY + r"\d{6}",
}

_UNITS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}

# These are the years 1985 and 2096. The range is narrow enough that only one unit can fit it.
_EARLIEST_UNIX_SECONDS = 5e8
_LATEST_UNIX_SECONDS = 4e9

# Numbers from the year 1954 to 2119 may be a spreadsheet's days.
_EARLIEST_SPREADSHEET_DAY = 20_000
_LATEST_SPREADSHEET_DAY = 80_000

# This is the year 2173, which still leaves room for a forecast in pandas' nanoseconds.
_LARGEST_SPREADSHEET_DAY = 100_000

# Plain numbers have at most so many decimals. An hour is 0.041666... of a spreadsheet's day.
_DECIMALS_OF_PLAIN_NUMBERS = 4

_SECONDS_PER_HOUR = 3600
_SECONDS_PER_DAY = 86_400


def fitting_compact_format(column: Column) -> str | None:
    """Return the format of bare digits, such as 20240131, that fits all of a column's cells."""
    first = column.sample[0] if column.sample else ""
    if not first.isdigit() or len(first) < len("202401"):
        return None
    cells = pd.Series(column.text.unique())
    cells = cells[cells != ""]
    for form, pattern in _COMPACT_PATTERNS.items():
        if form == "%Y%m" and "week" in column.key:
            # A year's first twelve weeks look like its months.
            continue
        if cells.str.fullmatch(pattern).all():
            return form
    return None


def compact_format(column: Column, dates_expected: bool) -> str | None:
    """Return the format of dates that are written as bare digits, or None if these are not.

    Raises `DataError` if they may as well be a counter, and no dates are expected.
    """
    form = fitting_compact_format(column)
    if form is None or dates_expected or names_a_date(column.key) or "week" in column.key:
        return form
    # Dates jump where a year or a month ends, and a counter never does.
    numbers = np.unique(column.text[column.text != ""].astype(np.int64))
    never_jumps = (np.diff(numbers) == 1).all()
    if never_jumps and (form == ISO_WEEKS or "step" in column.key):
        raise _steps_or(form, "count steps or be dates", column)
    return form


def unix_unit(numbers: Floats) -> str | None:
    """Return the unit in which all these numbers are plausible Unix times, if there is one."""
    lowest = numbers.min()
    highest = numbers.max()
    for unit, per_second in _UNITS_PER_SECOND.items():
        if (
            lowest / per_second > _EARLIEST_UNIX_SECONDS
            and highest / per_second < _LATEST_UNIX_SECONDS
        ):
            return unit
    return None


def fit_a_spreadsheets_days(numbers: Floats) -> bool:
    """Tell whether all these numbers are plausible as a spreadsheet's days."""
    return bool(
        numbers.min() > _EARLIEST_SPREADSHEET_DAY and numbers.max() < _LATEST_SPREADSHEET_DAY
    )


def dates_from_numbers(
    numbers: Floats, column: Column, dates_expected: bool
) -> pd.DatetimeIndex | None:
    """Read Unix times, or dates that lost their format in a spreadsheet. Others give None."""
    if unit := unix_unit(numbers):
        log.info("read the times as Unix time in %s; %s", unit, _advice_if_steps())
        microseconds = (numbers / _UNITS_PER_SECOND[unit] * 1e6).round().astype(np.int64)
        return pd.to_datetime(microseconds, unit="us", utc=True)
    if not fit_a_spreadsheets_days(numbers):
        return None
    if not dates_expected and not names_a_date(column.key):
        if np.allclose(numbers, numbers.round(_DECIMALS_OF_PLAIN_NUMBERS), rtol=0, atol=1e-9):
            return None
        if not _steps_like_a_clock(numbers):
            raise _steps_or("spreadsheet", "be plain numbers or a spreadsheet's days", column)
    log.info("read the times as a spreadsheet's day numbers; %s", _advice_if_steps())
    return spreadsheet_dates(numbers)


def spreadsheet_dates(days: Floats) -> pd.DatetimeIndex:
    """Convert a spreadsheet's day numbers to times, to the second."""
    largest = np.abs(days).max()
    if largest > _LARGEST_SPREADSHEET_DAY:
        raise DataError(f"{largest:g} is too large for a spreadsheet's day number")
    return pd.to_datetime((days * _SECONDS_PER_DAY).round(), unit="s", origin="1899-12-30")


def as_integers(
    times: pd.DatetimeIndex, column: Column, time_format: str | None
) -> "pd.Index[Any] | None":
    """Spell times as the whole numbers of `column` do. Return None if that would lose a part.

    `time_format` is the format that the column was read with, if it was not read by its looks.
    """
    form = fitting_compact_format(column)
    if form and time_format == EPIDEMIOLOGICAL_WEEKS:
        return pd.Index(week_numbers(times, "epidemiological"))
    if form:
        form = time_format or form
        keeps_the_hour = "%H" in form or (times == times.normalize()).all()
        return times.strftime(form).astype(np.int64) if keeps_the_hour else None
    unit = unix_unit(np.asarray(column.values, np.float64))
    if unit is None:
        return None
    nanoseconds_per_unit = 10**9 // _UNITS_PER_SECOND[unit]
    whole_units, remainders = np.divmod(micros(times) * 1000, nanoseconds_per_unit)
    return None if remainders.any() else pd.Index(whole_units.astype(np.int64))


def _steps_like_a_clock(days: Floats) -> bool:
    """Tell whether the usual step divides an hour, or is a whole number of hours."""
    steps = np.diff(np.unique((days * _SECONDS_PER_DAY).round()))
    if not len(steps):
        return True
    seconds = float(np.median(steps))
    return _SECONDS_PER_HOUR % seconds == 0 or seconds % _SECONDS_PER_HOUR == 0


def _advice_if_steps() -> str:
    return f"if they only count, pass {option('time_format', 'steps')}"


def _steps_or(form: str, readings: str, column: Column) -> DataError:
    return DataError(
        f"the times in column {column.name!r}, from {column.sample[0]}, could {readings}. Say "
        f"which with {option('time_format', 'steps')} or {option('time_format', form)}"
    )
