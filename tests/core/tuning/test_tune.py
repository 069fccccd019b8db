import numpy as np
import pandas as pd
import pytest
import torch

from duet_core import Checkpoint, TableOptions, tune
from duet_core.training.refit import refit
from duet_core.training.run import Run
from duet_core.tuning import run as tuning
from duet_export import DataError, Forecaster, evaluate, export_onnx
from tests.support import SMALL, make_frame

# Every run ends by its epochs, long before its time, so no result depends on the clock.
QUICK = SMALL | {"horizon": 6, "epochs": 4, "learning_rate": 0.005, "minutes": 60, "candidates": 4}


def same_weights(*paths):
    first, second = (Checkpoint.load(path).weights for path in paths)
    return all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.slow
def test_the_result_is_an_ordinary_checkpoint_that_beats_the_baselines(cli):
    make_frame(500).to_csv("t.csv", index=False)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in QUICK.items()]
    printed = cli("tune", "t.csv", *flags, "--no-refit").stdout
    assert all(part in printed for part in ("last value", "seasonal naive", "linear, lookback"))
    model = Checkpoint.load("ckpt.pt")
    assert (model.config.width, model.config.layers, model.training.epochs) == (16, 1, 4)
    export_onnx("ckpt.pt", "m.onnx")
    report = evaluate("m.onnx", "t.csv", level=[50])
    assert report["mse"] < report["baselines"]["seasonal_naive"]["mse"]
    assert report["seen"]["windows"] == 0


@pytest.mark.slow
def test_no_choice_reads_the_test_part_and_a_refit_does(tmp_path):
    frame, other = make_frame(500), make_frame(500)
    other.loc[400:, ["a", "b", "c"]] *= -3
    report = tune(frame, tmp_path / "plain.pt", refit=False, **QUICK)
    refitted = tune(other, tmp_path / "m.pt", refit=True, **QUICK)
    assert report["model"]["name"] == refitted["model"]["name"]
    assert same_weights(tmp_path / "plain.pt", refitted["before_refit"])
    assert not same_weights(tmp_path / "plain.pt", tmp_path / "m.pt")
    assert Checkpoint.load(tmp_path / "m.pt").schema.training_end == other.date.max().isoformat()


@pytest.mark.slow
def test_it_tries_both_heads_on_a_long_table_and_keeps_what_was_given(tmp_path):
    given = {"horizon": 6, "lookback": 96, "epochs": 1, "width": 8, "minutes": 60, "refit": False}
    report = tune(make_frame(3300), tmp_path / "m.pt", **given)
    kinds = [one["name"].removesuffix(", lookback 96") for one in report["candidates"]]
    assert kinds == ["seasonal", "seasonal with body", "linear"]
    assert Checkpoint.load(tmp_path / "m.pt").config.width == 8


@pytest.mark.slow
def test_it_tries_known_values_with_and_without_the_regression(tmp_path):
    frame = make_frame(3300)
    frame["offer"] = frame.index % 11 == 0
    given = {"horizon": 6, "lookback": 96, "epochs": 1, "minutes": 60, "candidates": 2}
    report = tune(frame, tmp_path / "m.pt", known="offer", refit=False, **given)
    kinds = [one["name"].removesuffix(", lookback 96") for one in report["candidates"]]
    assert kinds == ["seasonal", "seasonal without regression"]


def test_no_minutes_give_the_pretrained_head_as_it_is(tmp_path):
    report = tune(make_frame(300), tmp_path / "m.pt", horizon=6, minutes=0)
    assert [one["epochs"] for one in report["candidates"]] == [0]
    assert report["model"]["mae"] < report["baselines"][1]["mae"]
    assert Checkpoint.load(tmp_path / "m.pt").calibration is None


def test_a_random_walk_is_forecast_near_its_last_value(tmp_path):
    frame = make_frame(600, "D")
    frame[["a", "b", "c"]] = np.random.default_rng(0).normal(size=(600, 3)).cumsum(0)
    report = tune(frame, tmp_path / "m.pt", horizon=6, minutes=60, epochs=1, refit=False)
    assert report["model"]["mae"] < 1.05 * report["baselines"][0]["mae"]


@pytest.mark.slow
def test_known_columns_of_a_panel_are_learned(tmp_path):
    frame = make_frame(400, names=("y",))
    frame["offer"] = np.random.default_rng(0).integers(0, 2, 400)
    frame["y"] += 10 * frame.offer
    panel = pd.concat([frame.assign(shop="x"), frame.assign(shop="z", y=2 * frame.y)])
    given = {"known": ["offer"], "table": TableOptions(id_column="shop"), "lookback": 24}
    report = tune(panel, tmp_path / "m.pt", **QUICK | given)
    assert {one["lookback"] for one in (*report["candidates"], report["model"])} == {24}
    assert report["model"]["mae"] < 0.5 * report["baselines"][1]["mae"]


@pytest.mark.slow
def test_an_interrupted_run_leaves_a_model_to_resume_from(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    frame, path = make_frame(500), tmp_path / "m.pt"
    with monkeypatch.context() as patched:
        patched.setattr(Run, "_without_idle_parts", interrupt)
        with pytest.raises(KeyboardInterrupt):
            tune(frame, path, **QUICK)
    assert Forecaster.load(path).predict_df(frame, level=50).notna().all().all()
    with pytest.raises(DataError, match="these differ"):
        tune(make_frame(600), path, resume=True, **QUICK)
    assert tune(frame, path, resume=True, **QUICK)["candidates"][0]["name"] == "resumed"


def test_bad_arguments_are_named_before_the_table_is_read(cli):
    cli("tune", "absent.csv", fails="--horizon")
    cli("tune", "absent.csv", "--horizon", 6, "--minutes", "nan", fails="--minutes")


def test_a_refit_that_runs_out_of_time_is_not_shipped(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(tuning, "refit", lambda run, chosen, _: refit(run, chosen, deadline=0.0))
    settings = QUICK | {"epochs": 8, "candidates": 1}
    report = tune(make_frame(100), tmp_path / "m.pt", refit=True, **settings)
    assert report["before_refit"] is None
    assert "is not refitted" in caplog.text
    assert same_weights(tmp_path / "m.pt", tmp_path / "m.before-refit.pt")


def test_a_gap_that_only_the_refit_meets_is_found_before_any_training(tmp_path):
    frame = make_frame(500).drop(index=480)
    with pytest.raises(DataError, match="fill=True"):
        tune(frame, tmp_path / "m.pt", refit=True, **QUICK)
    assert not (tmp_path / "m.pt").exists()
