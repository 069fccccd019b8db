"""From a table's time columns to each row's place on a time axis."""

import logging

import numpy as np
import pandas as pd

from duet_core.data.arrays import Floats, Integers
from duet_core.data.names import loose
from duet_core.errors import DataError
from duet_core.tables.dates import compact_format, dates_from_numbers, holds_dates, to_timestamps
from duet_core.tables.layout import Layout
from duet_core.tables.numbers import as_text, to_numbers
from duet_core.tables.options import TableOptions
from duet_core.tables.sources import Cells
from duet_core.tables.timeaxis import TimeAxis, date_axis, number_axis

log = logging.getLogger(__name__)


def read_times(
    cells: Cells,
    layout: Layout,
    options: TableOptions,
    entity: Integers,
    channel: Integers | None,
    expected: str | None,
) -> tuple[TimeAxis, Integers]:
    """The axis and each row's tick. `expected` is a model's frequency."""
    series = entity if channel is None else entity * (channel.max() + 1) + channel
    if layout.time is None:
        axis, ticks = TimeAxis(), _count_rows(np.zeros_like(series), series)
    elif options.ignore_time:
        try:
            _, order = _dated(cells, layout, layout.time, options, series, expected)
        except DataError:
            log.warning("the times cannot be read, so the first row is taken to be the oldest")
            return TimeAxis(), _count_rows(np.zeros_like(series), series)
        if layout.series is None:
            return TimeAxis(), _count_rows(order, series)
        # The channels of a long table must stay side by side where one of them lacks a row.
        return TimeAxis(), pd.Series(order).groupby(entity).rank(method="dense").to_numpy(np.int64)
    else:
        axis, ticks = _dated(cells, layout, layout.time, options, series, expected)
    if not axis.step:
        raise DataError(
            "the time column needs two different times to show a frequency. To take the rows as "
            "consecutive steps, pass --ignore-time"
        )
    _check_frequency(axis, expected)
    return axis, ticks


def _count_rows(order: Integers, series: Integers) -> Integers:
    return pd.Series(order).groupby(series).rank(method="first").to_numpy(np.int64)


def _dated(
    cells: Cells,
    layout: Layout,
    time: int,
    options: TableOptions,
    series: Integers,
    expected: str | None,
) -> tuple[TimeAxis, Integers]:
    column = cells.frame.iloc[:, time]
    name = str(column.name)
    if layout.calendar:
        parts = {part: as_text(cells.frame.iloc[:, at]) for part, at in layout.calendar.items()}
        date = as_text(column) + "-" + parts["month"] + "-" + parts.get("day", "1")
        column = (date + " " + parts.get("hour", "0") + ":" + parts.get("minute", "00")).rename(
            name
        )
    elif layout.clock is not None:
        column = (as_text(column) + " " + as_text(cells.frame.iloc[:, layout.clock])).rename(name)
    if not (layout.calendar or holds_dates(column) or compact_format(column)):
        numbers = _time_numbers(column, options, cells.delimiter)
        dates = dates_from_numbers(numbers, expected is not None or "date" in loose(name))
        if dates is None:
            return number_axis(numbers, series)
        column = pd.Series(dates, column.index, name=name)
    return date_axis(to_timestamps(column, options, series), series, expected)


def _time_numbers(column: pd.Series, options: TableOptions, delimiter: str | None) -> Floats:
    try:
        numbers = to_numbers(column.to_frame(), options.decimal, delimiter)[:, 0]
    except DataError as error:
        raise DataError(
            f"the time column {column.name!r} holds neither dates nor numbers throughout (it "
            f"starts with {str(column.iloc[0])!r}). Write dates like 2024-01-31 13:00, name "
            "another column with --time-column, or pass --ignore-time"
        ) from error
    if (bad := ~(np.abs(numbers) < 2**62)).any():
        raise DataError(
            f"the time column {column.name!r} has no usable value on {column.index.name} "
            f"{column.index[int(bad.argmax())]}. Correct it, or remove that row"
        )
    return numbers


def _check_frequency(axis: TimeAxis, expected: str | None) -> None:
    if expected is None or axis.frequency == expected:
        return
    if axis.frequency is None:
        log.warning("the table has no dates, so its rows are taken to be %s apart", expected)
        return
    raise DataError(
        f"the model was trained on data at frequency {expected}, and this table is at "
        f"{axis.frequency}. Resample the table, or train a model on it"
    )
