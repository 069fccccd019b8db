"""The sktime forecaster, under sktime's own checks."""

import numpy as np
import pandas as pd
import pytest

import duet_export

pytest.importorskip("sktime", reason="needs the sktime extra")

from sktime.utils.estimator_checks import check_estimator

from duet_export.sktime import DuetForecaster

pytestmark = pytest.mark.integration

DAYS = pd.period_range("2024-01-01", periods=107, freq="D")
WAVE = 100 + 20 * np.sin(2 * np.pi * np.arange(107) / 7) + np.random.default_rng(0).normal(size=107)


def test_it_passes_sktimes_own_checks():
    outcomes = check_estimator(DuetForecaster, verbose=False)
    assert len(outcomes) > 300
    assert {name: outcome for name, outcome in outcomes.items() if outcome != "PASSED"} == {}


def test_a_panel_gets_the_packages_own_forecast_and_bands():
    series = {"north": pd.Series(WAVE, DAYS), "south": pd.Series(10 * WAVE[30:], DAYS[30:])}
    y = pd.concat(series, names=["unique_id", "ds"]).to_frame("y")
    table = y.reset_index().assign(ds=lambda rows: rows.ds.dt.to_timestamp())
    expected = duet_export.forecast(table, 5, level=80).groupby("unique_id").nth([1, 4])

    forecaster = DuetForecaster().fit(y)
    made = forecaster.predict([2, 5])
    assert list(made.index) == [(name, DAYS[-1] + step) for name in series for step in (2, 5)]
    np.testing.assert_allclose(made.y, expected.y, rtol=1e-5)
    bands = forecaster.predict_interval([2, 5], coverage=0.8)
    np.testing.assert_allclose(bands, expected[["y-lo-80", "y-hi-80"]], rtol=1e-5)


def test_exogenous_values_act_and_a_last_absent_value_moves_no_time():
    offers = pd.DataFrame({"offer": np.random.default_rng(2).random(107) < 0.3}, DAYS) * 1.0
    sales = pd.Series(WAVE, DAYS) + 80 * offers.offer
    history = sales[:100].copy()
    history.iloc[-2:] = np.nan
    made = DuetForecaster().fit(history, offers[:100]).predict(range(1, 8), offers[100:])
    assert offers.offer[100:].any()
    np.testing.assert_allclose(made, sales[100:], atol=12)


def test_a_far_exogenous_value_counts_as_the_edge_of_its_range(caplog):
    price = pd.DataFrame({"price": np.random.default_rng(1).uniform(1, 2, 107)}, DAYS)
    sales = pd.Series(WAVE, DAYS) - 20 * price.price
    forecaster = DuetForecaster().fit(sales[:100], X=price[:100])
    far, further = (forecaster.predict([1], X=price[100:101] * 0 + value) for value in (5, 50))
    pd.testing.assert_series_equal(far, further)
    assert "has not learned its effect further out" in caplog.text


def test_an_exogenous_value_that_has_drifted_is_left_as_it_is(caplog):
    price = pd.DataFrame({"price": np.random.default_rng(1).uniform(1, 2, 107)}, DAYS)
    sales = pd.Series(WAVE, DAYS) - 20 * price.price
    forecaster = DuetForecaster(minutes=None, fit_keywords={"epochs": 0})
    forecaster.fit(sales[:80], X=price[:80], fh=[1])
    drifted = price * 0 + 5
    forecaster.update(sales[80:100], X=drifted[80:100], update_params=False)
    forecaster.predict(X=drifted[100:101])
    assert "has not learned its effect" not in caplog.text
    forecaster.predict(X=10 * drifted[100:101])
    assert "has not learned its effect" in caplog.text


def test_a_past_category_may_be_empty_or_have_no_row():
    is_sunny = np.random.default_rng(2).random(107) < 0.5
    weather = pd.DataFrame({"weather": np.where(is_sunny, "sun", "rain")}, DAYS, dtype=object)
    weather.iloc[90] = None
    sales = pd.Series(WAVE + 80 * is_sunny, DAYS)
    made = DuetForecaster().fit(sales[:100], weather[:100]).predict(range(1, 8), weather[100:])
    np.testing.assert_allclose(made, sales[100:], atol=12)


def test_a_trained_forecaster_follows_an_update_and_can_be_saved(tmp_path):
    y = pd.Series(WAVE, DAYS)
    forecaster = DuetForecaster(minutes=None, fit_keywords={"epochs": 1}).fit(y[:97], fh=[1, 2, 3])
    made = forecaster.update(y[97:100], update_params=False).predict()
    assert list(made.index) == list(DAYS[100:103])
    forecaster.forecaster_.save(tmp_path / "model.onnx")
    saved = duet_export.Forecaster.load(tmp_path / "model.onnx")
    np.testing.assert_allclose(made, saved.predict(WAVE[:100, None])[:, 0], rtol=1e-6)
