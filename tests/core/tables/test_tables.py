import io

import numpy as np
import pandas as pd
import polars
import pytest

from duet_core import TableOptions
from duet_core.data.schema import Schema, Split
from duet_core.errors import DataError
from duet_core.tables.reader import read_table
from duet_core.tables.windowing import latest_windows, windows_in
from tests.support import make_frame

FRAME = make_frame(40, "D").assign(c=lambda frame: (frame.c * 100).round(1))
CLEAN = FRAME.to_csv(index=False)
LONG = FRAME.melt("date", var_name="unique_id", value_name="y").rename(columns={"date": "ds"})
TWO_SITES = FRAME.assign(site=["north"] * 20 + ["south"] * 20)
SCHEMA = Schema(channels=("a", "b", "c"), frequency="D", time_column="date")


def read(source, schema=None, **options):
    source = source.encode() if isinstance(source, str) else source
    source = io.BytesIO(source) if isinstance(source, bytes) else source
    return read_table(source, TableOptions(**options), schema)


def dated(form):
    return FRAME.assign(date=FRAME.date.dt.strftime(form)).to_csv(index=False)


def grouped(thousands, decimal, separator):
    spell = str.maketrans({",": thousands, ".": decimal})
    cells = FRAME[["a", "b", "c"]].map(lambda value: f"{value:,}".translate(spell))
    return cells.set_axis(FRAME.date).to_csv(sep=separator)


SAME_TABLE = {
    "tsv": FRAME.to_csv(index=False, sep="\t"),
    "pipes": FRAME.to_csv(index=False, sep="|"),
    "semicolons and decimal commas": FRAME.to_csv(index=False, sep=";", decimal=","),
    "semicolons and points": FRAME.to_csv(index=False, sep=";"),
    "quoted decimal commas": FRAME.to_csv(index=False, decimal=","),
    "thousands commas": grouped(",", ".", ","),
    "thousands points": grouped(".", ",", ";"),
    "thousands spaces": grouped("\u202f", ",", ";"),
    "currency": FRAME.assign(c=FRAME.c.map("${:,}".format)).to_csv(index=False),
    "full-width digits": FRAME.assign(
        a=[str(v).translate({48 + n: 0xFF10 + n for n in range(10)}) for v in FRAME.a]
    ),
    "spreadsheet days": FRAME.assign(date=45_292 + np.arange(40)).to_csv(index=False),
    "byte-order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "blank rows": "\n\n" + CLEAN.replace("\n", "\n,,,\n", 3) + "\n\n",
    "titles": "Plant report; January\nExported,2024-02-10\n\n" + CLEAN,
    "padded titles": "Plant report,,,\n,,,\n" + CLEAN,
    "separator hint": "sep=;\n" + FRAME.to_csv(index=False, sep=";"),
    "padding": CLEAN.replace(",", " , "),
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "saved index": FRAME.to_csv(),
    "index saved twice": FRAME.reset_index(names="Unnamed: 0").to_csv(),
    "unnamed dates": FRAME.set_index("date").rename_axis(None).to_csv(),
    "time last": FRAME[["a", "b", "c", "date"]].to_csv(index=False),
    "newest first": FRAME[::-1].to_csv(index=False),
    **{
        form: dated(form)
        for form in (
            *("%m/%d/%Y", "%d/%m/%Y", "%d.%m.%y", "%-m/%-d/%Y %I:%M %p", "%Y/%-m/%-d 0:00"),
            *("%Y%m%d", "%d-%b-%y", "%B %d, %Y", "%a, %d %b %Y", "%Y-%m-%dT%H:%M:%S.000"),
        )
    },
    "parquet": FRAME.to_parquet(),
    "pandas": FRAME,
    "pandas index": FRAME.set_index("date"),
    "pandas periods": FRAME.set_index("date").to_period(),
    "polars": polars.from_pandas(FRAME),
    "polars dates": polars.from_pandas(FRAME).with_columns(polars.col("date").dt.date()),
    "nixtla": LONG.sample(frac=1, random_state=0).to_csv(index=False),
    "tfb": LONG.set_axis(["date", "cols", "data"], axis=1)[["date", "data", "cols"]],
}


@pytest.mark.parametrize("schema", [None, SCHEMA], ids=["training", "predicting"])
@pytest.mark.parametrize("form", SAME_TABLE)
def test_a_table_as_people_save_it_reads_as_the_clean_one(form, schema):
    table = read(SAME_TABLE[form], schema)
    assert table.channels == ("a", "b", "c")
    np.testing.assert_array_equal(table.values, FRAME[["a", "b", "c"]])
    assert list(table.axis.times(table.ticks)) == list(FRAME.date)
    assert table.axis.frequency == "D"


def test_channels_are_matched_by_name_whatever_else_is_there():
    other = FRAME.rename(columns={"a": " A ", "date": "DATE"}).assign(note="text", extra=1)
    table = read(other[["note", "c", "extra", " A ", "DATE", "b"]].to_csv(index=False), SCHEMA)
    np.testing.assert_array_equal(table.values, FRAME[["a", "b", "c"]])
    assert table.time_column == "date"


def test_names_that_differ_only_in_case_stay_apart():
    frame = pd.DataFrame({"t": [1.0, 2.0], "T": [3.0, 4.0]})
    assert read(frame, Schema(channels=("T", "t"))).values.tolist() == [[3, 1], [4, 2]]
    with pytest.raises(DataError, match="no channel named 't'"):
        read(frame[["T"]], Schema(channels=("T", "t")))


def test_a_long_table_in_blocks_keeps_its_own_channel_order():
    assert read(LONG[::-1]).channels == ("c", "b", "a")


@pytest.mark.parametrize(
    ("source", "phrase", "remedy"),
    [
        (CLEAN.replace("a,b", "ä,b").encode("cp1252"), "--encoding", {"encoding": "cp1252"}),
        (CLEAN.encode("utf-16"), "--encoding", {"encoding": "utf-16"}),
        (CLEAN.encode("utf-16-le"), "--encoding utf-16-le", {"encoding": "utf-16-le"}),
        ("d,x\n01/02/2024,1\n01/03/2024,2\n", "--date-order", {"date_order": "month"}),
        ("x;y\n1.234;5\n2.345;6\n", "--decimal", {"decimal": "."}),
        ('x,y\n"1,234",5\n"2,345",6\n', "--decimal", {"decimal": "."}),
        ("101,102\n1.5,2\n2.5,3\n", "--header-row 1", {"header_row": 1}),
        (TWO_SITES, "column 'site' holds text", {"exclude": ["site"]}),
        (TWO_SITES, "--id-column", {"id_column": "site"}),
        (LONG.assign(price=1.0), "further column, 'price'", {"exclude": ["price"]}),
        (CLEAN.replace("2024-01-07", "2024-01-07 09:13"), "09:13:00 is off", {"ignore_time": True}),
        (
            make_frame(50, "s")
            .to_csv(index=False)
            .replace("2024-01-01 00:00:49", "2204-01-01 00:00:49"),
            "2204-01-01 00:00:49 on line 51",
            {"ignore_time": True},
        ),
    ],
)
def test_doubt_is_an_error_whose_advice_works(source, phrase, remedy):
    with pytest.raises(DataError, match=phrase):
        read(source)
    assert not np.isnan(read(source, **remedy).values).any()


@pytest.mark.parametrize(
    ("source", "phrase"),
    [
        ("", "empty"),
        ("date,a\n", "no rows"),
        ("date,a,a\n2024-01-01,1,2\n2024-01-02,1,2\n", "more than one column is named 'a'"),
        (CLEAN + "Total,1,2,3\n", "'Total' on line 42"),
        (CLEAN.replace("2024-01-03", "2024-13-03"), "'2024-13-03' on line 4"),
        (CLEAN.replace(f",{FRAME.b[5]},", ",err,", 1), "column 'b' has 'err' on line"),
        (CLEAN + "2024-02-10,1,2,3,4\n", "line 42 has more cells"),
        (CLEAN + '2024-02-10,"1,2,3\n', "malformed"),
        ("d,x\n13/01/2024,1\n01/14/2024,2\n", "both day-first"),
        ("x,y\n12 kg,1\n13 kg,2\n", "'x' has a unit in its cells"),
        ("x,y\n$12,1\n£13,2\n", "'x' holds text"),
        (CLEAN.partition("\n")[2], "not column names"),
        (b"PAR1 and then nothing", "Parquet file is damaged"),
        (pd.DataFrame(np.zeros((2, 10_001))), "the limit is 10,000"),
    ],
)
def test_a_broken_table_is_refused_with_its_cause(source, phrase):
    with pytest.raises(DataError, match=phrase):
        read(source)


def test_a_missing_channel_and_another_frequency_are_refused():
    with pytest.raises(DataError, match="no channel named 'b'"):
        read(FRAME.drop(columns="b"), SCHEMA)
    with pytest.raises(DataError, match="frequency D, and this table is at 2D"):
        read(FRAME[::2], SCHEMA)


def with_cell(value):
    frame = FRAME.copy()
    frame.loc[30, "b"] = value
    return frame


@pytest.mark.parametrize(
    ("frame", "phrase", "remedy"),
    [
        (with_cell(np.nan), "'b' is empty at 2024-01-31", {"fill": True}),
        (with_cell(np.inf), "'b' is infinite.* at 2024-01-31", {"fill": True}),
        (FRAME.drop(index=30), "'a' has no row at 2024-01-31", {"fill": True}),
        (
            pd.concat([FRAME, FRAME[30:31]]),
            "'a' is given more than once at 2024-01-31",
            {"duplicates": "last"},
        ),
    ],
)
def test_a_gap_is_named_but_only_when_it_is_in_the_window(frame, phrase, remedy):
    source = frame.to_csv(index=False)
    with pytest.raises(DataError, match=phrase):
        latest_windows(read(source), 10)
    np.testing.assert_array_equal(
        latest_windows(read(source), 9).history()[0], np.float32(FRAME.iloc[31:, 1:])
    )
    repaired = latest_windows(read(source, **remedy), 10).history()[0, 0, 1]
    assert repaired == np.float32(FRAME.b[29 if "fill" in remedy else 30])


def test_filling_counts_its_cells_and_takes_nothing_from_later_rows_or_other_entities(caplog):
    frame = pd.DataFrame({"id": list("xxxyyy"), "v": [1, None, 3, None, 5, None]})
    table = read(frame, id_column="id", fill=True)
    np.testing.assert_array_equal(table.values[:, 0], [1, 1, 3, np.nan, 5, 5])
    assert "filled 2 cells" in caplog.text


def test_an_accountants_minus():
    assert read("x,y\n3.5-,1\n(2),2\n").values[:, 0].tolist() == [-3.5, -2]


def test_without_times_a_blank_row_is_a_gap():
    np.testing.assert_array_equal(read("x\n1.5\n\n3\n\n").values[:, 0], [1.5, np.nan, 3])


def test_a_panel_is_split_by_time_and_no_window_crosses_entities():
    early = make_frame(100, names=["v"]).assign(id="007", v=np.arange(100.0))
    late = early[60:].assign(id="010", v=lambda frame: frame.v + 1000)
    table = read(pd.concat([late, early]).to_csv(index=False), id_column="id")
    assert list(table.ids) == ["007", "010"]
    train, test = (windows_in(table, 5, 2, Split(), part) for part in ("train", "test"))
    assert (len(train), len(test)) == (64 + 4, 19 + 19)
    assert (train.future() % 1000).max() == 69
    assert (test.future() % 1000).min() == 80
    assert (np.diff(np.concatenate([train.history(), train.future()], 1), axis=1) == 1).all()
    assert np.shares_memory(train.values, table.values)


def test_a_gzipped_table(tmp_path):
    FRAME.to_csv(tmp_path / "t.csv.gz", index=False)
    np.testing.assert_array_equal(read(tmp_path / "t.csv.gz").values, FRAME[["a", "b", "c"]])


def test_a_mistyped_exclusion_is_refused():
    with pytest.raises(DataError, match="no column named 'd'"):
        read(FRAME, exclude=["d"])


def test_ignoring_time_keeps_a_long_tables_channels_side_by_side():
    table = read(LONG.drop(index=3), ignore_time=True)
    np.testing.assert_array_equal(table.values[4:], FRAME[["a", "b", "c"]][4:])
    assert np.flatnonzero(~table.complete).tolist() == [3]
