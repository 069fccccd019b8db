"""Files of every released format keep opening, whole."""

import json
import pickle
import shutil

import numpy as np
import pandas as pd
import pytest

from duet_core import Checkpoint, train
from duet_export import Forecaster, build_library, export_onnx, verify
from duet_export.formats.framing import this_machine
from duet_export.formats.metadata import Metadata
from duet_export.graph.writer import read_weights, write_onnx
from tests.support import FIXTURES, make_frame, metadata_of

FOLDERS = pytest.mark.parametrize(
    "folder", sorted(FIXTURES.glob("format-[12]")), ids=lambda p: p.name
)


@FOLDERS
@pytest.mark.parametrize("name", ["model.pt", "fp32.onnx", "fp16.onnx", "int8.onnx"])
def test_gives_the_forecasts_and_intervals_that_it_gave(folder, name):
    result = Forecaster.load(folder / name).predict_df(folder / "table.csv", level=80)
    assert list(result.columns[:5]) == ["date", "a", "b", "c", "a-lo-80"]
    # Runtimes round fp16 and int8 differently, so those get their own limit: 0.03 x std 3.5.
    allowed = 0.1 if name[:4] in ("fp16", "int8") else 3.5e-4
    np.testing.assert_allclose(
        result.iloc[:, 1:], np.load(folder / "forecasts.npz")[name], 0, allowed
    )
    has_floor = folder.name != "format-1" or name != "fp32.onnx"  # which today's gate demands
    verify(folder / name, against=folder / "model.pt" if has_floor else None)


@FOLDERS
def test_a_checkpoint_still_exports_and_resumes(folder, tmp_path):
    assert export_onnx(folder / "model.pt", tmp_path / "m.onnx", precision="int8")["accuracy"]
    shutil.copy(folder / "model.pt", tmp_path)
    rows = make_frame(700) if folder.name == "format-1" else folder / "training.csv"
    train(rows, tmp_path / "model.pt", resume=True, epochs=3)
    assert len(Checkpoint.load(tmp_path / "model.pt").epochs) == 3


@FOLDERS
def test_an_fp32_file_can_still_be_rewritten_for_an_engine(folder):
    metadata = metadata_of(folder / "fp32.onnx")
    rewritten = write_onnx(read_weights((folder / "fp32.onnx").read_bytes()), metadata)
    result = Forecaster.load(rewritten).predict_df(folder / "table.csv", level=80)
    expected = np.load(folder / "forecasts.npz")["fp32.onnx"]
    np.testing.assert_allclose(result.iloc[:, 1:], expected, 0, 3.5e-4)


@FOLDERS
def test_engine_metadata_still_reads(folder):
    metadata = Metadata.from_json((folder / "model.engine.json").read_bytes(), "the fixture")
    assert (metadata.engine.builder, metadata.engine.max_batch) == ("rtx", 64)
    assert metadata.table.channels == ("a", "b", "c")


@FOLDERS
def test_a_pickled_forecaster_still_forecasts(folder):
    forecaster = pickle.loads((folder / "forecaster.pickle").read_bytes())
    result = forecaster.predict_df(folder / "table.csv", level=80)
    expected = np.load(folder / "forecasts.npz")["fp32.onnx"]
    np.testing.assert_allclose(result.iloc[:, 1:], expected, 0, 3.5e-4)


def test_a_panel_that_is_named_by_two_columns_still_forecasts():
    folder = FIXTURES / "format-2"
    result = Forecaster.load(folder / "panel.onnx").predict_df(folder / "panel.csv")
    assert list(result.columns[:3]) == ["region", "shop", "date"]
    expected = np.load(folder / "forecasts.npz")["panel.onnx"]
    np.testing.assert_allclose(result.iloc[:, 3:], expected, 0, 3.5e-4)


@pytest.mark.parametrize("name", ["known.pt", "known.onnx", "tuned.pt", "tuned.onnx"])
def test_known_values_bounds_and_a_tuned_model_of_release_0_2_still_forecast(name):
    folder = FIXTURES / "release-0.2.0"
    result = Forecaster.load(folder / name).predict_df(
        folder / "table.csv", future=folder / "future.csv", level=80
    )
    # The fp32 tolerance of 1e-4, in units of the visitors' standard deviation of 40.
    np.testing.assert_allclose(result.iloc[:, 1:], np.load(folder / "forecasts.npz")[name], 0, 4e-3)
    verify(folder / name, against=(folder / name).with_suffix(".pt"))


def test_a_tuned_model_of_release_0_2_still_names_its_teachers(cli):
    for name in ("tuned.pt", "tuned.onnx"):
        report = json.loads(cli("inspect", FIXTURES / "release-0.2.0" / name, "--json").stdout)
        assert report["origin"]["command"] == "tune"
        assert sum(one["weight"] for one in report["origin"]["teachers"]) == pytest.approx(1)


def test_an_unfinished_run_resumes_with_its_optimiser(tmp_path):
    folder = FIXTURES / "format-1"
    shutil.copy(folder / "unfinished.pt", tmp_path)
    resumed = train(folder / "unfinished.csv", tmp_path / "unfinished.pt", resume=True, epochs=4)
    assert resumed.epochs[:2] == Checkpoint.load(folder / "unfinished.pt").epochs
    # What that release's own unbroken run reached. Other dropout draws move it by under 2%.
    losses = [epoch.validation_loss for epoch in resumed.epochs[2:]]
    assert losses == pytest.approx([0.18618, 0.15649], rel=0.02)


@pytest.mark.parametrize("name", ["model.pt", "fp32.onnx", "fp16.onnx", "int8.onnx"])
def test_format_3_gives_the_quantiles_that_it_gave(name):
    folder = FIXTURES / "format-3"
    result = Forecaster.load(folder / name).predict_df(folder / "table.csv", level=80)
    assert result.columns[-1] == "c-sum-q-90"
    allowed = 0.6 if name[:4] in ("fp16", "int8") else 2e-3  # as above, for a total of six steps
    np.testing.assert_allclose(
        result.iloc[:, 1:], np.load(folder / "forecasts.npz")[name], 0, allowed
    )
    verify(folder / name, against=folder / "model.pt")


def test_format_3_engine_metadata_still_reads():
    content = (FIXTURES / "format-3" / "model.engine.json").read_bytes()
    metadata = Metadata.from_json(content, "the fixture")
    assert (metadata.engine.builder, metadata.model.quantiles) == ("rtx", (0.1, 0.5, 0.9))


@pytest.mark.skipif(this_machine() != "x86_64-linux", reason="it was built for x86-64 Linux")
def test_a_library_of_format_3_gives_the_quantiles_that_its_checkpoint_gave():
    folder = FIXTURES / "format-3"
    model = Forecaster.load(folder / "model.so", trust=True)
    result = model.predict_df(folder / "table.csv", level=80)
    expected = np.load(folder / "forecasts.npz")["model.pt"]
    np.testing.assert_allclose(result.iloc[:, 1:], expected, 0, 2e-3)
    assert model.self_test()["tolerance_used"] <= 1


FORMAT_4 = pytest.mark.parametrize(
    "folder", sorted(FIXTURES.glob("format-4*")), ids=lambda p: p.name
)


def assert_forecasts_as_format_4_did(model, folder):
    future = folder / "future.csv" if (folder / "future.csv").exists() else None
    made = Forecaster.load(model, trust=True).predict_df(
        folder / "table.csv", future=future, level=80, sums=True
    )
    expected = pd.read_csv(folder / "forecast.csv")
    assert list(made) == list(expected)
    # Sales rest on zero, where only the gate's absolute tolerance can hold.
    absolute = 1e-4 if "sales" in expected else 0
    np.testing.assert_allclose(made.iloc[:, 1:], expected.iloc[:, 1:], 1e-4, absolute)


@FORMAT_4
@pytest.mark.parametrize("name", ["model.pt", "fp32.onnx"])
def test_a_seasonal_model_of_format_4_forecasts_as_it_did(folder, name, monkeypatch):
    monkeypatch.delattr("duet_core.model.pretrained._shipped")  # It holds all that it needs.
    assert_forecasts_as_format_4_did(folder / name, folder)


@pytest.mark.skipif(this_machine() != "x86_64-linux", reason="it was built for x86-64 Linux")
def test_a_library_of_format_4_forecasts_as_its_checkpoint_did():
    folder = FIXTURES / "format-4-known"
    assert_forecasts_as_format_4_did(folder / "model.so", folder)


@FORMAT_4
def test_a_checkpoint_of_format_4_still_exports_to_onnx(folder, tmp_path):
    export_onnx(folder / "model.pt", tmp_path / "m.onnx")
    assert_forecasts_as_format_4_did(tmp_path / "m.onnx", folder)


@pytest.mark.slow
@FORMAT_4
def test_a_checkpoint_of_format_4_still_builds_a_library(folder, tmp_path):
    build_library(folder / "model.pt", tmp_path / "m.so")
    assert_forecasts_as_format_4_did(tmp_path / "m.so", folder)


@pytest.mark.slow
def test_a_checkpoint_of_format_4_still_resumes_with_its_own_head(tmp_path):
    name = "format-4-known"  # The others stopped early, and so have no optimiser to resume.
    before = Checkpoint.load(FIXTURES / name / "model.pt")
    shutil.copy(FIXTURES / name / "model.pt", tmp_path)
    table = FIXTURES / name / "table.csv"
    resumed = train(table, tmp_path / "model.pt", resume=True, epochs=4, patience=9)
    assert resumed.epochs[:3] == before.epochs
    assert len(resumed.epochs) == 4
    assert Checkpoint.load(tmp_path / "model.pt").config.head_config == before.config.head_config


@pytest.mark.parametrize("name", ["model.pt", "fp32.onnx"])
def test_a_short_history_has_one_forecast_in_format_4_as_an_array_and_as_a_table(name):
    folder = FIXTURES / "format-4-long-season"
    expected = np.load(folder / "short.npz")
    model = Forecaster.load(folder / name)
    np.testing.assert_allclose(model.predict(expected["history"]), expected["forecast"], 1e-4)
    quantiles = model.predict_quantiles(expected["history"], [0.1, 0.5, 0.9])
    np.testing.assert_allclose(quantiles, expected["quantiles"], 1e-4)
    table = pd.read_csv(folder / "table.csv").tail(len(expected["history"]))
    np.testing.assert_allclose(model.predict_df(table)[["load"]], expected["forecast"], 1e-4)
