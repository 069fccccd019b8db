import onnx
import pytest

from duet_core.config import MAX_STEPS
from duet_core.migrate import FORMAT_VERSION
from duet_export import Forecaster, ModelFileError
from duet_export.formats.file import ModelFile, as_checkpoint
from tests.support import edit_metadata


def test_files_that_are_not_ours_or_not_whole_are_named(trained, tmp_path):
    whole, foreign = trained.onnx.read_bytes(), onnx.load(trained.onnx)
    del foreign.metadata_props[:]
    for content, phrase in (
        (whole[: len(whole) // 2], "truncated"),
        (b"", "empty"),
        (trained.csv.read_bytes(), "is a text file, not a checkpoint, ONNX file or engine"),
        (foreign.SerializeToString(), "may have dropped that: use the original file, or copy"),
        (tmp_path / "absent.onnx", "No such file"),
    ):
        with pytest.raises(ModelFileError, match=phrase):
            Forecaster.load(content)


def test_copying_the_key_back_mends_a_file_whose_metadata_was_dropped(trained):
    original = onnx.load(trained.onnx)
    bare = onnx.load(trained.onnx)
    del bare.metadata_props[:]
    bare.producer_name = "an optimiser"
    bare.metadata_props.extend(original.metadata_props)
    mended = Forecaster.load(bare.SerializeToString())
    assert (mended.predict(trained.history) == trained.forecaster.predict(trained.history)).all()


def test_a_loaded_checkpoint_is_not_parsed_again(trained):
    assert as_checkpoint(trained.checkpoint) is trained.checkpoint
    assert ModelFile.read(trained.checkpoint).checkpoint() is trained.checkpoint


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        (lambda m: m.update(format_version=FORMAT_VERSION + 1), "Upgrade duet-export"),
        (lambda m: m["model"].update(lookback=10**12), f"<= {MAX_STEPS}"),
        (lambda m: m["model"].update(channels=9000), "disagree"),
        (lambda m: m["self_test"].update(steps=[99]), "self-test does not fit"),
        (lambda m: m["intervals"].update(quantiles=""), "intervals do not fit"),
        (lambda m: m.update(intervals=None) or m["model"].update(horizon=7), "its graph"),
    ],
)
def test_absurd_or_newer_metadata_is_refused(trained, tmp_path, change, phrase):
    with pytest.raises(ModelFileError, match=phrase):
        Forecaster.load(edit_metadata(trained.onnx, tmp_path / "m.onnx", change))
