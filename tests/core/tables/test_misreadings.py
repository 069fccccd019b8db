"""Tables that a lenient reader would turn into other times or other values, without a word."""

import io

import numpy as np
import pandas as pd
import pytest

from duet_core.errors import DataError
from duet_core.tables import times_as_given
from tests.core.tables.support import last_times, read, series

BERLIN = "Europe/Berlin"


def as_csv(times, values=None, name="date"):
    values = np.arange(len(times)) % 50 if values is None else values
    return io.BytesIO(pd.DataFrame({name: times, "y": values}).to_csv(index=False).encode())


def assert_same(table, clean):
    assert last_times(table) == last_times(clean)
    np.testing.assert_array_equal(table.values, clean.values)


@pytest.mark.parametrize("between", ["-", " - ", "_", ":", ". "])
def test_the_order_of_day_and_month_holds_whatever_stands_before_the_clock(between):
    hours = pd.date_range("2023-02-01", periods=24, freq="h")
    cells = hours.strftime(f"%d.%m.%Y{between}%H:%M")
    assert_same(read(as_csv(cells), date_order="day"), read(as_csv(hours)))
    with pytest.raises(DataError, match="--date-order"):
        read(as_csv(cells))


def test_a_date_whose_order_was_not_settled_needs_its_format():
    with pytest.raises(DataError, match="--time-format"):
        read(as_csv(["01.02.2023;01:00", "01.02.2023;02:00"]), date_order="day")


def test_a_format_with_an_offset_sums_the_days_of_the_written_clock():
    hours = pd.date_range("2024-01-01", periods=96, freq="h", tz="America/Denver")
    form = "%d/%b/%Y:%H:%M:%S %z"
    table = read(as_csv(hours.strftime(form)), time_format=form, resample="D:sum")
    assert_same(table, read(as_csv(hours), resample="D:sum"))


def test_a_short_year_has_one_century_with_and_without_a_clock():
    times = pd.date_range("1965-01-01", periods=48, freq="h")
    assert_same(read(as_csv(times.strftime("%d-%b-%y %H:%M"))), read(as_csv(times)))


def test_times_without_a_year_may_come_newest_first():
    days = pd.date_range("2021-07-01", "2022-06-30").strftime("%b %d")
    values = np.arange(len(days))
    newest_first = read(as_csv(days[::-1], values[::-1]), time_format="%b %d")
    assert_same(newest_first, read(as_csv(days, values), time_format="%b %d"))


@pytest.mark.parametrize("cell", ["120\u00b9", "10\u00b3", "12\u2082", "12\u2460"])
def test_a_raised_digit_is_no_further_digit(cell):
    with pytest.raises(DataError, match="not a number"):
        read(as_csv(pd.date_range("2023-01-01", periods=4), ["110", cell, "115", "118"]))


def test_the_first_weeks_of_a_year_are_not_its_months():
    table = read(as_csv(range(202401, 202411), name="week"))
    assert (table.axis.frequency, last_times(table)) == ("W", ["2024-03-04"])


@pytest.mark.parametrize(
    ("name", "first", "form"),
    [("week", 202401, None), ("date", 202401, "%G%V"), ("date", 200101, "%y%m%d")],
)
def test_times_as_digits_go_on_in_the_format_that_read_them(name, first, form):
    table = read(pd.DataFrame({name: first + np.arange(10), "y": 1.0}), time_format=form)
    ticks = table.last_ticks + table.axis.step * np.arange(1, 5)
    assert list(times_as_given(table, table.axis.times(ticks))) == list(first + np.arange(10, 14))


@pytest.mark.parametrize("order", [1, -1])
def test_events_in_the_repeated_hour_keep_their_pass(order):
    minutes = np.sort(np.random.default_rng(0).integers(0, 48 * 60, 2000))
    times = pd.Timestamp("2024-10-26", tz=BERLIN) + pd.to_timedelta(minutes, "min")
    frame = pd.DataFrame({"time": times, "y": 1.0})[::order]
    on_the_wall = frame.assign(time=frame.time.dt.tz_localize(None))
    options = {"resample": "h:count", "timezone": BERLIN}
    assert_same(read(on_the_wall, **options), read(frame, **options))


def test_a_reading_lost_in_the_repeated_hour_leaves_its_own_gap():
    times = pd.date_range("2024-10-27", periods=24, freq="15min", tz=BERLIN)
    frame = pd.DataFrame({"time": times, "y": np.arange(24.0)}).drop(index=10)
    on_the_wall = frame.assign(time=frame.time.dt.tz_localize(None))
    assert_same(read(on_the_wall, timezone=BERLIN), read(frame))


def test_an_outage_over_most_of_the_table_is_no_closed_time():
    meter = series(np.ones(130 * 24), "h")
    table = read(meter.drop(index=range(30 * 24, 100 * 24)), resample="D:sum")
    np.testing.assert_array_equal(table.values[:, 0], [24] * 30 + [np.nan] * 70 + [24] * 30)


def test_a_meter_that_starts_late_was_not_closed_before():
    meter = series(np.ones(70 * 24), "h")
    on_weekdays = meter[meter.time.dt.day_of_week < 5]
    late = on_weekdays[on_weekdays.time >= "2024-02-19"]
    frame = pd.concat([meter.assign(name="early"), late.assign(name="late")])
    table = read(frame, resample="D:sum", series_column="name", value_column="y")
    np.testing.assert_array_equal(table.values[:, 1], [np.nan] * 49 + ([24] * 5 + [0] * 2) * 3)
