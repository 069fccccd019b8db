"""Dates whose numbers could be read in several orders, such as 01/02/24 and Jan-24."""

import re

import numpy as np
import pandas as pd

from duet_core.errors import DataError
from duet_core.logs import log
from duet_core.messages import option
from duet_core.tables.context import ReadContext

# The groups are the day and the month in either order, the year, and any time of day.
_YEAR_LAST = r"^(\d\d?)[-/.] ?(\d\d?)[-/.] ?(\d{4}|\d\d)\.?(?:[-_: ,T]+(.*))?$"
# The groups are the day with its month's name, a year of two digits, and any time of day.
_DAY_MONTH_NAME_YEAR = r"^(\d\d?[- ][A-Za-z]{3}[- ])(\d\d)((?: \d\d?:.*)?)$"
_MONTH_NAME_AND_NUMBER = r"[A-Za-z]{3}[- ]\d\d"
_WITHOUT_YEAR = r"(?:[A-Za-z]{3,9}\.?[- ]\d\d?|\d\d?\.?[- ][A-Za-z]{3,9})(?:,? \d\d?:.*)?"

# Plans reach some years ahead, so a two-digit year may lie this far in the future.
_YEARS_AHEAD = 10

# Steps that differ by this share count as equal, since a month has 28 to 31 days.
_STEP_TOLERANCE = 0.11


def in_unmistakable_order(text: pd.Series, context: ReadContext) -> pd.Series:
    """Respell dates such as 31/01/24 and Jan-24 so that no parser can misread them.

    Raises `DataError` if the cells, the options and the model leave the order in doubt.
    """
    text = _months_as_first_days(text)
    _check_has_year(text)
    has_short_year = text.str.fullmatch(_DAY_MONTH_NAME_YEAR)
    if has_short_year.any():
        parts = text[has_short_year].str.extract(_DAY_MONTH_NAME_YEAR).fillna("")
        text = text.mask(has_short_year, parts[0] + full_years(parts[1]) + parts[2])
    is_year_last = text.str.fullmatch(_YEAR_LAST)
    if is_year_last.any():
        text = text.mask(is_year_last, _year_first(text[is_year_last], context))
    return text


def full_years(digits: pd.Series) -> pd.Series:
    """Give each two-digit year its century, as text."""
    years = digits.astype(int)
    is_short = years < 100
    if is_short.any():
        latest = pd.Timestamp.now().year + _YEARS_AHEAD
        log.info("two-digit years are read as %d to %d", latest - 99, latest)
        years = years.mask(is_short, latest - (latest - years) % 100)
    return years.astype("string[pyarrow]")


def _months_as_first_days(text: pd.Series) -> pd.Series:
    """Respell Jan-24 as 1-Jan-24, unless the number seems to be a day of the month."""
    is_short = text.str.fullmatch(_MONTH_NAME_AND_NUMBER)
    if not is_short.any():
        return text
    months = text[is_short].str[:3]
    numbers = text[is_short].str[-2:]
    # From one row to the next, days mostly keep their month, and months never do.
    keeps_month = (months == months.shift()).fillna(False)
    if numbers.astype(int).between(1, 31).all() and keeps_month.mean() >= 0.5:
        return text
    return text.mask(is_short, "1-" + months + "-" + numbers)


def _check_has_year(text: pd.Series) -> None:
    without_year = text[text.str.fullmatch(_WITHOUT_YEAR)]
    if len(without_year):
        raise DataError(
            f"dates such as {without_year.iloc[0]!r} in column {text.name!r} seem to name no "
            f"year. Add it, or give their format with {option('time_format')}, such as '%b %d' "
            "for a day or '%b %y' for a year"
        )


def _year_first(text: pd.Series, context: ReadContext) -> pd.Series:
    """Respell dates that end in their year as ISO 8601."""
    parts = text.str.extract(_YEAR_LAST).fillna("")
    parts = parts.set_axis(["first", "second", "year", "clock"], axis=1)
    order: str | None = context.options.date_order
    if order is None:
        _check_year_is_last(text, parts)
        order = _proven_order(text, parts, context.remembered.date_order)
    context.found.date_order = order
    day = parts["first" if order == "day" else "second"].str.zfill(2)
    month = parts["second" if order == "day" else "first"].str.zfill(2)
    iso = full_years(parts["year"]) + "-" + month + "-" + day + " " + parts["clock"]
    # An impossible month is blanked, since a lenient parser would swap it with its day.
    return iso.str.strip().where(month.astype(int) <= 12, "")


def _proven_order(text: pd.Series, parts: pd.DataFrame, learned: str | None) -> str:
    """Return what comes first, "day" or "month". A number above 12 proves it."""
    first = parts["first"].astype(int)
    second = parts["second"].astype(int)
    day_first = text[first > 12]
    month_first = text[second > 12]
    if len(day_first) and len(month_first):
        raise DataError(
            f"column {text.name!r} has both day-first ({day_first.iloc[0]!r}) and month-first "
            f"({month_first.iloc[0]!r}) dates. Write them all one way"
        )
    if len(day_first):
        return "day"
    if len(month_first):
        return "month"
    doubtful = text[first != second]
    if learned is None and len(doubtful):
        raise DataError(
            f"dates such as {doubtful.iloc[0]!r} in column {text.name!r} could have the day or "
            f"the month first. Say which with {option('date_order', 'day')} or "
            f"{option('date_order', 'month')}"
        )
    return learned or "month"


def _check_year_is_last(text: pd.Series, parts: pd.DataFrame) -> None:
    """Refuse dates such as 24-01-31 if the rows follow each other better with the year first."""
    if (parts["year"].str.len() != 2).any() or (parts["first"].str.len() != 2).any():
        return
    days = parts["first"] + "-" + parts["second"] + "-" + parts["year"]
    with_year_last = max(_regularity(days, "%d-%m-%y"), _regularity(days, "%m-%d-%y"))
    if _regularity(days, "%y-%m-%d") <= with_year_last:
        return
    separator = re.sub(r"\d", "", text.iloc[0])[0]
    form = separator.join(["%y", "%m", "%d"])
    clock = " and their time of day" if parts["clock"].iloc[0] else ""
    raise DataError(
        f"dates such as {text.iloc[0]!r} in column {text.name!r} seem to start with their year. "
        f"Say so with {option('time_format', form)}{clock}; if the year is last, pass "
        f"{option('date_order', 'day')} or {option('date_order', 'month')}"
    )


def _regularity(days: pd.Series, form: str) -> tuple[float, float]:
    """Score a reading of the dates, so that the likelier of two compares as the greater.

    The share of steps that have the usual size comes first. A much smaller step breaks a tie.
    """
    dates = pd.to_datetime(days.drop_duplicates(), format=form, errors="coerce")
    if dates.hasnans or len(dates) < 2:
        return -1.0, 0.0
    steps = np.diff(np.sort(dates.to_numpy())) / np.timedelta64(1, "D")
    usual_step = float(np.median(steps))
    regular_share = float(np.isclose(steps, usual_step, rtol=_STEP_TOLERANCE).mean())
    return regular_share, -round(float(np.log(usual_step)))
