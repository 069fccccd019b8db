import onnx
import pytest

from duet_export import Forecaster, ModelFileError
from tests.support import edit_metadata


def test_files_that_are_not_ours_or_not_whole_are_named(trained, tmp_path):
    whole, foreign = trained.onnx.read_bytes(), onnx.load(trained.onnx)
    del foreign.metadata_props[:]
    for content, phrase in (
        (whole[: len(whole) // 2], "truncated"),
        (b"", "empty"),
        (trained.csv.read_bytes(), "not a checkpoint, ONNX file or engine"),
        (foreign.SerializeToString(), "not written by duet-export"),
        (tmp_path / "absent.onnx", "No such file"),
    ):
        with pytest.raises(ModelFileError, match=phrase):
            Forecaster.load(content)


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        (lambda m: m.update(format_version=5), "Upgrade duet-export"),
        (lambda m: m["model"].update(lookback=10**12), "<= 16384"),
        (lambda m: m["model"].update(channels=9000), "disagree"),
        (lambda m: m["self_test"].update(steps=[99]), "self-test does not fit"),
        (lambda m: m["intervals"].update(quantiles=""), "intervals do not fit"),
        (lambda m: m.update(intervals=None) or m["model"].update(horizon=7), "its graph"),
    ],
)
def test_absurd_or_newer_metadata_is_refused(trained, tmp_path, change, phrase):
    with pytest.raises(ModelFileError, match=phrase):
        Forecaster.load(edit_metadata(trained.onnx, tmp_path / "m.onnx", change))
