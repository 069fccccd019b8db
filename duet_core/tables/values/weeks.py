"""Numbered weeks, as ISO 8601 and epidemiologists count them.

In both calendars, week 1 is the one that holds 4 January. ISO weeks start on Monday, and
epidemiological weeks on Sunday. So the two give a 53rd week to different years.
"""

from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from duet_core.data.arrays import Integers

Calendar = Literal["iso", "epidemiological"]
Days = NDArray[np.datetime64]

# The groups are the year and the week, as in 2024-W05, 2024W5 or 202405.
_YEAR_AND_WEEK = r"^(\d{4})[-/ ]?[Ww]?(\d\d?)$"
_FIRST_WEEKDAY = {"iso": "Mon", "epidemiological": "Sun"}
_WEEK = np.timedelta64(7, "D")

# A week belongs to the year of its fourth day.
_TO_FOURTH_DAY = np.timedelta64(3, "D")


def read_weeks(text: pd.Series, calendar: Calendar) -> pd.DatetimeIndex:
    """Return each week's first day. A cell that names no week of its year gives NaT."""
    is_week = text.str.fullmatch(_YEAR_AND_WEEK).to_numpy(bool)
    parts = text[is_week].str.extract(_YEAR_AND_WEEK).astype(int)
    years = (parts[0].to_numpy() - 1970).astype("datetime64[Y]")
    starts = _first_weeks(years, calendar) + (parts[1].to_numpy() - 1) * _WEEK
    days = np.full(len(text), np.datetime64("NaT", "us"))
    days[is_week] = np.where(_years_of(starts) == years, starts, np.datetime64("NaT", "D"))
    return pd.DatetimeIndex(days)


def week_numbers(starts: pd.DatetimeIndex, calendar: Calendar) -> Integers:
    """Spell the weeks that start on these days as integers, such as 202405."""
    days = starts.values.astype("datetime64[D]")
    years = _years_of(days)
    weeks = (days - _first_weeks(years, calendar)) // _WEEK + 1
    return np.asarray(100 * (years.astype(np.int64) + 1970) + weeks)


def _first_weeks(years: Days, calendar: Calendar) -> Days:
    fourth_of_january = years.astype("datetime64[D]") + _TO_FOURTH_DAY
    return np.asarray(np.busday_offset(fourth_of_january, 0, "backward", _FIRST_WEEKDAY[calendar]))


def _years_of(week_starts: Days) -> Days:
    return (week_starts + _TO_FOURTH_DAY).astype("datetime64[Y]")
