"""Dates that are kept in several columns, such as a year and a month, and how to join them."""

import re
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from duet_core.errors import DataError
from duet_core.logs import log
from duet_core.tables.values.cells import Column, first_marked
from duet_core.tables.values.date_order import full_years
from duet_core.tables.values.date_text import month_number, start_of_clock

# Besides a month, these parts divide a year. A period brings its letter, as in M01 or Q01.
PARTS_OF_A_YEAR = ("week", "quarter", "day of year", "period")

_TWO_YEARS = re.compile(r"\d{4}[-/](?:\d\d){1,2}")
ROMAN_QUARTERS = {"I": "1", "II": "2", "III": "3", "IV": "4"}

# This matches a quarter or a word, with a year before it, after it or not at all.
_PERIOD_WITH_ANY_YEAR = re.compile(
    r"(?P<before>\d{4})?[- ]?(?P<period>[Qq][1-4]|[^\W\d]+\.?)[- ]?(?P<after>\d{4})?"
)


@dataclass(frozen=True)
class TimeColumns:
    """The columns that together give each row's time."""

    main: Column  # This holds the whole time, the date, or the year.
    clock: Column | None = None  # This holds a time of day as text.
    parts: dict[str, Column] = field(default_factory=dict)  # Keys are "month", "hour" and so on.
    restating: tuple[Column, ...] = ()  # These only repeat the year and month of `main`.

    @property
    def all(self) -> list[Column]:
        """Every column that is about the time."""
        clock = [] if self.clock is None else [self.clock]
        return [self.main, *clock, *self.parts.values(), *self.restating]

    @property
    def part_of_year(self) -> str | None:
        """The name of the part that divides the year, if `main` holds only the year."""
        return next((name for name in self.parts if name in ("month", *PARTS_OF_A_YEAR)), None)


def joined(columns: TimeColumns) -> Column:
    """Return one column that spells each row's date, and its time of day if that is text."""
    main = _fiscal_years_as_their_start(columns.main)
    if columns.part_of_year is not None:
        return main.with_values(_year_with_its_part(main, columns))
    if columns.clock is not None:
        dates = main.text.str.replace(r"[ T]00:00:00$", "", regex=True)
        return main.with_values(dates + " " + start_of_clock(columns.clock))
    return main


def whole_number_text(column: Column) -> pd.Series:
    """Return the cells as text, without the ".0" that a frame gives integers beside a gap."""
    return column.text.str.removesuffix(".0")


def _fiscal_years_as_their_start(years: Column) -> Column:
    """Respell 2000/01 and 2000-2001 as 2000, if every cell spans two years in that way."""
    if years.is_numeric or years.kind == "M":
        return years
    if not all(map(_TWO_YEARS.fullmatch, years.sample)):
        return years
    if not years.text.str.fullmatch(_TWO_YEARS.pattern).all():
        return years
    starts = years.text.str[:4].astype(int)
    ends = years.text.str[-2:].astype(int)
    spans_two_years = ((starts + 1) % 100 == ends).all()
    # A lone 2011/12 is more likely December, unless the column's name says otherwise.
    may_be_a_month = starts.nunique() == 1 and 1 <= ends.iloc[0] <= 12
    if not spans_two_years or (may_be_a_month and not years.key.endswith("year")):
        return years
    return years.with_values(starts.astype(str))


def _year_with_its_part(main: Column, columns: TimeColumns) -> pd.Series:
    years = whole_number_text(main)
    if years.str.fullmatch(r"\d\d").all():
        years = full_years(years)
    name = columns.part_of_year
    assert name is not None
    part = whole_number_text(columns.parts[name])
    if name == "month":
        days = whole_number_text(columns.parts["day"]) if "day" in columns.parts else "1"
        dates = years + "-" + _months_as_numbers(part) + "-" + days
    elif name == "week":
        dates = years + "-W" + _number_in(part).str.zfill(2)
    elif name == "quarter":
        dates = years + "Q" + _number_in(part.replace(ROMAN_QUARTERS))
    elif name == "day of year":
        dates = years + "-" + _number_in(part).str.zfill(3)
    else:
        dates = years + part.str[:1] + _number_in(part)
    # Offices give a whole year's figure on a row with no part. A lone such row is a mistake.
    is_whole_year = part == ""
    return dates.mask(is_whole_year, years) if is_whole_year.sum() > 1 else dates


def _months_as_numbers(months: pd.Series) -> pd.Series:
    """Respell each month's name as its number. Any other cell stays as it is."""
    numbers = {name: str(month_number(name) or name) for name in months.unique()}
    return months.map(numbers).astype(months.dtype)


def _number_in(cells: pd.Series) -> pd.Series:
    """Return the number in cells such as "Q1", "Week 05" and "1. Quartal", as text."""
    return cells.str.replace(r"^\D*0*(\d+)\D*$", r"\1", regex=True)


def has_periods_without_years(column: Column) -> bool:
    """Tell whether a column runs as "2019 Q1", "Q2", "Q3", with a year on only some periods."""
    if column.is_numeric or not column.sample:
        return False
    years = []
    for cell in column.sample:
        year, period = _split_period(cell)
        if np.isnan(_place_in_year(period)):
            return False
        years.append(year)
    return any(years) and not all(years)


def with_every_year(columns: TimeColumns) -> Column | None:
    """Complete a time column that names each year only once, as on its first quarter.

    Return None if no year is left out. Raises `DataError` if the rows do not show which year
    each of the others belongs to.
    """
    main = columns.main
    if columns.part_of_year is not None:
        years = whole_number_text(main)
        if not (years == "").any():
            return None
        periods = whole_number_text(columns.parts[columns.part_of_year])
        return main.with_values(_spread_years(years, periods, main))
    if main.kind == "M" or not has_periods_without_years(main):
        return None
    splits = {cell: _split_period(cell) for cell in main.text.unique()}
    years = main.text.map({cell: year for cell, (year, _) in splits.items()})
    periods = main.text.map({cell: period for cell, (_, period) in splits.items()})
    return main.with_values(_spread_years(years, periods, main) + "-" + _months_as_numbers(periods))


def _split_period(cell: str) -> tuple[str, str]:
    """Return a cell's year, which is empty if it has none, and the rest of it."""
    match = _PERIOD_WITH_ANY_YEAR.fullmatch(cell)
    if match is None:
        return "", ""
    return match["before"] or match["after"] or "", match["period"]


def _place_in_year(period: str) -> float:
    """Return the number of a month, a quarter or a week, or NaN if the text has none."""
    if number := re.search(r"\d+", ROMAN_QUARTERS.get(period, period)):
        return int(number[0])
    return month_number(period) or np.nan


def _spread_years(years: pd.Series, periods: pd.Series, main: Column) -> pd.Series:
    """Give each row the year above it, or else the year below it, whichever keeps the order.

    A table that runs from the newest row to the oldest may have the year on each year's last row.
    """
    is_blank = (years == "").to_numpy(bool)
    places = periods.map({text: _place_in_year(text) for text in periods.unique()})
    steps = np.diff(places.to_numpy(float))
    given = years.mask(is_blank)
    from_above = (given.ffill(), steps[is_blank[1:]])
    from_below = (given.bfill(), steps[is_blank[:-1]])
    for spread, steps_within_years in (from_above, from_below):
        turns_back = (steps_within_years > 0).any() and (steps_within_years < 0).any()
        if not spread.hasnans and not turns_back:
            log.info("%r names each year once, so the rows beside it share it", main.name)
            return spread
    raise DataError(
        f"column {main.name!r} has no year on {main.place(first_marked(is_blank))}, and the rows "
        "around it do not show which it is. Write the year on every row"
    )
