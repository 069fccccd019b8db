"""Bins that are not whole, entities that go quiet, and layouts that once misled."""

import gzip
import io

import numpy as np
import pandas as pd
import pytest

from duet_core import TableOptions
from duet_core.errors import DataError
from duet_core.tables import read_table

HOURS = pd.date_range("2024-07-01", "2024-08-04 23:00", freq="h")  # five weeks from a Monday


def read(source, known=(), **options):
    source = io.BytesIO(source.encode()) if isinstance(source, str) else source
    return read_table(source, TableOptions(**options), known=known)


def tens(times, **more):
    return pd.DataFrame({"time": times, "x": 10.0} | more)


@pytest.mark.parametrize("how", ["sum", "mean"])
@pytest.mark.parametrize(
    ("first", "last", "days"),
    [("07-01", "08-04", 35), ("07-01", "07-30 10:00", 29), ("07-01 12:00", "08-04", 34)],
)
def test_partial_bins_of_opening_hours_are_dropped(first, last, days, how, caplog):
    open_hours = HOURS[(HOURS.hour >= 9) & (HOURS.hour <= 17)].to_series()
    table = read(tens(open_hours[f"2024-{first}" : f"2024-{last}"].index), resample=f"D:{how}")
    assert table.values[:, 0].tolist() == [90 if how == "sum" else 10] * days
    assert ("left out the" in caplog.text) == (days < 35)


def test_a_short_saturday_is_whole_and_a_tuesday_of_its_length_is_not():
    times = HOURS[(HOURS.hour >= 9) & (HOURS.hour <= np.where(HOURS.day_of_week == 5, 12, 17))]
    assert read(tens(times[times < "2024-08-04"]), resample="D:sum").values[-1, 0] == 40
    assert read(tens(times[times < "2024-07-30 13:00"]), resample="D:sum").values[-1, 0] == 90


def test_a_month_that_starts_late_is_dropped_unless_only_its_last_value_counts():
    frame = tens(pd.date_range("2023-01-10", "2023-06-30"))
    assert read(frame, resample="M:sum").values[:, 0].tolist() == [280, 310, 300, 310, 300]
    assert len(read(frame, resample="M:last").values) == 6


def test_a_sensor_that_stops_in_a_bin_loses_that_bin_and_gains_no_zero():
    frame = pd.concat([tens(HOURS, id="a"), tens(HOURS[HOURS < "2024-08-02 06:00"], id="b")])
    table = read(frame, resample="D:sum", id_column="id")
    assert (np.diff(table.offsets).tolist(), set(table.values[:, 0])) == ([35, 32], {240})


@pytest.mark.parametrize("clock", ["0h", "13h"])
def test_quiet_entities_sell_nothing_and_a_long_silence_is_a_withdrawal(clock, caplog):
    days = pd.date_range("2024-04-01", "2024-07-19") + pd.Timedelta(clock)
    days = days[np.arange(len(days)) % 9 != 4]  # as in a list of sales, where days are absent
    silences = {"busy": 0, "quiet": 2, "quieter": 4, "withdrawn": 53}
    frame = pd.concat(tens(days[: len(days) - n], id=name) for name, n in silences.items())
    table = read(frame, resample="D:sum", id_column="id", rows_are="events")
    assert table.axis.texts(table.last_ticks) == ["2024-07-19"] * 3 + ["2024-05-21"]
    assert table.entity(2).values[-5:, 0].tolist() == [10, 0, 0, 0, 0]
    assert "'withdrawn' have no rows at the table's end, and are taken as ended" in caplog.text


@pytest.mark.parametrize("weekday", range(7))
def test_a_week_has_its_event_on_whichever_day_it_falls(weekday):
    days = pd.date_range("2024-07-01", periods=28)
    events = np.where(np.arange(28) == 7 + weekday, "Fair", "")
    table = read(tens(days, event=events), known=["event"], resample="W:sum")
    names = [table.known[0].categories[int(code)] for code in table.cells[:, 1]]
    assert names == ["(empty)", "Fair", "(empty)", "(empty)"]


def test_categories_that_a_bin_loses_are_noted(caplog):
    frame = tens(pd.date_range("2024-07-01", periods=28), sky=["sun", "rain"] * 14)
    read(frame, known=["sky"], resample="W:sum")
    assert "4 bins hold several categories" in caplog.text


def test_a_stray_saturday_is_named_and_never_filled_around():
    days = pd.bdate_range("2024-01-01", periods=100).union([pd.Timestamp("2024-03-09")])
    with pytest.raises(DataError, match="2024-03-09 on line 52 is a Saturday"):
        read(tens(days).to_csv(index=False), fill=True)


@pytest.mark.parametrize("footer", ["Totals,30", "Sum,30\nMean,15", "Source: us,"])
def test_a_footer_is_never_advised_to_become_a_gap(footer):
    with pytest.raises(DataError, match="remove the row") as caught:
        read("hour,x\n" + "1,10\n3,20\n" * 3 + footer)
    assert "--missing" not in str(caught.value)


def test_one_part_of_an_id_may_be_empty_but_not_all():
    rows = "land,district,date,x\n" + "".join(
        f"{name},2024-01-0{day},1\n" for name in ("A,", "B,East") for day in (1, 2)
    )
    assert read(rows, id_column="land,district").ids.tolist() == ["A / ", "B / East"]
    with pytest.raises(DataError, match="every id column is empty on line 6"):
        read(rows + ",,2024-01-01,1", id_column="land,district")


@pytest.mark.parametrize("form", [None, "%m/%d/%Y %H:%M"])
def test_hour_24_and_an_hour_marked_dst_are_read_with_a_zone(form):
    hours = [f"{hour:02}:00" for hour in range(1, 25)]
    times = [f"10/31/2021 {hour}" for hour in [*hours[:3], "03:00 DST", *hours[3:]]]
    rows = "time,x\n" + "".join(f"{time},{3 * row}\n" for row, time in enumerate(times))
    with pytest.raises(DataError, match="--timezone.*--hour-ending"):
        read(rows, time_format=form)
    table = read(rows, time_format=form, timezone="Europe/Berlin", hour_ending=True)
    assert table.values[:, 0].tolist() == list(range(0, 75, 3))
    assert table.axis.describe(table.ticks[-1]) == "2021-10-31 23:00:00+01:00"


CLEAN = "id,date,x\n" + "".join(
    f"{name},2024-01-0{day},{day * size}\n"
    for name, size in (("a b", 2), ("c", 3))
    for day in (1, 2, 3)
)
HEADER, *BODY = CLEAN.splitlines(keepends=True)


@pytest.mark.parametrize(
    "saved",
    [
        *(
            HEADER + units + "\n" + "".join(BODY)
            for units in (
                ",,kWh",
                "name,weekday,1000",
                "-,-,%",
                "text,date,m3",
                "(id),(YYYY-MM-DD),(kWh)",
                ",,1/s",
            )
        ),
        HEADER + "code,Series code,000123\n" + "".join(BODY),
        CLEAN.replace("a b", "a\xa0b", 1),
        CLEAN.replace(",", ";").replace("\n", ",,\n") + ";;,,\n",
        CLEAN.replace(",", ";").replace("\n", ";;,,\n"),
    ],
)
def test_a_panel_as_it_is_saved_reads_as_the_clean_one(saved):
    table = read(saved, id_column="id")
    assert (table.ids.tolist(), table.channels) == (["a b", "c"], ("x",))
    assert table.values[:, 0].tolist() == [2, 4, 6, 3, 6, 9]


def test_a_quoted_tab_in_a_long_comma_file_is_no_delimiter(tmp_path):
    frame = tens(pd.date_range("2020-01-01", periods=9000, freq="h"))
    title = 'Site:,"Hill\t",\n\n'
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress((title + frame.to_csv(index=False)).encode()))
    assert read(tmp_path / "t.csv.gz").values.shape == (9000, 1)


def test_too_many_series_are_told_to_become_a_panel():
    frame = pd.DataFrame({"unique_id": range(10_001), "ds": "2024-01-01", "y": 1.0})
    with pytest.raises(DataError, match="--id-column unique_id"):
        read(frame)
