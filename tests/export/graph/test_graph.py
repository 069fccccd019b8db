import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from duet_core.model.experts import moving_average
from duet_export import Forecaster, export_onnx
from duet_export.backends.onnx_session import cpu_session
from duet_export.formats.framing import with_outputs
from duet_export.formats.signature import Signature
from duet_export.graph import spectrum
from duet_export.graph.builder import Builder
from duet_export.graph.folding import fold, through_moving_average
from duet_export.graph.mask_form import default_max_batch, for_target
from duet_export.graph.writer import read_weights, write_onnx
from duet_export.reference.self_test import describe
from tests.support import (
    CASES,
    ROOT,
    assert_parity,
    forecast,
    histories,
    load_case,
    metadata_of,
    random_checkpoint,
)


def stock(path):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda history: session.run(["forecast"], {"history": history})[0]


@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt"])
@pytest.mark.parametrize("case", CASES)
def test_a_stock_runtime_matches_the_authors(case, target, tmp_path):
    checkpoint, expected = load_case(case)
    export_onnx(checkpoint, tmp_path / "m.onnx", target=target)
    actual = stock(tmp_path / "m.onnx")(expected["history"])
    assert_parity(actual, expected["forecast"], checkpoint.scaler)


@st.composite
def configurations(draw):
    experts, heads = draw(st.integers(1, 5)), draw(st.sampled_from([1, 2, 3]))
    return {
        "seed": draw(st.integers(0, 1000)),
        "lookback": draw(st.integers(1, 41)),
        "horizon": draw(st.integers(1, 9)),
        "channels": draw(st.sampled_from([1, 2, 3, 7, 20])),
        "width": heads * draw(st.integers(4, 8)),
        "heads": heads,
        "layers": draw(st.integers(1, 3)),
        "experts": experts,
        "top_k": draw(st.integers(1, experts)),
        "channel_independent": draw(st.booleans()),
        "moving_average": draw(st.sampled_from([1, 5, 25, 99])),
        "activation": draw(st.sampled_from(["gelu", "relu"])),
        "threshold": draw(st.sampled_from([0.05, 0.5, 0.9])),
        "mean": draw(st.sampled_from([0.0, -40.0])),
    }


@settings(max_examples=40)
@given(configurations())
@example({"lookback": 37, "channels": 1, "experts": 1, "top_k": 1})
@example({"channels": 2, "experts": 3, "top_k": 3, "channel_independent": False})
@example({"lookback": 512, "channels": 20})
@example({"lookback": 405, "channels": 3, "channel_independent": False})
@example({"mean": 1e6, "std": 100.0})
@example({"mean": 1e-20, "std": 1e-22})
def test_parity_holds_over_random_configurations(tmp_path_factory, configuration):
    checkpoint = random_checkpoint(**configuration)
    path = tmp_path_factory.mktemp("graph") / "m.onnx"
    export_onnx(checkpoint, path)
    history = histories(checkpoint, 3)
    expected = forecast(checkpoint.module(reference=True).double(), checkpoint.scaler, history)
    assert_parity(stock(path)(history), expected, checkpoint.scaler)


@pytest.mark.parametrize(("steps", "window"), [(9, 1), (9, 5), (4, 25), (1, 3)])
def test_the_moving_average_folds_into_a_matrix(steps, window):
    series, weight = torch.randn(2, 1, steps).double(), torch.randn(steps, 3).double()
    folded = series.numpy() @ through_moving_average(weight.numpy(), window)
    np.testing.assert_allclose(folded, moving_average(series, window) @ weight)


@pytest.mark.parametrize(
    ("steps", "two_stages"),
    [(n, False) for n in (1, 2, 96, 509, 514)] + [(n, True) for n in (405, 512, 720, 4096)],
)
def test_spectra_match_rfft_and_copies_get_the_very_same_one(steps, two_stages):
    assert (spectrum.count_segments(steps) is not None) == two_stages
    graph = Builder()
    signature = Signature({"x": (steps,)}, {"y": (steps // 2 + 1,)})
    model = graph.model(signature, {"y": spectrum.magnitudes(graph.input("x"), steps)})
    rows = np.tile(np.random.default_rng(0).normal(size=(3, steps)), (41, 1)).astype(np.float32)
    (actual,) = cpu_session(model.SerializeToString(), 2).run(None, {"x": rows})
    expected = np.abs(np.fft.rfft(rows.astype(np.float64)))
    np.testing.assert_allclose(actual, expected, 0, 3e-6 * np.sqrt(steps))
    np.testing.assert_array_equal(actual[3:], actual[:-3])


def test_padding_for_cpus_changes_no_forecast_and_never_reaches_tensorrt(tmp_path):
    checkpoint, path = random_checkpoint(ff_width=1024), tmp_path / "m.onnx"
    export_onnx(checkpoint, path)
    weights = read_weights(path.read_bytes())
    np.testing.assert_equal(weights, fold(checkpoint))
    for_tensorrt = write_onnx(weights, for_target(metadata_of(path), "tensorrt"))
    for content, is_padded in ((path.read_bytes(), True), (for_tensorrt, False)):
        sizes = {n for one in onnx.load_from_string(content).graph.initializer for n in one.dims}
        assert (max(sizes) > 1024) == is_padded


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt"])
def test_the_file_meets_the_contract(precision, target, tmp_path):
    checkpoint, path = random_checkpoint(channels=40, windows=300), tmp_path / "m.onnx"
    export_onnx(checkpoint, path, precision=precision, target=target)
    assert list(tmp_path.iterdir()) == [path]
    assert str(ROOT).encode() not in path.read_bytes()
    model = onnx.shape_inference.infer_shapes(onnx.load(path))
    operators = {node.op_type for node in model.graph.node}
    assert not operators & {"DFT", "NonZero", "If", "Loop", "TopK", "DynamicQuantizeLinear"}
    assert not any(node.domain or node.op_type.startswith("Random") for node in model.graph.node)
    types = {v.name: v.type.tensor_type.elem_type for v in model.graph.value_info}
    assert (onnx.TensorProto.DOUBLE in types.values()) == (target == "onnxruntime")
    for node in model.graph.node:
        if node.name.startswith(("scaler", "router", "revin", "mask")):
            assert all(types.get(name) != onnx.TensorProto.FLOAT16 for name in node.input)
            assert "Quantize" not in node.op_type

    run, history = stock(path), histories(checkpoint, 4)
    together = run(history)
    assert together.dtype == np.float32
    history[1:] *= 1000
    history[2, 3, 0] = np.nan
    beside_others = run(history)
    np.testing.assert_array_equal(beside_others[0], together[0])
    assert np.isfinite(beside_others).all((1, 2)).tolist() == [True, True, False, True]


def test_a_quiet_channel_far_from_its_training_level_keeps_parity(tmp_path):
    checkpoint = random_checkpoint()
    export_onnx(checkpoint, tmp_path / "m.onnx")
    history = histories(checkpoint, 8)
    history[:, :, 0] = 25.3 + 1e-3 * history[:, :, 0]
    expected = forecast(checkpoint.module().double(), checkpoint.scaler, history)
    assert_parity(stock(tmp_path / "m.onnx")(history), expected, checkpoint.scaler)


def test_the_threshold_changes_the_function_and_is_recorded(tmp_path):
    checkpoint = random_checkpoint(channels=7)
    history, forecasts = histories(checkpoint, 4), []
    for threshold in (0.1, 0.9):
        export_onnx(checkpoint, tmp_path / "m.onnx", threshold=threshold)
        loaded = Forecaster.load(tmp_path / "m.onnx")
        assert metadata_of(tmp_path / "m.onnx").model.threshold == threshold
        forecasts.append(loaded.predict(history))
    assert np.abs(forecasts[0] - forecasts[1]).max() > 0.01


def test_folded_weights_can_be_read_back(trained):
    stored, folded = read_weights(trained.onnx.read_bytes()), fold(trained.checkpoint)
    np.testing.assert_equal(stored, folded)


def shapes_and_types(content):
    model = onnx.shape_inference.infer_shapes(onnx.load_from_string(content))
    return model.graph, {v.name: v.type.tensor_type for v in model.graph.value_info}


@pytest.mark.parametrize(
    "settings",
    [{}, {"lookback": 1}, {"lookback": 37, "mean": 1e4, "std": 100}, {"mean": 1e-20, "std": 1e-22}],
)
def test_the_split_mask_decides_near_copies_as_float64_does_with_no_cube(settings):
    checkpoint = random_checkpoint(channels=100, **settings)
    scaler, generator = checkpoint.scaler, np.random.default_rng(0)
    content = write_onnx(fold(checkpoint), for_target(describe(checkpoint), "tensorrt"))
    _, tensors = shapes_and_types(content)
    assert max(len(tensor.shape.dim) for tensor in tensors.values()) == 3
    assert onnx.TensorProto.DOUBLE not in {tensor.elem_type for tensor in tensors.values()}

    copies = scaler.scale(histories(checkpoint, 25))[:, :, np.arange(100) // 25]
    gaps = np.repeat([1, 1e-3, 1e-4, 2e-5, 0], 5)[:, None, None]
    history = scaler.unscale(copies + gaps * generator.normal(size=copies.shape)).astype("f4")
    (mask,) = cpu_session(with_outputs(content, ["mask"])).run(["mask"], {"history": history})
    with torch.no_grad():
        series = torch.from_numpy(scaler.scale(history)).mT
        probability = checkpoint.module(reference=True).double().mask(series).numpy()
    wrong = mask != (probability > 0.5)
    assert wrong.sum() <= 5
    assert np.abs(probability[wrong] - 0.5).max(initial=0) < 2e-4


@pytest.mark.parametrize(("channels", "lookback"), [(64, 4096), (862, 336)])
def test_the_default_batch_keeps_every_tensor_of_the_graph_under_a_gibibyte(channels, lookback):
    checkpoint = random_checkpoint(channels=channels, lookback=lookback)
    metadata = for_target(describe(checkpoint), "tensorrt")
    model = onnx.load_from_string(write_onnx(fold(checkpoint), metadata))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = default_max_batch(metadata)
    tensors = onnx.shape_inference.infer_shapes(model).graph.value_info
    largest = max(np.prod([n.dim_value for n in one.type.tensor_type.shape.dim]) for one in tensors)
    assert 2**25 < largest <= 2**28


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_tensorrt_gets_float32_norms_with_a_bias_and_fp16_between_full_int8_products(
    trained, precision, tmp_path
):
    export_onnx(trained.pt, tmp_path / "m.onnx", precision=precision, target="tensorrt")
    graph, tensors = shapes_and_types((tmp_path / "m.onnx").read_bytes())
    constants = {one.name: onnx.numpy_helper.to_array(one) for one in graph.initializer}

    def types_read_by(operator):
        return {tensors[n.input[0]].elem_type for n in graph.node if n.op_type == operator}

    assert types_read_by("LayerNormalization") == {onnx.TensorProto.FLOAT}
    for norm in (node for node in graph.node if node.op_type == "LayerNormalization"):
        assert [constants[name].shape for name in norm.input[1:]] == [(16,), (16,)]
    assert types_read_by("Erf") == {onnx.TensorProto.FLOAT16}
    if precision == "int8":
        assert types_read_by("QuantizeLinear") == {onnx.TensorProto.FLOAT16}
        assert np.abs(constants["experts.weight"]).max() == 127
