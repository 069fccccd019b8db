"""Ordinary series that a forecaster is easily wrong on, with and without training."""

import numpy as np
import pandas as pd
import pytest

import duet_export
from tests.support import FIXTURES

FAULTS = FIXTURES / "faults"


@pytest.fixture(params=["untrained", pytest.param("trained", marks=pytest.mark.slow)])
def forecast(request):
    def made(table, horizon, future=None, level=80, **keywords):
        if request.param == "untrained":
            return duet_export.forecast(table, horizon, level=level, future=future, **keywords)
        model = duet_export.fit(table, horizon, progress=False, **keywords)
        return model.predict_df(table, level=level, future=future)

    return made


def noise(rows, seed=0):
    return np.random.default_rng(seed).normal(size=rows)


def wave(rows, seed=0):
    return 100 + 20 * np.sin(2 * np.pi * np.arange(rows) / 7) + noise(rows, seed)


def frame(values, freq="D"):
    times = pd.date_range("2021-01-04", periods=len(values), freq=freq)
    return pd.DataFrame({"ds": times, "y": values})


def changed(values, where, value):
    values[where] = value
    return values


def negative_at_noon():
    day = 3 * np.cos(2 * np.pi * np.arange(24 * 70) / 24)
    panels = np.where(np.arange(len(day)) >= 24 * 59, 4 / 3 * np.minimum(day, 0), 0)
    return 3 + day + panels + 0.05 * np.abs(noise(len(day)))


# Each has its series with the future at its end, the horizon, the frequency and the error allowed.
KINDS = {
    "new units": (wave(307) * np.where(np.arange(307) < 230, 1e4, 1), 7, "D", 10),
    "one outlier": (changed(wave(134), 115, 1e5), 14, "D", 10),
    "an outlier in the last row": (changed(wave(134), 119, -5e3), 14, "D", 10),
    "four days on and four off": (100.0 * (np.arange(216) % 8 < 4), 16, "D", 15),
    "a sawtooth of ten days": (10.0 * (np.arange(216) % 10), 16, "D", 10),
    "stopped a month ago": (changed(100 + 5 * noise(314), slice(270, None), 0), 14, "D", 5),
    "levelled off": (100 / (1 + np.exp(-(np.arange(230) - 170) / 8)), 30, "D", 5),
    "negative at noon": (negative_at_noon(), 24, "h", 1.5),
    "an absent fortnight": (changed(wave(307), slice(286, 299), np.nan), 7, "D", 10),
    "an exact line": (100.0 + 5 * np.arange(25), 5, "YS", 1),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_forecast_follows_the_pattern_inside_a_narrow_band(forecast, kind):
    values, horizon, freq, allowed = KINDS[kind]
    made = forecast(frame(values[:-horizon], freq), horizon)
    np.testing.assert_allclose(made.y, values[-horizon:], rtol=0, atol=allowed)
    assert made.y.between(made["y-lo-80"], made["y-hi-80"]).all()
    assert (made["y-hi-80"] - made["y-lo-80"]).median() <= 4 * allowed


def test_an_exact_line_lies_inside_its_band(forecast):
    line = 100.0 + 5 * np.arange(25)
    made = forecast(frame(line[:-5], "YS"), 5)
    assert pd.Series(line[-5:]).between(made["y-lo-80"], made["y-hi-80"]).all()


def test_a_small_item_and_an_old_one_are_read_as_they_are_among_others(forecast):
    items = {f"new {seed}": 1000 * wave(13, seed) for seed in range(1, 9)}
    items["old and small"] = wave(407) / 100
    table = pd.concat(
        pd.DataFrame(
            {"unique_id": name, "ds": pd.date_range(end="2022-12-31", periods=len(y) - 7)}
        ).assign(y=y[:-7])
        for name, y in items.items()
    )
    made = forecast(table, 7).query("unique_id == 'old and small'")
    np.testing.assert_allclose(made.y, items["old and small"][-7:], atol=0.06)


def test_a_model_of_a_clean_series_has_true_bands_on_noisy_ones():
    model = duet_export.fit(frame(wave(300) - noise(300)), 7, progress=False)
    rows = np.stack([100 + 10 * noise(307, seed) for seed in range(200)])[..., None]
    low, high = model.predict_interval(rows[:, :-7], 80)
    assert 0.72 <= ((low <= rows[:, -7:]) & (rows[:, -7:] <= high)).mean() <= 0.88


def test_a_trend_of_fourteen_months_is_no_season(forecast):
    made = forecast(FAULTS / "fourteen-months.csv", 6)
    line = pd.Series(240 + 10 * np.arange(6))
    np.testing.assert_allclose(made.members, line, atol=10)
    assert line.between(made["members-lo-80"], made["members-hi-80"]).all()


def test_a_late_column_cuts_no_others_history(forecast):
    made = forecast(FAULTS / "late-column.csv", 3)
    np.testing.assert_allclose(made.north, [1600, 1615, 1630], atol=15)


def test_an_offer_acts(forecast):
    future = FAULTS / "untrained-offer.future.csv"
    made = forecast(FAULTS / "untrained-offer.csv", 4, known=["offer"], future=future)
    np.testing.assert_allclose(made.units, [100, 180, 100, 180], atol=6)


def test_the_first_of_the_month_is_found(forecast):
    made = forecast(FAULTS / "first-of-month.csv", 5)
    np.testing.assert_allclose(made.payments, [100, 100, 100, 300, 100], atol=15)


def test_rare_bursts_leave_the_median_at_the_usual_level():
    made = duet_export.forecast(FAULTS / "rare-bursts.csv", 3)
    np.testing.assert_allclose(made.bits, 5000, rtol=0.25)


def test_bursts_of_90_million_leave_the_median_low_and_inside_its_band(forecast):
    made = forecast(FAULTS / "rare-bursts.csv", 3)
    assert made.bits.between(0, 50_000).all()
    assert made.bits.between(made["bits-lo-80"], made["bits-hi-80"]).all()


def test_an_outage_shapes_no_forecast(forecast):
    made = forecast(FAULTS / "outage-at-noon.csv", 24, fill=True)
    assert 90 <= made.kw[12] <= 110
    assert made.kw[[0, 1, 2, 3, 21, 22, 23]].max() < 2


@pytest.mark.slow
def test_the_forecast_of_minutes_follows_the_weekend():
    minute = np.arange(1440 * 26 + 720)  # It starts on a Monday, and ends on a Saturday at noon.
    usual = 50 + 40 * np.sin(2 * np.pi * (minute / 1440 - 0.3))
    traffic = usual * np.where(minute // 1440 % 7 > 4, 0.2, 1) + 2 * noise(len(minute))
    made = duet_export.forecast(frame(traffic[:-720], "min"), 720)
    assert np.abs(made.y - traffic[-720:]).mean() < 5  # Friday's traffic is off by about 30.


def test_bands_hold_their_share_of_epidemics_whose_peaks_vary():
    generator = np.random.default_rng(0)
    week = np.arange(52 * 9)
    years = (60, 10)
    peak_week = generator.normal(26, 4, years)[:, week // 52]
    height = generator.lognormal(0, 0.4, years)[:, week // 52]
    cases = 1 + 6 * height * np.exp(-(((week % 52 - peak_week) / 6) ** 2))
    cases *= generator.lognormal(0, 0.06, cases.shape)
    model = duet_export.fit(frame(cases[0], "W"), 24, minutes=0)
    held = []
    for origin in range(52 * 7, 52 * 8, 4):
        low, high = model.predict_interval(cases[:, :origin, None], 80)
        outcomes = cases[:, origin : origin + 24, None]
        held.append((low <= outcomes) & (outcomes <= high))
    assert 0.72 <= np.mean(held) <= 0.88


@pytest.mark.parametrize(("freq", "season", "horizon"), [("h", 24, 96), ("D", 7, 28)])
@pytest.mark.parametrize(("level", "normal_width"), [(95, 3.92), (99, 5.15)])
def test_the_outer_bands_of_a_calm_series_are_about_as_wide_as_its_noise(
    freq, season, horizon, level, normal_width
):
    steps = np.arange(1200)
    table = frame(100 + 10 * np.sin(2 * np.pi * steps / season) + noise(len(steps)), freq)
    made = duet_export.forecast(table, horizon, level=level)
    width = (made[f"y-hi-{level}"] - made[f"y-lo-{level}"]).mean()
    assert 0.8 < width / normal_width < 2


def test_the_outermost_band_of_a_stuck_sensor_keeps_to_its_order_of_size():
    made = duet_export.forecast(frame(np.full(1200, 100.0), "h"), 96, level=99.9)
    assert made["y-lo-99.9"].min() > -1000
    assert made["y-hi-99.9"].max() < 1000


@pytest.mark.parametrize(("freq", "horizon"), [("h", 720), ("D", 365), ("MS", 60), (None, 24)])
def test_the_band_of_steady_noise_stays_near_its_width_far_ahead(freq, horizon):
    rows = 100 + np.random.default_rng(0).normal(size=(30, 1200, 1))
    table = frame(rows[0, :, 0], freq) if freq else pd.DataFrame({"y": rows[0, :, 0]})
    low, high = duet_export.fit(table, horizon, minutes=0).predict_interval(rows, 80)
    normal_width = 2.56
    assert 0.8 < np.median(high[:, -1] - low[:, -1]) / normal_width < 2


def panel_of(sales):
    return pd.concat(frame(y).assign(unique_id=number) for number, y in enumerate(sales))


def slow_sellers(items, days, seed):
    generator = np.random.default_rng(seed)
    rates = generator.lognormal(np.log(0.5), 1, (items, 1))
    return generator.poisson(rates, (items, days)).astype(float)


def stock_levels(model, histories):
    return model.predict_quantiles(histories[..., None], [0.95], sums=True)[:, 0, -1, 0]


@pytest.mark.parametrize("pack", [1, 1000])
@pytest.mark.parametrize("days", [1, 2, 5, 10])
def test_a_new_item_that_has_not_sold_yet_gets_stock_that_lasts(days, pack):
    model = duet_export.fit(panel_of(pack * slow_sellers(30, 200, seed=0)), 14, minutes=0)
    new = pack * slow_sellers(3000, days + 14, seed=1)
    unsold = new[~new[:, :days].any(axis=1)]
    lasts = unsold[:, days:].sum(axis=1) <= stock_levels(model, unsold[:, :days])
    assert 0.9 < lasts.mean() < 0.999


def test_an_unsold_item_is_taken_for_a_slow_seller_and_not_for_a_giant():
    giants = [1e5 * wave(200, seed) for seed in range(60)]
    model = duet_export.fit(panel_of([*slow_sellers(10, 200, seed=0), *giants]), 14, minutes=0)
    assert 1 < stock_levels(model, np.zeros((1, 2))).item() < 100


def test_a_long_run_of_zeros_stays_at_zero():
    model = duet_export.fit(panel_of(slow_sellers(30, 400, seed=0)), 14, minutes=0)
    zeros = np.zeros((1, model.lookback, 1))
    assert not model.predict(zeros).any()
    assert not np.any(model.predict_interval(zeros, 80))


def test_one_burst_does_not_set_the_stock_of_an_unsold_item():
    sales = np.random.default_rng(0).poisson(0.3, 400).astype(float)
    calm, with_burst = (
        stock_levels(duet_export.fit(frame(y), 7, minutes=0), np.zeros((1, 5)))
        for y in (sales.copy(), changed(sales, 200, 1e6))
    )
    assert 0 < calm <= with_burst < 1.5 * calm
