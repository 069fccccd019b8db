import hashlib
import json
from pathlib import Path

import pytest

from duet_core import Checkpoint, import_checkpoint, train
from duet_core.preparation.choice import NO_ROUTER
from duet_core.training import compression
from duet_export import ConfigError, ParityError, compress, evaluate, export_onnx
from duet_export.workflows import compress as workflow
from tests.support import case_folder, make_frame


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(workflow, "_TIMING_SECONDS", 0.01)


@pytest.fixture(scope="module")
def teacher(trained, tmp_path_factory):
    path = tmp_path_factory.mktemp("teacher") / "big.pt"
    train(trained.csv, path, head="linear", lookback=36, horizon=6, epochs=2, split="0.5,0.3,0.2")
    return path


def test_the_student_is_smaller_as_good_and_names_its_teachers(cli, trained, teacher):
    arguments = (teacher, trained.pt, "--data", trained.csv, "-o", "s.pt", "--json")
    report = json.loads(cli("compress", *arguments, "--max-mse-increase", 3).stdout)
    assert report["bytes"] < report["teacher_bytes"] / 2
    assert [one["batch"] for one in report["speed"]] == [1, 64]
    export_onnx("s.pt", "s.onnx")
    own, *theirs = (
        evaluate(one, trained.csv, part="validation") for one in ("s.onnx", teacher, trained.pt)
    )
    increase = 100 * (own["mse"] / min(one["mse"] for one in theirs) - 1)
    assert increase == pytest.approx(report["student"]["mse_increase"], abs=0.01)
    assert increase <= 3
    assert "80" in own["intervals"]
    first = Checkpoint.load("s.pt").origin.teachers[0]
    assert (first.name, first.sha256) == (
        "big.pt",
        hashlib.sha256(teacher.read_bytes()).hexdigest(),
    )


@pytest.mark.slow
def test_nothing_is_written_if_no_student_passes(trained, teacher, tmp_path, monkeypatch):
    monkeypatch.setattr(compression, "SIZES", compression.SIZES[:1])
    (tmp_path / "s.pt").write_text("mine")
    with pytest.raises(ParityError, match="nothing was written"):
        compress(teacher, tmp_path / "s.pt", data=trained.csv, max_mse_increase=-60, force=True)
    assert (tmp_path / "s.pt").read_text() == "mine"


@pytest.mark.slow
def test_the_test_part_is_never_read(trained, teacher, tmp_path):
    other = trained.frame.copy()
    other.loc[1200:, "a"] = 0.0
    first, second = (
        compress(teacher, tmp_path / "s.pt", data=frame, max_mse_increase=50)["tried"]
        for frame in (trained.frame, other)
    )
    assert first == second


def test_an_import_of_the_authors_teaches_and_what_it_saw_stays_unknown(tmp_path, monkeypatch):
    folder = case_folder("toy")
    imported = import_checkpoint(folder / "ckpt.pt", config=folder / "config.json")
    monkeypatch.setattr(compression, "SIZES", ({"width": 4, "ff_width": 4} | NO_ROUTER,))
    frame = make_frame(600, names=list("abcdefg"))
    compress(imported, tmp_path / "s.pt", data=frame, max_mse_increase=1e3)
    assert evaluate(tmp_path / "s.pt", frame)["seen"] is None


def test_teachers_that_cannot_teach_are_named(cli, trained, park, tmp_path):
    cli("compress", trained.onnx, "--data", trained.csv, fails="needs a checkpoint")
    cli("compress", trained.pt, park.pt, "--data", trained.csv, fails="differ in their channels")
    with pytest.raises(ConfigError, match="as small as the smallest student"):
        compress(trained.pt, tmp_path / "s.pt", data=trained.csv)
    assert not Path(tmp_path / "s.pt").exists()


@pytest.mark.slow
def test_a_teacher_that_is_dropped_leaves_no_trace_in_the_student(trained, teacher, tmp_path):
    poor = train(
        trained.csv, head="linear", lookback=96, horizon=6, epochs=1, learning_rate=1e-7, rows=400
    )
    compress([teacher, poor], tmp_path / "s.pt", data=trained.csv, max_mse_increase=50)
    student = Checkpoint.load(tmp_path / "s.pt")
    assert (student.config.lookback, [one.weight for one in student.origin.teachers]) == (
        36,
        [1, 0],
    )
