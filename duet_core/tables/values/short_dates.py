"""Dates whose parts could be taken in more than one order. Any doubt is an error."""

import logging
import re

import numpy as np
import pandas as pd

from duet_core.errors import DataError
from duet_core.tables.context import ReadContext

log = logging.getLogger(__name__)

_DAY_AND_MONTH = r"^(\d\d?)[-/.] ?(\d\d?)[-/.] ?(\d{4}|\d\d)(?:[ ,T]+(.*))?$"
_MONTH_AND_NUMBER = r"[A-Za-z]{3}[- ]\d\d"
_NO_YEAR = r"(?:[A-Za-z]{3,9}\.?[- ]\d\d?|\d\d?\.?[- ][A-Za-z]{3,9})(?:,? \d\d?:.*)?"


def full_dates(text: pd.Series, context: ReadContext) -> pd.Series:
    """Respell dates such as 31/01/24 and Jan-24 in a way that cannot be misread."""
    text = _first_of_the_month(text)
    named = text.str.fullmatch(r"\d\d?[- ][A-Za-z]{3}[- ]\d\d")
    if named.any():
        years = _full_years(text[named].str[-2:]).astype("string[pyarrow]")
        text = text.mask(named, text[named].str[:-2] + years)
    numeric = text.str.fullmatch(_DAY_AND_MONTH)
    if not numeric.any():
        return text
    parts = text[numeric].str.extract(_DAY_AND_MONTH).fillna("")
    order: str | None = context.options.date_order
    if order is None:
        learned = context.remembered.date_order
        _check_year_is_last(text[numeric], parts)
        order = _proven_order(text[numeric], parts[0].astype(int), parts[1].astype(int), learned)
    context.found["date_order"] = order
    day, month = (parts[0], parts[1]) if order == "day" else (parts[1], parts[0])
    year = _full_years(parts[2]).astype("string[pyarrow]")
    iso = year + "-" + month.str.zfill(2) + "-" + day.str.zfill(2) + " " + parts[3]
    # Blanked, or a lenient parser would swap an impossible month with its day.
    return text.mask(numeric, iso.str.strip().where(month.astype(int) <= 12, ""))


def _first_of_the_month(text: pd.Series) -> pd.Series:
    """Jan-24 is a month of 2024 if the month turns before the number does."""
    short = text.str.fullmatch(_MONTH_AND_NUMBER)
    if short.any():
        months, numbers = text[short].str[:3], text[short].str[-2:].astype(int)
        month_stays = (months == months.shift()).fillna(False)
        if not numbers.between(1, 31).all() or 2 * month_stays.sum() < len(months):
            text = text.mask(short, "1-" + months + "-" + text.str[-2:])
    if (yearless := text.str.fullmatch(_NO_YEAR)).any():
        raise DataError(
            f"dates such as {text[yearless].iloc[0]!r} in column {text.name!r} seem to name no "
            "year. Add it, or give their format with --time-format, such as '%b %d' for a day or "
            "'%b %y' for a year"
        )
    return text


def _proven_order(text: pd.Series, first: pd.Series, second: pd.Series, learned: str | None) -> str:
    day_first, month_first = text[first > 12], text[second > 12]
    if len(day_first) and len(month_first):
        raise DataError(
            f"column {text.name!r} has both day-first ({day_first.iloc[0]!r}) and month-first "
            f"({month_first.iloc[0]!r}) dates. Write them all one way"
        )
    if len(day_first) or len(month_first):
        return "day" if len(day_first) else "month"
    if learned is None and (first != second).any():
        raise DataError(
            f"dates such as {text[first != second].iloc[0]!r} in column {text.name!r} could have "
            "the day or the month first. Say which with --date-order day or --date-order month"
        )
    return learned or "month"


def _check_year_is_last(text: pd.Series, parts: pd.DataFrame) -> None:
    """24-01-31 is in doubt if the rows follow each other better with the year first."""
    if (parts[2].str.len() != 2).any() or (parts[0].str.len() != 2).any():
        return
    days = parts[0] + "-" + parts[1] + "-" + parts[2]
    year_first, *year_last = (_orderliness(days, f) for f in ("%y-%m-%d", "%d-%m-%y", "%m-%d-%y"))
    if year_first > max(year_last):
        separator = re.sub(r"\d", "", text.iloc[0])[0]
        clock = " and their time of day" if parts[3].iloc[0] else ""
        raise DataError(
            f"dates such as {text.iloc[0]!r} in column {text.name!r} seem to start with their "
            f"year. Say so with --time-format {separator.join(['%y', '%m', '%d'])}{clock}; if the "
            "year is last, pass --date-order day or month"
        )


def _orderliness(days: pd.Series, form: str) -> tuple[float, float]:
    """How many steps are of the usual size, and then how small that is."""
    dates = pd.to_datetime(days.drop_duplicates(), format=form, errors="coerce")
    if dates.hasnans or len(dates) < 2:
        return -1.0, 0.0
    steps = np.diff(np.sort(dates.to_numpy())) / np.timedelta64(1, "D")
    usual = float(np.median(steps))
    return float(np.isclose(steps, usual, rtol=0.11).mean()), -round(float(np.log(usual)))


def _full_years(digits: pd.Series) -> pd.Series:
    years = digits.astype(int)
    if (years >= 100).all():
        return years
    latest = pd.Timestamp.now().year + 10
    log.info("two-digit years are read as %d to %d", latest - 99, latest)
    return years.where(years >= 100, latest - (latest - years) % 100)
