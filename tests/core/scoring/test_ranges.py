"""Incoming values are checked against what training saw."""

import numpy as np
import pandas as pd
import pytest

from duet_core import TableOptions
from duet_core.data.schema import Split, Task
from duet_core.errors import DataError
from duet_core.preparation.dataset import Dataset
from duet_core.preparation.request import DataOptions
from duet_core.scoring.ranges import note_unusual_windows
from duet_core.tables import windows_in
from duet_export import Forecaster, compare, evaluate
from tests.support import FIXTURES, make_frame, shared


def with_value(frame, rows, value, column="a"):
    frame = frame.copy()
    frame.loc[frame.index[rows], column] = value
    return frame


CASES = {
    "too large": (lambda f: f.assign(a=1000 * f.a), "'a' holds 2"),
    "too small": (lambda f: f.assign(a=f.a / 1000), "'a' reaches only 0.02"),
    "far below": (lambda f: with_value(f, [-3], -9876), "'a' holds -9876, where training saw"),
}


@pytest.mark.parametrize("case", CASES)
def test_every_way_of_reading_a_table_warns(case, trained, cli, caplog):
    change, phrase = CASES[case]
    model, frame = trained.onnx, change(trained.frame)
    frame.to_csv("t.csv", index=False)
    assert phrase in cli("predict", model, "t.csv").stderr
    for run in (
        Forecaster.load(model).predict_df,
        lambda f: evaluate(model, f),
        lambda f: compare(model, model, f),
    ):
        caplog.clear()
        run(frame)
        assert phrase in caplog.text


def test_a_file_that_records_no_ranges_is_not_checked(caplog):
    model = Forecaster.load(FIXTURES / "format-1/fp32.onnx")
    assert model.predict_df(make_frame(100).assign(a=5000.0)).a.between(4990, 5010).all()
    assert caplog.text == ""


def test_growth_and_arrays_stay_quiet(trained, caplog):
    trained.forecaster.predict_df(
        trained.frame.assign(a=2 * trained.frame.a, b=trained.frame.b / 3)
    )
    trained.forecaster.predict(1000 * trained.history)
    assert caplog.text == ""


def test_a_future_value_is_checked_too(park, caplog):
    park.forecaster.predict_df(park.frame, future=park.future)
    assert "unlike training" not in caplog.text
    future = with_value(park.future, [2], -9999, "temperature")
    with pytest.raises(DataError, match="'temperature' is -9999 at step 3"):
        park.forecaster.predict_df(park.frame, future=future)


def test_a_stuck_reading_warns_and_a_panel_gets_one_summary(trained, caplog):
    stuck = with_value(trained.frame[-50:], slice(-24, None), 21.5)
    panel = pd.concat([*(stuck.assign(id=n) for n in range(300)), trained.frame.assign(id=300)])
    trained.forecaster.predict_df(panel, id_column="id")
    (message,) = caplog.messages
    assert "and 280 more: 'a' stays at 21.5 for 24 rows" in message


def share_with_a_finding(source, lookback, horizon, known=(), split=None, **table):
    options = DataOptions(known=known, table=TableOptions(**table), split=split)
    dataset = Dataset.read(source, options, None, Split()).with_known(False, None, False)
    table, schema = dataset.table, dataset.schema
    task = Task(schema, lookback, horizon)
    return note_unusual_windows(
        table, task, windows_in(table, lookback, horizon, schema.split, "test")
    )


def test_flags_and_sparse_sales_may_stay_at_zero():
    frame = make_frame(1000)
    frame["a"], frame["b"] = frame.index % 9 == 0, np.random.default_rng(0).poisson(0.4, 1000)
    frame.loc[800:, ["a", "b"]] = [False, 0]
    assert share_with_a_finding(frame, 24, 6) == 0


PANEL = {"id_column": "unique_id", "skip_invalid": True}
REAL = {
    "ETTh1.csv": (96, 96, {}),
    "ETTh2.csv": (96, 96, {}),
    "exchange_rate.csv": (96, 96, {}),
    "national_illness.csv": (36, 24, {}),
    "bikes.csv": (24, 24, {"known": ["holiday", "workingday", "weather", "temp", "hum"]}),
    "victoria.csv": (24, 24, {"known": ["temperature", "holiday"]}),
    "nord_pool.csv": (24, 24, {"known": ["load_forecast", "wind_forecast"]}),
    "pjm_zones.csv": (24, 24, PANEL | {"timezone": "America/New_York"}),
    "m5_sample.csv": (28, 14, PANEL | {"columns": ["y"], "known": ["sell_price"]}),
    "as-found/AirPassengers.csv": (12, 6, {}),
    "as-found/ILINet.csv": (26, 4, {"fill": True}),
    "as-found/australian_tourism.csv": (4, 2, {}),
    "as-found/gasrate_co2.csv": (12, 6, {}),
    "as-found/ice_cream_heater.csv": (12, 6, {}),
    "as-found/monthly-milk-incomplete.csv": (12, 6, {"fill": True}),
    "as-found/temps.csv": (28, 7, {"fill": True}),
    "as-found/tourism.csv": (8, 4, {"id_column": "Region,Purpose", "exclude": ["State"]}),
    "as-found/us_gasoline.csv": (26, 13, {}),
}


@pytest.mark.parametrize("name", REAL)
def test_it_fires_on_under_one_percent_of_real_test_windows(name):
    lookback, horizon, options = REAL[name]
    assert share_with_a_finding(shared("data", name), lookback, horizon, **options) < 0.01
