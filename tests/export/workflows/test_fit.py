"""Three lines to a forecast, its explanation, and the hooks for a platform."""

import hashlib
import io
import json
import pickle
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import polars
import pytest
import torch

import duet_core
import duet_export
from duet_export import BackendError, ConfigError, DataError, Forecaster, OutputError, ParityError
from tests.support import edit_weight, make_frame, python

MONTHS = make_frame(72, "MS", names=("x", "z"))
LONG = MONTHS.melt("date").set_axis(["ds", "unique_id", "y"], axis=1)


@pytest.fixture(scope="module")
def fitted():
    return duet_export.fit(LONG, horizon=6, minutes=0)


@pytest.mark.parametrize("library", [pd.DataFrame, polars.from_pandas])
@pytest.mark.parametrize("names", [["ds", "unique_id", "y"], ["timestamp", "item_id", "target"]])
def test_a_long_frame_is_a_panel_and_comes_back_long(library, names, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame, (time, item, value) = library(LONG.set_axis(names, axis=1)), names
    made = duet_export.fit(frame, horizon=6, minutes=0).predict_df(frame, level=80)
    assert type(made) is type(frame)
    assert list(made.columns) == [item, time, value, f"{value}-lo-80", f"{value}-hi-80"]
    assert list(made[item]) == ["x"] * 6 + ["z"] * 6
    assert list(tmp_path.iterdir()) == []


def test_a_wide_frame_stays_wide_and_takes_table_options_as_keywords():
    frame = MONTHS.drop(index=70)
    with pytest.raises(DataError, match="fill=True") as refusal:
        duet_export.fit(frame, horizon=6).predict_df(frame)
    assert "--" not in str(refusal.value)
    made = duet_export.fit(frame, horizon=6, fill=True).predict_df(frame)
    np.testing.assert_allclose(
        made[["x", "z"]], make_frame(78, names="xz")[["x", "z"]][72:], atol=2
    )
    with pytest.raises(ConfigError, match="fil"):
        duet_export.fit(frame, horizon=6, fil=True)


def test_what_it_saves_is_the_verified_file(fitted, tmp_path):
    fitted.save(path := tmp_path / "m.onnx")
    assert fitted.checksum == hashlib.sha256(path.read_bytes()).hexdigest()
    assert (fitted.precision, fitted.version) == ("fp32", duet_export.__version__)
    for copy in (Forecaster.load(path), pickle.loads(pickle.dumps(fitted))):
        pd.testing.assert_frame_equal(copy.predict_df(LONG), fitted.predict_df(LONG))
    (tmp_path / "t.csv").write_text("mine")
    with pytest.raises(OutputError, match="force=True"):
        fitted.save(tmp_path / "t.csv")


def test_whatever_takes_a_model_takes_a_forecaster_or_a_checkpoint(fitted, seasonal, tmp_path):
    duet_export.export_onnx(fitted, tmp_path / "m.onnx", level=80)
    assert duet_export.verify(fitted, against=fitted)["parity"]["tolerance_used"] < 1
    duet_export.write_triton_repository(fitted, tmp_path / "models", name="m")
    assert (tmp_path / "models/m/1/model.onnx").exists()
    report = duet_export.compare(seasonal.checkpoint, seasonal.forecaster, seasonal.frame, every=9)
    assert report["change"] == pytest.approx(0, abs=1e-3)


def test_its_plot_has_a_panel_for_each_series(fitted):
    assert len([one for one in fitted.plot(LONG).axes if one.lines]) == 2


def test_the_command_does_the_same(cli, fitted):
    table, asked = LONG.to_csv(index=False), ("--horizon", 6, "--minutes", 0, "--level", 80)
    files = "--plot", "f.png", "--save", "m.onnx", "--explain", "why.csv"
    made = pd.read_csv(io.StringIO(cli("forecast", "-", *asked, *files, stdin=table).stdout))
    np.testing.assert_allclose(
        made.iloc[:, 2:], fitted.predict_df(LONG, level=80).iloc[:, 2:], 1e-6
    )
    assert Path("f.png").read_bytes().startswith(b"\x89PNG")
    assert Forecaster.load("m.onnx").horizon == 6
    np.testing.assert_allclose(pd.read_csv("why.csv").forecast, made.y, 1e-6)


@pytest.mark.slow
def test_an_explanation_finds_the_true_effects(tmp_path):
    generator, days = np.random.default_rng(0), pd.date_range("2021-01-04", periods=314)
    known = {"offer": generator.choice(["no", "yes"], 314, p=[0.8, 0.2])}
    known |= {"heat": generator.normal(20, 4, 314), "idle": generator.normal(size=314)}
    frame = pd.DataFrame({"day": days} | known)
    truth = {"level": 200, "season": 15 * np.sin(2 * np.pi * np.arange(314) / 7)}
    truth |= {"known: offer": 40 * (frame.offer == "yes"), "known: heat": 3 * (frame.heat - 20)}
    truth = pd.DataFrame(truth | {"known: idle": 0})
    past = frame.assign(y=truth.sum(axis=1) + generator.normal(0, 2, 314))[:300]
    model = duet_export.fit(past, horizon=14, known=list(known))
    parts = model.explain(past, future=frame[300:], plot=tmp_path / "why.png")
    np.testing.assert_allclose(parts[list(truth)].sum(axis=1), parts.forecast, 1e-9)
    np.testing.assert_allclose(parts.forecast, model.predict_df(past, future=frame[300:]).y, 1e-6)
    errors = np.abs(parts[list(truth)].to_numpy() - truth[300:]).mean()
    assert errors.max() < 3, errors
    assert (tmp_path / "why.png").stat().st_size


def test_an_explanation_names_the_experts_and_the_channels_attended_to(trained):
    parts = trained.forecaster.explain(trained.frame)
    np.testing.assert_allclose(parts.level + parts.season, parts.forecast, 1e-9)
    history = trained.checkpoint.scaler.scale(trained.history[None, -24:])
    output = trained.checkpoint.module()(torch.from_numpy(history))
    first = parts.groupby("channel").first()
    for at, (_, row) in enumerate(first.iterrows()):
        chosen = [int(one.split()[0]) for one in row.experts.split(", ")]
        assert chosen == output.routing.gates[at].nonzero().ravel().tolist()
        kept = (output.keep_probability[0, at] > 0.5).numpy()
        assert row["attends to"].split(", ") == first.index[kept].tolist()


def test_a_provider_must_take_and_pass_the_self_test(trained, tmp_path, monkeypatch):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    cpu = [("CPUExecutionProvider", {})]
    model = Forecaster.load(trained.onnx, providers=cpu, session_options=options)
    expected = trained.forecaster.predict(trained.history)
    np.testing.assert_allclose(model.predict(trained.history), expected, 1e-6)
    assert (tmp_path / "optimised.onnx").exists()
    wrong = edit_weight(trained.onnx, tmp_path / "m.onnx", "head.bias", lambda bias: bias + 0.01)
    with pytest.raises(ParityError):
        Forecaster.load(wrong, providers=cpu)
    with pytest.raises(ConfigError, match="ONNX"):
        Forecaster.load(trained.pt, providers=cpu)
    with pytest.raises(BackendError, match="is not in this ONNX Runtime"):
        Forecaster.load(trained.onnx, providers=["DmlExecutionProvider"])
    monkeypatch.setattr(onnxruntime.InferenceSession, "get_providers", lambda _: ["Another"])
    with pytest.raises(BackendError, match="did not start"):
        Forecaster.load(trained.onnx, providers=cpu)


def test_stock_levels_are_scored_for_each_entity_and_period(cli, shops):
    asked = "evaluate", shops.onnx, shops.csv, "--stock", 0.9, "--every", 3
    cli(*asked, "--forecasts", "all.csv", "--min-coverage", 50)
    report = json.loads(cli(*asked, "--by", "entity", "--by", "month", "--json").stdout)
    weeks = pd.read_csv("all.csv").groupby(["shop", "cutoff"])
    held = weeks["sales-actual"].sum() <= weeks["sales-sum-q-90"].last()
    under = [one["sum_quantiles"]["0.9"]["under"] for one in report["entities"].values()]
    np.testing.assert_allclose(under, 100 * held.groupby("shop").mean())
    assert "% totals under 0.9" in cli(*asked, "--by", "month").stdout
    overall = report["sum_quantiles"]["0.9"]["under"]
    limits = {"stock": 0.9, "every": 3, "min_coverage": overall - 0.1}
    verdicts = (duet_export.evaluate(shops.onnx, shops.csv, by=by, **limits) for by in ((), "week"))
    assert [one["passed"] for one in verdicts] == [True, False]


def monthly(values):
    return pd.DataFrame({"ds": pd.date_range("2015", periods=len(values), freq="MS"), "y": values})


def test_under_two_seasons_keep_their_season():
    values = 100 + 30 * np.sin(np.arange(35) * np.pi / 6)
    history = monthly(values[:23])
    made = duet_export.fit(history, 12).predict_df(history)
    assert np.abs(made.y - values[23:]).mean() < 8  # a flat forecast is off by 19


def test_a_known_column_acts_where_a_fifth_of_the_rows_holds_no_horizon():
    random = np.random.default_rng(0)
    promo = (random.random(74) < 0.25) * 1.0
    days = pd.date_range("2024-01-01", periods=74)
    frame = pd.DataFrame(
        {"ds": days, "y": 100 + 30 * promo + random.normal(size=74), "promo": promo}
    )
    model = duet_export.fit(frame[:60], 14, known="promo")
    made = model.predict_df(frame[:60], future=frame[60:].drop(columns="y"))
    assert np.abs(made.y - frame.y[60:].to_numpy()).mean() < 3


@pytest.mark.parametrize("rows", [1, 30])
def test_a_series_is_a_table_of_one_channel(rows):
    series = pd.Series(np.full(rows, 50.0), name="y")
    made = duet_export.fit(series, 3, minutes=0).predict_df(series)
    np.testing.assert_allclose(made.y, 50, rtol=0.02)


def test_fine_tuning_starts_from_a_model_in_memory():
    frame = monthly(100 + np.random.default_rng(0).normal(size=60))
    fitted = duet_export.fit(frame, 3, minutes=0, lookback=30)
    checkpoint = duet_core.train(frame, init=fitted, epochs=1)
    assert duet_core.train(frame, init=checkpoint, epochs=0).config.lookback == 30


@pytest.mark.slow
def test_fit_shows_its_warnings_where_nothing_is_logged():
    code = """
import sys, duet_export, pandas as pd
sys.stderr = sys.stdout
duet_export.fit(pd.DataFrame({"y": [3, 5, 4] * 9, "x": [1, 1, 1] * 9}), 3, known="x", minutes=0)
"""
    assert "the known values have no effect" in python(code)
