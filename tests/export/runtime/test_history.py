"""History as it really comes: lost readings, static columns and holidays."""

import numpy as np
import pandas as pd
import pytest

from duet_core import TableOptions, train
from duet_export import DataError, Forecaster
from tests.support import FIXTURES, TINY, metadata_of


def test_fill_follows_the_tables_rule(trained):
    frame = trained.frame.copy()
    frame.loc[[*range(1470, 1480), 1499], "b"] = np.nan  # the first gap begins before the lookback
    history, model = frame[["a", "b", "c"]].to_numpy(), trained.forecaster
    with pytest.raises(DataError, match="fill=True"):
        model.predict(history)
    expected = model.predict_df(frame, level=80, table=TableOptions(fill=True))
    np.testing.assert_array_equal(model.predict(history, fill=True), expected[["a", "b", "c"]])
    lower, _ = model.predict_interval(history, 80, fill=True)
    np.testing.assert_array_equal(lower[:, 1], expected["b-lo-80"])
    assert np.isnan(history[-1, 1])
    with pytest.raises(DataError, match="channel 'b'"):  # nothing earlier to carry
        model.predict(history[-24:], fill=True)


def test_fill_makes_up_no_known_value_that_lies_ahead(park):
    history, known = park.history[-30:], park.known[len(park.history) - 30 :][:36].copy()
    known[20, 0] = known[19, 0]
    expected = park.forecaster.predict(history, known=known)
    known[20, 0] = np.nan
    np.testing.assert_array_equal(
        park.forecaster.predict(history, known=known, fill=True), expected
    )
    known[32, 0] = np.nan
    with pytest.raises(DataError, match="'temperature'"):
        park.forecaster.predict(history, known=known, fill=True)


def test_static_columns_come_from_the_history(shops, tmp_path):
    frame = shops.frame.assign(area=lambda f: f.shop.str.len(), kind=lambda f: "k" + f.shop)
    frame["price"] = frame.index % 5
    options = {"table": TableOptions(id_column="shop"), "epochs": 1, "calendar": True} | TINY
    past, ahead = frame[frame.day < "2023-08-01"], frame[frame.day >= "2023-08-01"]
    ahead = ahead.drop(columns="sales")
    train(past, tmp_path / "m.pt", known=["area", "kind", "price"], **options)
    model = Forecaster.load(tmp_path / "m.pt")
    expected = model.predict_df(past, future=ahead)
    bare = ahead.drop(columns=["area", "kind"])
    assert model.predict_df(past, future=bare).equals(expected)
    assert model.predict_df(pd.concat([past, bare])).sales.equals(expected.sales)
    assert not model.predict_df(past, future=ahead.assign(area=3)).equals(expected)
    with pytest.raises(DataError, match="'price'"):
        model.predict_df(past)
    train(past.drop(columns="price"), tmp_path / "m.pt", known=["area", "kind"], **options)
    assert len(Forecaster.load(tmp_path / "m.pt").predict_df(past.drop(columns="price"))) == 24


def test_holidays_are_listed_in_the_file_and_end_with_an_error(holiday_park):
    metadata, model = metadata_of(holiday_park.onnx), Forecaster.load(holiday_park.onnx)
    assert metadata.table.holidays.region == "DE-BY"

    def encoded(*times):
        columns = {"temperature": [0], "weather": ["other"], "holiday": [0]}
        return model.encode_known({k: v * len(times) for k, v in columns.items()}, times=times)

    assert model.known[-2:] == ("public holiday", "day off")
    # Epiphany, a Bavarian holiday, was a Monday. At 23:30 in UTC, Berlin's Tuesday has begun.
    days = [f"2025-01-0{day}T12:00" for day in (3, 5, 6, 7)]
    expected = [[0, 0], [2, 1], [1, 1], [3, 0], [3, 0]]
    assert encoded(*days, "2025-01-06T23:30+00:00")[:, -2:].tolist() == expected
    with pytest.raises(DataError, match="needs those of 2099"):
        encoded("2099-01-01")


def test_weekly_rows_count_their_holidays(cli):
    pytest.importorskip("holidays")
    weeks = pd.date_range("2019-01-07", periods=150, freq="W-MON")
    pd.DataFrame({"week": weeks, "y": np.arange(150) % 9}).to_csv("t.csv", index=False)
    flags = ["t.csv", "--lookback", 8, "--horizon", 2, "--epochs", 1, "--holidays"]
    cli("train", *flags, "Narnia", fails="no country is 'NARNIA'")
    cli("train", *flags, "DE-XX", fails="DE has no region 'XX'")
    cli("train", *flags, "DE", "--ignore-time", fails="needs dates")
    cli("train", *flags, "DE")
    known = Forecaster.load("ckpt.pt").encode_known(
        times=["2024-12-16", "2024-12-23", "2024-12-30"]
    )
    assert known.tolist() == [[0, 0], [2, 0], [1, 2]]
    assert cli("predict", "ckpt.pt", "t.csv").stdout.count("\n") == 3


def test_the_worked_case_crosses_the_clock_changes_and_a_holiday(holiday_park):
    metadata = metadata_of(holiday_park.onnx)
    case, names = metadata.self_test.worked_case, [one.name for one in metadata.table.known]
    known = pd.DataFrame(case.known, columns=names)
    local = pd.to_datetime(case.times).tz_convert("Europe/Berlin")
    assert (
        known.hour.tolist() == local.hour.tolist() == pd.to_datetime(case.local_times).hour.tolist()
    )
    assert known.weekday.tolist() == local.day_of_week.tolist()
    assert known.hour[7:11].tolist() == [1, 3, 2, 2]
    assert known.weekday.nunique() == 7
    assert 1 in known["public holiday"].tolist()


@pytest.mark.parametrize("fixture", ["format-4", "format-4-known", "format-4-long-season"])
@pytest.mark.parametrize("share_of_lookback", [0.05, 0.3, 0.9])
def test_a_stored_model_gives_a_short_history_one_forecast(fixture, share_of_lookback):
    folder = FIXTURES / fixture
    model = Forecaster.load(folder / "fp32.onnx")
    schema = metadata_of(folder / "fp32.onnx").table
    table = pd.read_csv(folder / "table.csv")
    future = pd.read_csv(folder / "future.csv") if model.known else None
    for name in schema.id_columns:
        table = table[table[name] == table[name].iloc[-1]]
        future = None if future is None else future[future[name] == table[name].iloc[-1]]
    table = table.tail(max(int(share_of_lookback * model.lookback), 2))
    known = None
    if model.known:
        rows = pd.concat([table, future.head(model.horizon)])
        known = model.encode_known(rows, times=rows[schema.time_column])

    made = model.predict_df(table, future=future, level=80, target=model.channels)
    arrays = model.predict_all(table[list(model.channels)].to_numpy(), known=known, level=80)
    lower, _ = arrays.interval(80)
    np.testing.assert_array_equal(made[list(model.channels)], arrays.point)
    np.testing.assert_array_equal(made[[f"{name}-lo-80" for name in model.channels]], lower)
