"""A time column of bare numbers: steps, 20240131, Unix times, or a spreadsheet's days."""

import logging
from typing import Any

import numpy as np
import pandas as pd

from duet_core.data.arrays import Floats
from duet_core.errors import DataError
from duet_core.tables.values.cells import Column
from duet_core.tables.values.zones import micros

log = logging.getLogger(__name__)

_YEAR = r"(?:19|20)\d\d"
_MONTH = _YEAR + r"(?:0[1-9]|1[0-2])"
_DAY = _MONTH + r"(?:0[1-9]|[12]\d|3[01])"
_COMPACT = {
    "%Y%m": _MONTH,
    "%G%V": _YEAR + r"(?:0[1-9]|[1-4]\d|5[0-3])",
    "%Y%m%d": _DAY,
    "%Y%m%d%H": _DAY + r"(?:[01]\d|2[0-3])",
    "%Y%m%d%H%M": _DAY + r"\d{4}",
    "%Y%m%d%H%M%S": _DAY + r"\d{6}",
}
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_IF_STEPS = "if they only count, pass --time-format steps"


def compact_format(column: Column, dates_expected: bool) -> str | None:
    """The format of dates written as bare digits, such as 20240131."""
    if not (column.sample and column.sample[0].isdigit() and len(column.sample[0]) >= 6):
        return None
    cells = column.text[column.text != ""]
    form = next((f for f, rule in _COMPACT.items() if cells.str.fullmatch(rule).all()), None)
    if form is None or dates_expected or "date" in column.key or "week" in column.key:
        return form
    # Dates jump where a year or month ends, and a counter never does.
    never_jumps = (np.diff(np.unique(cells.astype(np.int64))) == 1).all()
    if never_jumps and (form == "%G%V" or "step" in column.key):
        raise DataError(
            f"the times in column {column.name!r}, from {column.sample[0]}, could count steps or "
            f"be dates. Say which with --time-format steps or --time-format {form}"
        )
    return form


def _unix_unit(numbers: Floats) -> str | None:
    low, high = numbers.min(), numbers.max()
    fitting = (unit for unit, per in _PER_SECOND.items() if 5e8 < low / per <= high / per < 4e9)
    return next(fitting, None)


def as_integers(times: pd.DatetimeIndex, column: Column) -> "pd.Index[Any] | None":
    """`times` as the whole numbers of `column` spell them, if that loses nothing."""
    if form := compact_format(column, dates_expected=True):
        has_the_hour = "%H" in form or (times == times.normalize()).all()
        return times.strftime(form).astype(np.int64) if has_the_hour else None
    if (unit := _unix_unit(np.asarray(column.values, np.float64))) is None:
        return None
    whole, rest = np.divmod(micros(times) * 1000, 10**9 // _PER_SECOND[unit])
    return None if rest.any() else pd.Index(whole.astype(np.int64))


def dates_from_numbers(
    numbers: Floats, column: Column, dates_expected: bool
) -> pd.DatetimeIndex | None:
    """Unix times, or dates that lost their spreadsheet format, if that is what these are."""
    if unit := _unix_unit(numbers):
        ticks = (numbers / _PER_SECOND[unit] * 1e6).round()
        log.info("read the times as Unix time in %s; %s", unit, _IF_STEPS)
        return pd.to_datetime(ticks.astype(np.int64), unit="us", utc=True)
    if not 20_000 < numbers.min() <= numbers.max() < 80_000:
        return None
    if not (dates_expected or "date" in column.key):
        if np.allclose(numbers, numbers.round(4), rtol=0, atol=1e-9):  # an hour is 0.041667
            return None
        steps = np.diff(np.unique((numbers * 86_400).round()))
        seconds = float(np.median(steps)) if len(steps) else 3600
        if 3600 % seconds and seconds % 3600:  # no clock steps like that
            raise DataError(
                f"the times in column {column.name!r}, from {column.sample[0]}, could be plain "
                "numbers or a spreadsheet's days. Say which with --time-format steps or "
                "--time-format spreadsheet"
            )
    log.info("read the times as a spreadsheet's day numbers; %s", _IF_STEPS)
    return spreadsheet_dates(numbers)


def spreadsheet_dates(numbers: Floats) -> pd.DatetimeIndex:
    if np.abs(numbers).max() > 100_000:
        raise DataError(f"{np.abs(numbers).max():g} is too large for a spreadsheet's day number")
    return pd.to_datetime((numbers * 86_400).round(), unit="s", origin="1899-12-30")
