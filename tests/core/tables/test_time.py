import io

import numpy as np
import pandas as pd
import pytest

from duet_core import TableOptions
from duet_core.data.schema import Schema
from duet_core.errors import DataError
from duet_core.tables.reader import read_table
from duet_core.tables.windowing import latest_windows


def table_of(times, schema=None, as_text=True, **options):
    frame = pd.DataFrame({"date": times, "x": 1.0})
    source = io.BytesIO(frame.to_csv(index=False).encode()) if as_text else frame
    return read_table(source, TableOptions(**options), schema)


def following(table, count):
    return list(table.axis.times(table.ticks[-1] + table.axis.step * np.arange(1, count + 1)))


@pytest.mark.parametrize(
    ("freq", "name"),
    [
        *[("15min", "15min"), ("h", "h"), ("D", "D"), ("B", "B"), ("W-TUE", "W"), ("2W", "2W")],
        *[("MS", "M"), ("ME", "M"), ("BME", "M"), ("BMS", "M"), ("QS-FEB", "Q"), ("QE", "Q")],
        *[("YS", "Y"), ("YE", "Y"), (pd.DateOffset(months=1), "M"), ("500ms", "500ms")],
    ],
)
def test_the_future_continues_the_calendar_even_with_an_absent_row(freq, name):
    times = pd.date_range("2021-01-15", periods=60, freq=freq)
    table = table_of(times[:30].delete(7))
    assert table.axis.frequency == name
    assert following(table, 30) == list(times[30:])
    assert np.flatnonzero(~table.complete).tolist() == [7]


@pytest.mark.parametrize("cut", [20, 45])
@pytest.mark.parametrize("form", ["aware frame", "offsets", "wall clock"])
@pytest.mark.parametrize(
    ("start", "freq"),
    [("2024-03-30", "h"), ("2024-10-26", "h"), ("2024-03-01", "D"), ("2024-10-01 06:00", "D")],
)
def test_daylight_saving_changes_in_the_history_or_the_future(start, freq, form, cut):
    times = pd.date_range(start, periods=60, freq=freq, tz="Europe/Berlin")
    if form == "aware frame":
        table = table_of(times[:cut], as_text=False)
    else:
        given = times[:cut] if form == "offsets" else times[:cut].tz_localize(None)
        table = table_of(given, timezone="Europe/Berlin")
    assert table.complete.all()
    assert [time.isoformat() for time in following(table, 60 - cut)] == [
        time.isoformat() for time in times[cut:]
    ]


@pytest.mark.parametrize(("start", "freq"), [("2024-03-30", "h"), ("2024-03-01", "D")])
def test_changing_offsets_need_no_zone(start, freq):
    times = pd.date_range(start, periods=50, freq=freq, tz="Europe/Berlin")
    table = table_of(times[:45])
    assert (table.axis.frequency, len(table.values)) == (freq, 45)
    assert following(table, 5) == list(times[45:])


def test_a_repeated_hour_without_a_zone_advises_one():
    times = pd.date_range("2024-10-26", periods=40, freq="h", tz="Europe/Berlin").tz_localize(None)
    with pytest.raises(DataError, match="more than once at 2024-10-27 02:00.*--timezone"):
        latest_windows(table_of(times), 30)


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        (["2020-11", "2020-12"], "2021-01-01"),
        (["Nov-20", "Dec-20"], "2021-01-01"),
        (["11/2020", "12/2020"], "2021-01-01"),
        (["November 2020", "December 2020"], "2021-01-01"),
        ([202011, 202012], "2021-01-01"),
        (["2020Q3", "2020Q4"], "2021-01-01"),
        (["Q3 2020", "Q4 2020"], "2021-01-01"),
        (["2020-W52", "2020-W53"], "2021-01-04"),
        ([45657.916667, 45657.958333], "2025-01-01"),
        ([202351, 202352], "2024-01-01"),
        ([2023123122, 2023123123], "2024-01-01"),
        ([1704060000, 1704063600], "2024-01-01 00:00Z"),
        ([1703894400000, 1703980800000], "2024-01-01 00:00Z"),
        (["12/30/49", "12/31/49"], "1950-01-01"),
    ],
)
def test_periods_as_people_spell_them(times, expected):
    assert following(table_of(times), 1) == [pd.Timestamp(expected)]


@pytest.mark.parametrize(("times", "expected"), [([1998, 1999], 2000), ([0.1, 0.2, 0.3], 0.4)])
def test_a_time_column_of_numbers_counts_on(times, expected):
    assert following(table_of(times), 1) == [expected]


def test_a_date_and_a_time_of_day_in_two_columns():
    text = b"Date;Time;x\n16/12/2006;23:58:00;1\n16/12/2006;23:59:00;2\n"
    assert following(read_table(io.BytesIO(text)), 1) == [pd.Timestamp("2006-12-17")]


def test_a_date_in_columns_of_year_month_day_and_hour():
    text = b"year,month,day,hour,x\n2010,2,28,22,1\n2010,2,28,23,2\n"
    table = read_table(io.BytesIO(text))
    assert (table.channels, following(table, 1)) == (("x",), [pd.Timestamp("2010-03-01")])


def test_elapsed_time_in_an_index_orders_the_rows():
    frame = pd.DataFrame({"x": [3.0, 2.0, 1.0]}, pd.to_timedelta([20, 10, 0], "s"))
    assert read_table(frame).values[:, 0].tolist() == [1, 2, 3]


def test_part_of_one_week_is_business_days_for_such_a_model():
    table = table_of(
        pd.bdate_range("2024-01-02", periods=4), Schema(channels=("x",), frequency="B")
    )
    assert following(table, 1) == [pd.Timestamp("2024-01-08")]
