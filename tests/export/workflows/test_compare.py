import base64
import json

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from duet_core import TableOptions, train
from duet_core.scoring.paired import ratio_margin
from duet_export import ConfigError, DataError, Forecaster, compare, evaluate
from duet_export.cli import command
from duet_export.workflows import compare as workflow
from tests.support import TINY, edit_metadata, python


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(workflow, "_TIMING_SECONDS", 0.01)


@pytest.fixture(scope="module")
def worse(trained, tmp_path_factory):
    """With another lookback, scaler, order of channels and split."""
    path = tmp_path_factory.mktemp("worse") / "new.pt"
    settings = TINY | {"lookback": 48, "epochs": 1, "learning_rate": 1e-4}
    train(trained.frame[["date", "c", "a", "b"]], path, split="0.7,0.2,0.1", **settings)
    return path


def test_both_are_scored_on_the_rows_that_neither_has_seen_in_the_old_units(trained, worse):
    report = compare(trained.onnx, worse, trained.csv)
    assert report["windows"] == 150 - 5
    values, std = trained.history, trained.history[:750].std(0)
    for name, model, order in (("old", trained.onnx, [0, 1, 2]), ("new", worse, [2, 0, 1])):
        forecaster = Forecaster.load(model)
        errors = [
            (forecaster.predict(values[:at, order]) - values[at : at + 6, order]) / std[order]
            for at in range(1350, 1495)
        ]
        assert report[name]["mse"] == pytest.approx(np.square(errors).mean(), rel=1e-4)
        assert report[name]["seen"]["windows"] == 0
    assert report["channels"]["c"]["new_error"] == pytest.approx(
        np.square(errors)[..., 0].mean(), rel=1e-4
    )
    assert 0 < report["interval"][0] < report["change"] < report["interval"][1]


def test_a_worse_model_exits_with_a_code_of_its_own(cli, trained, worse):
    arguments = ["compare", str(trained.onnx), str(worse), str(trained.csv), "--max-increase", "2"]
    failed = CliRunner().invoke(command, arguments)
    assert (failed.exit_code, "FAILED" in failed.stdout) == (3, True)
    passed = cli("compare", worse, trained.onnx, trained.csv, "--max-increase", 2, "--json")
    assert json.loads(passed.stdout)["passed"] is True


def test_with_no_unseen_rows_it_refuses_and_names_from(trained):
    seen = trained.frame[:1200]
    with pytest.raises(DataError, match="from_time="):
        compare(trained.pt, trained.onnx, seen)
    report = compare(trained.pt, trained.onnx, seen, from_time=seen.date[1100])
    assert report["old"]["seen"]["windows"] == report["windows"] == 95
    assert abs(report["change"]) < 0.01


def test_a_released_model_is_scored_on_its_test_part_with_a_note(trained, tmp_path, caplog):
    old = edit_metadata(
        trained.onnx, tmp_path / "m.onnx", lambda m: m["table"].pop("validation_end")
    )
    report = compare(old, trained.pt, trained.csv)
    assert "what OLD has seen is not known, so this scores OLD's test part" in caplog.text
    assert report["old"]["mse"] == pytest.approx(evaluate(old, trained.csv)["mse"])


def test_a_panel_is_compared_by_entity(trained, worse):
    frame = trained.frame
    panel = pd.concat([frame.assign(id="x"), frame[:1450].assign(id="y", a=2 * frame.a)])
    report = compare(trained.onnx, worse, panel, table=TableOptions(id_column="id"))
    assert report["windows"] == 145 + 95
    assert report["entities"]["x"]["change"] == pytest.approx(
        compare(trained.onnx, worse, frame)["change"], rel=1e-4
    )


def test_exported_files_need_no_pytorch(trained):
    code = """
import sys
sys.modules["torch"] = sys.modules["onnx"] = None
import duet_export
print(duet_export.compare(sys.argv[1], sys.argv[1], sys.argv[2])["change"])
"""
    assert float(python(code, trained.onnx, trained.csv)) == 0


@pytest.mark.parametrize("origins", [240, 2400])
def test_the_interval_holds_a_true_ratio_although_windows_overlap(origins):
    generator, horizon, held = np.random.default_rng(0), 24, []
    for _ in range(400):
        # Each step's error is shared by every window that covers it.
        common, *own = generator.normal(size=(3, origins + horizon - 1))
        old, new = (
            np.convolve((common + 0.5 * one) ** 2, np.ones(horizon), "valid") for one in own
        )
        held.append(abs(new.sum() / old.sum() - 1) <= ratio_margin(new, old, horizon))
    assert 0.9 <= np.mean(held) <= 0.98
    assert ratio_margin(new[:60], old[:60], horizon) is None


def test_a_model_cannot_win_on_pinball_by_having_no_band_for_a_channel(trained, tmp_path):
    def drop_the_band_of_b(metadata):
        intervals = metadata["intervals"]
        quantiles = np.frombuffer(base64.b64decode(intervals["quantiles"]), "<f4").copy()
        quantiles[1::3] = np.nan
        intervals["quantiles"] = base64.b64encode(quantiles.tobytes()).decode()

    new = edit_metadata(trained.onnx, tmp_path / "m.onnx", drop_the_band_of_b)
    with pytest.raises(ConfigError, match="the new model has none for 'b'"):
        compare(trained.onnx, new, trained.csv, metric="pinball")
    assert compare(trained.onnx, new, trained.csv, metric="pinball", target=["a"])["change"] == 0


def remembering(trained, path, **table):
    return edit_metadata(trained.onnx, path, lambda metadata: metadata["table"].update(table))


def test_models_that_read_the_outcomes_differently_are_refused(trained, tmp_path):
    new = remembering(trained, tmp_path / "m.onnx", reading={"missing": ["-12"]})
    frame = trained.frame.copy()
    frame.loc[1400, "b"] = -12
    with pytest.raises(DataError, match="'b' differently at 2024-02-28 08:00"):
        compare(trained.onnx, new, frame, table=TableOptions(fill=True))
    alike = TableOptions(fill=True, missing=-12)
    assert compare(trained.onnx, new, frame, table=alike)["change"] == 0


def test_a_zone_that_only_one_remembers_changes_no_origin(trained, tmp_path):
    new = remembering(trained, tmp_path / "m.onnx", timezone="Asia/Tokyo")
    report = compare(trained.onnx, new, trained.csv)
    assert (report["windows"], report["change"]) == (295, 0)


def test_an_undated_refit_is_not_scored_on_its_own_rows(trained, tmp_path):
    new = remembering(trained, tmp_path / "m.onnx", refit=True, validation_end=None)
    with pytest.raises(DataError, match="before-refit"):
        compare(trained.onnx, new, trained.csv)


def test_an_entity_that_is_too_short_for_the_new_model_is_named(trained, worse, caplog):
    panel = pd.concat([trained.frame.assign(id="x"), trained.frame[-40:].assign(id="young")])
    compare(trained.onnx, worse, panel, table=TableOptions(id_column="id"))
    assert "left out 11 of OLD's origins in 'young'" in caplog.text
