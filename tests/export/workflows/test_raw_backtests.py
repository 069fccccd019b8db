"""Backtests and calibration of a model that reads raw windows."""

import numpy as np
import pandas as pd
import pytest

import duet_export
from duet_export import Forecaster, calibrate, compare, evaluate

WAVE = 100 + 20 * np.sin(2 * np.pi * np.arange(700) / 7)


def noise(rows, seed=0):
    return np.random.default_rng(seed).normal(size=rows)


def daily(**columns):
    frame = pd.DataFrame(columns)
    frame.insert(0, "ds", pd.date_range("2021-01-04", periods=len(frame)))
    return frame


@pytest.fixture(scope="module")
def table():
    """Two channels. From row 200 on, `a` has gaps, and `b` is silent for 70 rows."""
    frame = daily(a=WAVE[:330] + noise(330), b=WAVE[:330] / 10 + noise(330, 1))
    frame.loc[[205, 230, 231, 300], "a"] = np.nan
    frame.loc[210:279, "b"] = np.nan
    return frame


@pytest.fixture(scope="module")
def model(table):
    return duet_export.fit(table[:200], 4, minutes=0, lookback=42)


def test_absent_outcomes_and_dead_channels_are_left_out_for_the_model_and_baselines(model, table):
    values = table[["a", "b"]].to_numpy()
    origins = range(200, 327)
    histories = np.stack([values[row - 42 : row] for row in origins])
    outcomes = np.stack([values[row : row + 4] for row in origins])
    errors = np.abs(model.predict(histories) - outcomes)
    is_dead = np.isnan(histories).all(axis=1, keepdims=True)
    assert (is_dead & ~np.isnan(outcomes)).any()
    last_values = table[["a", "b"]].ffill().to_numpy()[199:326, None]
    naive_errors = np.where(is_dead, np.nan, np.abs(last_values - outcomes))

    report = evaluate(model, table, from_time=table.ds[200])
    assert report["windows"] == len(origins)
    assert report["raw_mae"] == pytest.approx(np.nanmean(errors), rel=1e-4)
    baselines = report["baselines"]
    assert baselines["last_value"]["raw_mae"] == pytest.approx(np.nanmean(naive_errors), rel=1e-4)
    assert baselines["seasonal_naive"]["raw_mae"] < 2
    assert baselines["moving_mean"]["raw_mae"] > report["raw_mae"]


def test_two_models_are_compared_only_where_both_have_a_reading(model, table):
    longer = duet_export.fit(table[:200], 4, minutes=0, lookback=100)
    report = compare(model, longer, table)
    swapped = compare(longer, model, table)
    assert report["new"]["mae"] == pytest.approx(swapped["old"]["mae"])
    alone = evaluate(model, table, from_time=table.ds[200])
    assert report["old"]["mae"] == pytest.approx(alone["mae"])
    longer_alone = evaluate(longer, table, from_time=table.ds[200])
    assert report["new"]["mae"] != pytest.approx(longer_alone["mae"])


def test_table_options_are_keywords(model, table, tmp_path):
    without_rows = table.drop([220, 221])
    with_blanks = table.assign(a=table.a.drop([220, 221]))
    with pytest.raises(duet_export.DataError, match="fill=True"):
        evaluate(model, without_rows, from_time=table.ds[200])
    filled = evaluate(model, without_rows, from_time=table.ds[200], fill=True)
    assert filled["mae"] == evaluate(model, with_blanks, from_time=table.ds[200])["mae"]
    assert compare(model, model, without_rows, fill=True)["change"] == 0
    model.save(tmp_path / "old.onnx")
    assert calibrate(tmp_path / "old.onnx", without_rows, tmp_path / "new.onnx", fill=True)["after"]


def test_calibrate_keeps_a_model_of_other_channels(model, table, tmp_path):
    model.save(tmp_path / "old.onnx")
    duet_export.fit(daily(other=WAVE[:50]), 4, minutes=0).save(tmp_path / "kept.onnx")
    calibrate(tmp_path / "old.onnx", table, tmp_path / "kept.onnx")
    assert Forecaster.load(tmp_path / "kept.onnx").channels == ("a", "b")
    assert Forecaster.load(tmp_path / "kept.previous.onnx").channels == ("other",)


def calibrated(values, folder, learned_rows=200):
    """Return a model of the first rows, and the same calibrated on the rest."""
    frame = daily(y=values)
    before = duet_export.fit(frame[:learned_rows], 7, minutes=0)
    before.save(folder / "before.onnx")
    calibrate(folder / "before.onnx", frame, folder / "after.onnx")
    return before, Forecaster.load(folder / "after.onnx")


def test_a_series_free_of_noise_does_not_spoil_the_bands_of_a_noisy_one(tmp_path):
    before, after = calibrated(WAVE, tmp_path)
    noisy = (100 + 10 * noise((50, 200)))[..., None]
    np.testing.assert_allclose(
        after.predict_interval(noisy, 80), before.predict_interval(noisy, 80), rtol=1e-5
    )


def test_calibration_keeps_the_median_and_the_floor_at_zero(tmp_path):
    sales = np.random.default_rng(0).poisson(np.exp(noise(700))) * 1.0
    before, after = calibrated(sales, tmp_path)
    history = sales[-200:, None]
    quantiles = after.predict_quantiles(history)
    assert not np.allclose(quantiles, before.predict_quantiles(history))
    assert quantiles.min() == 0
    assert (np.diff(quantiles, axis=0) >= 0).all()
    np.testing.assert_allclose(
        after.predict_quantiles(history, [0.5]), before.predict_quantiles(history, [0.5]), atol=1e-5
    )
