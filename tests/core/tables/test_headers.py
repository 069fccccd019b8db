"""Headers and time columns as offices and archives write them read as the clean table does."""

import io

import numpy as np
import pandas as pd
import pytest

from duet_core import TableOptions
from duet_core.data.schema import Split
from duet_core.errors import DataError
from duet_core.preparation.schemas import schema_of
from duet_core.tables import read_table
from tests.support import FIXTURES

MONTHS = pd.date_range("2019-01", "2021-12", freq="MS")
QUARTERS = pd.date_range("2015-01", "2021-04", freq="QS")
DAYS = pd.date_range("2024-01-20", periods=30)
HOURS = pd.date_range("2024-01-31 00:50", periods=60, freq="h")
ROMAN = ("I", "II", "III", "IV")
GERMAN = "Januar Februar März April Mai Juni Juli August September Oktober November Dezember"


def read(source, schema=None, **options):
    source = io.BytesIO(source.encode()) if isinstance(source, str) else source
    return read_table(source, TableOptions(**options), schema)


def level(time):
    """Give each time a value of its own, so that a row in the wrong place shows."""
    return time.year - 2000 + time.month + time.day + time.hour + 0.5


def text(header, times, spell, footer=""):
    return "\n".join([header, *(spell(time, level(time)) for time in times), footer])


def year_on(is_shown, time):
    return time.year if is_shown else ""


PUBLISHED = {
    "a buoy": (
        HOURS,
        "#YY  MM DD hh mm y\n#yr  mo dy hr mn degC",
        lambda t, y: f"{t:%Y %m %d %H %M} {y}",
    ),
    "a buoy with short years": (
        HOURS.floor("h"),
        "YY MM DD hh y",
        lambda t, y: f"{t:%y %m %d %H} {y}",
    ),
    "a buoy with commas": (DAYS, "#YY,MM,DD,y", lambda t, y: f"{t:%Y,%m,%d},{y}"),
    "unnamed months": (MONTHS, "Index;;\n;;y\n;;2020=100", lambda t, y: f"{t:%Y;%B};{y}"),
    "unnamed German months": (
        MONTHS,
        "Tabelle 1\n;;y\n;;in (%)",
        lambda t, y: f"{t.year};{GERMAN.split()[t.month - 1]};{y}".replace(".", ","),
    ),
    "unnamed month numbers": (MONTHS, ",,y", lambda t, y: f"{t.year},{t.month},{y}"),
    "unnamed quarters": (QUARTERS, ";;y\n;;EUR", lambda t, y: f"{t.year};{t.quarter}. Quartal;{y}"),
    "German names": (MONTHS, "Jahr,Monat,y", lambda t, y: f"{t.year},{t.month},{y}"),
    "an odd year beside months": (MONTHS, "Ref,Sub,y", lambda t, y: f"{t:%Y,%b},{y}"),
    "a label beside its parts": (
        MONTHS,
        "Series ID,Year,Period,Label,y",
        lambda t, y: f"CU00,{t:%Y,M%m,%Y %b},{y}",
    ),
    "an empty note": (
        MONTHS,
        "Title,y\nCDID,D7G7\nImportant notes,",
        lambda t, y: f"{t:%Y %b},{y}",
    ),
    "days under an odd name": (DAYS, "snapshot,y", lambda t, y: f"{t:%Y%m%d},{y}"),
    "months under an odd name": (MONTHS, "y,ref month", lambda t, y: f"{y},{t:%Y%m}"),
    "names in a comment": (DAYS, "# Made by hand\n# date y", lambda t, y: f"{t:%F} {y}"),
    "Roman quarters": (QUARTERS, ",,y", lambda t, y: f"{t.year},{ROMAN[t.quarter - 1]},{y}"),
    "German months": (
        MONTHS,
        "Monat,y",
        lambda t, y: f"{GERMAN.split()[t.month - 1]} {t.year},{y}",
    ),
    "a spreadsheet's days": (DAYS, "Datum,y", lambda t, y: f"{45311 + (t - DAYS[0]).days},{y}"),
    "a year on each Q1": (
        QUARTERS,
        "Year,Quarter,y",
        lambda t, y: f"{year_on(t.month == 1, t)},Q{t.quarter},{y}",
    ),
    "an unnamed year on each Q1": (
        QUARTERS,
        ",,y",
        lambda t, y: f"{year_on(t.month == 1, t)},Q{t.quarter},{y}",
    ),
    "a year on each January": (
        MONTHS,
        "Year,Month,y",
        lambda t, y: f"{year_on(t.month == 1, t)},{t:%b},{y}",
    ),
    "a year before each Q1": (
        QUARTERS,
        "Quarter,y",
        lambda t, y: f"{year_on(t.month == 1, t)} Q{t.quarter},{y}",
    ),
    "a year after each January": (
        MONTHS,
        "Month,y",
        lambda t, y: f"{t:%b} {year_on(t.month == 1, t)},{y}",
    ),
}


@pytest.mark.parametrize("order", [1, -1], ids=["oldest first", "newest first"])
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_table_reads_as_the_clean_one(name, order):
    times, header, spell = PUBLISHED[name]
    source = text(header, times[::order], spell)
    table = read(source)
    for reading in (table, read(source, schema_of(table, Split(), None))):
        assert reading.channels == ("y",)
        assert reading.axis.times(reading.ticks).tolist() == times.tolist()
        assert reading.values[:, 0].tolist() == [level(time) for time in times]


@pytest.mark.parametrize("first_change", [".", "1.5", ""])
def test_two_header_lines_over_an_unnamed_year_and_month(first_change):
    source = (FIXTURES / "faults" / "year-and-month-name.csv").read_text()
    table = read(source.replace("90.0;.", f"90.0;{first_change}", 1))
    assert table.channels == ("Index", "Yearly change")
    assert (table.axis.describe(table.ticks[0]), table.values[0, 0]) == ("2015-01-01", 90)


@pytest.mark.parametrize(
    "footer", ["__________\n(c) An office\nAs of: 1 May 2024", "\nSource: us,"]
)
def test_notes_that_are_set_off_from_the_table_are_left_out(footer):
    assert len(read(text("date,y", DAYS, lambda t, y: f"{t:%F},{y}", footer)).values) == 30


def test_a_buoys_own_mark_for_no_value_is_advised():
    source = text(
        "#YY MM DD hh mm y TIDE\n#yr mo dy hr mn m ft",
        HOURS,
        lambda t, y: f"{t:%Y %m %d %H %M} {'MM' if t == HOURS[5] else y} MM",
    )
    with pytest.raises(DataError, match="--missing MM"):
        read(source)
    assert np.flatnonzero(np.isnan(read(source, missing="MM").values[:, 0])).tolist() == [5]


@pytest.mark.parametrize("header", ["Title,y\nImportant notes,", "Ref,y", "FY (ending),y", ",y"])
def test_years_under_any_name_put_the_rows_in_order(header):
    years = pd.date_range("2001", "2020", freq="YS")
    table = read(text(header, years[::-1], lambda t, y: f"{t.year},{y}"))
    assert (table.channels, table.ticks.tolist()) == (("y",), years.year.tolist())
    assert table.values[:, 0].tolist() == [level(year) for year in years]
    assert table.time_column != "Important notes"


def test_seasons_that_span_two_years_count_as_their_start():
    rows = [f"{year}/{year - 1999:02},1.5" for year in range(2000, 2010)]
    assert read("\n".join(["Season,y", *rows])).ticks.tolist() == list(range(2000, 2010))


def test_unix_times_and_elapsed_seconds_under_odd_names():
    table = read(text("created,y", HOURS[::-1], lambda t, y: f"{t.timestamp():.0f},{y}"))
    assert (table.channels, table.axis.frequency) == (("y",), "h")
    table = read(pd.DataFrame({"y": np.sin(range(20)), "Time (s)": np.arange(20) / 4}))
    assert (table.channels, table.time_column) == (("y",), "Time (s)")


@pytest.mark.parametrize(
    "frame",
    [
        {"bytes": 10**9 + np.arange(20) ** 3},
        {"price": [1990, 2010, 1950, 2020, 1985] * 4},
        {"response time": np.arange(20) % 7},
        {"yy": np.arange(20) % 7},
    ],
    ids=lambda frame: next(iter(frame)),
)
def test_readings_that_only_resemble_times_stay_channels(frame):
    assert read(pd.DataFrame(frame).assign(y=1.5)).channels == (*frame, "y")


def test_a_frame_with_a_year_on_each_first_quarter():
    years = np.where(QUARTERS.month == 1, QUARTERS.year, np.nan)
    table = read(pd.DataFrame({"year": years, "quarter": QUARTERS.quarter, "y": 1.5}))
    assert table.axis.times(table.ticks).tolist() == QUARTERS.tolist()


def test_a_year_on_a_row_of_its_own_above_its_quarters():
    rows = [f"{year},,9\n,Q1,1\n,Q2,2\n,Q3,3\n,Q4,4\n" for year in (2020, 2021)]
    table = read("Year,Quarter,y\n" + "".join(rows))
    assert (table.axis.frequency, table.values[:, 0].tolist()) == ("Q", [1, 2, 3, 4] * 2)


def test_a_year_that_is_never_given_is_not_made_up():
    def spell(time, y):
        return f"{year_on(time.month == 1 and time.year != 2018, time)},Q{time.quarter},{y}"

    with pytest.raises(DataError, match="Write the year on every row"):
        read(text("Year,Quarter,y", QUARTERS, spell))


@pytest.mark.parametrize(
    "units",
    [
        ",,-",
        "-,-,-",
        ",,1000",
        ",,'000",
        ",,%",
        "id,YYYY,1000 t",
        "n/a,,kWh",
        ",,2020=100",
        ",,0-100",
    ],
)
@pytest.mark.parametrize("times", [DAYS.strftime("%F"), range(1990, 2020)], ids=["days", "years"])
def test_a_row_of_units_under_a_panels_header(times, units):
    rows = [f"{name},{time},{size}.5" for size, name in enumerate("ab") for time in times]
    table = read("\n".join(["shop,time,y", units, *rows]), id_column="shop")
    assert (table.ids.tolist(), table.values[:, 0].tolist()) == (
        ["a", "b"],
        [0.5] * 30 + [1.5] * 30,
    )


@pytest.mark.parametrize("spelling", ["north,{:%F},{}", "{:%Y;%B};{};.", "{:%d %b %Y},{}"])
def test_a_row_of_data_is_never_taken_for_the_names(spelling):
    rows = [spelling.format(time, level(time)) for time in MONTHS]
    source = "\n".join([rows[0], *(row.replace(";.", ";1") for row in rows[1:])])
    with pytest.raises(DataError, match="line 1 holds values, not column names"):
        read(source)
