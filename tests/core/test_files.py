import errno
import os

import pytest

from duet_core.errors import OutputError
from duet_core.files import check_writable, write_whole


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
