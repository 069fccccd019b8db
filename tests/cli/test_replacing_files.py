"""An output replaces only a file of its own kind, and a failure replaces nothing."""

import os
import shutil
from pathlib import Path

import pytest

from duet_core import Checkpoint, train
from duet_core.files import is_of_kind
from tests.support import FIXTURES, TINY, make_frame

QUICK = TINY | {"epochs": 1}
FLAGS = ("--lookback", 12, "--horizon", 3, "--epochs", 1, "--width", 8, "--layers", 1)


def test_an_output_replaces_only_its_own_kind(cli, trained):
    shutil.copy(trained.pt, "keep.pt")
    trained.frame.to_csv("table.csv", index=False)
    # With the forecast's own columns, a table of other than its 6 rows is no earlier one.
    trained.frame[:5].to_csv("short.csv", index=False)
    others = {
        "accounts.csv": "account,balance\n" + "A,12345.67\n" * 6,
        "zeros.csv": "shop,returns\nA,0.0\n",
        "quarters.csv": "sales-q-1,sales-q-2\n1,2\n",
        "photo.png": "a photograph",
        "thesis.pdf": "%PDF-1.7",
    }
    for name, content in others.items():
        Path(name).write_text(content)
    trained.frame.assign(**{"a-actual": 1}).to_csv("actual.csv", index=False)
    Path("keep.so").write_text("someone else's")
    for *arguments, victim in (
        ("onnx", trained.pt, "-o", "keep.pt"),
        ("calibrate", trained.onnx, trained.csv, "-o", "keep.pt"),
        ("native", trained.pt, "-o", "keep.so"),
        ("train", trained.csv, *FLAGS, "-o", "table.csv"),
        ("compress", trained.pt, "--data", trained.csv, "-o", "table.csv"),
        ("bench", trained.onnx, "-o", "table.csv"),
        ("evaluate", trained.onnx, trained.csv, "--forecasts", "table.csv"),
        ("predict", trained.onnx, trained.csv, "-o", "table.csv"),
        ("predict", trained.onnx, trained.csv, "-o", "short.csv"),
        ("predict", trained.onnx, trained.csv, "-o", "actual.csv"),
        ("predict", trained.onnx, trained.csv, "-o", "accounts.csv"),
        ("predict", trained.onnx, trained.csv, "-o", "zeros.csv"),
        ("predict", trained.onnx, trained.csv, "-o", "quarters.csv"),
        ("predict", trained.onnx, trained.csv, "--plot", "photo.png"),
        ("predict", trained.onnx, trained.csv, "--explain", "thesis.pdf"),
        ("evaluate", trained.onnx, trained.csv, "--plot", "thesis.pdf"),
    ):
        before = Path(victim).read_bytes()
        cli(*arguments, victim, fails="--force")
        assert Path(victim).read_bytes() == before
    cli("predict", trained.onnx, trained.csv, "-o", "table.csv", "--force")
    for name in ("table.csv", "f.parquet", "f.json", "f.tsv"):
        for flags in ((), ("--level", 80), ("--horizon", 2), ()):
            cli("predict", trained.onnx, trained.csv, "-o", name, *flags)


def visible_files():
    return {path.name: path.read_text() for path in Path().glob("[!.]*")}


def test_a_users_table_that_looks_like_the_forecast_is_kept_once(cli, trained):
    own = trained.frame[:6].to_csv(index=False)
    Path("out.csv").write_text(own)
    forecast = cli("predict", trained.onnx, trained.csv).stdout
    first_run = cli("predict", trained.onnx, trained.csv, "-o", "out.csv")
    assert "stays as out.previous.csv" in first_run.stderr
    for flags in (("--horizon", 2), ("--target", "a"), ()):
        cli("predict", trained.onnx, trained.csv, "-o", "out.csv", *flags)
    assert visible_files() == {"out.csv": forecast, "out.previous.csv": own}


@pytest.mark.parametrize(
    "flags", [("predict", "-o"), ("predict", "--level", 80, "-o"), ("evaluate", "--forecasts")]
)
def test_a_forecast_that_was_edited_is_kept_unless_forced(cli, trained, flags):
    command = (flags[0], trained.onnx, trained.csv, *flags[1:], "out.csv")
    cli(*command)
    written = Path("out.csv").read_text()
    edited = written.replace("1", "7")
    Path("out.csv").write_text(edited)
    cli(*command, "--force")
    assert visible_files() == {"out.csv": written}
    Path("out.csv").write_text(edited)
    cli(*command)
    assert visible_files() == {"out.csv": written, "out.previous.csv": edited}


@pytest.mark.parametrize("kind", ["checkpoint", "ONNX file", "library", "engine's metadata"])
def test_the_files_of_every_release_are_known_by_their_kind(kind):
    suffix = {"checkpoint": ".pt", "ONNX file": ".onnx", "library": ".so"}.get(kind, ".json")
    paths = [*FIXTURES.glob("format-*/*"), *FIXTURES.glob("release-*/*")]
    assert {one for one in paths if is_of_kind(one, kind)} == {
        p for p in paths if p.suffix == suffix
    }


@pytest.mark.parametrize(
    ("channels", "kept"), [("abc", []), ("ab", ["m.before-refit.pt", "m.previous.pt"])]
)
def test_an_earlier_runs_models_stay_only_if_they_have_other_channels(tmp_path, channels, kept):
    train(make_frame(300), tmp_path / "m.pt", **QUICK, refit=True)
    train(make_frame(300, names=channels), tmp_path / "m.pt", **QUICK)
    assert sorted(path.name for path in tmp_path.iterdir()) == [*kept, "m.pt"]
    for name in kept:
        assert Checkpoint.load(tmp_path / name).schema.channels == ("a", "b", "c")


def test_a_full_disk_replaces_neither_the_library_nor_its_header(cli, trained, monkeypatch):
    Path("m.h").write_text("old"), Path("m.so").write_text("old")

    def fill(*_, **__):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("tempfile.mkdtemp", fill)
        cli("native", trained.pt, "-o", "m.so", "--force", fails="No space left")
    synced = os.fsync
    monkeypatch.setattr(
        os, "fsync", lambda fd: (fill if os.fstat(fd).st_size > 30_000 else synced)(fd)
    )
    cli("native", trained.pt, "-o", "m.so", "--force", fails="No space left")
    assert {one.name: one.read_text() for one in Path().iterdir()} == {"m.h": "old", "m.so": "old"}


@pytest.mark.parametrize("suffix", ["png", "jpg", "svg", "pdf"])
def test_a_picture_replaces_one_of_ours(cli, trained, suffix):
    path, drawn = Path(f"f.{suffix}"), []
    for level in (50, 90):
        cli("predict", trained.onnx, trained.csv, "--plot", path, "--level", level)
        drawn.append(path.read_bytes())
    assert drawn[0] != drawn[1]
