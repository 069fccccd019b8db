"""Tables that can be read in two ways are refused, and following the advice reads them right."""

import io
import re
import shlex

import numpy as np
import pandas as pd
import polars
import pytest

from duet_core import TableOptions
from duet_core.data.known import Feature
from duet_core.data.schema import Range, Schema, Split
from duet_core.errors import DataError
from duet_core.preparation.schemas import schema_of
from duet_core.tables import latest_windows, read_table, times_as_given
from duet_core.tables.future import known_ahead
from duet_core.tables.values.weeks import read_weeks, week_numbers
from tests.support import FIXTURES

DAYS = pd.date_range("2024-01-01", periods=40)
WAVE = 20 + np.sin(np.arange(40)).round(1)


def read(source, schema=None, known=(), **options):
    source = io.BytesIO(source.encode()) if isinstance(source, str) else source
    return read_table(source, TableOptions(**options), schema, known)


def model_of(table):
    return schema_of(table, Split(), None)


def advice(source, schema=None, **options):
    """Return the options of each piece of advice in the refusal, with those that were given."""
    with pytest.raises(DataError) as refusal:
        read(source, schema, **options)
    answers = []
    for clause in re.split(r"; |\. ", str(refusal.value)):
        answer = {}
        for flag, value in re.findall(r"--([a-z-]+)(?: (?!and\b)([^\s,]+))?", clause):
            text = shlex.split(value)[0] if value else True
            answer[flag.replace("-", "_")] = int(text) if flag == "header-row" else text
        if answer:
            answers.append(options | answer)
    return answers


def panel(**items):
    frames = (pd.DataFrame({"id": name, "date": DAYS, "y": y}) for name, y in items.items())
    return pd.concat(frames, ignore_index=True)


def respelled(frame, rows, name):
    return frame.assign(id=frame.id.mask(frame.index.isin(rows), name))


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize("rows", [[0], range(30, 40)])
@pytest.mark.parametrize(
    ("usual", "other"),
    [
        ("North", "NORTH"),
        ("a b", "a  b"),
        ("a b", "A_B"),
        ("007", "7"),
        ("7", "7.0"),
        ("Ö", "ö"),
        ("Süd", "Sud"),
        ("Big Shop", "Big-Shop"),
        ("BigShop", "Big\tShop"),
        ("a", "<b>a</b>&nbsp;"),
        ("a", "**a**"),
        ("North", "North (estimate)"),
        ("North", "North, closed early"),
        ("North", "the North"),
        ("North", "North\nsecond line"),
        ("North", "North\tmore"),
        ("North Shop", "North"),
        ("a", "\x1b[32ma\x1b[0m"),
    ],
)
def test_an_id_in_another_spelling_is_joined_or_kept_apart_as_asked(usual, other, rows, as_text):
    source = respelled(panel(**{usual: WAVE, "x": WAVE + 1}), rows, other)
    source = source.to_csv(index=False) if as_text else source
    join, apart = advice(source, id_column="id")
    table = read(source, **join)
    assert table.ids.tolist() == sorted([usual, "x"])
    np.testing.assert_array_equal(table.entity(table.ids.get_loc(usual)).values[:, 0], WAVE)
    assert read(source, model_of(table)).ids.tolist() == table.ids.tolist()
    assert set(read(source, **apart).ids) == {usual, other, "x"}


def test_ids_with_more_words_are_other_entities_unless_their_rows_fit_exactly():
    frame = panel(**{"Tea": WAVE, "Green Tea": WAVE, "x": WAVE})
    is_tea = frame.id == "Tea"
    is_green = frame.id == "Green Tea"
    is_last = frame.date == DAYS[-1]
    newly_listed = frame[~is_green | is_last]
    seldom_sold = frame[
        (frame.id == "x") | (is_tea & (frame.index % 3 == 1)) | (is_green & is_last)
    ]
    for source in (newly_listed, seldom_sold):
        assert read(source, id_column="id").ids.tolist() == ["Green Tea", "Tea", "x"]
    in_other_shops = newly_listed.assign(shop=newly_listed.id.str.len())
    assert len(read(in_other_shops, id_column=["shop", "id"]).ids) == 3


def test_several_remarks_on_one_part_of_an_id_are_joined():
    frame = pd.concat([panel(North=WAVE).assign(item=item) for item in "ab"], ignore_index=True)
    frame = respelled(respelled(frame, [39], "North (estimate)"), [5], "North closed")
    join, _ = advice(frame, id_column=["id", "item"])
    table = read(frame, **join)
    assert table.ids.tolist() == ["North / a", "North / b"]
    np.testing.assert_array_equal(table.values[:, 0], np.tile(WAVE, 2))


def test_similar_ids_that_run_side_by_side_are_two_entities():
    assert read(panel(aB=WAVE, Ab=WAVE), id_column="id").ids.tolist() == ["Ab", "aB"]


@pytest.mark.parametrize("names", [("A+", "A-"), ("-5", "5"), ("1 12", "11 2"), ("1.1", "1.10")])
def test_signs_and_the_places_of_digits_tell_ids_apart(names):
    frame = respelled(panel(**{names[0]: WAVE}), range(20), names[1])
    assert set(read(frame, id_column="id").ids) == set(names)


@pytest.mark.parametrize("absent", [None, np.nan, pd.NA])
def test_an_absent_id_among_objects_is_named(absent):
    frame = panel(a=WAVE).astype({"id": object})
    frame.loc[3, "id"] = absent
    with pytest.raises(DataError, match="'id' is empty on row 4"):
        read(frame, id_column="id")


def test_a_row_that_is_typed_again_in_capitals_is_no_entity():
    frame = panel(North=WAVE)
    assert len(advice(pd.concat([frame, frame[-1:].assign(id="NORTH")]), id_column="id")) == 2


def test_sales_under_two_spellings_are_summed_together_once_joined():
    frame = pd.concat([panel(tea=1.0), panel(Tea=2.0)[:20]])
    join, _ = advice(frame, id_column="id", resample="D:sum", rows_are="events")
    assert read(frame, **join).values[:, 0].tolist() == [3] * 20 + [1] * 20


def test_a_long_tables_series_and_one_part_of_an_id_are_settled_likewise():
    frame = respelled(panel(North=WAVE, South=WAVE), [39], "NORTH")
    join, _ = advice(frame, series_column="id", value_column="y")
    assert read(frame, **join).channels == ("North", "South")
    join, _ = advice(frame.assign(item=1), id_column=["id", "item"])
    assert read(frame.assign(item=1), **join).ids.tolist() == ["North / 1", "South / 1"]


def test_a_plan_finds_its_entity_under_another_spelling():
    frame = panel(North=WAVE, South=WAVE).assign(price=1.0)
    model = Schema(channels=("y",), known=(Feature("price", "number"),), id_columns=("id",))
    table = read(frame, model)
    day = DAYS[-1] + pd.Timedelta(days=1)
    plan = pd.DataFrame({"id": ["SOUTH", "north"], "date": day, "price": [3.0, 2.0]})
    known, _ = known_ahead(table, np.arange(2), 5, 1, plan)
    assert known[:, -1, 0].tolist() == [2, 3]


def column_of(cells):
    return pd.DataFrame({"date": DAYS, "y": np.resize(cells, 40)})


@pytest.mark.parametrize(
    ("training", "later", "as_fractions", "as_points"),
    [
        (["40%", "50%"], [0.8, 0.7], [80, 70], [0.8, 0.7]),
        (["4%", "5%"], [0.8, 0.7], [80, 70], [0.8, 0.7]),
        (["140%", "250%"], [1.5, 2.0], [150, 200], [1.5, 2]),
        ([0.5, 0.4], ["12%", "13%"], [0.12, 0.13], [12, 13]),
        ([0.5, 0.4], ["2%", "3%"], [0.02, 0.03], [2, 3]),
    ],
)
def test_percentages_are_never_rescaled_on_a_guess(training, later, as_fractions, as_points):
    model = model_of(read(column_of(training)))
    fractions, points = advice(column_of(later), model)
    assert read(column_of(later), model, **fractions).values[:2, 0] == pytest.approx(as_fractions)
    assert read(column_of(later), model, **points).values[:2, 0] == pytest.approx(as_points)


@pytest.mark.parametrize(
    ("training", "later", "meant"),
    [
        (["50%", "25%"], [50, 25], [50, 25]),
        ([50, 25], ["50%", "25%"], [50, 25]),
        (["50%", "25%"], ["0.5%", "0.2%"], [0.5, 0.2]),
    ],
)
def test_percentages_that_cannot_be_fractions_need_no_flag(training, later, meant):
    model = model_of(read(column_of(training)))
    assert read(column_of(later), model).values[:2, 0].tolist() == meant


def test_a_long_tables_percentages_are_in_doubt_too():
    def long(cells):
        return panel(a=np.resize(cells, 40)).rename(columns={"id": "unique_id"})

    model = model_of(read(long(["40%", "50%"])))
    fractions, _ = advice(long([0.8, 0.7]), model)
    assert read(long([0.8, 0.7]), model, **fractions).values[:2, 0] == pytest.approx([80, 70])
    assert read(long(["80%", "70%"]), model).values[:2, 0].tolist() == [80, 70]


def test_a_model_that_learns_from_converted_percentages_keeps_its_units():
    model = model_of(read(column_of([0.5, 0.4])))
    assert not read(column_of(["12%"]), model, percent_as="fractions").context.found.percent


@pytest.mark.parametrize("code", [999, -999, 9999.9, 65535])
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_an_item_that_always_has_one_code_is_skipped_or_kept_as_asked(code, dtype):
    frame = panel(a=WAVE, b=WAVE, fixed=code).astype({"y": dtype})
    missing, real = advice(frame, id_column="id")
    table = read(frame, **missing)
    assert table.ids[latest_windows(table, 10).entities()].tolist() == ["a", "b"]
    table = read(frame, **real)
    for kept in (table, read(frame, model_of(table))):
        assert kept.values[-40:, 0] == pytest.approx([code] * 40)


def test_a_fixed_price_or_nothing_is_in_doubt_but_a_code_among_readings_is_a_gap():
    frame = panel(a=WAVE, fixed=np.resize([0, 999], 40))
    _, real = advice(frame, id_column="id")
    assert read(frame, **real).values[-2:, 0].tolist() == [0, 999]
    broken = panel(a=WAVE, b=np.where(np.arange(40) == 7, 999, WAVE))
    assert np.flatnonzero(np.isnan(read(broken, id_column="id").values)).tolist() == [47]
    assert read(broken, id_column="id", real=999).values[47, 0] == 999


def test_an_item_at_999_among_dearer_ones_is_real():
    assert read(panel(a=WAVE, b=999, c=WAVE * 100), id_column="id").faults is None


def test_a_channel_that_always_has_one_code_is_left_out_or_kept_as_asked():
    frame = pd.DataFrame({"date": DAYS, "y": WAVE, "dead": -999})
    missing, real = advice(frame)
    assert read(frame, **missing).channels == ("y",)
    assert set(read(frame, **real).values[:, 1]) == {-999}


def test_a_channel_that_died_since_training_is_in_doubt():
    model = Schema(channels=("y",), ranges=(Range(19, 21, 19),))
    missing, _ = advice(column_of([-999]), model)
    assert np.isnan(read(column_of([-999]), model, **missing).values).all()


STACKED = (FIXTURES / "tables" / "stacked-tables.csv").read_text()


def test_each_of_several_stacked_tables_can_be_chosen():
    with pytest.raises(DataError, match="another table starts on line 68"):
        read(STACKED)
    answers = advice(STACKED)
    assert len(answers) == 3
    first, second = (read(STACKED, **answer) for answer in answers[:2])
    assert (first.channels, len(first.values), first.values[-1, 0]) == (("Visitors",), 60, 206)
    assert (second.channels, second.values[0, 0]) == (("First visits",), 37)
    np.testing.assert_array_equal(read(STACKED, model_of(second)).values, second.values)


def as_csv(frame):
    return frame.to_csv(index=False)


NARROW = pd.DataFrame({"date": DAYS, "y": WAVE})
WIDE = pd.DataFrame({"date": DAYS, "u": WAVE + 1, "v": WAVE + 2, "w": WAVE + 3})


@pytest.mark.parametrize("between", ["\n", "\nSecond table\n", "# Second, by day\n", ",\n,\nB,\n"])
@pytest.mark.parametrize(
    "frames", [(NARROW, WIDE), (WIDE, NARROW), (NARROW[:7], WIDE)], ids=["wider", "less", "short"]
)
def test_stacked_tables_may_differ_in_width_and_length(frames, between):
    source = between.join(map(as_csv, frames))
    for frame, answer in zip(frames, advice(source), strict=True):
        np.testing.assert_array_equal(read(source, **answer).values, frame.iloc[:, 1:])


@pytest.mark.parametrize("between", ["", "Second table\n"])
def test_a_table_may_start_right_under_another(between):
    source = as_csv(NARROW) + between + as_csv(WIDE)
    for frame, answer in zip((NARROW, WIDE), advice(source), strict=True):
        np.testing.assert_array_equal(read(source, **answer).values, frame.iloc[:, 1:])


@pytest.mark.parametrize(
    ("name", "step"),
    [("day", "D"), ("Week ending", "W"), ("period start", "D"), ("Monat", "MS"), ("quarter", "QE")],
)
def test_a_spreadsheets_day_numbers_are_dates_under_the_name_of_any_period(name, step):
    dates = pd.date_range("2014-01-01", periods=40, freq=step)
    numbers = (dates - pd.Timestamp("1899-12-30")).days
    source = as_csv(pd.DataFrame({"id": "a", name: numbers, "y": WAVE}))
    table = read(source, id_column="id")
    for reading in (table, read(source, model_of(table))):
        assert reading.channels == ("y",)
        assert reading.axis.times(reading.ticks).tolist() == dates.tolist()


def test_months_as_day_numbers_under_a_counters_name_get_the_right_advice():
    months = pd.date_range("2014-01-01", periods=40, freq="MS")
    source = as_csv(pd.DataFrame({"time": (months - pd.Timestamp("1899-12-30")).days, "y": WAVE}))
    as_days, _ = advice(source)
    table = read(source, **as_days)
    assert table.axis.times(table.ticks).tolist() == months.tolist()


def test_an_amount_for_each_day_is_no_day_number():
    amounts = pd.DataFrame({"sales per day": (WAVE * 2000).round(), "y": WAVE})
    assert read(as_csv(amounts)).channels == ("sales per day", "y")


def test_a_counter_that_falls_leaves_the_order_of_the_rows_in_doubt():
    source = as_csv(pd.DataFrame({"n": range(40, 0, -1), "y": WAVE}))
    as_time, in_order = advice(source)
    np.testing.assert_array_equal(read(source, **as_time).values[:, 0], WAVE[::-1])
    np.testing.assert_array_equal(read(source, **in_order).values[:, 0], WAVE)


def test_tables_of_one_shape_under_two_titles_are_not_merged():
    source = f"# North\n{as_csv(NARROW)}\n# South\n{as_csv(NARROW)}"
    assert len(advice(source, model_of(read(NARROW)))) == 2


@pytest.mark.parametrize("between", ["", "\n"])
def test_exports_that_were_pasted_together_are_one_table(between):
    table = read(as_csv(NARROW[:25]) + between + as_csv(NARROW[25:]))
    np.testing.assert_array_equal(table.values[:, 0], WAVE)


@pytest.mark.parametrize(("start", "comma"), [("\ufeff", ","), ("", ", ")])
def test_pasted_exports_may_each_bring_a_byte_order_mark_or_spaces(start, comma):
    exports = [start + as_csv(part).replace(",", comma) for part in (NARROW[:25], NARROW[25:])]
    np.testing.assert_array_equal(read("".join(exports)).values[:, 0], WAVE)


def test_a_blank_line_inside_a_quoted_cell_starts_no_table():
    notes = ["", "", "", "", "", "", "See:\n\nname,size\n1,2", *[""] * 33]
    assert len(read(as_csv(NARROW.assign(note=notes)), exclude="note").values) == 40


EPI_WEEKS = [(2014, week) for week in range(45, 54)] + [(2015, week) for week in range(1, 6)]


@pytest.mark.parametrize(
    ("names", "spelling"),
    [("YEAR,WEEK", "{},{}"), ("week", "{}-W{:02}"), ("epiweek", "{}{:02}"), ("date", "{}W{}")],
)
def test_a_week_53_that_only_epidemiologists_have(names, spelling):
    rows = [f"{spelling.format(*week)},{week[1]}.5" for week in EPI_WEEKS]
    source = "\n".join([f"{names},cases", *rows])
    (answer,) = advice(source)
    table = read(source, **answer)
    sundays = pd.date_range("2014-11-02", periods=14, freq="7D").tolist()
    assert table.axis.times(table.ticks).tolist() == sundays
    later = read("\n".join([f"{names},cases", *rows[-5:]]), model_of(table))
    assert later.axis.times(later.ticks).tolist() == sundays[-5:]


def test_a_lacking_iso_week_53_names_the_other_calendar(caplog):
    weeks = [(2015, 51), (2015, 52), (2016, 1), (2016, 2)]
    source = "\n".join(["year,week,y", *(f"{year},{week},1.5" for year, week in weeks)])
    assert read(source).faults is not None
    assert "--time-format epiweeks" in caplog.text
    assert read(source, time_format="epiweeks").faults is None


def test_weeks_as_integers_go_on_in_their_own_calendar():
    frame = pd.DataFrame({"date": [201450, 201451, 201452], "y": 1.5})
    table = read(frame, time_format="epiweeks")
    ahead = table.axis.times(table.last_ticks + np.array([1, 2]) * table.axis.step)
    assert times_as_given(table, ahead).tolist() == [201453, 201501]


def test_iso_weeks_agree_with_the_standard_library():
    mondays = pd.date_range("1995-01-02", "2040-12-31", freq="7D")
    numbers = [100 * day.isocalendar().year + day.isocalendar().week for day in mondays]
    assert week_numbers(mondays, "iso").tolist() == numbers
    assert read_weeks(pd.Series(numbers).astype(str), "iso").tolist() == mondays.tolist()


@pytest.mark.skipif(not hasattr(polars, "Int128"), reason="this Polars has no Int128")
def test_polars_integers_of_128_bits():
    huge = 2**100
    frame = polars.DataFrame(
        {"id": [huge, huge, huge + 1, huge + 1], "step": [1, 2, 1, 2], "y": [5, None, 7, 2**65]},
        schema=dict.fromkeys(["id", "step", "y"], polars.Int128),
    )
    table = read(frame, id_column="id", fill=True)
    assert table.ids.tolist() == [str(huge), str(huge + 1)]
    assert table.values[[0, 2, 3], 0].tolist() == [5, 7, 2**65]
