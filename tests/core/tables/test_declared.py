"""Awkward tables: what has one reading gets it, and a doubt names the flag that settles it."""

import io
import re

import numpy as np
import pandas as pd
import pytest

from duet_core import TableOptions
from duet_core.data.schema import Split
from duet_core.errors import ConfigError, DataError
from duet_core.preparation.schemas import schema_of
from duet_core.tables.reader import read_table
from duet_core.tables.windowing import windows_in
from tests.support import make_frame

HOURLY = make_frame(72, start="2023-05-20", names=["in", "out"])
DAILY = make_frame(31, "D", start="2019-03-01", names=["in", "out"])
AUTUMN = make_frame(72, start="2023-10-28", names=["in", "out"], tz="Europe/Paris")
BODY = HOURLY.to_csv(index=False, header=False)
PLAIN = "date,in,out\n" + BODY


def read(source, schema=None, **options):
    source = source.encode() if isinstance(source, str) else source
    source = io.BytesIO(source) if isinstance(source, bytes) else source
    return read_table(source, TableOptions(**options), schema)


def csv(frame, **options):
    return frame.to_csv(index=False, **options)


def spelled(frame, form):
    return csv(frame.assign(date=frame.date.dt.strftime(form)))


def by_hour(offset, name="Hour", form="{}"):
    hours = (HOURLY.date.dt.hour + offset).map(form.format)
    return csv(HOURLY.assign(date=HOURLY.date.dt.strftime("%d.%m.%Y"), **{name: hours}))


def periods(frame, form, joint):
    start, end = (one.dt.strftime(form) for one in (frame.date, frame.date + pd.Timedelta("1h")))
    return csv(frame.assign(date=start + joint + end))


def across(frame, names):
    turned = frame.drop(columns="date").T.set_axis(names, axis=1)
    return turned.rename_axis("meter").reset_index()


def workbook(**sheets):
    buffer = io.BytesIO()
    with pd.ExcelWriter(buffer, engine="openpyxl") as book:
        for name, frame in sheets.items():
            frame.to_excel(book, sheet_name=name, index=False, startrow=2)
            book.sheets[name]["A1"] = "Meter readings"
    return buffer.getvalue()


def assert_same(table, frame):
    assert table.channels == tuple(frame.columns[1:])
    np.testing.assert_allclose(table.values, frame.iloc[:, 1:].astype(float))
    assert list(table.axis.times(table.ticks)) == list(frame.iloc[:, 0])


MIDNIGHT = HOURLY.date.dt.hour == 0
AS_24 = (HOURLY.date - pd.Timedelta("1D")).dt.strftime("%Y-%m-%d 24:00:00")
PLAINLY = {
    "hours from 0": (by_hour(0), HOURLY),
    "hours as spans": (by_hour(0, "slot", "{0:02}:00-{0:02}:59"), HOURLY),
    "24:00": (csv(HOURLY.assign(date=HOURLY.date.astype(str).mask(MIDNIGHT, AS_24))), HOURLY),
    "dotted clock": (spelled(HOURLY, "%d/%m/%Y %H.%M.%S"), HOURLY),
    "dotted clock apart": (by_hour(0, "Ora", "{:02}.00.00"), HOURLY),
    "periods": (periods(HOURLY, "%d/%m/%Y %H:%M", " \u2013 "), HOURLY),
    "ISO periods": (periods(HOURLY, "%Y-%m-%dT%H:%M", "/"), HOURLY),
    "zone letters": (spelled(AUTUMN, "%Y-%m-%d %H:%M:%S %Z"), AUTUMN),
    "zone letters in brackets": (spelled(AUTUMN, "%d.%m.%Y %H:%M (%Z)"), AUTUMN),
    "spaced dates": (spelled(DAILY, "%Y %m %d"), DAILY),
    "spaced, day first": (spelled(DAILY, "%-d %-m %Y"), DAILY),
    "units": ("date,in,out\n[UTC],[kW],[1/s]\n" + BODY, HOURLY),
    "units under an empty cell": ("date,in,out\n,%,\u00b0C\n" + BODY, HOURLY),
    "ticker lines": ("Price,in,out\nTicker,AB,AB\nDatetime,,\n" + BODY, HOURLY),
    "logger": ("TOA5,mast,CR1000,4711,Std.32\nTIMESTAMP,in,out\nTS,V,V\n,Avg,Max\n" + BODY, HOURLY),
    "a small table above": ("lat,lon,alt\n1.5,2.5,30\n\n" + PLAIN, HOURLY),
    "comments": ("# a, b, c\n#\n# 2023, by hand, checked\n" + PLAIN, HOURLY),
    "row names": ("date,in,out\n" + HOURLY.set_axis(range(1, 73)).to_csv(header=False), HOURLY),
    "percent": (csv(HOURLY.assign(out=HOURLY.out.map("{} %".format))), HOURLY),
    "constant text": (csv(HOURLY.assign(unit="kWh")), HOURLY),
    "row counter": (csv(HOURLY.assign(record=range(4001, 4073))[::-1]), HOURLY),
    "trailing placeholders": (PLAIN + "2023-05-23 00:00:00,NA,\n2023-05-23 01:00:00,-,-\n", HOURLY),
    "workbook": (workbook(Data=HOURLY), HOURLY),
    "truth values": (csv(DAILY.assign(out=DAILY.out > 20)), DAILY.assign(out=DAILY.out > 20)),
}


@pytest.mark.parametrize("name", PLAINLY)
def test_a_table_with_one_sensible_reading_gets_it_at_training_and_after(name):
    source, clean = PLAINLY[name]
    table = read(source)
    assert_same(table, clean)
    assert_same(read(source, schema_of(table, Split(), None)), clean)


JITTER = pd.to_timedelta(np.random.default_rng(0).integers(-90, 90, 72), "s")
EVENTS = pd.concat(
    HOURLY.assign(date=HOURLY.date + pd.Timedelta(minutes=at) + JITTER / 2, out=HOURLY.out / 4)
    for at in (7, 22, 37, 52)
).assign(**{"in": lambda frame: frame["in"] / 4})
STEPS = DAILY.assign(date=range(1, 32))
WEEK_LIKE = DAILY.assign(date=range(201_901, 201_932)).rename(columns={"date": "time"})
SECONDS = DAILY.assign(date=50_000 + np.arange(31) / 64).rename(columns={"date": "time"})
GAPPY = HOURLY.assign(out=HOURLY.out.mask(HOURLY.index % 9 == 4))
IN_DOUBT = {
    "marker": (csv(GAPPY, na_rep="n.d."), {"missing": "n.d."}, GAPPY),
    "hours to 24": (by_hour(1, "HE"), {"hour_ending": True}, HOURLY),
    "a word": (
        spelled(HOURLY, "%Y-%m-%d %H:%M LOC"),
        {"time_format": "%Y-%m-%d %H:%M LOC"},
        HOURLY,
    ),
    "year first": (spelled(DAILY, "%y/%m/%d"), {"time_format": "%y/%m/%d"}, DAILY),
    "a counter like weeks": (csv(WEEK_LIKE), {"time_format": "steps"}, WEEK_LIKE),
    "seconds like days": (csv(SECONDS), {"time_format": "steps"}, SECONDS),
    "jitter": (csv(HOURLY.assign(date=HOURLY.date + JITTER)), {"resample": "1h"}, HOURLY),
    "events": (csv(EVENTS), {"resample": "h:sum"}, HOURLY),
    "dates across": (
        csv(across(DAILY, DAILY.date.dt.strftime("%-m/%-d/%y"))),
        {"times_across": True},
        DAILY,
    ),
    "steps across": (
        across(DAILY, [f"Week {n}" for n in STEPS.date]),
        {"times_across": True},
        STEPS,
    ),
    "sheets": (workbook(Budget=DAILY, Real=HOURLY), {"sheet": "real"}, HOURLY),
}


@pytest.mark.parametrize("name", IN_DOUBT)
def test_a_doubt_names_its_flag_and_the_model_remembers_it_and_still_reads_a_clean_file(name):
    source, options, clean = IN_DOUBT[name]
    (flag,) = options
    with pytest.raises(DataError, match="--" + flag.replace("_", "-")) as refusal:
        read(source)
    assert "--fill" not in str(refusal.value)
    table = read(source, **options)
    schema = schema_of(table, Split(), None)
    for one in (table, read(source, schema), read(csv(clean), schema), read(clean, schema)):
        assert_same(one, clean)


@pytest.mark.parametrize(
    ("source", "phrase"),
    [
        (spelled(DAILY, "%b %d"), "no year.*--time-format"),
        (spelled(DAILY, "%-d %B"), "no year.*--time-format"),
        (csv(DAILY.assign(date=[f"{2001 + n // 4}-{n % 4 + 1}" for n in range(31)])), "2008Q1"),
        (PLAIN.replace("2023-05-21 03", "2032-05-21 03"), "2032-05-21 03:00:00 on line 29"),
        (csv(DAILY).replace("2019-03-09", "2020-03-09"), "2020-03-09 on line 10"),
        ("n,rate\n" + "7,1.101\n" * 30 + '"2,5",1.102\n', "'2,5'.*line 32"),
        ("x,y\n12%,1\n0.13,2\n14%,3\n", "'x' has a unit"),
    ],
)
@pytest.mark.parametrize("fill", [False, True])
def test_what_no_flag_should_paper_over_is_refused_even_with_fill(source, phrase, fill):
    with pytest.raises(DataError, match=phrase):
        read(source, fill=fill)


def test_excluding_the_names_does_not_turn_times_into_channels():
    for names in (DAILY.date.dt.strftime("%Y-%m-%d"), [f"d_{n}" for n in STEPS.date]):
        with pytest.raises(DataError, match="--times-across"):
            read(across(DAILY, names), exclude="meter")
    sensors = pd.DataFrame(np.random.default_rng(0).random((5, 20))).add_prefix("sensor_")
    assert len(read(sensors.assign(note=list("abcde")), exclude="note").channels) == 20


def test_times_across_with_ids_are_a_panel():
    wide = across(DAILY, DAILY.date.dt.strftime("%Y-%m-%d")).assign(region="west")
    table = read(csv(wide), times_across=True, id_column="meter")
    assert (list(table.ids), table.channels) == (["in", "out"], ("value",))
    np.testing.assert_array_equal(table.values[:, 0], [*DAILY["in"], *DAILY.out])


def test_dates_with_no_year_follow_the_files_order(caplog):
    frame = make_frame(40, "D", start="2001-12-20")
    assert_same(read(spelled(frame, "%b %d"), time_format="%b %d"), frame)
    assert "no year" in caplog.text


@pytest.mark.parametrize("value", [-9999, -99, 99999, 9.97e36])
@pytest.mark.parametrize("marks", [{}, {"sep": ";", "decimal": ","}])
def test_a_sentinel_is_a_gap_and_can_be_declared(value, marks):
    source = csv(GAPPY.fillna(value), **marks)
    assert_same(read(source), GAPPY)
    with pytest.raises(DataError, match=re.escape(f"'out' has {value} on line 6")):
        windows_in(read(source), 12, 3, Split(), "all")
    assert_same(read(source, missing=value), GAPPY)
    assert_same(read(GAPPY.fillna(value).astype({"out": "f4"}), missing=[value]), GAPPY)


def test_flags_counts_and_closed_days_are_not_taken_for_sentinels(caplog):
    generator = np.random.default_rng(0)
    columns = {
        "flag": generator.random(2000) < 0.01,
        "rain": generator.exponential(3, 2000).round(1) * (generator.random(2000) < 0.1),
        "sales": generator.normal(900, 30, 2000).round() * (np.arange(2000) % 7 > 0),
        "returns": generator.standard_t(3, 2000),
    }
    assert read(pd.DataFrame(columns)).faults is None
    assert caplog.text == ""


@pytest.mark.parametrize("days", ["Mon Tue Wed Thu Fri Sat", "Mon Tue Wed Thu Sun", "Mon Wed Fri"])
def test_a_working_week_of_any_days_goes_on_as_pandas_would(days):
    times = pd.date_range(
        "2023-01-01", periods=60, freq=pd.offsets.CustomBusinessDay(weekmask=days)
    )
    frame = make_frame(60).assign(date=times)
    table = read(csv(frame[:40]))
    assert (table.axis.frequency, table.axis.season) == (f"C({days})", len(days.split()))
    short = read(frame[37:40], schema_of(table, Split(), None))
    assert list(short.axis.times(short.ticks[-1] + np.arange(1, 21))) == list(times[40:])


def test_a_daily_model_still_takes_absent_sundays_for_gaps():
    schema = schema_of(read(DAILY), Split(), None)
    assert read(DAILY[DAILY.date.dt.day_of_week < 6], schema, fill=True).axis.frequency == "D"


@pytest.mark.parametrize(
    ("freq", "is_open"),
    [
        ("h", lambda times: times.hour.between(8, 17)),
        ("h", lambda times: times.day_of_week < 5),
        ("MS", lambda times: times.month.between(5, 9)),
    ],
)
def test_closed_times_are_never_offered_a_fill(freq, is_open):
    frame = make_frame(600, freq)
    frame = frame[is_open(frame.date.dt)]
    frame.iloc[1, 1] = np.nan
    with pytest.raises(DataError, match="--ignore-time") as refusal:
        windows_in(read(frame), 30, 3, Split(), "train")
    assert "--fill" not in str(refusal.value)


@pytest.mark.parametrize(("minutes", "bins"), [(180, 3), (165, 2), (136, 2)])
@pytest.mark.parametrize(("how", "first"), [("mean", 1.5), ("sum", 6), ("last", 3)])
def test_bins_start_at_their_label_and_only_an_unfinished_last_one_goes(minutes, bins, how, first):
    times = pd.Timestamp("2023-01-01") + pd.to_timedelta(range(0, minutes, 15), "min")
    table = read(pd.DataFrame({"time": times, "x": range(len(times))})[::-1], resample=f"1h:{how}")
    assert (len(table.values), table.values[0, 0]) == (bins, first)
    assert table.axis.describe(table.ticks[1]) == "2023-01-01 01:00:00"


def test_a_bin_with_no_event_sums_to_zero_and_has_no_mean(caplog):
    caplog.set_level("INFO")
    times = pd.to_datetime(["2023-01-05", "2023-01-20", "2023-03-02", "2023-03-31"])
    frame = pd.DataFrame({"time": times, "x": [1.0, 2, 3, 4]})
    assert read(frame, resample="M:sum").values[:, 0].tolist() == [3, 0, 7]
    assert "their sum is 0" in caplog.text
    np.testing.assert_array_equal(read(frame, resample="M:mean").values[:, 0], [1.5, np.nan, 3.5])
    with pytest.raises(ConfigError, match=":mean, :sum or :last"):
        read(frame, resample="1h:max")


def test_bins_keep_a_repeated_hours_passes_apart_and_follow_local_days():
    quarters = make_frame(288, "15min", "2023-10-28", ["x"], tz="Europe/Paris").assign(x=1.0)
    assert read(quarters, resample="h:sum").values[:, 0].tolist() == [4] * 72
    assert read(quarters, resample="D:sum").values[:, 0].tolist() == [96, 100]


def test_the_empty_row_of_a_skipped_hour_is_left_out():
    spring = make_frame(48, start="2023-03-25", tz="Europe/Paris")
    lines = spelled(spring, "%Y-%m-%d %H:%M").splitlines()
    lines.insert(27, "2023-03-26 02:00,,,")
    assert_same(read("\n".join(lines), timezone="Europe/Paris"), spring)


def test_trailing_rows_are_filled_on_request_and_a_counter_is_kept_by_name():
    table = read(PLAIN + "2023-05-23 00:00:00,,\n", fill=True)
    assert table.values[-1].tolist() == table.values[-2].tolist() == HOURLY.iloc[-1, 1:].tolist()
    counted = HOURLY.assign(n=range(72))
    kept = read(counted, columns=["n", "in"])
    assert read(counted, schema_of(kept, Split(), None)).channels == ("n", "in")


def test_one_column_of_prices_keeps_every_row():
    table = read("cost\n" + "".join(f"\u00a3{value}\n" for value in HOURLY.out))
    np.testing.assert_array_equal(table.values[:, 0], HOURLY.out)


@pytest.mark.parametrize("mark", ["|", ";", "\t"])
def test_another_delimiter_inside_ids_does_not_split_them(mark):
    table = read(csv(DAILY.assign(shop=f"a{mark}b")), id_column="shop")
    assert list(table.ids) == [f"a{mark}b"]


def test_a_parquet_folder_brings_its_partitions_as_columns(tmp_path):
    pd.concat(DAILY.assign(shop=n) for n in (10, 2)).to_parquet(tmp_path, partition_cols=["shop"])
    table = read(tmp_path, id_column="shop")
    assert sorted(table.entities.keys["shop"]) == [2, 10]
    np.testing.assert_array_equal(table.values[:31], DAILY.iloc[:, 1:])


def test_several_columns_name_an_entity_unless_one_has_that_very_name():
    pairs = [("n", 1), ("s", 1), ("n", 2)]
    panel = pd.concat(DAILY.assign(site=site, line=line) for site, line in pairs)
    assert list(read(csv(panel), id_column="site, line").ids) == ["n / 1", "n / 2", "s / 1"]
    assert list(read(DAILY.assign(**{"site,line": "x"}), id_column="site,line").ids) == ["x"]
