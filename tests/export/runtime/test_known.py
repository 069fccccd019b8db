"""Forecasting with known values, from arrays and from tables."""

import json
import pickle
import shutil

import numpy as np
import pandas as pd
import polars
import pytest

from duet_core import TableOptions, train
from duet_core.data.calendar import calendar_value, supported
from duet_export import ConfigError, DataError, Forecaster, evaluate, export_onnx
from duet_export.graph.folding import fold
from duet_export.graph.writer import write_onnx
from duet_export.reference.self_test import describe
from tests.support import FEATURES, TINY, make_frame, python, random_checkpoint


def expected(park, horizon=6):
    return park.forecaster.predict(park.history, horizon, known=park.known[: 2400 + horizon])[:, 0]


def test_known_values_cut_the_error(park, tmp_path):
    plain = {k: v for k, v in park.options.items() if k not in ("known", "calendar")}
    train(park.frame[["time", "visitors"]], tmp_path / "m.pt", epochs=5, **plain)
    assert evaluate(park.onnx, park.csv)["mae"] < 0.7 * evaluate(tmp_path / "m.pt", park.csv)["mae"]
    assert park.forecaster.known == ("temperature", "weather", "holiday", "hour", "weekday")


@pytest.mark.parametrize("horizon", [2, 6, 15])
def test_every_way_to_give_the_future_gives_one_forecast(park, horizon, tmp_path):
    model, frame, future = park.forecaster, park.frame, park.future[:horizon]
    future.sample(frac=1, random_state=0).to_csv(tmp_path / "f.csv", sep=";", decimal=",")
    results = [
        model.predict_df(frame, future=future, horizon=horizon),
        model.predict_df(park.csv, future=tmp_path / "f.csv", horizon=horizon),
        model.predict_df(pd.concat([frame, future]), horizon=horizon),
        model.predict_df(frame, future=pd.concat([frame, park.future]), horizon=horizon),
        model.predict_df(
            *map(polars.from_pandas, [frame]), future=polars.from_pandas(future), horizon=horizon
        ),
    ]
    for result in results:
        assert list(result.columns) == ["time", "visitors"]
        np.testing.assert_array_equal(result["visitors"], expected(park, horizon))
    np.testing.assert_array_equal(expected(park, horizon)[:2], expected(park)[:2])


def test_no_value_at_or_after_the_origin_reaches_the_forecast(park, tmp_path):
    frame, scores = park.frame.copy(), []
    for name in ("a.csv", "b.csv"):
        evaluate(park.onnx, frame, forecasts=tmp_path / name)
        table = pd.read_csv(tmp_path / name)
        scores.append(table[table.cutoff <= str(frame.time[2199])]["visitors"])
        frame.loc[2200:, "visitors"] = 12345
    assert len(scores[0]) == 161 * 6
    pd.testing.assert_series_equal(*scores)


def test_too_few_future_rows_name_the_first_absent_time_and_fill_invents_none(park):
    model, fill = park.forecaster, TableOptions(fill=True)
    with pytest.raises(DataError, match="absent at 2025-04-11.*future="):
        model.predict_df(park.frame, table=fill)
    with pytest.raises(DataError, match="absent at 2025-04-11 08:00:00.*future="):
        model.predict_df(park.frame, future=park.future[:8], horizon=9)
    gappy = pd.concat(
        [park.frame, park.future.assign(holiday=np.where(np.arange(168) == 2, np.nan, 0))]
    )
    with pytest.raises(DataError, match="'holiday'.*absent at 2025-04-11 02:00:00"):
        model.predict_df(gappy, table=fill)
    with pytest.raises(DataError, match="two values for one time"):
        model.predict_df(park.frame, future=pd.concat([park.future, park.future.assign(holiday=7)]))


def test_a_gap_in_a_known_column_is_a_gap_like_any_other(park):
    frame = park.frame.assign(temperature=park.frame.temperature.mask(park.frame.index == 2390))
    with pytest.raises(DataError, match="known column 'temperature' is empty.*fill=True"):
        park.forecaster.predict_df(frame, future=park.future)
    park.forecaster.predict_df(frame, future=park.future, table=TableOptions(fill=True))


def test_an_unseen_category_is_named_or_taken_as_other(park):
    model, snow = park.forecaster, park.future.assign(weather="snow")
    with pytest.raises(DataError, match="'snow'.*other_category=True"):
        model.predict_df(park.frame, future=snow)
    other = model.predict_df(park.frame, future=snow, table=TableOptions(other_category=True))
    assert other.equals(model.predict_df(park.frame, future=snow.assign(weather=" Other")))


@pytest.mark.parametrize("empty", [None, np.nan, pd.NA, ""])
def test_an_empty_category_is_encoded_as_an_absent_number_is(park, empty):
    rows = park.frame[:3].assign(weather=pd.Series(["sun", empty, "sun"], dtype=object))
    known = park.forecaster.encode_known(rows, times=rows.time)
    np.testing.assert_array_equal(known[:, 1], [2, np.nan, 2])
    with pytest.raises(DataError, match="'snow', which the model never saw"):
        park.forecaster.encode_known(rows.assign(weather="snow"), times=rows.time)


@pytest.mark.parametrize("kind", ["onnx", "pt"])
def test_wrong_known_arrays_are_named(park, trained, kind):
    model, history, known = (
        Forecaster.load(getattr(park, kind)),
        park.history[-30:],
        park.known[2370:2406],
    )
    for wrong in (None, known[6:], park.known, known[:, :4]):
        with pytest.raises(DataError, match=r"known= must be \[36, 5\]"):
            model.predict(history, known=wrong)
    for feature, value, phrase in (
        (0, np.nan, "finite"),
        (3, 24, "from 0 to 23"),
        (1, 1.5, "from 0 to 3"),
    ):
        bad = known.copy()
        bad[31, feature] = value
        with pytest.raises(DataError, match=f"{model.known[feature]}.*{phrase}.*step 2"):
            model.predict(history, known=bad)
    with pytest.raises(DataError, match="no known values"):
        trained.forecaster.predict(trained.history, known=known)
    with pytest.raises(ConfigError, match="no future="):
        trained.forecaster.predict_df(trained.frame, future=trained.frame)


def test_arrays_need_neither_pandas_nor_torch_and_pickle(park):
    code = """if True:
        import sys, numpy
        from duet_export import Forecaster
        model = Forecaster.load(sys.argv[1])
        times = numpy.datetime64("2025-01-01T00") + numpy.arange(30)
        columns = {"temperature": [9] * 30, "weather": ["sun"] * 30, "holiday": [0] * 30}
        known = model.encode_known(columns, times=times)
        model.predict_interval(numpy.ones((24, 1)), 80, known=known)
        print(known[25].tolist(), {"torch", "onnx", "pandas"} & set(sys.modules))
    """
    assert python(code, park.onnx) == "[9.0, 2.0, 0.0, 1.0, 3.0] set()\n"
    assert pickle.loads(pickle.dumps(park.forecaster)).known == park.forecaster.known


def test_calendar_values_are_pandas_and_follow_the_span():
    times = pd.date_range("1968-12-25", periods=3000, freq="1237min")
    theirs = {"weekday": times.day_of_week} | {
        n: getattr(times, n) for n in ("minute", "hour", "day", "month")
    }
    for name, values in theirs.items():
        np.testing.assert_array_equal(calendar_value(name, times.to_numpy()), values)

    def names(periods, freq):
        return [
            one.name
            for one in supported(pd.date_range("2020", periods=periods, freq=freq).to_numpy())
        ]

    assert names(400, "15min") == ["minute", "hour"]
    assert names(9000, "h") == ["hour", "weekday"]
    assert names(800, "D") == ["weekday", "day", "month"]
    assert names(200, "W") == names(40, "QS") == ["month"]
    assert names(40, "YS") == []


def test_the_calendar_stays_on_the_models_own_clock_and_needs_no_future(tmp_path):
    frame = make_frame(700, start="2024-03-05", tz="UTC")
    zone = TableOptions(timezone="Australia/Melbourne")
    train(frame, tmp_path / "m.pt", calendar=True, table=zone, epochs=2, **TINY)
    model = Forecaster.load(tmp_path / "m.pt")
    times = make_frame(706, start="2024-03-05", tz="UTC").date
    known = model.encode_known(times=times)
    assert known[0, 0] == 11
    wanted = model.predict(frame[["a", "b", "c"]].to_numpy(), known=known)
    local = frame.date.dt.tz_convert("Australia/Melbourne").dt.tz_localize(None)
    for dates in (frame.date, frame.date.dt.tz_convert("America/Lima"), local):
        result = model.predict_df(frame.assign(date=dates))
        np.testing.assert_array_equal(result[["a", "b", "c"]], wanted)
        assert result.date.dtype == dates.dtype
    with pytest.raises(DataError, match="calendar needs dates"):
        model.predict_df(frame.drop(columns="date"))


def test_a_panel_takes_each_entitys_future_or_one_for_all(park):
    model, warm = park.forecaster, park.future.assign(temperature=24.0)
    panel = pd.concat(park.frame[-50:].assign(site=site, gate=1) for site in "xy")
    futures = pd.concat([warm.assign(site="y", gate=1), park.future.assign(site="x", gate=1)])
    result = model.predict_df(panel, future=futures, id_column="site,gate")
    assert list(result.columns) == ["site", "gate", "time", "visitors"]
    alone = model.predict_df(park.frame, future=warm).visitors
    np.testing.assert_allclose(result.visitors, [*expected(park), *alone], 1e-5, 1e-4)
    shared = model.predict_df(panel, future=park.future, id_column="site")
    np.testing.assert_allclose(shared.visitors, [*expected(park)] * 2, 1e-5, 1e-4)
    with pytest.raises(DataError, match="in 'x / 1'"):
        model.predict_df(panel, future=warm.assign(site="y", gate=1), id_column="site,gate")


def test_a_long_table_holds_known_values_as_a_series_or_as_a_column(tmp_path):
    wide = make_frame(306, names=["a", "b", "price"])
    options = TINY | {"known": "price", "epochs": 1}
    weights = train(wide[:300], tmp_path / "m.pt", **options).weights
    model = Forecaster.load(tmp_path / "m.pt")
    wanted = model.predict_df(wide[:300], future=wide[300:])
    for kept in (["date"], ["date", "price"]):
        past, ahead = (
            part.melt(kept, var_name="cols", value_name="data") for part in (wide[:300], wide[300:])
        )
        assert train(past, **options).weights["known.mix.weight"].equal(weights["known.mix.weight"])
        assert model.predict_df(past, future=ahead).equals(wanted)
    with pytest.raises(DataError, match="two values for one time.*id_column="):
        train(past.assign(price=np.arange(600.0)), **options)


@pytest.mark.slow
def test_a_run_resumes_and_fine_tunes_with_its_known_values(park, tmp_path):
    train(park.csv, tmp_path / "m.pt", epochs=3, **park.options)
    shutil.copy(tmp_path / "m.pt", tmp_path / "n.pt")
    resumed = train(park.csv, tmp_path / "m.pt", resume=True, epochs=5)
    assert all(value.equal(resumed.weights[key]) for key, value in park.checkpoint.weights.items())
    with pytest.raises(DataError, match="these differ"):
        train(park.frame.assign(holiday=0), tmp_path / "n.pt", resume=True, epochs=5)
    tuned = train(park.frame[-500:], init=park.pt, epochs=1)
    assert tuned.schema.known == park.checkpoint.schema.known
    export_onnx(tuned, tmp_path / "t.onnx")
    with pytest.raises(ConfigError, match="keeps its known values"):
        train(park.csv, init=park.pt, known=["holiday"])


def test_inspect_ranks_what_matters_and_bench_runs(cli, park):
    report = json.loads(
        cli("inspect", park.onnx, "--data", park.csv, "--json", "--plot", "i.svg").stdout
    )
    rises = report["importance"]["mae_increase"]
    assert min(rises["hour"], rises["weather"]) > 10
    assert "rises by %" in cli("inspect", park.pt, "--data", park.csv).stdout
    rows = json.loads(cli("bench", park.pt, park.onnx, "--seconds", 0, "--json").stdout)["rows"]
    assert max(row["max_error"] for row in rows) < 1e-4


def test_a_huge_or_infinite_known_value_is_blamed_on_its_own_column(park):
    frame, future = park.frame.copy(), park.future.copy()
    frame.loc[len(frame) - 2, "temperature"] = 1e18
    bounded = park.forecaster.predict_df(frame, future=future).visitors
    frame.loc[len(frame) - 2, "temperature"] = 1e6
    assert bounded.equals(park.forecaster.predict_df(frame, future=future).visitors)
    unbounded = random_checkpoint(known=FEATURES, windows=1)
    inputs = unbounded.validation.inputs()
    inputs["known"] = inputs["known"].copy()
    inputs["known"][0, 3, 0] = 3e38
    with pytest.raises(DataError, match="for 'price', which must be finite"):
        Forecaster.load(write_onnx(fold(unbounded), describe(unbounded))).predict(**inputs)
    future.loc[future.index[1], "temperature"] = np.inf
    for given in (
        {"frame": park.frame, "future": future},
        {"frame": pd.concat([park.frame, future])},
    ):
        with pytest.raises(DataError, match="'temperature' .* is infinite"):
            park.forecaster.predict_df(**given)


def test_entities_without_future_rows_or_without_history_are_named(park, caplog):
    panel = pd.concat(park.frame[-30:].assign(id=name) for name in ("kept", "ended"))
    future = pd.concat(park.future.assign(id=name) for name in ("kept", "new"))
    with pytest.raises(DataError, match="in 'ended'.* pass skip_invalid=True"):
        park.forecaster.predict_df(panel, future=future, id_column="id")
    skipping = TableOptions(id_column="id", skip_invalid=True)
    assert set(park.forecaster.predict_df(panel, future=future, table=skipping).id) == {"kept"}
    assert "skipped the forecast in 'ended'" in caplog.text
    assert "name 'new', which the history lacks" in caplog.text


def test_importances_come_from_rows_that_the_model_did_not_learn_or_say_so(cli, park):
    park.frame[:500].to_csv("early.csv", index=False)
    whole, early = (
        json.loads(cli("inspect", park.onnx, "--data", one, "--json").stdout)["importance"]
        for one in (park.csv, "early.csv")
    )
    assert (whole["windows"], whole["learned"], early["learned"]) == (720 - 5, False, True)
