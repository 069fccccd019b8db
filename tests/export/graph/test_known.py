"""Known values, the clip and the bounds, in every form of the graph."""

import contextlib

import numpy as np
import onnxruntime
import pytest
import torch

from duet_core.model.module import DuetModule
from duet_export import ConfigError, Forecaster, ParityError, export_onnx, verify
from duet_export.backends.registry import open_model
from duet_export.graph import known as known_graph
from duet_export.graph import outputs
from duet_export.graph.writer import read_weights, write_onnx
from duet_export.reference import probes
from duet_export.reference.self_test import describe
from tests.export.backends.runner_contract import check_model
from tests.support import FEATURES, assert_parity, forecast, metadata_of, random_checkpoint

MODELS = [
    {"channels": 1},
    {"channels": 3, "heads": 2, "channel_independent": False, "non_negative": True},
    {"channels": 70, "known": FEATURES[:1], "horizon": 1},
    {"channels": 14, "known": FEATURES[2:], "mean": 1e6, "std": 100.0},
]


@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt"])
@pytest.mark.parametrize("settings", MODELS)
def test_a_stock_runtime_matches_the_float64_model(settings, target, tmp_path):
    checkpoint = random_checkpoint(**{"known": FEATURES} | settings)
    export_onnx(checkpoint, tmp_path / "m.onnx", target=target)
    metadata = metadata_of(tmp_path / "m.onnx")
    inputs = probes.ordinary(metadata, 5, seed=9).inputs
    (actual,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, inputs)
    expected = forecast(checkpoint.module(reference=True).double(), checkpoint.scaler, **inputs)
    assert_parity(actual, expected, checkpoint.scaler)
    rewritten = write_onnx(read_weights((tmp_path / "m.onnx").read_bytes()), metadata)
    assert rewritten == (tmp_path / "m.onnx").read_bytes()


@pytest.mark.parametrize("kind", ["pt", "onnx"])
def test_the_runners_meet_the_contract(park, kind):
    check_model(open_model(getattr(park, kind)), park.checkpoint)


@pytest.mark.parametrize(
    ("precision", "target"),
    [
        ("fp32", "onnxruntime"),
        ("fp16", "onnxruntime"),
        ("int8", "onnxruntime"),
        ("int8", "tensorrt"),
    ],
)
def test_at_every_precision_bounds_equal_predict_interval_and_bad_values_give_nan(
    park, precision, target, tmp_path
):
    path = tmp_path / "m.onnx"
    export_onnx(park.pt, path, precision=precision, target=target, level=[80, 95])
    verify(path, against=park.pt)
    inputs = park.checkpoint.validation.drawn(24).inputs()
    session = onnxruntime.InferenceSession(path)
    centre, lower, upper = session.run(["forecast", "lower", "upper"], inputs)
    assert lower.shape == (24, 2, 6, 1)
    assert centre.min() == lower.min() == 0
    for index, level in enumerate((80, 95)):
        expected = Forecaster.load(path).predict_interval(level=level, **inputs)
        np.testing.assert_allclose([lower[:, index], upper[:, index]], expected, 1e-5, 1e-4)

    wrong = [(0, np.nan), (0, np.inf), (1, 4), (1, -1), (1, 0.5), (2, np.nan), (3, 24), (4, 7)]
    for window, (feature, value) in enumerate(wrong):
        inputs["known"][window, 3 * window, feature] = value
    inputs["history"][8, 2] = np.nan
    for output, before in zip(session.run(None, inputs), (centre, lower, upper), strict=True):
        assert np.isnan(output[:9]).all()
        np.testing.assert_array_equal(output[9:], before[9:])


def test_the_gate_refuses_wrong_bounds_and_a_lost_check(park, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        right = outputs.conformal_bounds
        patch.setattr(
            outputs, "conformal_bounds", lambda m, f, variance: right(m, f, variance * 1.01)
        )
        with pytest.raises(ParityError, match="bound at 80%"):
            export_onnx(park.pt, tmp_path / "m.onnx", level=80)
    effects = known_graph.Effects
    monkeypatch.setattr(known_graph, "Effects", lambda *parts: effects(*parts[:4], 0))
    with pytest.raises(ParityError, match="invalid known value"):
        export_onnx(park.pt, tmp_path / "m.onnx")


def test_bounds_without_intervals_and_huge_corrections_are_refused(tmp_path):
    with pytest.raises(ConfigError, match="no intervals"):
        export_onnx(random_checkpoint(), tmp_path / "m.onnx", level=80)
    with pytest.raises(ConfigError, match="horizon x channels x known_width"):
        random_checkpoint(channels=2000, horizon=96, known=FEATURES)


@pytest.mark.parametrize("settings", MODELS)
def test_the_module_for_cuda_graphs_never_waits_for_the_device(settings, monkeypatch):
    """Meta tensors hold no values, so any wait for one raises."""
    checkpoint = random_checkpoint(**{"known": FEATURES} | settings)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    module = DuetModule(checkpoint.module().to("meta"), checkpoint.scaler)
    inputs = module.tensors(probes.ordinary(describe(checkpoint), 2, seed=0).inputs)
    assert module(*inputs).is_meta
