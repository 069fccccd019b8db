"""The default model takes a history as the user has it, and every host gives one forecast."""

from types import SimpleNamespace

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch

from duet_core import train
from duet_export import ConfigError, DataError, Forecaster, build_library, export_onnx
from duet_export.runtime import on_device
from tests.support import metadata_of

HORIZON = 7
ROWS = 200
CHANNELS = ["north", "south"]
OFFER = 40


def shop_rows(seed=0):
    """A weekly wave near 100, and another near 30. An offer adds 40 to the first."""
    generator = np.random.default_rng(seed)
    day = np.arange(ROWS + HORIZON)
    wave = np.sin(2 * np.pi * day / 7)
    offer = (generator.random(len(day)) < 0.15).astype(float)
    offer[-HORIZON:] = [0, 1, 0, 0, 0, 0, 1]
    rows = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=len(day)), "offer": offer})
    rows["north"] = 100 + 20 * wave + OFFER * offer + generator.normal(0, 1, len(day))
    rows["south"] = 30 - 5 * wave + generator.normal(0, 1, len(day))
    return rows


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """The untrained model of that table, with the rows that follow it."""
    rows = shop_rows()
    path = tmp_path_factory.mktemp("raw") / "m.onnx"
    checkpoint = train(rows[:ROWS], horizon=HORIZON, known="offer", epochs=0)
    export_onnx(checkpoint, path, level=[80, 90])
    return SimpleNamespace(
        frame=rows[:ROWS],
        future=rows[ROWS:][["day", "offer"]],
        outcome=rows[ROWS:][CHANNELS].to_numpy(),
        checkpoint=checkpoint,
        onnx=path,
        model=Forecaster.load(path),
    )


def as_arrays(shop, frame):
    known = np.concatenate([frame.offer, shop.future.offer])[:, None]
    return frame[CHANNELS].to_numpy(), known


def with_cells(frame, column, rows, value):
    changed = frame.copy()
    changed.loc[frame.index[rows], column] = value
    return changed


HISTORIES = {
    "clean": lambda frame: frame,
    "short": lambda frame: frame[-17:],
    "two rows": lambda frame: frame[-2:],
    "gaps": lambda frame: with_cells(frame, "north", [*range(-30, -17), -2, -1], np.nan),
    "late column": lambda frame: with_cells(frame, "south", slice(-20), np.nan),
    "dead column": lambda frame: with_cells(frame, "south", slice(None), np.nan),
    "gap in known": lambda frame: with_cells(frame, "offer", [-9, -1], np.nan),
    "outlier": lambda frame: with_cells(frame, "north", [-12], 1e5),
    "other units": lambda frame: frame.assign(north=frame.north / 1e4, south=frame.south * 1e4),
}


def as_a_host_would(shop, frame):
    """Return the model's inputs, with leading NaN before a short history."""
    inputs = {}
    lookback = shop.model.lookback
    for name, array in zip(("history", "known"), as_arrays(shop, frame), strict=True):
        absent = np.full((lookback, array.shape[1]), np.nan)
        inputs[name] = np.concatenate([absent, array])[None, len(frame) :].astype(np.float32)
    return inputs


def assert_one_forecast(shop, frame, point, quantiles):
    """Compare a host's outputs with `predict_df`'s, in the units of each series itself."""
    levels = shop.model.quantiles
    made = shop.model.predict_df(frame, future=shop.future, quantiles=levels)
    for channel, name in enumerate(CHANNELS):
        expected = made[[name, *(f"{name}-q-{100 * level:g}" for level in levels)]].to_numpy().T
        actual = np.concatenate([point[None], quantiles])[..., channel]
        size = np.nan_to_num(frame[name].abs().median())
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4 * size)


@pytest.mark.parametrize("kind", HISTORIES)
def test_stock_onnx_runtime_the_module_arrays_and_frames_give_one_forecast(shop, kind):
    frame = HISTORIES[kind](shop.frame)
    inputs = as_a_host_would(shop, frame)
    session = onnxruntime.InferenceSession(shop.onnx)
    point, quantiles, lower, upper = session.run(
        ["forecast", "quantiles", "lower", "upper"], inputs
    )
    assert_one_forecast(shop, frame, point[0], quantiles[0])
    made = shop.model.predict_df(frame, future=shop.future, level=90)
    np.testing.assert_allclose(made[["north-lo-90", "south-lo-90"]], lower[0, 1], rtol=1e-5)
    np.testing.assert_allclose(made[["north-hi-90", "south-hi-90"]], upper[0, 1], rtol=1e-5)

    history, known = as_arrays(shop, frame)
    np.testing.assert_array_equal(shop.model.predict(history, known=known), point[0])
    np.testing.assert_array_equal(shop.model.predict_quantiles(history, known=known), quantiles[0])

    with torch.no_grad():
        point, quantiles, _ = shop.checkpoint.to_module()(*map(torch.from_numpy, inputs.values()))
    assert_one_forecast(shop, frame, point[0].numpy(), quantiles[0].numpy())


@pytest.mark.slow
def test_the_c_library_gives_that_forecast_too(shop, tmp_path):
    build_library(shop.checkpoint, tmp_path / "m.so")
    library = Forecaster.load(tmp_path / "m.so", trust=True)
    for change in HISTORIES.values():
        frame = change(shop.frame)
        inputs = as_a_host_would(shop, frame)
        point = library.predict(**inputs)
        assert_one_forecast(shop, frame, point[0], library.predict_quantiles(**inputs)[0])


def test_a_dead_stream_is_nan_alone_and_is_named(shop, caplog):
    history, known = (np.stack([array] * 100) for array in as_arrays(shop, shop.frame))
    whole = shop.model.predict_all(history, known=known, level=80)
    history[71, :, 1] = np.nan
    made = shop.model.predict_all(history, known=known, level=80)
    assert "channel 'south' of window 71" in caplog.text
    for actual, expected in (
        (made.point, whole.point),
        (made.quantiles[0.1], whole.quantiles[0.1]),
    ):
        expected[71, :, 1] = np.nan
        np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_a_dead_entity_of_a_panel_is_nan_alone_and_is_named(shop, caplog):
    dead = HISTORIES["dead column"](shop.frame)
    panel = pd.concat([shop.frame.assign(site="up"), dead.assign(site="down")])
    made = shop.model.predict_df(panel, future=shop.future, id_column="site", level=80)
    empty = made.set_index("site").isna().groupby("site").all()
    assert list(empty.columns[empty.loc["down"]]) == ["south", "south-lo-80", "south-hi-80"]
    assert made[made.site == "up"].notna().all(axis=None)
    assert "'south' in 'down' has no reading" in caplog.text


def test_a_level_of_99_9_has_a_band_and_a_wider_one_is_refused(shop):
    made = shop.model.predict_df(shop.frame, future=shop.future, level=[99, 99.9])
    order = ["north-lo-99.9", "north-lo-99", "north", "north-hi-99", "north-hi-99.9"]
    assert (np.diff(made[order], axis=1) > 0).all()
    with pytest.raises(ConfigError, match="run from 0.0005 to 0.9995"):
        shop.model.predict_df(shop.frame, future=shop.future, level=99.99)


@pytest.mark.parametrize("kind", ["clean", "gaps", "outlier", "gap in known"])
def test_gaps_and_an_outlier_leave_the_pattern(shop, kind):
    history, known = as_arrays(shop, HISTORIES[kind](shop.frame))
    assert np.abs(shop.model.predict(history, known=known) - shop.outcome).max() < 8


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_a_change_of_scale_is_not_refused_and_scales_the_forecast(shop, scale, caplog):
    scaled = shop.frame.assign(north=scale * shop.frame.north)
    made, usual = (shop.model.predict_df(one, future=shop.future) for one in (scaled, shop.frame))
    np.testing.assert_allclose(made.north / scale, usual.north, rtol=1e-3)
    assert "not to be trusted" not in caplog.text


@pytest.mark.parametrize("code", [-9999, np.inf, 1e300])
def test_a_sentinel_in_an_array_is_absent_and_is_counted(shop, code, caplog):
    history, known = as_arrays(shop, with_cells(shop.frame, "north", [-3, -40], code))
    expected = shop.model.predict(np.where(history == code, np.nan, history), known=known)
    np.testing.assert_array_equal(shop.model.predict(history, known=known), expected)
    assert f"holds {code:g}" in caplog.text
    assert "(2 in all)" in caplog.text
    assert history[-3, 0] == code


def test_a_nan_in_the_futures_known_values_is_refused_and_not_one_in_the_past(shop):
    history, known = as_arrays(shop, shop.frame)
    known[-HORIZON - 3] = np.nan
    known[-2] = np.nan
    with pytest.raises(DataError, match=r"nan for 'offer'.*step 6"):
        shop.model.predict(history, known=known)


def test_a_short_history_with_a_dead_channel_rolls_forward(shop):
    history, _ = as_arrays(shop, HISTORIES["dead column"](shop.frame)[-30:])
    made = shop.model.predict(history, 16, known=np.zeros((30 + 16, 1)))
    assert np.isfinite(made[:, 0]).all()
    assert np.isnan(made[:, 1]).all()


@pytest.mark.parametrize("horizon", [3, HORIZON])
@pytest.mark.parametrize("kind", ["clean", "gaps", "outlier", "gap in known"])
def test_an_explanation_finds_the_level_and_the_offer(shop, kind, horizon):
    frame = HISTORIES[kind](shop.frame)
    parts = shop.model.explain(frame, future=shop.future, target="north", horizon=horizon)
    np.testing.assert_allclose(parts.level + parts.season + parts["known: offer"], parts.forecast)
    np.testing.assert_allclose(parts["known: offer"], OFFER * shop.future.offer[:horizon], atol=5)
    np.testing.assert_allclose(parts.level, 100, atol=8)


def test_the_level_of_under_a_season_passes_over_an_outlier_in_the_last_cycle(shop):
    # Three steps are no whole week, so the history's last four rows complete it.
    frame = with_cells(shop.frame, "north", [-2], 1e5)
    parts = shop.model.explain(frame, future=shop.future, target="north", horizon=3)
    np.testing.assert_allclose(parts.level, 100, atol=8)


@pytest.mark.parametrize("kind", ["two rows", "dead column"])
def test_an_explanation_is_empty_only_where_the_forecast_is(shop, kind):
    parts = shop.model.explain(HISTORIES[kind](shop.frame), future=shop.future, horizon=3)
    is_dead = (parts.channel == "south") & (kind == "dead column")
    assert parts.isna().any(axis=1).equals(is_dead)


def test_the_steps_for_a_gpus_arrays_take_a_short_history_with_a_dead_channel(shop, caplog):
    # They use only the array API, so PyTorch's tensors on the CPU go through the same calls.
    xp = pytest.importorskip("array_api_compat.torch")
    frame = HISTORIES["dead column"](shop.frame)[-30:]
    history, known = (torch.tensor(array) for array in as_arrays(shop, frame))
    metadata = metadata_of(shop.onnx)
    inputs = on_device._as_inputs(xp, metadata, {"history": history, "known": known}, HORIZON)
    for name, expected in as_a_host_would(shop, frame).items():
        np.testing.assert_array_equal(inputs[name], expected)

    forecast = torch.tensor([1, np.nan]).expand(1, HORIZON, 2)
    on_device._check_finite(xp, metadata, inputs["history"], forecast)
    assert "no reading of 'south'" in caplog.text
    with pytest.raises(DataError, match="not finite"):
        on_device._check_finite(xp, metadata, inputs["history"], forecast.flip(2))
