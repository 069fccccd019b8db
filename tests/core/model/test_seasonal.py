"""The pretrained head, on made-up series whose truth is known."""

import numpy as np
import pandas as pd
import pytest
import torch

from duet_core import Checkpoint, train
from duet_export import ConfigError, Forecaster, calibrate, evaluate, export_onnx
from tests.support import FIXTURES, make_frame

HEADS = ["seasonal", "linear"]


def waves(freq, rows, *periods):
    """A table, and the true next 12 steps of its series, whose noise has a spread of 1."""
    time, generator = np.arange(rows + 12), np.random.default_rng(0)
    truth = 100 + sum(10 * np.sin(2 * np.pi * time / period) for period in periods)
    frame = pd.DataFrame({"y": truth[:rows] + generator.normal(size=rows)})
    if freq:
        frame.insert(0, "time", pd.date_range("1990-01-01", periods=rows, freq=freq))
    return frame, truth[rows:]


@pytest.mark.parametrize(
    ("freq", "rows", "periods"),
    [
        ("s", 900, [60]),
        ("30min", 1200, [48]),
        ("h", 900, [24, 168]),
        ("B", 200, [5]),
        ("D", 1500, [7, 365.25]),
        ("W", 300, [52.18]),
        ("MS", 96, [12]),
        ("QS", 48, [4]),
        (None, 400, [17]),
    ],
)
def test_with_no_training_it_follows_the_season_of_any_frequency(freq, rows, periods):
    frame, truth = waves(freq, rows, *periods)
    made = Forecaster.load(train(frame, horizon=12, epochs=0)).predict_df(frame, level=95)
    assert np.abs(made.y - truth).mean() < 1.5  # the last value is off by about 8
    assert (made["y-lo-95"] < truth).all()
    assert (made["y-hi-95"] > truth).all()
    assert (made["y-hi-95"] - made["y-lo-95"]).mean() < 16


def test_yearly_rows_keep_their_trend():
    frame = pd.DataFrame({"year": range(1990, 2020), "y": 100 + 5.0 * np.arange(30)})
    frame["y"] += np.random.default_rng(0).normal(size=30)
    made = Forecaster.load(train(frame, horizon=4, epochs=0)).predict_df(frame, level=95)
    np.testing.assert_allclose(made.y, [250, 255, 260, 265], atol=5)
    assert list(made) == ["year", "y", "y-lo-95", "y-hi-95"]


def test_any_history_works_and_a_shorter_one_gets_a_wider_band(seasonal):
    model, history = seasonal.forecaster, seasonal.history
    widths = [np.subtract(*model.predict_interval(history[-rows:], 80)) for rows in (1, 5, 900)]
    one, few, many = (-width.mean() for width in widths)
    assert min(one, few) > 2 * many > 0


def test_a_history_that_begins_with_a_gap_is_only_shorter(seasonal):
    frame = seasonal.frame[:60].copy()
    frame.loc[:3, ["a", "b", "c"]] = np.nan
    made, expected = (seasonal.forecaster.predict_df(one, level=80) for one in (frame, frame[4:]))
    pd.testing.assert_frame_equal(made, expected)


def test_a_checkpoint_holds_its_own_copy_of_the_pretrained_weights(seasonal, monkeypatch):
    monkeypatch.delattr("duet_core.model.pretrained._shipped")
    made = Forecaster.load(seasonal.pt).predict(seasonal.history)
    np.testing.assert_allclose(made, seasonal.forecaster.predict(seasonal.history), 1e-4)


def test_training_that_gains_nothing_leaves_the_pretrained_weights():
    frame, _ = waves("MS", 120, 12)
    trained, plain = (train(frame, horizon=6, epochs=one, learning_rate=0.5) for one in (1, 0))
    assert trained.kept_epoch == 0
    assert all(torch.equal(one, plain.weights[name]) for name, one in trained.weights.items())


def test_a_resumed_run_ends_as_an_unbroken_one_does(tmp_path):
    frame, _ = waves("MS", 120, 12)
    whole = train(frame, horizon=6, epochs=2)
    train(frame, tmp_path / "m.pt", horizon=6, epochs=1)
    resumed = train(frame, tmp_path / "m.pt", resume=True, epochs=2, patience=9)
    assert resumed.epochs == whole.epochs


def test_a_long_lookback_leaves_room_in_the_gate(tmp_path):
    frame, _ = waves("D", 1500, 7)
    report = export_onnx(train(frame, horizon=96, epochs=0), tmp_path / "m.onnx")
    assert report["parity"]["tolerance_used"] < 0.3


def test_the_linear_head_cannot_go_untrained():
    with pytest.raises(ConfigError, match="starts from random weights"):
        train(make_frame(300), horizon=6, head="linear", epochs=0)


def test_calibrating_its_file_moves_the_bands_and_no_point(seasonal, tmp_path):
    frame = make_frame(2200)
    frame.loc[1500:, "a"] += np.random.default_rng(1).standard_t(2, 700)
    calibrate(seasonal.onnx, frame, tmp_path / "new.onnx")
    old, new = (
        Forecaster.load(path).predict_df(frame, level=95)
        for path in (seasonal.onnx, tmp_path / "new.onnx")
    )
    pd.testing.assert_series_equal(old.a, new.a)
    assert not np.allclose(old["a-hi-95"], new["a-hi-95"], 1e-3)


@pytest.mark.parametrize("head", HEADS)
def test_slow_movers_get_totals_near_their_own_weeks(head):
    frame = pd.read_csv(FIXTURES / "faults/slow-parts.csv")
    settings = {"horizon": 7, "quantiles": [0.05, 0.95], "sums": True, "epochs": 3}
    if head == "linear":  # The seasonal head knows a sale's size only from its window.
        settings["lookback"] = 28
    settings |= {"loss": "mse", "non_negative": True, "id_column": "item", "head": head}
    made = Forecaster.load(train(frame, **settings)).predict_df(frame)
    name = frame.columns[-1]
    totals = made.groupby("item")[f"{name}-sum-q-95"]
    best = frame.groupby("item")[name].apply(lambda one: one.rolling(7).sum().max())
    assert (totals.last() <= 2 * best).all()
    assert totals.last()["axle"] > 0.5
    assert totals.last()["fuse"] > 9
    assert totals.is_monotonic_increasing.all()
    np.testing.assert_array_equal(totals.first(), made.groupby("item")[f"{name}-q-95"].first())


@pytest.mark.parametrize("rows", [1, 2])
def test_the_band_of_a_young_item_holds_its_outcomes(rows):
    # This head reads each item alone, so it cannot borrow the older items' noise.
    model = Forecaster.load(train(waves("D", 60, 7)[0], horizon=7, epochs=0))
    sales = np.random.default_rng(0).normal(100, 20, (500, rows + 7, 1))
    low, high = model.predict_interval(sales[:, :rows], 80)
    assert ((low <= sales[:, rows:]) & (sales[:, rows:] <= high)).mean() >= 0.72


def test_the_linear_head_gives_a_young_item_a_band_as_wide_as_the_older_items_have():
    frame = pd.read_csv(FIXTURES / "faults/young-item.csv")
    model = train(
        frame, lookback=28, horizon=7, pad=True, id_column="item", head="linear", epochs=3
    )
    made, name = Forecaster.load(model).predict_df(frame, level=80), frame.columns[-1]
    bands = made.groupby("item")[[f"{name}-lo-80", name, f"{name}-hi-80"]].mean().to_numpy()
    shares = pd.Series((bands[:, 2] - bands[:, 0]) / bands[:, 1], sorted(set(made.item)))
    assert shares[["urn", "pot"]].min() >= 0.5  # as wide as noise of 20% makes an older item's


@pytest.fixture(scope="module", params=HEADS)
def rush_hours(request, tmp_path_factory):
    """Hires that are large and uncertain at two hours of the day, and a calendar model of them."""
    times, path = pd.date_range("2024-01-01", periods=6000, freq="h"), tmp_path_factory.mktemp("m")
    usual = 10 + 300 * np.isin(times.hour, [8, 17]) + 80 * ((times.hour > 8) & (times.hour < 20))
    hires = usual * np.random.default_rng(0).lognormal(0, 0.25, len(times))
    frame = pd.DataFrame({"time": times, "y": hires})
    model = train(frame, lookback=96, horizon=6, calendar=True, head=request.param)
    export_onnx(model, path / "m.onnx")
    return frame, path / "m.onnx"


@pytest.mark.slow
def test_a_band_knows_the_night_from_the_rush_hour(rush_hours, tmp_path):
    frame, path = rush_hours
    evaluate(path, frame, level=[80], forecasts=tmp_path / "all.parquet")
    made = pd.read_parquet(tmp_path / "all.parquet")
    held = made["y-actual"].between(made["y-lo-80"], made["y-hi-80"])
    by_kind = held.groupby(np.digitize(made.time.dt.hour, [8, 9, 17, 18, 20])).mean()
    assert by_kind.between(0.7, 0.9).all(), by_kind


@pytest.mark.slow
@pytest.mark.parametrize("factor", [0.1, 10])
def test_a_history_in_other_units_gives_the_forecast_in_those_units(rush_hours, factor):
    frame, path = rush_hours
    model = Forecaster.load(path)
    plain, scaled = (model.predict_df(one).y for one in (frame, frame.assign(y=frame.y * factor)))
    assert np.abs(scaled / factor - plain).sum() < 0.08 * plain.sum()


def test_a_stored_model_says_which_head_it_has(seasonal, trained):
    assert [Checkpoint.load(one.pt).config.head for one in (seasonal, trained)] == HEADS
