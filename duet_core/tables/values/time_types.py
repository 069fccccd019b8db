"""Converting a forecast's times back to the type that the user's time column came in."""

import datetime
from typing import Any

import numpy as np
import pandas as pd

from duet_core.tables.context import ReadContext
from duet_core.tables.values.cells import Column
from duet_core.tables.values.dates import format_for
from duet_core.tables.values.numeric_times import as_integers

# A number that changes by less than float32's precision has survived its conversion.
_ROUNDING_TOLERANCE = 1e-7


def in_type_of(source: Column, times: "pd.Index[Any]", context: ReadContext) -> Any:
    """Convert timestamps or steps to the type of `source`, unless that would lose part of them."""
    dtype = source.values.dtype
    if isinstance(times, pd.DatetimeIndex):
        return _timestamps_in_type_of(source, times, context)
    if source.is_duration:
        return pd.to_timedelta(times, "s").astype(dtype)
    return _as_numbers(times, dtype) if source.is_numeric else times


def _timestamps_in_type_of(source: Column, times: pd.DatetimeIndex, context: ReadContext) -> Any:
    dtype = source.values.dtype
    if source.kind in "iu":
        numbers = as_integers(times, source, format_for(source, context))
        return times if numbers is None else _as_numbers(numbers, dtype)
    if isinstance(dtype, pd.PeriodDtype):
        return times.tz_localize(None).to_period(dtype.freq)  # type: ignore[arg-type]

    is_zone_given = context.given.timezone is not None
    if times.tz is not None and not is_zone_given:
        # A zone that the model remembers is for its calendar alone, so the user's comes back.
        if isinstance(dtype, pd.DatetimeTZDtype):
            times = times.tz_convert(dtype.tz)
        elif isinstance(dtype, np.dtype) and source.kind == "M":
            times = times.tz_localize(None)

    if _holds_days(source):
        if times.tz is not None or (times != times.normalize()).any():
            # The hour was in another column, and a day cannot hold it.
            return times
        if isinstance(dtype, np.dtype):
            return times.values.astype(dtype) if source.kind == "M" else times.date
    if source.kind != "M":
        return times
    if isinstance(dtype, pd.ArrowDtype):
        return times if is_zone_given else times.astype(dtype)
    unit = dtype.unit if isinstance(dtype, pd.DatetimeTZDtype) else np.datetime_data(dtype)[0]
    return times if unit == times.unit else _in_unit(times, unit)


def _holds_days(source: Column) -> bool:
    cells = source.values
    return cells.dtype == np.dtype("datetime64[D]") or type(cells[0]) is datetime.date


def _in_unit(times: pd.DatetimeIndex, unit: Any) -> pd.DatetimeIndex:
    try:
        converted = times.as_unit(unit)
    except ValueError:
        # The times lie past the years that nanoseconds reach.
        return times
    is_lossless = unit == "ns" or converted.as_unit("us").equals(times)
    return converted if is_lossless else times


def _as_numbers(numbers: "pd.Index[Any]", dtype: Any) -> Any:
    """Convert numbers to a type, unless the steps ahead pass the range of a narrow integer."""
    converted = numbers.to_numpy().astype(getattr(dtype, "numpy_dtype", dtype))
    is_lossless = np.allclose(converted, numbers, rtol=_ROUNDING_TOLERANCE)
    return numbers.astype(dtype) if is_lossless else numbers
