"""A time without a row is zero or unknown, as the user says, and live entities end together."""

import numpy as np
import pandas as pd
import pytest

from duet_core.errors import DataError
from duet_core.tables import known_ahead, latest_windows
from tests.core.tables.support import last_times, panel, read, schema_after, series


def test_absent_rows_count_as_zero_from_an_items_first_row_to_the_tables_last_time():
    frame = panel(a=series([1, 2, 3, 4, 5, 6]), b=series([0, 7, 0, 8, 0, 0]))
    table = read(frame[frame.y > 0], id_column="id", fill_zero=True)
    assert table.entity(1).values[:, 0].tolist() == [7, 0, 8, 0, 0]
    assert last_times(table) == ["2024-01-06"] * 2
    assert table.observed is None


def test_an_empty_cell_is_no_zero():
    frame = series([1, np.nan, 3, 4, 5]).drop(3)
    np.testing.assert_array_equal(read(frame, fill_zero=True).values[:, 0], [1, np.nan, 3, 0, 5])
    assert read(frame, fill_zero=True, fill=True).values[:, 0].tolist() == [1, 1, 3, 0, 5]


@pytest.mark.parametrize(("step", "frequency"), [("D", "D"), ("W", "W"), ("MS", "M"), ("h", "h")])
def test_rare_sales_show_their_step_though_most_skip_it(step, frequency):
    sold = [0, 3, 6, 9, 11, 14, 17, 21]
    frame = series(np.ones(22), step).iloc[sold]
    table = read(frame, fill_zero=True)
    assert table.axis.frequency == frequency
    assert np.flatnonzero(table.values).tolist() == sold


@pytest.mark.parametrize("raw", [False, True])
def test_the_refusal_names_both_flags_and_presses_zeros_for_counts(raw):
    frame = series(np.arange(40) % 5)
    with pytest.raises(DataError, match="never 0: --fill-zero .*--resample D:sum .*--fill "):
        latest_windows(read(frame[frame.y > 0], raw=raw), 20)
    with pytest.raises(DataError, match=r"If no row means none, --fill-zero .*--fill "):
        latest_windows(read(frame.drop(33), raw=raw), 20)


@pytest.mark.parametrize("flag", ["fill", "fill_zero"])
@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("future_follows", [False, True])
def test_an_item_that_lacks_yesterday_shares_the_origin(flag, raw, future_follows):
    rows = series(np.full(33, 5), price=np.arange(33.0) % 8)
    rows.loc[30:, "y"] = np.nan
    frame = panel(a=rows, b=rows.drop(29))
    history = frame if future_follows else frame.dropna()
    future = None if future_follows else frame[frame.y.isna()]
    schema = schema_after(read(history, known=["price"], id_column="id"))
    with pytest.raises(DataError, match="absent at 2024-01-30 in 'b'.*--fill-zero.*--fill "):
        known_ahead(read(history, schema, raw=raw), np.arange(2), 10, 3, future)

    table = read(history, schema, raw=raw, **{flag: True})
    assert last_times(table) == ["2024-01-30"] * 2
    known, _ = known_ahead(table, np.arange(2), 10, 3, future)
    assert known[:, -3:, 0].tolist() == [[6, 7, 0]] * 2
    yesterday = 0 if flag == "fill_zero" else np.nan if raw else 5
    np.testing.assert_array_equal(latest_windows(table, 10).past()[:, -1, 0], [5, yesterday])


def test_fill_leaves_a_withdrawn_item_where_it_ended(caplog):
    frame = panel(a=series(np.ones(90)), b=series(np.ones(88)), c=series(np.ones(31)))
    table = read(frame, id_column="id", fill=True)
    assert last_times(table) == ["2024-03-30", "2024-03-30", "2024-01-31"]
    assert "'c' have no rows at the table's end, and are taken as ended" in caplog.text


@pytest.mark.parametrize("days", [(1, 15), (15, 31), (1, 16), (15, 30), (1, 11, 21), (10, 20, 31)])
def test_fixed_days_of_each_month_are_a_frequency(days):
    months = pd.period_range("2022-01", periods=27, freq="M")
    times = [
        pd.Timestamp(month.year, month.month, min(day, month.days_in_month))
        for month in months
        for day in days
    ]
    frame = pd.DataFrame({"time": times, "y": 1.0})
    table = read(frame[:-6].drop(5))
    assert np.flatnonzero(~table.complete).tolist() == [5]
    assert table.axis.seasons == (len(days), 12 * len(days))
    assert table.axis.times(table.last_ticks + np.arange(1, 7)).tolist() == times[-6:]
    for rows in (1, 2):
        short = read(frame[9 - rows : 9], schema_after(table))
        assert short.axis.times(short.last_ticks + 1).tolist() == [times[9]]


def test_no_step_is_advised_that_drifts_from_the_rows():
    paydays = pd.date_range("2021-01-01", periods=72, freq="SMS")
    moved_off_weekends = [pd.offsets.BDay().rollback(day) for day in paydays]
    with pytest.raises(DataError, match="off the regular grid") as refusal:
        read(pd.DataFrame({"time": moved_off_weekends, "y": 1.0}))
    assert "nearest step" not in str(refusal.value)


@pytest.mark.parametrize(
    ("step", "seasons"),
    [
        ("h", (24, 168)),
        ("5min", (288, 2016)),
        ("2min", (720, 5040)),
        ("min", (1440, 10_080)),
        ("10s", (360, 8640)),
        ("s", (60, 3600)),
        ("7min", (1, 0)),
        ("D", (7, 364)),
        ("B", (5, 260)),
        ("MS", (12, 0)),
    ],
)
def test_a_week_is_a_season_down_to_steps_of_a_minute(step, seasons):
    assert read(series(np.ones(30), step)).axis.seasons == seasons
