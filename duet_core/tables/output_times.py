"""Giving times back in the type that they came in, so that a forecast joins to its table."""

import datetime
from typing import Any

import numpy as np
import pandas as pd

from duet_core.tables.grid.table import Table
from duet_core.tables.values.numeric_times import as_integers


def times_as_given(table: Table, times: "pd.Index[Any]") -> Any:
    """Convert times to the type of the table's time column. Text gives timestamps."""
    source = table.time_source
    if source is None or not table.typed or table.axis.unit == "row":
        return times
    given = source.values
    if not isinstance(times, pd.DatetimeIndex):
        if source.kind == "m":
            return pd.to_timedelta(times, "s").astype(given.dtype)
        return _if_lossless(times, given.dtype) if source.is_numeric else times
    if source.kind in "iu" and (numbers := as_integers(times, source)) is not None:
        return _if_lossless(numbers, given.dtype)
    if table.context.given.timezone is None and times.tz is not None and source.kind == "M":
        zone = getattr(given.dtype, "tz", None)  # the model's own zone is for its calendar alone
        if isinstance(given.dtype, pd.DatetimeTZDtype | np.dtype):
            times = times.tz_convert(zone) if zone else times.tz_localize(None)
    if isinstance(given.dtype, pd.PeriodDtype):
        return times.tz_localize(None).to_period(given.dtype.freq)  # type: ignore[arg-type]
    if _holds_days(given):
        whole_days = times.tz is None and (times == times.normalize()).all()
        if not whole_days:  # the hour was in another column
            return times
        if isinstance(given.dtype, np.dtype):
            return times.date if given.dtype == object else times.values.astype(given.dtype)
    if source.kind != "M":
        return times
    if isinstance(given.dtype, pd.ArrowDtype):
        return times if table.context.given.timezone else times.astype(given.dtype)
    unit = getattr(given.dtype, "unit", None) or np.datetime_data(given.dtype)[0]
    return times if unit == times.unit else _in_unit(times, unit)


def _holds_days(given: Any) -> bool:
    return given.dtype == np.dtype("datetime64[D]") or type(given[0]) is datetime.date


def _in_unit(times: pd.DatetimeIndex, unit: Any) -> pd.DatetimeIndex:
    try:
        converted = times.as_unit(unit)
    except ValueError:  # past what nanoseconds reach
        return times
    is_finer = unit == "ns"
    return converted if is_finer or converted.as_unit("us").equals(times) else times


def _if_lossless(numbers: "pd.Index[Any]", dtype: Any) -> Any:
    """The steps ahead can pass a narrow integer's range."""
    converted = numbers.to_numpy().astype(getattr(dtype, "numpy_dtype", dtype))
    return numbers.astype(dtype) if np.allclose(converted, numbers, rtol=1e-7) else numbers
