"""Files that look like another kind: each keeps its own reading, and gets its own advice."""

import numpy as np
import pandas as pd
import polars
import pytest

from duet_core import TableOptions, train
from duet_core.data.schema import Split
from duet_core.errors import ConfigError, DataError
from duet_core.preparation.schemas import schema_of, with_known
from duet_core.tables.reader import read_table
from duet_core.tables.windowing import windows_in
from duet_export import Forecaster
from tests.core.tables.test_declared import HOURLY, csv, read, spelled
from tests.support import TINY, make_frame

HOURS = pd.date_range("2024-01-01", periods=480, freq="h")


def times(table):
    return list(table.axis.times(table.ticks))


def test_a_negative_offset_is_no_span_and_a_dash_before_the_clock_no_period():
    table = read(spelled(HOURLY, "%Y-%m-%d %H:%M-05:00"), timezone="UTC")
    assert times(table)[0] == pd.Timestamp("2023-05-20 05:00", tz="UTC")
    assert times(read(spelled(HOURLY, "%d/%m/%Y - %H:%M"))) == list(HOURLY.date)


def test_days_with_offsets_keep_their_dates_for_a_model_with_a_calendar():
    days = make_frame(400, "D", start="2023-01-01", tz="America/New_York")
    table = read(csv(days))
    schema = with_known(schema_of(table, Split(), None), table, calendar=True)
    summer = read(csv(days[150:200]), schema)
    assert [time.date() for time in times(summer)] == list(days.date[150:200].dt.date)


def test_a_clock_with_midnight_does_not_number_hours_by_their_end():
    frame = pd.DataFrame({"Date": HOURS.strftime("%F"), "Time": HOURS.strftime("%H:%M"), "x": 1.5})
    with pytest.raises(DataError, match="01:00 to 24:00"):
        read(csv(frame), hour_ending=True)


def test_empty_rows_do_not_make_a_last_bin_whole(caplog):
    table = read(pd.DataFrame({"time": HOURS, "x": [1.0] * 462 + [np.nan] * 18}), resample="D:sum")
    assert table.values[:, 0].tolist() == [24] * 19
    assert "seems unfinished" in caplog.text


def test_a_sum_that_lacks_a_cell_is_a_gap():
    table = read(pd.DataFrame({"time": HOURS, "x": [np.nan] + [1.0] * 479}), resample="D:sum")
    np.testing.assert_equal(table.values[:2, 0], [np.nan, 24])


def test_bins_of_several_hours_keep_their_length_when_the_clocks_change():
    frame = make_frame(336, start="2024-03-25", tz="Europe/Berlin").assign(a=1.0)
    assert read(frame, resample="6h:sum").values[:, 0].tolist() == [6] * 56


def test_a_remembered_sum_makes_up_no_bins_for_a_coarser_table():
    schema = schema_of(read(HOURLY, resample="1h:sum"), Split(), None)
    with pytest.raises(DataError, match="this table is at D"):
        read(make_frame(30, "D", names=["in", "out"]), schema)


def test_one_comma_between_semicolons_makes_no_thousands_of_another_column():
    with pytest.raises(DataError, match=r"'1,5' .* line 32"):
        read("n;rate\n" + "7;1.101\n" * 30 + "1,5;1.102\n")


def test_hours_worked_are_a_channel():
    rows = [f"2024-01-{day:02},{hours},50.5\n" for day in range(1, 29) for hours in (2, 3.5, 8)]
    table = read("date,hours,cost\n" + "".join(rows), duplicates="mean")
    assert (table.channels, table.values[0].tolist()) == (("hours", "cost"), [4.5, 50.5])


def test_a_saved_index_names_no_series():
    across = HOURLY.set_index("date").T.rename_axis("item").reset_index()
    assert read(across.to_csv(), times_across=True).channels == ("in", "out")


@pytest.mark.parametrize("frame", [HOURLY, HOURLY.set_index("date")])
def test_an_index_with_no_cell_in_the_header(frame):
    table = read(frame.to_csv(index_label=False))
    assert (table.channels, times(table)) == (("in", "out"), list(HOURLY.date))


def test_empty_nights_are_not_to_be_filled():
    frame = pd.DataFrame({"time": HOURS, "x": np.where(HOURS.hour < 12, 1.5, np.nan)})
    with pytest.raises(DataError, match="closed times") as raised:
        windows_in(read(frame), 12, 3, Split(), "train")
    assert "--fill" not in str(raised.value)


def test_jitter_is_told_its_own_step():
    late = pd.to_timedelta(np.random.default_rng(0).integers(0, 5, 100), "s")
    frame = make_frame(100, "2min")
    with pytest.raises(DataError, match="--resample 2min "):
        read(frame.assign(date=frame.date + late))


def test_a_repeated_format_code_is_an_error_of_the_flag():
    with pytest.raises(ConfigError, match="cannot be used"):
        read(csv(HOURLY), time_format="%Y-%m-%d %H:%m")


@pytest.mark.parametrize("usual", ["", "0"])
def test_rare_events_are_categories_and_the_other_days_no_gaps(usual):
    frame = HOURLY.assign(event=[usual] * 70 + ["a", "b"])
    table = read_table(frame, known=["event"])
    assert table.known[0].categories == (usual or "(empty)", "a", "b", "other")
    assert table.cells[:, -1].tolist() == [0] * 70 + [1, 2]


def test_future_rows_that_are_taken_in_order_must_follow_the_history(tmp_path):
    frame, options = make_frame(306), TableOptions(ignore_time=True)
    train(frame[:300], tmp_path / "m.pt", known=["c"], table=options, epochs=1, **TINY)
    model, plan = Forecaster.load(tmp_path / "m.pt"), frame[["date", "c"]]
    assert len(model.predict_df(frame[:300], future=plan[300:])) == 6
    with pytest.raises(DataError, match="give only the later ones"):
        model.predict_df(frame[:300], future=plan[290:])


def test_zoned_polars_times_give_the_local_calendar(holiday_park):
    model, local = (
        Forecaster.load(holiday_park.onnx),
        pd.Series(HOURS[:30].tz_localize("Europe/Berlin")),
    )
    known = model.encode_known(holiday_park.frame[:30], times=polars.from_pandas(local))
    assert known[:3, model.known.index("hour")].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("spell", "after"),
    [
        (lambda time: int(time.strftime("%Y%m%d%H")), 2024010306),
        (lambda time: int(time.timestamp()), 1704261600),
    ],
)
def test_times_that_are_integers_come_back_as_integers(trained, spell, after):
    frame = trained.frame[:54]
    forecast = trained.forecaster.predict_df(frame.assign(date=frame.date.map(spell)))
    assert (forecast.date.dtype, forecast.date[0]) == (np.int64, after)
