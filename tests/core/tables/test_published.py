"""Tables in the shapes that statistics offices publish, and sums over bins."""

import io

import numpy as np
import pandas as pd
import pytest

from duet_core import TableOptions
from duet_core.data.schema import Split
from duet_core.errors import DataError
from duet_core.preparation.schemas import schema_of
from duet_core.tables import encode, latest_windows, read_table, windows_in
from tests.support import FIXTURES


def read(source, schema=None, **options):
    source = io.BytesIO(source.encode()) if isinstance(source, str) else source
    return read_table(source, TableOptions(**options), schema)


def last_time(table):
    return table.axis.describe(table.last_ticks[0])


@pytest.mark.parametrize(
    ("name", "channels", "frequency", "last", "value"),
    [
        ("year-and-week.csv", ("visits",), "W", "2024-01-22", 446),
        ("years-quarters-months.csv", ("share",), "M", "2023-07-01", 19.8),
        ("many-notes.csv", ("Share of empty berths",), "M", "2023-06-01", None),
        ("aligned-columns.txt", ("high", "low", "frosts"), "M", "2022-12-01", 8.1),
        ("aligned-marked.txt", ("high", "low", "frosts"), "M", "2022-12-01", 8.1),
    ],
)
def test_a_published_table_reads_with_no_flag(name, channels, frequency, last, value):
    table = read(FIXTURES / "faults" / name)
    again = read(FIXTURES / "faults" / name, schema_of(table, Split(), None))
    for one in (table, again):
        assert (one.channels, one.axis.frequency, last_time(one)) == (channels, frequency, last)
        assert one.faults is None
        assert value in (None, one.values[-1, 0])


@pytest.mark.parametrize(
    ("name", "spell", "frequency"),
    [
        ("Quarter", lambda time: time.quarter, "QS"),
        ("qtr", lambda time: f"Q{time.quarter}", "QS"),
        ("Period", lambda time: f"M{time.month:02}", "MS"),
        ("Period", lambda time: f"Q{time.quarter:02}", "QS"),
        ("DOY", lambda time: time.day_of_year, "D"),
    ],
)
def test_a_year_joins_its_finer_part(name, spell, frequency):
    times = pd.date_range("2019-10-01", periods=120, freq=frequency)
    frame = pd.DataFrame({"Year": times.year, name: times.map(spell), "y": np.sin(range(120))})
    table = read(frame.to_csv(index=False))
    assert table.channels == ("y",)
    assert table.axis.times(table.ticks).tolist() == times.tolist()


def test_a_year_beside_an_unknown_part_names_a_way_on():
    frame = pd.DataFrame({"year": np.arange(52) // 13 + 2020, "lunar": np.arange(52) % 13})
    with pytest.raises(DataError, match=r"more than once.*finer part.*--ignore-time"):
        windows_in(read(frame.assign(y=1.5)), 12, 3, Split(), "train")


def test_decades_of_years_above_the_quarters_are_left_out():
    years = [f"{year},1.5" for year in range(1970, 2020)]
    quarters = [f"{year} Q{part},2.5" for year in range(1970, 2020) for part in (1, 2, 3, 4)]
    table = read("\n".join(["Title,rate", *years, *quarters]))
    assert (table.axis.frequency, table.values[:, 0].tolist()) == ("Q", [2.5] * 200)


def test_aligned_columns_take_marks_and_never_shift_a_cell():
    lines = ["year  month  rain  sun", *(f"2020  {month}  {month}.5  7.0" for month in range(1, 9))]
    table = read("\n".join([*lines, "2020  9  ---  8.5#", "2020  10  1.5*  9.0  Not yet final"]))
    np.testing.assert_equal(table.values[-2:], [[np.nan, 8.5], [1.5, 9]])
    with pytest.raises(DataError, match="line 10 has too few cells"):
        read("\n".join([*lines, "2020  9       8.5", "2020  10  1.5  9.0"]))


def test_one_column_of_spaced_thousands_stays_one():
    assert read("daily sales\n1 234\n2 345\n3 456\n").values[:, 0].tolist() == [1234, 2345, 3456]


HOURS = pd.date_range("2024-01-01", periods=24 * 84, freq="h")
HIRES = pd.DataFrame({"time": HOURS, "hires": HOURS.hour + 1.0})  # 300 a day


@pytest.mark.parametrize("overlap", [48, len(HIRES)])
def test_overlapping_exports_are_never_summed_twice(overlap):
    twice = pd.concat([HIRES, HIRES[-overlap:]])
    with pytest.raises(DataError, match=r"more than once.*--duplicates"):
        read(twice, resample="D:sum")
    assert set(read(twice, resample="D:sum", duplicates="last").values[:, 0]) == {300}


def test_a_short_bin_of_regular_rows_is_a_gap():
    lacking = HIRES[(HOURS.day_of_year != 83) | (HOURS.hour < 6) | (HOURS.hour > 20)]
    with pytest.raises(DataError, match="2024-03-23"):
        latest_windows(read(lacking, resample="D:sum"), 7)
    assert last_time(read(lacking[:-24], resample="D:sum")) == "2024-03-22"


def test_a_shop_that_reports_late_or_skips_a_day_does_not_sell_nothing():
    skipping = HIRES[HOURS.day_of_year != 40]
    shops = pd.concat([HIRES.assign(id="a"), HIRES[:-48].assign(id="b"), skipping.assign(id="c")])
    table = read(shops, resample="D:sum", id_column="id")
    assert np.diff(table.offsets).tolist() == [84, 82, 84]
    assert (np.nanmin(table.values), np.isnan(table.values).sum()) == (300, 1)


def test_one_outage_does_not_excuse_a_partial_last_bin():
    cut = HIRES[~HOURS.day_of_year.isin([14, 84]) | (HOURS.hour < 8)]
    assert last_time(read(cut, resample="D:sum")) == "2024-03-23"


def test_opening_hours_closed_days_and_clock_changes_are_no_gaps():
    hours = pd.date_range("2024-02-05", "2024-04-27 23:00", freq="h", tz="Europe/Berlin")
    always = read(pd.DataFrame({"time": hours, "y": 1.0}), resample="D:sum")
    assert set(always.values[:, 0]) == {23, 24}
    closing = np.select([hours.day_of_week == 6, hours.day_of_week == 5], [0, 13], 18)
    shop = pd.DataFrame({"time": hours[(hours.hour >= 9) & (hours.hour < closing)], "y": 1.0})
    assert read(shop, resample="D:sum").values[-7:, 0].tolist() == [0, 9, 9, 9, 9, 9, 4]


def test_events_keep_their_repeats_and_their_zeros():
    counts = np.random.default_rng(0).poisson(3, len(HOURS)) * (HOURS.day_of_year != 40)
    table = read(pd.DataFrame({"time": HOURS.repeat(counts), "y": 1.0}), resample="D:sum")
    assert table.values[:, 0].tolist() == counts.reshape(-1, 24).sum(1).tolist()


def test_a_sentinel_is_never_summed():
    with pytest.raises(DataError, match="--missing"):
        read(HIRES.assign(hires=HIRES.hires.mask(HIRES.index == 99, -9999)), resample="D:sum")


@pytest.mark.parametrize("frequency", ["15min", "D", "2W", "B", "ME", "QS"])
def test_one_row_items_take_the_frequency_of_the_model(frequency):
    frame = pd.DataFrame({"time": pd.date_range("2024-01-01", periods=30, freq=frequency), "y": 1})
    schema = schema_of(read(frame.assign(id="a"), id_column="id"), Split(), None)
    table = read(pd.concat([frame[9:10].assign(id=name) for name in "bc"]), schema)
    assert table.axis.times(table.last_ticks + table.axis.step).tolist() == [frame.time[10]] * 2


def test_ids_come_back_as_they_were_written():
    table = read("id,y\n-5,1\n'=x,2\n=x,3\nb,4\n", id_column="id")
    assert sorted(table.ids) == ["'=x", "-5", "=x", "b"]
    assert encode(pd.DataFrame({"id": ["-5", "-5+x"]}), "csv") == b"id\n-5\n'-5+x\n"


def test_second_orders_holidays_and_short_quarters_are_summed():
    days = pd.DataFrame({"time": pd.date_range("2018-01-01", periods=700), "y": 1.0})
    orders = pd.concat([days, days[::10].assign(y=2.0)])
    assert read(orders, resample="D:sum", rows_are="events").values.sum() == 840
    working = days[(days.time.dt.day_of_week < 5) & (days.index % 70 != 30)]
    assert set(read(working, resample="W:sum").values[:, 0]) == {4, 5}
    sundays = pd.DataFrame({"time": pd.date_range("2010-01-03", periods=520, freq="W"), "y": 1.0})
    assert set(read(sundays, resample="Q:sum").values[:, 0]) == {12, 13, 14}


def test_a_fixed_amount_is_no_sentinel():
    amounts = {"item": np.arange(90) % 10 // 9 * 999, "refund": np.resize([5, 70, 31, -100], 90)}
    assert read(pd.DataFrame(amounts)).faults is None


def test_an_entity_with_only_coarser_periods_is_never_dropped():
    rows = [*(f"a,2010-{n:02},1" for n in range(1, 13)), *(f"b,2010Q{n},2" for n in (1, 2, 3))]
    with pytest.raises(DataError, match="'b' has coarser periods"):
        read("\n".join(["id,date,y", *rows]), id_column="id")


MONTHS = pd.date_range("2019-01", "2022-12", freq="MS")


def lines(*parts):
    return "\n".join(line for part in parts for line in ([part] if isinstance(part, str) else part))


@pytest.mark.parametrize(
    "text",
    [
        lines("YR MON y", (f"{t.year} {t.month} {t.month}.5" for t in MONTHS[::-1])),
        lines("# A note", "# year  month  y", (f"{t:%Y  %m}  {t.month}.5" for t in MONTHS)),
        lines(
            "A station at 507800 east and 176700 north",
            "An estimate is marked with a star.",
            "yyyy  mm  y",
            "  degC",
            (f"{t:%Y  %m}  {t.month}.5#" for t in MONTHS),
        ),
        lines(
            "Year,Period,y", (f"{y},M{m:02},{m}.5" for y in MONTHS.year[::12] for m in range(1, 14))
        ),
        lines(
            "Year,Month,y",
            (f"{t:%Y,%b},{t.month}.5" for t in MONTHS),
            "2021,Total,9",
            "2022,Total,9",
        ),
        lines("Month,y", (f"{t:%b %Y} [p],{t.month}.5 b" for t in MONTHS)),
        lines("UPDATED,TIME_PERIOD,y", (f"14/07/23,{t:%Y-%m},{t.month}.5" for t in MONTHS)),
    ],
    ids=["short names", "marked names", "station", "M13", "totals", "footnotes", "SDMX"],
)
def test_other_offices_months_read_as_clean_ones(text):
    table = read(text)
    assert (table.channels, last_time(table)) == (("y",), "2022-12-01")
    assert table.values[:, 0].tolist() == (MONTHS.month + 0.5).tolist()


def test_half_years_and_fiscal_years():
    halves = read(lines("time,y", (f"{y}-S{s},{s}.5" for y in range(2000, 2005) for s in (1, 2))))
    assert (halves.axis.frequency, last_time(halves)) == ("2Q", "2004-07-01")
    years = read(lines("Year,y", (f"{y}/{(y + 1) % 100:02},1.5" for y in range(2000, 2012))))
    assert years.ticks.tolist() == [*range(2000, 2012)]
    with pytest.raises(DataError, match="seems to be fiscal"):
        read(lines("Year,Month,y", (f"{t.year - (t.month < 4)},{t:%B},1.5" for t in MONTHS)))


def test_rain_in_mm_beside_a_year_is_a_channel():
    assert read(lines("Year,mm", (f"{y},{y % 7}00" for y in range(2000, 2020)))).channels == ("mm",)


def test_a_week_that_its_year_has_in_no_calendar_is_the_one_blamed():
    with pytest.raises(DataError, match="'2013-W53' on line 54, which is not a date"):
        read(lines("Year,Week,y", (f"2013,{week},1.5" for week in range(1, 54))))


def test_overlapping_exports_of_working_days_are_not_summed_twice():
    days = pd.DataFrame({"time": pd.bdate_range("2022-01-03", "2023-12-29"), "y": 100})
    overlapping = pd.concat([days, days[-60:]])
    with pytest.raises(DataError, match="summed twice"):
        read(overlapping, resample="M:sum")
    assert read(overlapping, resample="M:sum", duplicates="last").values[-1, 0] == 2100


def test_readings_that_lose_a_few_rows_have_a_gap_only_in_a_half_empty_bin():
    hours = pd.DataFrame({"time": pd.date_range("2023-01-02", periods=24 * 70, freq="h"), "y": 1})
    lost = [*range(60, 1600, 61), *range(24 * 68 + 6, 24 * 68 + 21)]
    totals = read(hours.drop(lost), resample="D:sum").values[:, 0]
    assert np.flatnonzero(np.isnan(totals)).tolist() == [68]
