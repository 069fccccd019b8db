"""From a table's time columns to each row's time."""

import logging

import numpy as np
import pandas as pd

from duet_core.data.arrays import Floats
from duet_core.errors import DataError
from duet_core.table_options import TIME_WORDS, TableOptions
from duet_core.tables.columns.layout import TimeColumns
from duet_core.tables.context import ReadContext
from duet_core.tables.values.cells import Column
from duet_core.tables.values.dates import holds_dates, is_typed_time, start_of_clock, to_timestamps
from duet_core.tables.values.numbers import holds_words, to_numbers
from duet_core.tables.values.numeric_times import (
    compact_format,
    dates_from_numbers,
    spreadsheet_dates,
)

log = logging.getLogger(__name__)

Times = pd.DatetimeIndex | Floats


def read_times(columns: TimeColumns, context: ReadContext, delimiter: str | None) -> Times:
    """Return each row's time, as timestamps or as plain numbers."""
    column = _joined(columns)
    form = _format_for(column, context)
    times = _read(column, form, context, delimiter)
    if not isinstance(times, pd.DatetimeIndex):
        return times
    if times.hasnans:
        at = int(times.isna().argmax())
        how = "is not a date" if form is None else f"does not fit the format {form!r}"
        raise DataError(
            f"column {column.name!r} has {column.quote(at)}, which {how}. Correct it, remove that "
            "row, or give the dates' format with --time-format"
        )
    if form is None and not context.options.ignore_time:
        _check_not_quarters(column, times)
    return _with_hours(times, columns, context, delimiter)


def _joined(columns: TimeColumns) -> Column:
    """One column for a date that is kept in several."""
    main, parts = columns.main, columns.parts
    if "month" in parts:
        day = parts["day"].text if "day" in parts else "1"
        return main.with_values(main.text + "-" + parts["month"].text + "-" + day)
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
