import json
import zlib

import numpy as np
import onnx
import onnxruntime
import pytest

from duet_export import Forecaster, ModelFileError, ParityError, verify, write_triton_repository
from duet_export.formats.file import ModelFile
from tests.export.backends.stand_ins import write_stand_in_engine
from tests.support import FIXTURES, edit_weight


def test_the_documented_check_holds(trained):
    content = trained.onnx.read_bytes()
    (entry,) = onnx.load(trained.onnx).metadata_props
    recorded = json.loads(entry.value)["checksum"]
    assert recorded == {"length": len(content), "crc32": f"{zlib.crc32(content[:-11]):08x}"}


def test_no_flipped_bit_changes_a_forecast_in_silence(trained, caplog):
    whole = trained.onnx.read_bytes()
    expected = trained.forecaster.predict_df(trained.frame[-24:], level=80)
    anywhere = np.random.default_rng(0).integers(8 * len(whole), size=400)
    for bit in [*anywhere, *range(8 * (len(whole) - 50), 8 * len(whole), 3)]:
        content = bytearray(whole)
        content[bit // 8] ^= 1 << bit % 8
        caplog.clear()
        try:
            model = Forecaster.load(bytes(content))
        except ModelFileError:
            continue
        # Only the checksum's own name or length can go, and that passes for an edit.
        assert bit // 8 > whole.rindex(b'"checksum"')
        assert "was changed after export" in caplog.text
        assert model.predict_df(trained.frame[-24:], level=80).equals(expected)


@pytest.mark.parametrize("command", ["predict", "evaluate", "verify", "inspect", "bench", "triton"])
def test_every_command_refuses_a_zeroed_block(cli, trained, tmp_path, command):
    content = bytearray(trained.onnx.read_bytes())
    start = content.index(b"experts.weight") + 100
    content[start : start + 4096] = bytes(4096)
    (tmp_path / "bad.onnx").write_bytes(content)
    more = {"predict": [trained.csv], "evaluate": [trained.csv], "triton": ["-o", "r"]}
    cli(command, "bad.onnx", *more.get(command, []), fails="does not match its checksum")
    assert not (tmp_path / "r").exists()


def with_another_key(source, target):
    model = onnx.load(source)
    model.metadata_props.add(key="owner", value="planning")
    onnx.save(model, target)
    return target


def optimised(source, target):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target)
    onnxruntime.InferenceSession(source, options)
    return target


@pytest.mark.parametrize("edit", [with_another_key, optimised])
def test_an_edit_loads_with_a_note_only_if_it_passes_its_self_test(trained, edit, tmp_path, caplog):
    edited = Forecaster.load(edit(trained.onnx, tmp_path / "m.onnx"))
    assert "was changed after export" in caplog.text
    expected = trained.forecaster.predict(trained.history)
    np.testing.assert_allclose(edited.predict(trained.history), expected, rtol=1e-6)

    wrong = edit_weight(trained.onnx, tmp_path / "w.onnx", "head.bias", lambda bias: bias + 0.01)
    wrong = edit(wrong, tmp_path / "m.onnx")
    with pytest.raises(ModelFileError, match="self-test failed"):
        Forecaster.load(wrong)
    with pytest.raises(ModelFileError, match="self-test failed"):
        write_triton_repository(wrong, tmp_path / "r")
    with pytest.raises(ParityError):
        verify(wrong)


def test_whole_files_and_released_ones_load_without_a_note(trained, tmp_path, caplog):
    onnx.save(onnx.load(trained.onnx), tmp_path / "copy.onnx")
    released = with_another_key(FIXTURES / "format-1/fp32.onnx", tmp_path / "old.onnx")
    for path in (trained.onnx, tmp_path / "copy.onnx", released):
        Forecaster.load(path)
    assert caplog.text == ""


def test_an_engines_metadata_is_covered_too(trained, tmp_path):
    engine = write_stand_in_engine(trained.onnx, tmp_path / "m.engine")
    sidecar = (tmp_path / "m.engine.json").read_bytes()
    assert not ModelFile.read(engine).edited
    with pytest.raises(ModelFileError, match="does not match its checksum"):
        _ = ModelFile.read(engine, sidecar.replace(b'["a","b"', b'["b","a"')).metadata


def test_metadata_that_is_not_utf8_is_a_damaged_file():
    content = (FIXTURES / "format-1/fp32.onnx").read_bytes().replace(b'["a","b"', b'["\xff","b"')
    with pytest.raises(ModelFileError, match="damaged"):
        Forecaster.load(content)
