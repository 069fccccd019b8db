"""From a table's time columns to each row's time: dates in parts, bare numbers and hours."""

from typing import Any

import numpy as np
import pandas as pd

from duet_core.data.arrays import Booleans, Floats
from duet_core.errors import DataError
from duet_core.logs import log
from duet_core.table_options import TIME_WORDS, TableOptions
from duet_core.tables.columns.layout import PARTS_OF_A_YEAR, TimeColumns
from duet_core.tables.context import ReadContext
from duet_core.tables.values.cells import Column
from duet_core.tables.values.dates import holds_dates, is_typed_time, start_of_clock, to_timestamps
from duet_core.tables.values.numbers import holds_words, to_numbers
from duet_core.tables.values.zones import micros

Times = pd.DatetimeIndex | Floats
_PERIODS = (  # years, quarters and months
    r"\d{4}(?:[- ]?M13|-(?i:total|annual|year).*)?",
    r"\d{4}[- ]?[Qq][1-4]|[Qq][1-4][- ]\d{4}",
    r"\d{4}(?:[- ][A-Za-z]{3,9}|[-/M]\d\d?|-M\d\d)(?:-1)?|[A-Za-z]{3,9}[- ]\d{4}",
)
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


def read_times(columns: TimeColumns, context: ReadContext, delimiter: str | None) -> Times:
    """Return each row's time, as timestamps or as plain numbers."""
    column = _joined(columns)
    form = "%Y-%j" if "day of year" in columns.parts else _format_for(column, context)
    times = _read(column, form, context, delimiter)
    if not isinstance(times, pd.DatetimeIndex):
        return times
    if times.hasnans:
        at = int(times.isna().argmax())
        how = "is not a date" if form is None else f"does not fit the format {form!r}"
        raise DataError(
            f"column {column.name!r} has {column.quote(at)}, which {how}. Correct it, remove that "
            "row, give the dates' format with --time-format, or pass --ignore-time"
        )
    if form is None and not context.options.ignore_time:
        _check_not_quarters(column, times)
        months = np.diff(12 * times.year + times.month) if columns.parts else np.zeros(1)
        is_in_turn = (months % 12 == months[:1] % 12).all()
        if is_in_turn and (months < 0).any() and (months > 12).any():
            raise DataError(
                f"the year in {column.name!r} does not turn in January, so it seems to be fiscal. "
                "Give calendar years, or take the rows in order with --ignore-time"
            )
    return _with_hours(times, columns, context, delimiter)


def coarser_periods(columns: TimeColumns) -> Booleans | None:
    """Mark the rows of whole years or quarters that are published beside finer periods."""
    column = _joined(columns)
    if column.is_numeric or is_typed_time(column) or len("".join(column.sample[:1])) > 14:
        return None
    is_year, is_quarter, is_month = (
        column.text.str.fullmatch(one).to_numpy(bool) for one in _PERIODS
    )
    coarser = (is_year & is_quarter.any()) | ((is_year | is_quarter) & is_month.any())
    if (count := coarser.sum()) < 2:
        return None
    log.warning("left out %d rows of years or quarters, which lie beside finer periods", count)
    return np.asarray(coarser)


def _joined(columns: TimeColumns) -> Column:
    """One column for a date that is kept in several."""
    main, parts = columns.main, {name: one.text for name, one in columns.parts.items()}
    if main.key.endswith("year") and main.text.str.fullmatch(r"\d{4}[-/](\d\d){1,2}").all():
        start, end = (main.text.str[part].astype(int) for part in (slice(4), slice(-2, None)))
        if ((start + 1) % 100 == end).all():  # a fiscal year, such as 2000/01, counts as its start
            main = main.with_values(start.astype(str))
    if "month" in parts:
        return main.with_values(main.text + "-" + parts["month"] + "-" + parts.get("day", "1"))
    for name in PARTS_OF_A_YEAR.keys() & parts.keys():
        mark, digits = PARTS_OF_A_YEAR[name]
        number = parts[name].str.replace(r"^[A-Za-z ]*0*", "", regex=True).str.zfill(digits)
        return main.with_values(main.text + (mark or parts[name].str[:1]) + number)
    if columns.clock is not None:
        date = main.text.str.replace(r"[ T]00:00:00$", "", regex=True)
        return main.with_values(date + " " + start_of_clock(columns.clock))
    return main


def _format_for(column: Column, context: ReadContext) -> str | None:
    """The format that was given, or else the remembered one if this column is of that kind."""
    form = context.remembered.time_format
    if is_typed_time(column):
        return None
    if context.given.time_format or form is None:
        return context.given.time_format
    if form in TIME_WORDS:
        return None if holds_dates(column) else form
    head = column.take(np.arange(min(len(column.lines), 30)), column.lines[:30])
    return form if np.mean(to_timestamps(head, context, form).notna()) > 0.5 else None


def _read(column: Column, form: str | None, context: ReadContext, delimiter: str | None) -> Times:
    options, dates_expected = context.options, context.frequency is not None
    if form not in TIME_WORDS:
        if form or holds_dates(column):
            return to_timestamps(column, context, form)
        if compact := compact_format(column, dates_expected):
            return to_timestamps(column, context, compact)
    numbers = _numbers(column, options, delimiter)
    if form is None:
        dates = dates_from_numbers(numbers, column, dates_expected)
        return numbers if dates is None else dates
    return numbers if form == "steps" else spreadsheet_dates(numbers)


def _numbers(column: Column, options: TableOptions, delimiter: str | None) -> Floats:
    options = TableOptions(decimal=options.decimal)  # a time is never a --missing value
    if holds_words(column, options):
        raise DataError(
            f"the time column {column.name!r} holds neither dates nor numbers throughout (it "
            f"starts with {str(column.values[0])!r}). Give its format with --time-format, name "
            "another column with --time-column, or pass --ignore-time"
        )
    numbers = to_numbers([column], ReadContext(options), delimiter)[:, 0]
    if (bad := ~(np.abs(numbers) < 2**62)).any():
        raise DataError(
            f"the time column {column.name!r} has no usable value on "
            f"{column.place(int(bad.argmax()))}. Correct it, or remove that row"
        )
    return numbers


def _check_not_quarters(column: Column, times: pd.DatetimeIndex) -> None:
    if is_typed_time(column) or len(column.sample[0]) > len("2008-01"):
        return
    two_numbers = column.text.str.fullmatch(r"\d\d?\D\d{4}|\d{4}\D?\d\d?").all()
    if two_numbers and set(times.month) == {1, 2, 3, 4} and times.year.nunique() > 1:
        raise DataError(
            f"column {column.name!r} only counts from 1 to 4 in each year, as in "
            f"{column.sample[0]!r}, so it seems to hold quarters. Write them like 2008Q1; if they "
            "are months, give their format with --time-format"
        )


def _with_hours(
    times: pd.DatetimeIndex, columns: TimeColumns, context: ReadContext, delimiter: str | None
) -> pd.DatetimeIndex:
    """Add a column of hours, which may number each by its end."""
    given, remembered = context.given.hour_ending, context.remembered.hour_ending
    if "hour" not in columns.parts:
        main = columns.main
        if (given or remembered) and columns.clock is None and _runs_to_hour_24(main, given):
            return times - pd.Timedelta(hours=1)
        if columns.clock is not None and (given or remembered):
            hour_zero = columns.clock.text.str.match(r"0?0\D").to_numpy(bool)
            if given and hour_zero.any():
                raise DataError(
                    f"column {columns.clock.name!r} has "
                    f"{columns.clock.quote(int(hour_zero.argmax()))}, and --hour-ending is for "
                    "01:00 to 24:00. Without it, the times stay as they are written"
                )
            return times if hour_zero.any() else times - pd.Timedelta(hours=1)
        if given:
            log.warning(
                "--hour-ending is for a column of hours. There is none, so times stay as they are"
            )
        return times
    column = columns.parts["hour"]
    hours = _numbers(column, context.options, delimiter)
    ending = given or (remembered and hours.min() > 0)
    if not ending and hours.max() == 24 and hours.min() > 0:
        raise DataError(
            f"column {column.name!r} counts hours up to 24. If hour 1 runs from 00:00 to 01:00, "
            "pass --hour-ending"
        )
    minutes = 60 * (hours - ending)
    if (outside := (minutes < 0) | (minutes >= 24 * 60)).any():
        raise DataError(
            f"column {column.name!r} has {column.quote(int(outside.argmax()))}, which is not an "
            f"hour from {'1 to 24' if ending else '0 to 23'}"
        )
    if "minute" in columns.parts:
        minutes = minutes + _numbers(columns.parts["minute"], context.options, delimiter)
    return pd.DatetimeIndex(times + (minutes * 60).round().astype("timedelta64[s]"))


def _runs_to_hour_24(column: Column, given: bool) -> bool:
    """Tell whether whole times, as text, number their hours from 01:00 to 24:00."""
    if is_typed_time(column) or column.text.str.contains(r"[ T]0?0:\d\d|[AaPp][Mm]").any():
        return False
    # Under a day of rows may hold no 24:00, so a remembered flag applies to any such hours.
    return bool(column.text.str.contains(r"[ T]24:00" if given else r"[ T]\d\d?:00").any())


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
