import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest

from duet_core import TableOptions, train
from duet_export import ConfigError, Forecaster, compare, evaluate, export_onnx
from tests.support import TINY, histories, make_frame

FILL = TableOptions(fill=True)


def test_intervals_nest_around_the_forecast_and_follow_the_windows_spread(each_head):
    model = each_head.forecaster
    result = model.predict_df(each_head.frame, level=[95, 80, 87.5], target="a", horizon=4)
    order = ["a-lo-95", "a-lo-87.5", "a-lo-80", "a", "a-hi-80", "a-hi-87.5", "a-hi-95"]
    assert (np.diff(result[order], axis=1) > 0).all()
    low, high = model.predict_interval(each_head.history, 80, horizon=4)
    np.testing.assert_array_equal(low[:, 0], result["a-lo-80"])
    wide_low, wide_high = model.predict_interval(each_head.history * 3, 80, horizon=4)
    assert (wide_high - wide_low > 2 * (high - low)).all()


def test_intervals_that_the_data_cannot_support_are_refused(trained, tmp_path):
    with pytest.raises(ConfigError, match="trained horizon of 6"):
        trained.forecaster.predict_df(trained.frame, level=80, horizon=7)
    with pytest.raises(ConfigError, match="percentage from 1 to 99.9, got 0.8"):
        trained.forecaster.predict_df(trained.frame, level=0.8)
    train(make_frame(150), tmp_path / "m.pt", epochs=1, **TINY)
    with pytest.raises(ConfigError, match="at least 19 validation windows, and this model had 10"):
        Forecaster.load(tmp_path / "m.pt").predict_df(trained.frame, level=95)


def test_filled_cells_do_not_narrow_the_intervals(trained, tmp_path):
    gappy = trained.frame.copy()
    gappy.loc[750:1050, "a"] = np.nan  # two thirds of the validation part
    options = TINY | {"split": "0.5,0.3,0.2", "epochs": 3, "table": TableOptions(fill=True)}
    train(gappy, tmp_path / "m.pt", **options)
    held = evaluate(tmp_path / "m.pt", trained.frame, target=["a"])["intervals"]["80"]
    assert held["coverage"] >= 75


def test_a_channel_that_was_dead_through_validation_loses_only_its_own(trained, tmp_path, caplog):
    gappy = trained.frame.copy()
    gappy.loc[750:, "a"] = np.nan
    train(gappy, tmp_path / "m.pt", split="0.5,0.3,0.2", epochs=3, table=FILL, **TINY)
    assert "'a' will have no intervals" in caplog.text
    model = Forecaster.load(tmp_path / "m.pt")
    result = model.predict_df(trained.frame, level=80)
    assert list(result.columns[result.isna().any()]) == ["a-lo-80", "a-hi-80"]
    assert "no 80% interval for 'a'" in caplog.text
    with pytest.raises(ConfigError, match="no 80% interval for 'a'"):
        model.predict_df(trained.frame, level=80, target="a")
    held = evaluate(model, trained.frame)["intervals"]["80"]
    assert held["channels"]["a"]["coverage"] is None
    assert held["coverage"] == pytest.approx(80, abs=5)


def width(model, frame, name="a"):
    result = model.predict_df(frame, level=95, table=FILL)
    return (result[f"{name}-hi-95"] - result[f"{name}-lo-95"]).to_numpy()


@pytest.mark.parametrize("end", range(1400, 1412, 3))
@pytest.mark.parametrize("gap", [slice(-1, None), slice(-6, None), slice(-20, -8), slice(-9, -6)])
def test_filling_widens_an_interval_and_leaves_the_others(trained, end, gap, caplog):
    whole = trained.frame[end - 40 : end]
    gappy = whole.copy()
    gappy.iloc[gap, 1] = np.nan
    assert (width(trained.forecaster, gappy) > width(trained.forecaster, whole)).all()
    assert "the intervals of 'a' are widened" in caplog.text
    others = [width(trained.forecaster, frame, "b") for frame in (gappy, whole)]
    np.testing.assert_allclose(*others, rtol=1e-5)


@pytest.mark.parametrize("dead", [7, 24])
def test_a_dead_sensor_has_no_interval_and_json_says_null(cli, trained, dead):
    gappy = trained.frame.copy()
    gappy.iloc[-dead:, 1] = np.nan
    gappy.to_csv("t.csv", index=False)
    result = cli("predict", trained.onnx, "t.csv", "--fill", "--level", 95, "--format", "json")
    assert "the intervals of 'a' are left empty" in result.stderr
    first = json.loads(result.stdout)[0]
    assert first["a-lo-95"] is None
    assert first["b-lo-95"] < first["b"]


def test_a_short_table_says_which_levels_it_cannot_calibrate(trained, tmp_path, caplog):
    train(make_frame(200), tmp_path / "m.pt", init=trained.pt, epochs=1, split="0.7,0.1,0.2")
    assert "at 95, 98, 99 percent: calibrating all of them needs 104 validation rows" in caplog.text
    assert "and there are 20" in caplog.text
    caplog.set_level("INFO")
    assert list(evaluate(tmp_path / "m.pt", trained.frame)["intervals"]) == ["80"]
    assert "no coverage at 95%" in caplog.text


def test_bounds_need_no_more_working_memory_than_the_forecast(trained):
    many = np.tile(histories(trained.checkpoint, 8), (20_000, 1, 1))

    def peak_beside_the_result(call):
        tracemalloc.start()
        size = sum(array.nbytes for array in call())
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak - size

    model = trained.forecaster
    plain = peak_beside_the_result(lambda: [model.predict(many)])
    assert peak_beside_the_result(lambda: model.predict_interval(many, 80)) < plain + 2**22


def test_on_a_panel_the_smallest_and_the_largest_entity_are_covered_alike(tmp_path):
    def entity(seed, size):
        frame = make_frame(900, names=["y"], seed=seed)
        return frame.assign(y=frame.y * size, zone=f"x{size}")

    panel = pd.concat(entity(seed, size) for seed, size in enumerate((1, 10, 100)))
    options = TINY | {"split": "0.4,0.3,0.3", "table": TableOptions(id_column="zone")}
    assert train(panel, tmp_path / "m.pt", epochs=6, **options).intervals.floor < 0.05
    held = evaluate(tmp_path / "m.pt", panel)["intervals"]["80"]["entities"]
    assert [one["coverage"] for one in held.values()] == pytest.approx([80] * 3, abs=10)


@pytest.mark.parametrize("level", ["80", None, True, [80, 95], float("nan")])
def test_a_level_that_is_not_one_number_is_a_config_error(each_head, level):
    with pytest.raises(ConfigError, match="level"):
        each_head.forecaster.predict_interval(each_head.history, level)


def test_other_arguments_that_are_text_are_config_errors(trained, tmp_path):
    for call in (
        lambda: trained.forecaster.predict_df(trained.frame, level=["80"]),
        lambda: evaluate(trained.onnx, trained.csv, season="24"),
        lambda: evaluate(trained.onnx, trained.csv, rows="900"),
        lambda: compare(trained.onnx, trained.onnx, trained.csv, max_increase="2"),
        lambda: export_onnx(trained.pt, tmp_path / "m.onnx", threshold="0.5"),
        lambda: export_onnx(trained.pt, tmp_path / "m.onnx", precision="fp16", max_rms="1"),
    ):
        with pytest.raises(ConfigError, match="got '"):
            call()
