"""An ONNX file whose weights were moved out of it is refused by that cause."""

import pytest

import duet_export
from duet_export import Forecaster


def test_weights_in_a_side_file_are_named(trained, tmp_path):
    import onnx

    onnx.save(onnx.load(trained.onnx), tmp_path / "m.onnx", save_as_external_data=True)
    with pytest.raises(duet_export.ModelFileError, match="side file"):
        Forecaster.load(tmp_path / "m.onnx")
