import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from duet_core import train
from duet_core.data.bands import normal_scores
from duet_export import (
    ConfigError,
    DataError,
    Forecaster,
    ParityError,
    evaluate,
    export_onnx,
    verify,
)
from duet_export.graph import outputs
from tests.support import FEATURES, TINY, assert_parity, calibrated, edit_weight, random_checkpoint


def test_the_file_has_ordered_quantiles_that_are_the_checkpoints(shops):
    eager, model = Forecaster.load(shops.pt), shops.forecaster
    assert model.quantiles == eager.quantiles == (0.1, 0.5, 0.9)
    for sums in (False, True):
        actual, expected = (
            one.predict_quantiles(shops.history, sums=sums) for one in (model, eager)
        )
        assert actual.shape == (4, 3, 7, 1)
        assert (np.diff(actual, axis=1) > 0).all()
        assert_parity(actual, expected, shops.checkpoint.scaler)
    assert model.predict_quantiles(shops.history[0], horizon=2).shape == (3, 2, 1)
    assert model.predict_quantiles(shops.history[:0]).shape == (0, 3, 7, 1)


def test_every_size_of_entity_is_covered_and_the_band_is_skewed(shops):
    report = evaluate(shops.onnx, shops.csv, level=[80])
    held = report["intervals"]["80"]
    assert all(72 <= one["coverage"] <= 88 for one in held["entities"].values())
    assert held["below"] + held["coverage"] + held["above"] == pytest.approx(100)
    assert report["quantiles"]["0.9"]["under"] == pytest.approx(100 - held["above"])
    assert 80 <= report["sum_quantiles"]["0.9"]["under"] <= 97
    low, median, high = shops.forecaster.predict_quantiles(shops.history).mean(2).swapaxes(0, 1)
    assert (high - median > 1.1 * (median - low)).all()


def test_the_pinball_loss_is_that_of_the_written_forecasts(shops, tmp_path):
    report = evaluate(shops.onnx, shops.csv, forecasts=tmp_path / "f.csv")
    rows, std = pd.read_csv(tmp_path / "f.csv"), shops.checkpoint.scaler.std[0]
    errors = {q: rows["sales-actual"] - rows[f"sales-q-{100 * q:g}"] for q in (0.1, 0.5, 0.9)}
    losses = [np.maximum(q * error, (q - 1) * error).mean() for q, error in errors.items()]
    assert report["pinball"] == pytest.approx(np.mean(losses) / std, 1e-5)


def test_a_total_has_a_narrower_band_than_its_steps_added_up(shops):
    steps, totals = (shops.forecaster.predict_quantiles(shops.history, sums=s) for s in (0, 1))
    assert (np.ptp(totals[:, :, -1], axis=1) < 0.8 * np.ptp(steps.sum(2), axis=1)).all()


def test_levels_are_learned_quantiles_or_lie_between_them(shops):
    model, history = shops.forecaster, shops.history
    low, median, high = model.predict_quantiles(history).swapaxes(0, 1)
    np.testing.assert_array_equal(model.predict_interval(history, 80), [low, high])
    inner, outer = normal_scores([0.75, 0.9])
    expected = median + (high - median) * inner / outer
    np.testing.assert_allclose(model.predict_interval(history, 50)[1], expected, 1e-5)
    np.testing.assert_allclose(model.predict_quantiles(history, [0.75, 0.1])[:, 0], expected, 1e-5)
    with pytest.raises(ConfigError, match="quantiles='0.025,0.1,0.5,0.9,0.975"):
        model.predict_interval(history, 95)


@pytest.mark.parametrize(
    ("given", "phrase"),
    [("0.1,0.1", "more than once"), ("10,90", "between 0 and 1"), ("a", "'a'"), ("nan", "nan")],
)
def test_bad_quantiles_are_refused(cli, shops, given, phrase):
    cli("train", shops.csv, "--horizon", 7, "--quantiles", given, fails=phrase)
    cli("predict", shops.onnx, shops.csv, "--quantiles", given, fails=phrase)


def test_a_point_model_gives_the_quantiles_that_are_named(cli, trained):
    assert trained.forecaster.quantiles == ()
    with pytest.raises(ConfigError, match="point model"):
        trained.forecaster.predict_quantiles(trained.history)
    printed = cli("predict", trained.onnx, trained.csv, "--quantiles", "0.9", "--level", 80).stdout
    frame, name = pd.read_csv(io.StringIO(printed)), trained.forecaster.channels[0]
    assert frame[f"{name}-q-90"].equals(frame[f"{name}-hi-80"])
    cli("train", trained.csv, "--horizon", 7, "--head", "linear", "--sums", fails="--quantiles")


def test_predict_adds_columns_and_draws_the_band(cli, shops):
    frame = pd.read_csv(
        io.StringIO(cli("predict", shops.onnx, shops.csv, "--plot", "p.svg").stdout)
    )
    kinds = [f"sales-{kind}-{share}" for kind in ("q", "sum-q") for share in (10, 50, 90)]
    assert list(frame) == ["shop", "day", "sales", *kinds]
    assert "10% to 90%" in Path("p.svg").read_text()
    longer = cli("predict", shops.onnx, shops.csv, "--horizon", 9)
    assert longer.stdout.startswith("shop,day,sales\n")
    assert "quantiles end at the trained horizon" in longer.stderr
    assert "mean pinball loss" in cli("evaluate", shops.onnx, shops.csv).stdout


def test_a_young_entity_is_padded_named_and_less_sure(shops, trained, caplog):
    young = shops.frame.query("shop == 's100'")[-10:].assign(shop="new")
    made = shops.forecaster.predict_df(pd.concat([shops.frame, young])).groupby("shop").sales.sum()
    assert made["new"] == pytest.approx(7 * young.sales.mean(), 0.3)
    assert "'new'" in caplog.text

    with pytest.raises(DataError, match="pad=True"):
        trained.forecaster.predict_df(trained.frame[-8:])
    padded = trained.forecaster.predict_df(trained.frame[-8:], pad=True, level=80)
    by_hand = np.vstack([np.tile(trained.history[-8:].mean(0), (16, 1)), trained.history[-8:]])
    np.testing.assert_allclose(padded[["a", "b", "c"]], trained.forecaster.predict(by_hand), 1e-5)
    lower, upper = trained.forecaster.predict_interval(by_hand, 80)
    assert (padded["a-hi-80"] - padded["a-lo-80"] > 1.5 * (upper - lower)[:, 0]).all()


def test_a_quantile_of_mostly_zeros_is_exactly_zero():
    counts = np.random.default_rng(0).poisson(0.5, 1500)
    frame = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=1500), "sold": counts})
    model = train(frame, quantiles="0.1,0.9", non_negative=True, epochs=4, **TINY)
    made = model.predictor().forecast(counts.reshape(-1, 50, 1)[:, :24], 6).quantiles
    assert (made[0.1] == 0).mean() > 0.95
    assert 0.8 < made[0.9].mean() < 2


def test_a_level_that_moves_leaves_a_model_with_known_values_whole(park):
    made = {
        scale: park.forecaster.predict(
            scale * park.history, known=park.known[: len(park.history) + 6]
        )
        for scale in (10, 1000)
    }
    np.testing.assert_allclose(made[1000] / 100, made[10], 0.05, 0.01 * made[10].max())


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize(
    "settings",
    [{"channels": 1, "feed_forward": True, "known": FEATURES}, {"channels": 3, "heads": 2}],
    ids=["known", "channels"],
)
def test_every_precision_gates_the_quantiles(settings, precision, tmp_path):
    model = random_checkpoint(
        quantiles=[0.2, 0.5, 0.9], sums=True, window_units=True, windows=300, **settings
    )
    report = export_onnx(calibrated(model), tmp_path / "m.onnx", precision=precision, level=60)
    assert precision == "fp32" or abs(report["accuracy"]["pinball_increase"]) < 0.5
    edit_weight(tmp_path / "m.onnx", tmp_path / "m.onnx", "quantile_head.bias", lambda b: b + 0.3)
    with pytest.raises(ParityError, match="self-test failed"):
        verify(tmp_path / "m.onnx")


def test_the_gate_refuses_a_graph_that_drops_the_calibration(shops, tmp_path, monkeypatch):
    right = outputs.quantile_mix
    monkeypatch.setattr(outputs, "quantile_mix", lambda config, _: right(config, None))
    with pytest.raises(ParityError, match="of a quantile"):
        export_onnx(shops.pt, tmp_path / "m.onnx")


@pytest.mark.slow
def test_tune_compress_and_fine_tuning_keep_the_quantiles(cli, shops):
    flags = ["--id-column", "shop", "--quantiles", "0.1,0.9", "--sums", "--pad", "--refit"]
    report = json.loads(
        cli("tune", shops.csv, "--horizon", 7, "--minutes", 0.1, *flags, "--json").stdout
    )
    assert report["model"]["pinball"] > 0
    cli("train", shops.csv, "--init", shops.pt, "--epochs", 1, "-o", "again.pt")
    train(shops.csv, "large.pt", epochs=3, **shops.options | {"width": 96, "pad": False})
    cli("compress", "large.pt", "--data", shops.csv, "--max-mse-increase", 20, "-o", "small.pt")
    for path in ("ckpt.before-refit.pt", "again.pt", "small.pt"):
        report = evaluate(path, shops.csv, level=[80])
        assert 70 < report["intervals"]["80"]["coverage"] < 90
        assert list(report["sum_quantiles"]) == ["0.1", "0.5", "0.9"]
