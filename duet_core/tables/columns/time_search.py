"""Finding the columns that give a table's time, by their names and by what they hold."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd

from duet_core.data.names import match_key
from duet_core.tables.columns.time_parts import (
    PARTS_OF_A_YEAR,
    TimeColumns,
    has_periods_without_years,
    whole_number_text,
)
from duet_core.tables.context import ReadContext
from duet_core.tables.values.cells import Column, without
from duet_core.tables.values.date_text import holds_clock, holds_dates, month_number
from duet_core.tables.values.dates import FORMATS_OF_NUMBERS, to_timestamps
from duet_core.tables.values.numeric_times import (
    fit_a_spreadsheets_days,
    fitting_compact_format,
    unix_unit,
)
from duet_core.tables.values.time_names import (
    HOUR_NAMES,
    PART_OF_ABBREVIATION,
    PART_OF_NAME,
    TIME_NAMES,
    YEAR_NAMES,
    hints_at_elapsed_time,
    hints_at_time,
    names_a_date,
    names_a_period_of_days,
)

_YEAR = re.compile(r"(1[89]|20)\d\d(\.0)?")
_QUARTER = re.compile(r"(?i)q ?[1-4]|[1-4]\D{0,4}(q|quartal|quarter|qtr)|i{1,3}|iv")

# With two rows a day, half of the dates are repeats. A few missing rows make it somewhat less.
_REPEATS_OF_HOURLY_DATES = 0.4

# Fewer numbers than this may rise in even steps by chance.
_FEWEST_EVEN_TIMES = 5

# Counted in days, months and quarters differ in length by up to this share.
_UNEVENNESS_OF_MONTHS = 0.1

# Other steps differ only by rounding.
_ROUNDING = 1e-5


def find_time_column(candidates: list[Column], context: ReadContext) -> Column | None:
    """Return the column that the model remembers, that holds dates, or that has a time's name."""
    by_key = {column.key: column for column in reversed(candidates)}
    remembered = context.schema.time_column if context.schema else None
    if remembered and match_key(remembered) in by_key:
        return by_key[match_key(remembered)]
    form = context.given.time_format
    for column in sorted(candidates, key=lambda candidate: candidate.key not in TIME_NAMES):
        if holds_dates(column) or has_periods_without_years(column):
            return column
        if form and form not in FORMATS_OF_NUMBERS and _fits_format(column, context, form):
            return column
    if "mm" not in by_key:
        # Without a month beside it, "yy" is as likely a channel.
        by_key.pop("yy", None)
    return next((by_key[name] for name in TIME_NAMES if name in by_key), None)


def _fits_format(column: Column, context: ReadContext, form: str) -> bool:
    return not to_timestamps(column.head(1), context, form).hasnans


def find_time_by_values(
    candidates: list[Column], first: Column, labels: Sequence[Column]
) -> Column | None:
    """Return a column of numbers that are plainly times, though its name is not a usual one.

    It must be the table's `first` column, or have a word of time in its name. `labels` are the
    columns that tell series apart.
    """
    for column in candidates:
        if column is not first and not hints_at_time(column.key):
            continue
        has_finer_part = _holds_years(column) and _parts_beside_year(column, candidates)
        if has_finer_part or _holds_numeric_times(column, labels):
            return column
    return None


def _holds_years(column: Column) -> bool:
    return bool(column.sample) and all(map(_YEAR.fullmatch, column.sample))


def _holds_numeric_times(column: Column, labels: Sequence[Column]) -> bool:
    """Tell whether a column holds years, dates in digits, Unix times or a count of steps."""
    try:
        first_numbers = np.array(column.sample, float)
    except ValueError:
        return False
    if not len(first_numbers):
        return False
    compact = fitting_compact_format(column)
    if compact and "%d" in compact:
        # Other numbers do not all spell a year, a month and a day by chance.
        return True
    if names_a_period_of_days(column.key) and fit_a_spreadsheets_days(first_numbers):
        return _runs_evenly(column, labels, _UNEVENNESS_OF_MONTHS)
    looks_right = compact or _holds_years(column) or unix_unit(first_numbers)
    may_be_day_numbers = names_a_date(column.key) and (first_numbers % 1 == 0).all()
    name_fits = may_be_day_numbers or hints_at_elapsed_time(column.key)
    return bool(looks_right or name_fits) and _runs_evenly(column, labels)


def _runs_evenly(column: Column, labels: Sequence[Column], tolerance: float = _ROUNDING) -> bool:
    """Tell whether each series' numbers go one way, and mostly in steps of one size."""
    numbers = pd.Series(pd.to_numeric(column.values, errors="coerce")).astype(float)
    if numbers.hasnans or numbers.nunique() < _FEWEST_EVEN_TIMES:
        return False
    keys = [label.text.to_numpy() for label in labels]
    steps = (numbers.groupby(keys).diff() if keys else numbers.diff()).dropna()
    goes_one_way = (steps > 0).all() or (steps < 0).all()
    if steps.empty or not goes_one_way:
        return False
    return bool(np.isclose(steps, steps.median(), rtol=tolerance).mean() > 0.5)


def with_its_parts(main: Column, candidates: list[Column], labels: Sequence[Column]) -> TimeColumns:
    """Add the columns that complete the time in `main`: a year's month, a date's hour, and so on.

    `labels` are the columns that tell series apart.
    """
    others = without(candidates, [main])
    if not others:
        return TimeColumns(main)
    named = _by_part_name(others)
    if main.key == "period" and "year" in named and main.text.str.fullmatch(r"[MQ]\d\d?").all():
        # The US Bureau of Labor Statistics writes a month as the period M01 of a year.
        return TimeColumns(named["year"], parts={"period": main})
    is_year = main.key in YEAR_NAMES or (
        main.key not in TIME_NAMES and main.kind != "M" and _holds_years(main)
    )
    if is_year and (parts := _parts_beside_year(main, candidates)):
        return TimeColumns(main, parts=parts)
    return replace(_with_time_of_day(main, others, labels), restating=_restating(main, named))


def _by_part_name(columns: Sequence[Column]) -> dict[str, Column]:
    return {PART_OF_NAME.get(column.key, column.key): column for column in columns}


def _parts_beside_year(year: Column, candidates: list[Column]) -> dict[str, Column]:
    """Return the columns that give the time within a year, from the coarsest to the finest."""
    others = without(candidates, [year])
    named = _abbreviated_parts(others) | _by_part_name(others)
    for column, following in pairwise(candidates):
        if column is year and (part := _part_by_values(following, year)):
            named.setdefault(part, following)

    names = [name for name in PARTS_OF_A_YEAR if name in named][:1]
    # Beside a month, weeks that only count to 5 are those of the month.
    has_weeks = names == ["week"] and not named["week"].text.str.fullmatch("[1-5]").all()
    if "month" in named and "day" in named:
        names = ["month", "day"]
    elif "month" in named and not has_weeks:
        names = ["month"]
    if names and names[-1] in ("day", "day of year") and "hour" in named:
        names.append("hour")
        if "minute" in named:
            names.append("minute")
    return {name: named[name] for name in names}


def _abbreviated_parts(columns: Sequence[Column]) -> dict[str, Column]:
    """Return the parts that are named as in "YY MM DD hh mm"."""
    parts: dict[str, Column] = {}
    previous_key = None
    for column in columns:
        part = PART_OF_ABBREVIATION.get(column.key)
        if column.key == "mm" and previous_key == "hh":
            part = "minute"
        pattern = r"[0-5]?\d" if part == "minute" else r"[0-3]?\d|[A-Za-z]{3}"
        if part and column.text.str.fullmatch(pattern).all():
            parts.setdefault(part, column)
        previous_key = column.key
    return parts


def _part_by_values(column: Column, year: Column) -> str | None:
    """Say whether the column after a year holds months or quarters, whatever its name."""
    sample = column.sample
    # A few of the cells may stand for a whole year, as "Total" does.
    if sum(month_number(cell) is not None for cell in sample) > len(sample) / 2:
        return "month"
    if sum(_QUARTER.fullmatch(cell) is not None for cell in sample) > len(sample) / 2:
        return "quarter"
    numbers = whole_number_text(column) if column.name == "" and sample else None
    if numbers is None or not numbers.str.fullmatch(r"0?[1-9]|1[0-2]").all():
        return None
    has_several_years = year.text[year.text != ""].nunique() > 1
    return "quarter" if has_several_years and numbers.astype(int).max() <= 4 else "month"


def _with_time_of_day(dates: Column, others: list[Column], labels: Sequence[Column]) -> TimeColumns:
    clock = next(filter(holds_clock, others), None)
    if clock is not None:
        return TimeColumns(dates, clock)
    by_key = {column.key: column for column in others}
    hour = next((by_key[name] for name in HOUR_NAMES if name in by_key), None)
    # "Hours" is more likely an amount, unless it has a value for each hour of the day. The day
    # on which clocks go back has 25.
    if hour is None and "hours" in by_key and by_key["hours"].text.nunique() in (24, 25):
        hour = by_key["hours"]
    if hour is None or not _needs_hours(dates, labels):
        return TimeColumns(dates)
    parts = {"hour": hour}
    if "minute" in by_key:
        parts["minute"] = by_key["minute"]
    return TimeColumns(dates, parts=parts)


def _needs_hours(dates: Column, labels: Sequence[Column]) -> bool:
    """Tell whether these are bare dates, most of which a series has more than once."""
    has_time_of_day = dates.has_match(r"[1-9]\d?:|:0?[1-9]")
    if has_time_of_day:
        return False
    keys = pd.DataFrame({place: column.text for place, column in enumerate([dates, *labels])})
    return bool(keys.duplicated().mean() >= _REPEATS_OF_HOURLY_DATES)


def _restating(dates: Column, named: dict[str, Column]) -> tuple[Column, ...]:
    """Return a year and its parts, where they stand beside the whole dates that they spell."""
    year = named.get("year")
    if year is None or not year.sample or not holds_dates(dates):
        return ()
    parts = [named[name] for name in ("month", "day", *PARTS_OF_A_YEAR) if name in named]
    # A date may spell its year in two digits.
    is_the_same_year = year.sample[0][2:4] in str(dates.values[0])
    return (year, *parts) if parts and is_the_same_year else ()
