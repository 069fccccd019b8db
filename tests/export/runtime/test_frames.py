import io

import numpy as np
import pandas as pd
import polars
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from duet_core import TableOptions, train
from duet_export import ConfigError, DataError, Forecaster, evaluate, export_onnx
from tests.support import TINY, make_frame


def test_timestamps_in_future_timestamps_out(each_head):
    result = each_head.forecaster.predict_df(each_head.frame)
    assert list(result.columns) == ["date", "a", "b", "c"]
    assert list(result.date) == list(make_frame(1506).date[-6:])
    np.testing.assert_array_equal(
        result[["a", "b", "c"]], each_head.forecaster.predict(each_head.history)
    )
    latest = each_head.frame[-each_head.forecaster.lookback :]
    pd.testing.assert_frame_equal(each_head.forecaster.predict_df(latest), result)
    as_polars = each_head.forecaster.predict_df(polars.from_pandas(each_head.frame))
    assert as_polars.equals(polars.from_pandas(result))


def test_without_a_time_column_steps_are_counted(each_head):
    result = each_head.forecaster.predict_df(each_head.frame.drop(columns="date"), target="B")
    assert list(result.columns) == ["step", "b"]
    assert list(result.step) == [1, 2, 3, 4, 5, 6]


@settings(max_examples=12)
@given(st.integers(0, 10**6), st.integers(24, 60), st.permutations(["date", "a", "b", "c"]))
def test_wide_long_and_shuffled_forms_give_one_forecast(each_head, seed, rows, order):
    wide = make_frame(rows, seed=seed)
    tfb = wide.melt("date", var_name="cols", value_name="data")
    nixtla = tfb.set_axis(["ds", "unique_id", "y"], axis=1)
    expected = each_head.forecaster.predict_df(wide).to_numpy()
    for form in (wide[order], tfb, nixtla):
        shuffled = form.sample(frac=1, random_state=seed)
        for source in (shuffled, io.BytesIO(shuffled.to_csv(index=False).encode())):
            np.testing.assert_array_equal(each_head.forecaster.predict_df(source), expected)


def fleet(count, names, rows=100):
    frames = (
        make_frame(rows, names=names, seed=n)[n % 37 :].assign(turbine=f"t{n:03}")
        for n in range(count)
    )
    return pd.concat(frames, ignore_index=True)


def test_a_ragged_panel_trains_exports_and_forecasts(tmp_path):
    names = [f"sensor {n}" for n in range(12)]
    panel = fleet(400, names)
    table = TableOptions(id_column="turbine")
    checkpoint = train(panel, table=table, epochs=1, **TINY | {"batch_size": 256})
    pooled = panel[panel.date < "2024-01-03 22:00"][names]
    np.testing.assert_allclose(checkpoint.scaler.std, pooled.std(ddof=0))
    export_onnx(checkpoint, tmp_path / "m.onnx")
    model = Forecaster.load(tmp_path / "m.onnx")

    unseen = make_frame(30, start="2030-01-01", names=names, seed=999).assign(turbine="new")
    result = model.predict_df(pd.concat([panel, unseen]).sample(frac=1, random_state=0))
    assert result.shape == (401 * 6, 14)
    own = result[result.turbine == "new"]
    assert own.date.iloc[0] == pd.Timestamp("2030-01-02 06:00")
    np.testing.assert_allclose(own[names], model.predict(unseen[names].to_numpy()), rtol=1e-6)
    report = evaluate(model, panel)
    assert report["entities"]["t007"]["windows"] == 15
    assert np.mean([one["mse"] for one in report["entities"].values()]) == pytest.approx(
        report["mse"]
    )


def test_one_dead_sensor_blocks_a_fleet_only_until_asked(trained, caplog):
    panel = fleet(3, ["a", "b", "c"])
    panel.loc[panel.turbine == "t001", "b"] = np.nan
    panel = pd.concat([panel, make_frame(5).assign(turbine="young")])
    with pytest.raises(DataError, match="'b' in 't001' is empty.*skip_invalid=True"):
        trained.forecaster.predict_df(panel, id_column="turbine")
    result = trained.forecaster.predict_df(
        panel, id_column="turbine", table=TableOptions(skip_invalid=True)
    )
    assert list(result.turbine.unique()) == ["t000", "t002"]
    assert "'t001' is empty" in caplog.text
    assert "'young' has 5 rows" in caplog.text


def test_a_forecast_from_mostly_filled_rows_says_so(trained, caplog):
    trained.forecaster.predict_df(
        trained.frame.drop(range(1480, 1499)), table=TableOptions(fill=True)
    )
    assert "19 of the last 24 rows of 'a' are filled in" in caplog.text


def test_a_model_remembers_how_its_table_was_laid_out(tmp_path):
    wide = make_frame(900)
    wide = wide[wide.date.dt.hour.between(9, 16)]
    long = wide.melt("date")[::-1]
    table = TableOptions(series_column="variable", value_column="value", ignore_time=True)
    train(long, tmp_path / "m.pt", table=table, epochs=1, **TINY)
    model = Forecaster.load(tmp_path / "m.pt")
    names = list(model.channels)
    np.testing.assert_array_equal(
        model.predict_df(long)[names], model.predict(wide[names].to_numpy())
    )


@pytest.mark.parametrize(
    ("table", "error", "phrase"),
    [
        ({"fill": True}, ConfigError, "TableOptions"),
        (TableOptions(exclude="a"), DataError, "target="),
    ],
)
def test_options_that_cannot_apply_are_refused(each_head, table, error, phrase):
    with pytest.raises(error, match=phrase):
        each_head.forecaster.predict_df(each_head.frame, table=table)


def test_an_entity_that_ended_long_ago_is_named_with_its_last_time(each_head, caplog):
    frame = each_head.frame
    ends = {"live": 1500, "late": 1495, "gone": 1494}
    panel = pd.concat(frame[:end].assign(site=site) for site, end in ends.items())
    each_head.forecaster.predict_df(panel, id_column="site")
    (note,) = caplog.messages
    assert f"the rows in 'gone' end by {frame.date[1493]}" in note


@given(
    seed=st.integers(0, 10**6),
    shops=st.permutations(["s1", "s10", "s2"]),
    fault=st.sampled_from([None, "empty", "infinite", "absent", "repeated", "short"]),
)
@settings(max_examples=30)
def test_rows_in_order_take_a_short_cut_to_the_same_forecast_or_error(
    each_head, seed, shops, fault
):
    generator = np.random.default_rng(seed)
    parts = [
        make_frame(int(generator.integers(25, 40)), seed=seed + n).assign(shop=shop)
        for n, shop in enumerate(shops)
    ]
    frame = pd.concat(parts, ignore_index=True)
    row = int(generator.integers(len(frame)))
    if fault in ("empty", "infinite"):
        frame.loc[row, "b"] = np.nan if fault == "empty" else np.inf
    elif fault == "absent":
        frame = frame.drop(row)
    elif fault == "repeated":
        frame = frame.loc[sorted([*frame.index, row])]
    elif fault == "short":
        frame = frame[20:]

    def outcome(source):
        try:
            result = each_head.forecaster.predict_df(source, id_column="shop")
        except DataError as error:
            return str(error)
        return [list(result[name]) for name in result.columns]

    expected = outcome(frame.sample(frac=1, random_state=0))  # laid on the grid row by row
    assert outcome(frame) == expected
    assert outcome(polars.from_pandas(frame)) == expected


def test_a_model_remembers_how_gaps_and_repeats_were_settled(tmp_path):
    frame = make_frame(200)
    untidy = pd.concat([frame.drop(195), frame[-1:].assign(a=0.0)])
    model = Forecaster.load(train(untidy, fill=True, duplicates="first", epochs=1, **TINY))
    expected = model.predict_df(frame.drop(195), fill=True)
    pd.testing.assert_frame_equal(model.predict_df(untidy), expected)
    with pytest.raises(DataError, match="has no row"):
        model.predict_df(untidy, table=TableOptions(fill=True), fill=False)


def test_an_explanation_has_the_bands_that_are_asked_for(each_head):
    model = each_head.forecaster
    assert "lo-80" not in model.explain(each_head.frame)
    parts = model.explain(each_head.frame, level=80, target="b")
    made = model.predict_df(each_head.frame, level=80)
    np.testing.assert_array_equal(parts["lo-80"], made["b-lo-80"])
    np.testing.assert_allclose(parts.level + parts.season, made.b, rtol=1e-6)


def test_plot_draws_the_entities_that_are_named(each_head):
    pytest.importorskip("matplotlib")
    model = each_head.forecaster
    panel = pd.concat(each_head.frame[-30:].assign(site=site, gate=1) for site in range(12))

    def titles(**keywords):
        figure = model.plot(panel, target="a", **keywords)
        return [panel.get_title("left") for panel in figure.axes]

    assert len(titles(id_column="site")) == 8
    assert titles(id_column="site", ids=[11, "3"]) == ["11: a", "3: a"]
    assert titles(id_column="site", ids=11) == ["11: a"]
    assert titles(id_column="site,gate", ids=[(11, 1)]) == ["11 / 1: a"]
    with pytest.raises(DataError, match="no entity named '12'"):
        titles(id_column="site", ids=[12])
    with pytest.raises(ConfigError, match="ids= needs a panel"):
        model.plot(each_head.frame, ids=["north"])


def test_an_output_replaces_an_earlier_forecast_and_no_other_table(cli, trained):
    predict = ["predict", trained.onnx, trained.csv, "-o", "out.csv"]
    for flags in (["--horizon", 3], ["--level", 80], ["--target", "a"], []):
        cli(*predict, *flags)
    for other_table in (trained.frame, pd.DataFrame({"name": ["x"], "phone": [1]})):
        other_table.to_csv("out.csv", index=False)
        cli(*predict, fails="is no forecast")
        assert len(pd.read_csv("out.csv")) == len(other_table)
    cli(*predict, "--force")
    assert len(pd.read_csv("out.csv")) == 6
