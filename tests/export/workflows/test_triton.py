import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from duet_export import ConfigError, export_onnx, write_triton_repository
from duet_export.formats.signature import Signature
from duet_export.workflows.triton_config import Serving, fits, model_config
from tests.export.backends.runner_contract import TOY
from tests.export.backends.stand_ins import write_stand_in_engine
from tests.support import random_checkpoint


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
