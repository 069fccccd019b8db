"""Whatever settled a value's meaning in training is remembered, and a clean file still reads."""

import io

import numpy as np
import pandas as pd
import pytest

from duet_core import TableOptions
from duet_core.data.encoding import encode_known
from duet_core.data.schema import Split
from duet_core.errors import DataError
from duet_core.preparation.schemas import schema_of, with_known
from duet_core.tables import latest_windows, read_table
from tests.support import make_frame

DAYS = pd.date_range("2024-01-01", periods=40)


def text(values, delimiter=",", times=DAYS, form="%Y-%m-%d"):
    rows = zip(times.strftime(form), values, strict=False)
    lines = [f"date{delimiter}x", *(f"{time}{delimiter}{value}" for time, value in rows)]
    return io.BytesIO("\n".join(lines).encode())


def learned(source, **options):
    return schema_of(read_table(source, TableOptions(**options)), Split(), None)


def values(source, schema, **options):
    return read_table(source, TableOptions(**options), schema).values[:, 0].tolist()


@pytest.mark.parametrize(
    ("training", "delimiter", "options", "later", "meant"),
    [
        (["12.500"] * 40, "\t", {"decimal": ","}, "12.486", 12486),
        (["12.500", "1.200,5"] * 20, "\t", {}, "12.486", 12486),
        (["12,5"] * 40, "\t", {}, "12,486", 12.486),
        (["12.5"] * 40, ";", {}, "12.486", 12.486),
        (["12,500"] * 40, ";", {"decimal": "."}, "12,486", 12486),
    ],
)
def test_the_decimal_mark_is_remembered_whether_given_or_found(
    training, delimiter, options, later, meant
):
    schema = learned(text(training, delimiter), **options)
    assert values(text([later] * 3, delimiter), schema) == [meant] * 3
    assert values(text([meant, 0.25]), schema) == [meant, 0.25]


def test_a_decimal_comma_leaves_a_clean_file_of_three_decimals_alone():
    assert values(text(["1.234"] * 3), learned(text(["1,234"] * 40, ";"))) == [1.234] * 3


def test_the_order_of_day_and_month_is_remembered_and_yields_to_proof():
    schema = learned(text(range(5, 85, 2), form="%d/%m/%Y"))
    for times, form in ((DAYS[31:36], "%d/%m/%Y"), (DAYS[10:20], "%m/%d/%Y"), (DAYS[:5], "%F")):
        table = read_table(text([1] * 20, times=times, form=form), None, schema)
        assert table.axis.times(table.ticks).tolist() == times.tolist()


def test_a_zone_is_remembered_without_a_calendar():
    frame = make_frame(49, start="2024-03-29")
    table = read_table(frame, None, learned(frame, timezone="Europe/Berlin"))
    ahead = table.axis.times(table.last_ticks + np.arange(1, 4) * table.axis.step)
    assert ahead.strftime("%H%z").tolist() == ["01+0100", "03+0200", "04+0200"]


def test_a_calendar_with_no_zone_refuses_times_that_have_one():
    frame = make_frame(300)
    table = read_table(frame)
    schema = with_known(schema_of(table, Split(), None), table, calendar=True)
    in_utc = frame.assign(date=frame.date.dt.tz_localize("Asia/Tokyo").dt.tz_convert("UTC"))
    read_table(frame, None, schema)
    read_table(in_utc, TableOptions(timezone="Asia/Tokyo"), schema)
    with pytest.raises(DataError, match="with --timezone"):
        read_table(in_utc, None, schema)
    with pytest.raises(DataError, match="without a zone"):
        encode_known(schema, {}, in_utc.date)


def test_an_absent_id_column_is_named_and_never_merges_entities_in_silence():
    panel = pd.concat([make_frame(96).assign(store=name) for name in "xy"])
    bare = panel.drop(columns="store")
    with pytest.raises(DataError, match="by 'store', which this table lacks") as caught:
        latest_windows(read_table(bare, None, learned(panel, id_column="store")), 5)
    assert "--duplicates" not in str(caught.value)
    with pytest.raises(DataError, match=r"would be merged.*'store'"):
        read_table(bare, None, learned(panel, id_column="store", resample="D:sum"))


@pytest.mark.parametrize(
    ("rows", "option", "value"),
    [
        ([0, 1, 3], {"fill": True}, 1),
        ([0, 1, 3], {"fill_zero": True}, 0),
        ([0, 1, 2, 2, 3], {"duplicates": "last"}, 2),
    ],
)
def test_how_gaps_and_repeats_were_handled_is_remembered(rows, option, value):
    frame = pd.DataFrame({"date": DAYS[:4], "x": [0.0, 1, 2, 5]}).iloc[rows]
    assert values(frame, learned(frame, **option)) == [0, 1, value, 5]


@pytest.mark.parametrize("switch", ["fill", "fill_zero"])
def test_false_turns_off_a_remembered_switch(switch):
    frame = make_frame(40).drop(37)
    table = read_table(frame, TableOptions(**{switch: False}), learned(frame, **{switch: True}))
    with pytest.raises(DataError, match="has no row"):
        latest_windows(table, 5)
