"""The regression on known values: on a table's whole history, and within a window."""

import numpy as np
import pandas as pd
import pytest
import torch

import duet_export
from duet_core import train
from duet_core.data.known import Feature
from duet_core.data.regression import MAX_COLUMNS, fit_regression
from duet_core.model.regression import Regression
from tests.export.graph.raw_models import raw_checkpoint
from tests.support import FEATURES

ROWS = 600


def fitted(values, known):
    features = [Feature(f"x{index}", "number") for index in range(known.shape[1])]
    offsets = np.array([0, len(values)])
    return fit_regression(values[:, None], known, offsets, features, season=7, lookback=161)


def table(offers, effect, seed=0):
    """A weekly wave around 100, to which an offer adds so much."""
    days = np.arange(len(offers))
    noise = np.random.default_rng(seed).normal(size=len(days))
    sales = 100 + 20 * np.sin(2 * np.pi * days / 7) + effect * offers + noise
    return pd.DataFrame(
        {"ds": pd.date_range("2021-01-04", periods=len(days)), "y": sales, "offer": offers}
    )


def forecast_error(model, rows):
    made = model.predict_df(rows[:-7], future=rows[-7:].drop(columns="y"))
    return np.abs(made.y.to_numpy() - rows.y[-7:]).max()


def test_the_stored_effect_is_a_share_of_the_level_and_no_outlier_moves_it():
    generator = np.random.default_rng(0)
    known = generator.normal(size=(ROWS, 1))
    values = 200 + 10 * known[:, 0] + generator.normal(size=ROWS)
    values[[50, 400]] = 1e7
    regression = fitted(values, known)
    columns = np.clip(np.array([[0.0], [1.0]]), regression.low, regression.high)
    assert np.diff(columns @ regression.stored[0]) == pytest.approx(10 / 200, rel=0.12)


def test_past_its_bound_the_regression_keeps_the_strongest_columns():
    generator = np.random.default_rng(0)
    known = generator.integers(2, size=(4000, MAX_COLUMNS + 6)) * 1.0
    effects = np.where(np.arange(known.shape[1]) < 6, 0.5, 5)
    regression = fitted(100 + known @ effects + generator.normal(size=len(known)), known)
    assert regression.config.features == tuple(range(6, 6 + MAX_COLUMNS))


def test_an_effect_that_turned_round_in_the_newest_rows_is_not_used():
    generator = np.random.default_rng(0)
    known = generator.normal(size=(ROWS, 1))
    effect = np.where(np.arange(ROWS) < 0.75 * ROWS, 10, -10)
    regression = fitted(200 + effect * known[:, 0] + generator.normal(size=ROWS), known)
    assert regression.config.columns == 0


def test_an_offer_that_the_window_lacks_has_its_stored_effect():
    offers = np.isin(np.arange(357), [10, 33, 61, 90, 120, 353]) * 1
    rows = table(offers, effect=60)
    model = duet_export.fit(rows[:-7], 7, known=["offer"], minutes=0)
    assert model.lookback < 350 - 120
    assert forecast_error(model, rows) < 8


def test_a_window_corrects_the_stored_effect():
    offers = (np.random.default_rng(1).random(207) < 0.15) * 1
    offers[-3] = 1
    model = duet_export.fit(table(offers, effect=10)[:-7], 7, known=["offer"], minutes=0)
    assert forecast_error(model, table(offers, effect=70, seed=2)) < 10


def test_the_solver_agrees_with_elimination_on_columns_that_nearly_repeat_each_other():
    regression = Regression(raw_checkpoint(known=FEATURES).config)
    columns = regression.config.unknowns
    matrix = torch.full((1, columns, columns), 1 / (1 + regression.config.ridge))
    matrix[0].fill_diagonal_(1)
    right = torch.linspace(-1, 1, columns)[None]
    expected = torch.linalg.solve(matrix.double(), right.double()[0])
    torch.testing.assert_close(
        regression._solve(matrix, right), expected.float(), rtol=1e-4, atol=1e-4
    )


def lift(regression, before, after, channel=0):
    """The stored effect of a move of the one known value, as a share of the level."""
    columns = np.clip(np.array([[before], [after]]), regression.low, regression.high)
    return np.diff(columns @ regression.stored[channel]).item()


def test_a_number_is_followed_over_its_whole_range_though_only_new_rows_are_fitted():
    generator = np.random.default_rng(0)
    known = generator.uniform(-1, 1, size=(25_000, 1))
    known[:3000] *= 5
    regression = fitted(200 + 10 * known[:, 0] + generator.normal(size=len(known)), known)
    assert lift(regression, 0, 5) == pytest.approx(50 / 200, rel=0.1)


def test_a_channel_that_is_stuck_does_not_cost_the_others_their_effects():
    generator = np.random.default_rng(0)
    known = generator.normal(size=(ROWS, 1))
    values = 200 + 10 * known + generator.normal(size=(ROWS, 2))
    values[-200:, 1] = 200
    features = [Feature("x", "number")]
    offsets = np.array([0, ROWS])
    regression = fit_regression(values, known, offsets, features, season=7, lookback=161)
    assert lift(regression, 0, 1) == pytest.approx(10 / 200, rel=0.12)
    assert lift(regression, 0, 1, channel=1) == 0


@pytest.mark.parametrize(("weeks", "lookback"), [(45, None), (58, None), (200, 26)])
def test_an_offer_counts_where_too_few_rows_share_a_phase(weeks, lookback):
    offers = np.isin(np.arange(weeks + 7) % 30, [9, 14, 20, 27]) * 1
    offers[-3] = 1
    noise = np.random.default_rng(0).normal(size=len(offers))
    dates = pd.date_range("2021-01-04", periods=len(offers), freq="7D")
    rows = pd.DataFrame({"ds": dates, "y": 100 + 60 * offers + noise, "offer": offers})
    settings = {} if lookback is None else {"lookback": lookback}
    model = duet_export.fit(rows[:-7], 7, known=["offer"], minutes=0, **settings)
    assert forecast_error(model, rows) < 8


HOURS = np.arange(24 * 120)


def hourly(values, **known):
    noise = np.random.default_rng(0).normal(size=len(HOURS))
    times = pd.date_range("2021-01-04", periods=len(HOURS), freq="h")
    return pd.DataFrame({"ds": times, "y": values + noise, **known})


def last_day(rows):
    """Return an untrained model's regression, and its mean error on the last day."""
    checkpoint = train(rows[:-24], horizon=24, known=list(rows.columns[2:]), epochs=0, refit=True)
    model = duet_export.Forecaster.load(checkpoint)
    made = model.predict_df(rows[:-24], future=rows[-24:].drop(columns="y"))
    error = np.abs(made.y.to_numpy() - rows.y[-24:]).mean()
    return checkpoint.config.head_config.regression, error


def hump(hour, width):
    return np.exp(-(((HOURS % 24 - hour) / width) ** 2))


def wandering(hours, seed):
    """Noise with unit variance, which keeps its course for about so many hours."""
    noise = pd.Series(np.random.default_rng(seed).normal(size=len(HOURS)))
    smooth = noise.ewm(span=hours).mean().ewm(span=hours).mean().to_numpy()
    return smooth / smooth.std()


@pytest.mark.parametrize("spelling", [(0, 1), ("working", "off")])
def test_a_day_off_has_its_own_shape_though_its_total_is_the_usual_one(spelling):
    is_off = np.random.default_rng(1).random(120)[HOURS // 24] < 0.3
    is_off[-24:] = True
    trips = 10 + np.where(is_off, 60 * hump(13, 4), 100 * (hump(8, 1.2) + hump(18, 1.2)))
    regression, error = last_day(hourly(trips, day=np.where(is_off, *spelling[::-1])))
    assert regression.has_day_types
    assert error < 2  # The usual day is off by about 15.


def test_a_flag_that_only_lifts_the_level_is_no_day_type():
    offer = np.random.default_rng(1).integers(2, size=120)[HOURS // 24]
    regression, _ = last_day(hourly(50 + 30 * hump(13, 4) + 20 * offer, offer=offer))
    assert regression.features == (0,)
    assert not regression.has_day_types


@pytest.mark.parametrize("hours_of_delay", [1, 14])
def test_a_number_lingers_only_where_its_effect_does(hours_of_delay):
    heat = wandering(8, seed=2)
    stored_heat = pd.Series(heat).ewm(span=hours_of_delay).mean()
    regression, error = last_day(hourly(200 + 20 * stored_heat, heat=heat))
    assert bool(regression.lingering_columns) == (hours_of_delay > 1)
    assert error < 4  # With a delay, the heat of the hour alone is off by about 8.


def test_a_price_soars_where_demand_less_wind_nears_capacity():
    demand = wandering(6, seed=3)
    wind = wandering(6, seed=4)
    demand[-24:] = 1.5 * hump(12, 6)[-24:]
    wind[-24:] = -demand[-24:]
    price = 50 + 3 * (demand - wind) + 15 * (demand - wind - 1.5).clip(0)
    _, error = last_day(hourly(price, demand=demand, wind=wind))
    assert error < 4.2  # Each number's own bends leave an error of about 5.


@pytest.mark.parametrize("seed", range(4))
def test_a_trend_is_not_credited_to_an_offer_that_only_newer_rows_have(seed):
    days = np.arange(147)
    offers = (np.random.default_rng(seed).random(len(days)) < 0.5) * (days >= 70)
    offers[-2:] = [False, True]
    rows = table(offers * 1, effect=0, seed=seed)
    rows["y"] += days
    assert forecast_error(duet_export.fit(rows[:-7], 7, known=["offer"], minutes=0), rows) < 6


def test_a_stuck_channel_does_not_hide_another_channels_day_types():
    is_off = np.random.default_rng(1).random(120)[HOURS // 24] < 0.3
    trips = 10 + np.where(is_off, 60 * hump(13, 4), 100 * (hump(8, 1.2) + hump(18, 1.2)))
    values = np.stack([hourly(trips).y, np.full(len(HOURS), 5.0)], 1)
    features = [Feature("day off", "number")]
    offsets = np.array([0, len(HOURS)])
    known = is_off[:, None] * 1.0
    regression = fit_regression(values, known, offsets, features, season=24, lookback=552)
    assert regression.config.has_day_types
