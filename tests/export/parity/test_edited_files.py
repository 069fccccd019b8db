"""`verify` on the files that people make of ours before they put a model in an app."""

import onnx
import pytest
from onnxruntime.tools.onnx_model_utils import fix_output_shapes, make_dim_param_fixed

from duet_export import ConfigError, ModelFileError, ParityError, export_onnx, verify
from tests.export.graph.raw_models import raw_checkpoint
from tests.support import FEATURES


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    checkpoint = raw_checkpoint(FEATURES, windows=8)
    path = tmp_path_factory.mktemp("edited") / "m.onnx"
    export_onnx(checkpoint, path)
    return checkpoint, path


def with_fixed_batch(path, size):
    model = onnx.load(path)
    make_dim_param_fixed(model.graph, "batch", size)
    fix_output_shapes(model)
    return model


@pytest.mark.parametrize("size", [1, 3])
def test_a_file_with_a_fixed_batch_passes_its_self_test_and_its_gate(exported, size):
    checkpoint, path = exported
    report = verify(with_fixed_batch(path, size).SerializeToString(), against=checkpoint)
    assert report["self_test"]["windows"] == 4
    assert report["parity"]["real_windows"] == 8


def test_a_fixed_batch_hides_no_other_edit(exported):
    model = with_fixed_batch(exported[1], 1)
    bias = next(one for one in model.graph.initializer if one.name == "seasonal.spread.bias")
    changed = onnx.numpy_helper.to_array(bias) + 0.01
    bias.CopyFrom(onnx.numpy_helper.from_array(changed, bias.name))
    with pytest.raises(ParityError, match="the self-test failed"):
        verify(model.SerializeToString())


def test_a_file_without_its_metadata_is_told_to_get_it_back_and_then_passes(exported):
    original, bare = onnx.load(exported[1]), onnx.load(exported[1])
    del bare.metadata_props[:]
    with pytest.raises(ModelFileError, match="dropped"):
        verify(bare.SerializeToString())
    bare.metadata_props.extend(original.metadata_props)
    assert verify(bare.SerializeToString())["self_test"]["windows"] == 4


def test_a_keyword_is_obeyed_or_refused(exported, tmp_path):
    checkpoint, path = exported
    with pytest.raises(ConfigError, match="no keyword 'precison'; did you mean 'precision'"):
        export_onnx(checkpoint, tmp_path / "m.onnx", precison="fp16")
    with pytest.raises(ConfigError, match="need that table: pass data="):
        export_onnx(checkpoint, tmp_path / "m.onnx", fill=True)
    with pytest.raises(ConfigError, match="need that table: pass data="):
        verify(path, against=checkpoint, fill=True)


def test_a_model_of_other_channels_is_kept_when_its_file_is_written_over(exported, tmp_path):
    earlier = exported[1].read_bytes()
    (tmp_path / "m.onnx").write_bytes(earlier)
    export_onnx(raw_checkpoint(channels=1), tmp_path / "m.onnx")
    assert (tmp_path / "m.previous.onnx").read_bytes() == earlier
