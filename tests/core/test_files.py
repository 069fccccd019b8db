import errno
import json
import os

import pytest

from duet_core.errors import OutputError
from duet_core.files import channels_of, check_writable, keeping_previous, write_model, write_whole
from tests.support import FIXTURES


def test_a_full_disk_loses_nothing(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    path = tmp_path / "model"
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OutputError, match="No space left"):
        write_whole(path, b"new")
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


def test_writing_keeps_a_link_and_the_mode(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.touch(0o640)
    link.symlink_to(real)
    write_whole(link, b"new")
    assert link.is_symlink()
    assert (real.read_bytes(), real.stat().st_mode & 0o777) == (b"new", 0o640)


def test_an_input_or_a_folder_is_never_an_output(tmp_path):
    with pytest.raises(OutputError, match="also an input"):
        check_writable(tmp_path / "data.csv", tmp_path / "." / "data.csv")
    with pytest.raises(OutputError, match="not a regular file"):
        check_writable(tmp_path)


def test_another_name_for_an_input_is_no_output(tmp_path):
    """As Data.csv is for data.csv, where the file system ignores case."""
    (tmp_path / "data.csv").touch()
    (tmp_path / "other.csv").hardlink_to(tmp_path / "data.csv")
    with pytest.raises(OutputError, match="also an input"):
        check_writable(tmp_path / "other.csv", tmp_path / "data.csv")


def model_of(*channels):
    return json.dumps({"model": {"channels": 1}, "table": {"channels": channels}}).encode()


@pytest.mark.parametrize(
    ("name", "channels"),
    [
        ("format-1/model.pt", ["a", "b", "c"]),
        ("format-1/model.engine.json", ["a", "b", "c"]),
        ("format-4-known/fp32.onnx", ["load", "sales"]),
        ("format-4-known/model.so", ["load", "sales"]),
        ("format-4/table.csv", None),
    ],
)
def test_the_channels_of_every_kind_of_model_are_found(name, channels):
    assert channels_of([(FIXTURES / name).read_bytes()]) == channels


def test_a_model_of_other_channels_is_kept_and_one_of_the_same_is_replaced(tmp_path):
    path = tmp_path / "m.onnx"
    first = model_of('say "a"]', "é")
    for content in (first, model_of("b"), model_of("b") + b" again", model_of("c")):
        write_model(path, content)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {
        "m.previous.onnx": first,
        "m.previous-2.onnx": model_of("b") + b" again",
        "m.onnx": model_of("c"),
    }


def test_the_files_of_one_model_are_kept_together(tmp_path):
    for channel in "ab":
        sidecar = {tmp_path / "m.engine.json": model_of(channel)}
        write_model(tmp_path / "m.engine", channel.encode(), beside=sidecar)
    assert (tmp_path / "m.previous.engine").read_bytes() == b"a"
    assert (tmp_path / "m.previous.engine.json").read_bytes() == model_of("a")


@pytest.mark.parametrize(("channel", "left"), [("a", {"m.pt"}), ("b", {"m.pt", "m.previous.pt"})])
def test_a_long_run_leaves_one_copy_at_most(tmp_path, channel, left):
    path = tmp_path / "m.pt"
    write_model(path, model_of("a"))
    with keeping_previous(path):
        for epoch in (b"1", b"2"):
            write_model(path, model_of(channel) + epoch)
    assert {file.name for file in tmp_path.iterdir()} == left
