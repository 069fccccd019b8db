import json
import re
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from duet_export import ConfigError, export_onnx, write_triton_repository
from duet_export.backends.onnx_session import cpu_session
from duet_export.formats.signature import Signature
from duet_export.runtime.forecaster import loaded_model
from duet_export.workflows.triton_config import Serving, fits, model_config
from tests.export.backends.runner_contract import TOY
from tests.export.backends.stand_ins import write_stand_in_engine
from tests.support import histories, random_checkpoint


def test_exporting_again_adds_a_version_and_keeps_the_old_one(trained, tmp_path):
    for version in (1, 2):
        assert write_triton_repository(trained.onnx, tmp_path)["version"] == version
    assert sorted(p.name for p in (tmp_path / "m").iterdir()) == ["1", "2", "config.pbtxt"]
    assert (tmp_path / "m/1/model.onnx").read_bytes() == trained.onnx.read_bytes()


def test_a_version_that_would_break_the_old_ones_is_refused(trained, tmp_path):
    write_triton_repository(trained.onnx, tmp_path / "r")
    before = (tmp_path / "r/m/config.pbtxt").read_text()
    export_onnx(random_checkpoint(channels=3), tmp_path / "m.onnx")  # same sizes, other names
    for model, options in ((tmp_path / "m.onnx", {}), (trained.onnx, {"backend": "python"})):
        with pytest.raises(ConfigError, match="another name="):
            write_triton_repository(model, tmp_path / "r", **options)
    assert (tmp_path / "r/m/config.pbtxt").read_text() == before


def test_a_version_with_no_time_zone_does_not_fit_those_with_one():
    plain = {"channels": ["a", "b", "c"]}
    zoned = plain | {"timezone": "Europe/Berlin"}
    serving = Serving(name="m", backend="onnxruntime", gpu=None, max_batch=1)
    config = model_config(TOY, zoned, serving)
    assert fits(config, TOY, zoned, "onnxruntime")
    assert not fits(config, TOY, plain, "onnxruntime")


def test_a_gpu_configuration_turns_tf32_off(trained, tmp_path):
    write_triton_repository(trained.onnx, tmp_path, device="cuda:1", instances=2)
    config = (tmp_path / "m/config.pbtxt").read_text()
    assert 'key: "use_tf32" value: "0"' in config
    assert "count: 2 kind: KIND_GPU gpus: [ 1 ]" in config


def test_what_triton_could_not_serve_is_refused(trained, tmp_path):
    rtx = write_stand_in_engine(trained.onnx, tmp_path / "rtx.engine", builder="rtx")
    full = write_stand_in_engine(trained.onnx, tmp_path / "full.engine")
    for model, options, phrase in (
        (rtx, {}, "TensorRT-RTX engine"),
        (full, {"max_batch": 9}, "takes 1 to 8"),
        (trained.pt, {}, "duet-export onnx"),
        (trained.onnx, {"backend": "tensorrt"}, "needs the onnxruntime or python"),
        (trained.onnx, {"name": "../elsewhere"}, "name="),
    ):
        with pytest.raises(ConfigError, match=phrase):
            write_triton_repository(model, tmp_path / "r", **options)
    assert not (tmp_path / "r").exists()


def test_a_configuration_declares_and_warms_up_every_tensor():
    serving = Serving(name="toy", backend="onnxruntime", gpu=None, max_batch=1)
    config = model_config(TOY, {}, serving)
    assert re.findall(r'(\w+) \[ \{ name: "(\w+)" .* dims: (\[.*?\])', config) == [
        ("input", "left", "[ 3, 2 ]"),
        ("input", "right", "[ 2, 5 ]"),
        ("output", "product", "[ 3, 5 ]"),
        ("output", "turned", "[ 5, 2 ]"),
    ]
    assert re.findall(r'inputs \{ key: "(\w+)"', config) == ["left", "right"]
    assert fits(config, TOY, {}, "onnxruntime")
    assert not fits(config, Signature(TOY.inputs, {"product": (3, 5)}), {}, "onnxruntime")


def test_writers_at_once_get_consecutive_versions_and_an_unlike_one_is_refused(trained, tmp_path):
    export_onnx(random_checkpoint(), tmp_path / "other.onnx")

    def write(model, name):
        try:
            return write_triton_repository(model, tmp_path / "r", name=name)["version"]
        except ConfigError:
            return 0

    with ThreadPoolExecutor(4) as pool:
        for turn in range(25):
            models = [trained.onnx, tmp_path / "other.onnx"] * 2
            assert sorted(pool.map(write, models, [f"m{turn}"] * 4)) == [0, 0, 1, 2]


def test_a_new_engine_cannot_raise_the_batch_past_an_earlier_ones_profile(
    trained, tmp_path, caplog
):
    write_triton_repository(write_stand_in_engine(trained.onnx, tmp_path / "m.engine"), tmp_path)
    larger = write_stand_in_engine(
        trained.onnx, tmp_path / "m.engine", max_batch=32, version_compatible=True
    )
    with pytest.raises(ConfigError, match="version 1 takes batches of at most 8"):
        write_triton_repository(larger, tmp_path, max_batch=32)
    write_triton_repository(larger, tmp_path)
    config = (tmp_path / "m/config.pbtxt").read_text()
    assert "max_batch_size: 8\n" in config
    assert "graphs" not in config
    assert "version-compatible=true" in caplog.text


def test_a_file_with_a_fixed_batch_is_for_the_python_backend_alone(trained, tmp_path):
    model = onnx.load(trained.onnx)
    for tensor in (*model.graph.input, *model.graph.output):
        tensor.type.tensor_type.shape.dim[0].dim_value = 1
    onnx.save(model, tmp_path / "one.onnx")
    with pytest.raises(ConfigError, match="batches of exactly 1"):
        write_triton_repository(tmp_path / "one.onnx", tmp_path / "r")
    assert write_triton_repository(tmp_path / "one.onnx", tmp_path / "r", backend="python")


@pytest.fixture
def python_backend(tmp_path, monkeypatch):
    """Load a repository's model.py as Triton would. A request and a response are dictionaries."""

    class TritonError(SimpleNamespace):
        INVALID_ARG = "invalid"
        INTERNAL = "internal"

        def __init__(self, message, code):
            super().__init__(message=message, code=code)

    utilities = SimpleNamespace(
        get_input_tensor_by_name=lambda request, name: SimpleNamespace(
            as_numpy=lambda: request[name]
        ),
        Tensor=lambda name, array: (name, array),
        InferenceResponse=lambda tensors=(), error=None: error or dict(tensors),
        TritonError=TritonError,
    )
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", utilities)

    def load(path):
        write_triton_repository(path, tmp_path / "r", name="m", backend="python")
        config = (tmp_path / "r/m/config.pbtxt").read_text()
        pairs = re.findall(r'parameters \{ key: "(\w+)" value \{ string_value: (".*") \}', config)
        parameters = {key: {"string_value": json.loads(text)} for key, text in pairs}
        backend = runpy.run_path(tmp_path / "r/m/1/model.py")["TritonPythonModel"]()
        model_config = json.dumps({"parameters": parameters})
        backend.initialize({"model_instance_kind": "CPU", "model_config": model_config})
        return backend

    return load


def test_the_python_backend_gives_every_tensor_of_the_file_from_one_run(
    python_backend, shops, monkeypatch
):
    backend = python_backend(shops.onnx)
    history = shops.history[:, -28:].astype(np.float32)
    session = cpu_session(shops.onnx.read_bytes())
    names = [tensor.name for tensor in session.get_outputs()]
    expected = dict(zip(names, session.run(names, {"history": history}), strict=True))
    assert len(expected) == 5

    runs = []
    runner = type(loaded_model(backend.forecaster).runner)
    run = runner.__call__
    monkeypatch.setattr(runner, "__call__", lambda *given: runs.append(1) or run(*given))
    first, second = backend.execute([{"history": history[:1]}, {"history": history[1:]}])
    assert len(runs) == 1
    assert first.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(np.concatenate([first[name], second[name]]), array, 1e-5, 1e-4)


def test_the_python_backend_takes_absent_cells_as_the_file_does(python_backend, seasonal):
    backend = python_backend(seasonal.onnx)
    history = histories(seasonal.checkpoint, 3)
    history[0, :40] = np.nan  # The series began late.
    history[1, 50:60, 1] = np.nan
    history[2, :, 2] = np.nan
    answers = backend.execute([{"history": window[None]} for window in history])
    forecast = np.concatenate([answer["forecast"] for answer in answers])
    is_dead = np.isnan(history).all(axis=1, keepdims=True)
    assert (np.isnan(forecast) == is_dead).all()
    (expected,) = cpu_session(seasonal.onnx.read_bytes()).run(["forecast"], {"history": history})
    np.testing.assert_allclose(forecast, expected, 1e-5)
    assert answers[0]["quantiles"].shape[1] == len(seasonal.forecaster.quantiles) >= 11


def test_the_python_backend_fails_a_nan_alone_where_the_model_cannot_take_one(
    python_backend, trained
):
    history = histories(trained.checkpoint, 2)
    history[0, 3, 1] = np.nan
    bad, good = python_backend(trained.onnx).execute([{"history": row[None]} for row in history])
    assert bad.code == "invalid"
    np.testing.assert_array_equal(good["forecast"], trained.forecaster.predict(history[1:]))
