"""The graph of a model that reads raw windows, in every shape, precision and target."""

import numpy as np
import onnx
import onnxruntime
import pytest

from duet_export import ParityError, export_onnx, fit, verify
from duet_export.backends.pytorch import eager_model
from duet_export.backends.registry import open_model
from duet_export.backends.runner import LoadedModel
from duet_export.graph.folding import fold
from duet_export.graph.mask_form import for_target
from duet_export.graph.writer import read_weights, ungated_graph, write_onnx
from duet_export.parity.exact import ExactGate
from duet_export.reference import probes
from duet_export.reference.self_test import describe
from tests.export.graph.raw_models import BODY, raw_checkpoint
from tests.support import FEATURES, make_frame, metadata_of

# A forecast with no PyTorch runs its graph ungated, so these stand for all that it may write.
UNTRAINED = {
    "one row": {"season": 1, "lookback": 1, "horizon": 1, "channels": 1},
    "no season": {"season": 1, "lookback": 40, "horizon": 20},
    "a season of two": {"season": 2, "lookback": 9, "horizon": 5},
    "quarters": {"season": 4, "lookback": 36, "horizon": 8, "channels": 20},
    "just over a year of months": {"season": 12, "lookback": 14, "horizon": 6, "channels": 1},
    "weeks": {"season": 52, "lookback": 260, "horizon": 13, "median": True},
    "days with a year": {"season": 7, "long_season": 364, "lookback": 1106, "horizon": 28},
    "hours": {"season": 24, "long_season": 168, "lookback": 552, "horizon": 24, "channels": 1},
    "far ahead": {"season": 24, "long_season": 168, "lookback": 552, "horizon": 720, "channels": 1},
    "quarter hours": {"season": 96, "long_season": 672, "lookback": 2208, "horizon": 288},
    "minutes": {"season": 1440, "lookback": 5000, "horizon": 60, "channels": 1},
    "chosen quantiles": {"quantiles": (0.2, 0.5, 0.9), "sums": False},
    "never negative": {"non_negative": True},
    "never clipped": {"non_negative": False},
    "a high level": {"mean": 1e6, "std": 100.0},
    "a tiny scale": {"mean": 1e-12, "std": 1e-13},
    "known values": {"known": FEATURES, "median": True, "mean": 5.0},
    "known values without a season": {"known": FEATURES[:1], "season": 1, "channels": 1},
    "known values at a high level": {"known": FEATURES, "mean": 1e4, "std": 100.0},
    "a plain regression": {"known": FEATURES, "regression": "plain"},
    "known values with no effect": {"known": FEATURES, "regression": False},
}
TRAINED = {
    "a body": BODY | {"channels": 3},
    "a body routed together": BODY | {"channel_independent": False, "heads": 2, "channels": 14},
    "a body of one channel": BODY | {"channels": 1, "feed_forward": True},
    "a network": {"known": FEATURES, "network": True, "known_level": False},
    "everything": BODY | {"known": FEATURES, "network": True, "lookback": 138, "mean": 3.0},
}


@pytest.mark.parametrize("shape", UNTRAINED)
def test_the_ungated_graph_passes_the_gate(shape):
    checkpoint = raw_checkpoint(windows=8, **UNTRAINED[shape])
    content = ungated_graph(checkpoint)
    onnx.checker.check_model(content, full_check=True)
    parity = ExactGate(checkpoint, checkpoint.validation)(open_model(content))["parity"]
    assert parity["real_windows"] == 8


@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt"])
@pytest.mark.parametrize("shape", TRAINED)
def test_a_trained_model_exports_and_its_weights_can_be_read_back(shape, target, tmp_path):
    checkpoint, path = raw_checkpoint(windows=8, **TRAINED[shape]), tmp_path / "m.onnx"
    export_onnx(checkpoint, path, target=target, level=80)
    np.testing.assert_equal(read_weights(path.read_bytes()), fold(checkpoint))
    finer = for_target(metadata_of(path), target, finer=True)
    np.testing.assert_equal(read_weights(write_onnx(fold(checkpoint), finer)), fold(checkpoint))


@pytest.mark.parametrize(
    ("precision", "target"),
    [
        ("fp32", "onnxruntime"),
        ("fp16", "onnxruntime"),
        ("int8", "onnxruntime"),
        ("int8", "tensorrt"),
    ],
)
def test_a_stock_runtime_forecasts_a_raw_window_at_every_precision(precision, target, tmp_path):
    checkpoint = raw_checkpoint(windows=300, **TRAINED["everything"])
    path = tmp_path / "m.onnx"
    export_onnx(checkpoint, path, precision=precision, target=target)
    model = onnx.load(path)
    assert not {node.op_type for node in model.graph.node} & {"If", "Loop", "Scan", "NonZero"}
    assert not any(node.domain for node in model.graph.node)

    inputs = checkpoint.validation[:4].inputs()
    inputs["history"][0, :90] = np.nan
    inputs["history"][1, :, 0] = np.nan
    inputs["known"][2, 5, 1] = np.nan
    inputs["known"][3, -2, 1] = np.nan
    actual = onnxruntime.InferenceSession(path).run(None, inputs)
    expected = checkpoint.raw_module().outputs(inputs).values()
    for output, wanted in zip(actual, expected, strict=True):
        by_channel = np.isnan(output).reshape(4, -1, 2).mean(1)
        assert by_channel.tolist() == [[0, 0], [1, 0], [0, 0], [1, 1]]
        tolerance = 1e-4 if precision == "fp32" else 0.05
        np.testing.assert_allclose(output, wanted, tolerance, tolerance * np.nanstd(wanted))


def test_the_self_test_fails_a_runtime_that_reads_an_absent_cell_as_zero(tmp_path):
    checkpoint, path = raw_checkpoint(mean=5.0), tmp_path / "m.onnx"
    export_onnx(checkpoint, path)
    verify(path)
    model = open_model(path.read_bytes())

    def careless(inputs):
        return model.runner({"history": np.nan_to_num(inputs["history"])})

    with pytest.raises(ParityError, match="the self-test failed"):
        LoadedModel(careless, model.metadata).self_test()


def gate_with(checkpoint, change):
    """Gate the eager model, with its outputs changed in place by `change(history, output)`."""
    runner = eager_model(checkpoint).runner

    def changed(inputs):
        outputs = runner(inputs)
        change(inputs["history"], outputs["forecast"])
        return outputs

    return ExactGate(checkpoint, None)(LoadedModel(changed, describe(checkpoint)))


def test_a_dead_channel_must_give_nan_and_no_other_may():
    def answers_anyway(history, forecast):
        forecast[np.isnan(forecast)] = 0

    def spoils_the_window(history, forecast):
        forecast[np.isnan(forecast).any((1, 2))] = np.nan

    with pytest.raises(ParityError, match="a dead channel: .* must be NaN"):
        gate_with(raw_checkpoint(), answers_anyway)
    with pytest.raises(ParityError, match="a dead channel: .* not finite"):
        gate_with(raw_checkpoint(), spoils_the_window)


@pytest.mark.parametrize(("name", "factor"), probes.TINY_SCALES.items())
def test_a_tiny_window_is_compared_in_its_own_units(name, factor):
    def one_percent_off(history, forecast):
        size = np.abs(history).max((1, 2))
        forecast[(factor < size) & (size < 20 * factor)] *= 1.01

    with pytest.raises(ParityError, match=name):
        gate_with(raw_checkpoint(), one_percent_off)


@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt"])
def test_the_head_alone_passes_int8s_limits_and_says_that_it_is_fp16(target, tmp_path, caplog):
    forecaster, path = fit(make_frame(900, names=["a"]), 6, minutes=0), tmp_path / "m.onnx"
    export_onnx(forecaster, path, precision="int8", target=target)
    types = {tensor.name: tensor.data_type for tensor in onnx.load(path).graph.initializer}
    assert types["seasonal.think.weight"] == onnx.TensorProto.FLOAT16
    assert "no integer layer" in caplog.text
