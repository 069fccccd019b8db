"""Modules that export, and everything that takes their files."""

import json
import logging

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import duet_export
from duet_export import ConfigError, Forecaster, ModelFileError
from duet_export.formats.file import ModelFile
from duet_export.workflows.pipeline import GraphOptions, gated_graph, open_source
from tests.export.tracing.support import (
    HORIZON,
    LOOKBACK,
    NAMES,
    SIZES,
    Applying,
    assert_same_forecast,
    histories,
    own_forecast,
    table,
)

pytestmark = pytest.mark.slow

each_module = pytest.mark.parametrize("name", ["duet", "dlinear", "itransformer"])


def run_in_stock_runtime(content, history):
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, {"history": history}), strict=True))


@each_module
@pytest.mark.parametrize("batch", [1, 2, 8, 37])
def test_the_file_forecasts_as_the_module_does_in_raw_units(request, name, batch):
    exported = request.getfixturevalue(name)
    history = histories(batch)
    expected = own_forecast(exported.module, history, exported.call, name != "itransformer")
    assert_same_forecast(run_in_stock_runtime(exported.path, history)["forecast"], expected)


@each_module
def test_the_module_and_the_process_end_as_they_began(request, name):
    exported = request.getfixturevalue(name)
    assert exported.after == exported.before


@each_module
def test_the_graph_is_static_and_names_no_file(request, name):
    path = request.getfixturevalue(name).path
    operators = {node.op_type for node in onnx.load(path).graph.node}
    assert not operators & {"DFT", "NonZero", "If", "Loop", "RandomUniformLike"}
    assert b".py" not in path.read_bytes()
    assert [entry.name for entry in path.parent.iterdir()] == ["model.onnx"]


def test_common_steps_take_their_faster_forms(dlinear, itransformer):
    of_dlinear = [node.op_type for node in onnx.load(dlinear.path).graph.node]
    assert "AveragePool" not in of_dlinear
    assert of_dlinear.count("Gemm") == 2
    of_itransformer = [node.op_type for node in onnx.load(itransformer.path).graph.node]
    assert "Gelu" in of_itransformer
    assert "Slice" not in of_itransformer  # Attention no longer cuts up the keys' shape.


def test_the_report_and_the_file_name_the_rewrites(duet, dlinear):
    assert duet.report["rewrites"] == [
        "gumbel_softmax gives its likeliest outcome",
        "SparseDispatcher runs dense masked experts",
        "torch.fft.rfft is a matrix product",
    ]
    assert list(ModelFile.read(duet.path).metadata.module.rewrites) == duet.report["rewrites"]
    assert dlinear.report["rewrites"] == []
    assert duet.report["parity"]["real_windows"] == len(table()) - LOOKBACK + 1
    assert json.loads(json.dumps(duet.report)) == duet.report


def test_intervals_cover_the_validation_part_and_the_graph_gives_them(duet):
    scores = duet_export.evaluate(duet.path, table(), part="validation", level=80)
    assert 80 <= scores["intervals"]["80"]["coverage"] <= 84
    history = histories(5)
    outputs = run_in_stock_runtime(duet.path, history)
    lower, upper = Forecaster.load(duet.path).predict_interval(history, 80)
    assert_same_forecast(outputs["lower"][:, 0], lower)
    assert_same_forecast(outputs["upper"][:, 0], upper)


def test_the_commands_take_the_file(duet, dlinear, cli):
    table().to_csv("table.csv", index=False)
    cli("predict", duet.path, "table.csv", "--level", 80, "-o", "forecast.csv")
    frame = Forecaster.load(duet.path).predict_df(table())
    last = table()[NAMES].to_numpy(np.float32)[None, -LOOKBACK:]
    assert_same_forecast(frame[NAMES].to_numpy(np.float32), own_forecast(duet.module, last)[0])

    assert "passes" in cli("verify", duet.path).stdout
    assert "ChangedDuet" in cli("inspect", duet.path).stdout
    assert "MSE" in cli("evaluate", duet.path, "table.csv").stdout.upper()
    assert str(dlinear.path) in cli("compare", duet.path, dlinear.path, "table.csv").stdout
    timings = json.loads(cli("bench", duet.path, "--seconds", 0.01, "--json").stdout)
    assert timings["rows"][0]["backend"] == "onnxruntime"
    assert "version 1" in cli("triton", duet.path, "-o", "repository").stdout


def test_calibrate_keeps_the_forecast_and_changes_the_bounds(duet, tmp_path):
    frame = table()
    path = tmp_path / "new.onnx"
    duet_export.calibrate(duet.path, frame, path, from_time=frame["date"].iloc[480])
    before = run_in_stock_runtime(duet.path, histories(3))
    after = run_in_stock_runtime(path, histories(3))
    assert np.array_equal(before["forecast"], after["forecast"])
    assert not np.allclose(before["upper"], after["upper"])


def test_an_engines_graph_may_have_other_bounds(duet):
    options = GraphOptions("tensorrt", level=[50, 90])
    graph = gated_graph(open_source(duet.path, options), options)
    before = run_in_stock_runtime(duet.path, histories(3))
    after = run_in_stock_runtime(graph.content, histories(3))
    assert np.array_equal(before["forecast"], after["forecast"])
    assert (after["upper"][:, 0] <= before["upper"][:, 0]).all()
    assert (after["upper"][:, 1] >= before["upper"][:, 0]).all()


def test_tensorrt_builds_an_engine(duet, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    report = duet_export.build_engine(duet.path, tmp_path / "model.engine", builder="rtx")
    assert report["batch"] == [1, 1, 64]
    assert ModelFile.read(tmp_path / "model.engine").metadata.module.name == "ChangedDuet"


def test_what_cannot_take_the_file_says_why(dlinear, cli, tmp_path):
    with pytest.raises(ModelFileError, match="traced from the PyTorch module DLinear"):
        duet_export.build_library(dlinear.path, None, source=tmp_path / "source")
    with pytest.raises(ConfigError, match="has no checkpoint"):
        duet_export.verify(dlinear.path, against=dlinear.path)
    with pytest.raises(ConfigError, match="stays fp32"):
        open_source(dlinear.path, GraphOptions("tensorrt", precision="fp16"))
    cli("onnx", dlinear.path, "-o", "again.onnx", fails="traced")
    cli("bench", dlinear.path, "--all", fails="traced")


def test_a_given_scaler_and_a_filter_of_frequencies(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])  # A script has set up no logging.

    def low_pass(history):
        spectrum = torch.fft.rfft(history, dim=1)[:, :5]
        # With no floor under the spread, a stuck channel has no forecast.
        return torch.fft.irfft(spectrum, n=LOOKBACK, dim=1) / history.std(1, keepdim=True)

    torch.manual_seed(0)
    module = Applying(low_pass)
    mean = np.array([19.0, 90, 3.1, 150])
    std = np.array([4.0, 100, 0.04, 8])
    path = tmp_path / "model.onnx"
    scaler = {"mean": mean, "std": std}
    report = duet_export.export_module(module, path, data=table(), scaler=scaler, **SIZES)

    assert len(report["rewrites"]) == 2
    assert "has no finite forecast for windows with" in capsys.readouterr().err
    history = histories(3)
    scaled = module(torch.tensor((history - mean) / std, dtype=torch.float32))
    forecast = Forecaster.load(path).predict(history)
    assert forecast.shape == (3, HORIZON, len(NAMES))
    assert_same_forecast(forecast, scaled.detach().numpy() * std + mean)
    options = GraphOptions("tensorrt")
    assert "agreement" in gated_graph(open_source(path, options), options).report
