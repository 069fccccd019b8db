"""Every command that takes a checkpoint takes one from the DUET authors' code."""

import io
import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from duet_core import Checkpoint, import_checkpoint
from duet_export import BackendError, Forecaster
from duet_export.cli import command
from duet_export.workflows import latency, library
from tests.support import FIXTURES, case_folder, make_frame

SPLIT = "0.6,0.2,0.2"
IMPORT = ("--config", "config.json", "--split", SPLIT)
IMPORT_WITH_DATA = (*IMPORT, "--data", "data.csv")


@pytest.fixture
def frame(cli):
    """Put the authors' files and a table for them into the command's folder."""
    shutil.copy(case_folder("toy") / "ckpt.pt", "ckpt.pt")
    config = json.loads((case_folder("toy") / "config.json").read_text())
    Path("config.json").write_text(json.dumps(config | {"norm": True}))
    channels = np.load(case_folder("toy") / "eval.npz")["history"].shape[-1]
    table = make_frame(500, names=[f"c{index}" for index in range(channels)])
    table.to_csv("data.csv", index=False)
    return table


def imported():
    return import_checkpoint("ckpt.pt", config="config.json", data="data.csv", split=SPLIT)


def test_each_command_that_takes_a_checkpoint_has_the_flags_of_an_import():
    others = {"sample", "forecast", "triton", "doctor"}
    for name, each in command.commands.items():
        flags = {flag for parameter in each.params for flag in parameter.opts}
        assert ({"--config", "--scaler", "--split"} <= flags) == (name not in others), name


def test_predict_gives_the_forecast_of_the_imported_model(cli, frame):
    expected = Forecaster.load(imported()).predict_df(frame).iloc[:, 1:]
    frame.tail(200).to_csv("recent.csv", index=False)
    for arguments in (("data.csv", *IMPORT), ("recent.csv", *IMPORT_WITH_DATA)):
        printed = pd.read_csv(io.StringIO(cli("predict", "ckpt.pt", *arguments).stdout))
        np.testing.assert_allclose(printed.iloc[:, 1:], expected, rtol=1e-6)


def test_scores_are_those_of_the_imported_model(cli, frame):
    imported().save("ours.pt")
    ours = json.loads(cli("evaluate", "ours.pt", "data.csv", "--json").stdout)
    theirs = json.loads(cli("evaluate", "ckpt.pt", "data.csv", *IMPORT, "--json").stdout)
    assert (theirs["mse"], theirs["windows"]) == (ours["mse"], ours["windows"])
    both = json.loads(cli("compare", "ckpt.pt", "ours.pt", "data.csv", *IMPORT, "--json").stdout)
    assert both["change"] == 0
    assert both["old"]["model"] == "ckpt.pt"


def test_it_is_exported_verified_inspected_timed_calibrated_and_fine_tuned(cli, frame):
    cli("onnx", "ckpt.pt", *IMPORT_WITH_DATA)
    assert "parity" in cli("verify", "ckpt.onnx", "--against", "ckpt.pt", *IMPORT_WITH_DATA).stdout
    assert "file: ckpt.pt" in cli("inspect", "ckpt.pt", *IMPORT_WITH_DATA).stdout
    timed = cli("bench", "ckpt.pt", "ckpt.onnx", *IMPORT_WITH_DATA, "--seconds", 0, "--json")
    assert max(row["max_error"] for row in json.loads(timed.stdout)["rows"]) < 1e-4
    cli("calibrate", "ckpt.pt", "data.csv", *IMPORT, "--from", "2024-01-12", "-o", "calibrated.pt")
    cli("train", "data.csv", "--init", "ckpt.pt", *IMPORT, "--epochs", 1, "-o", "tuned.pt")
    for name in ("calibrated.pt", "tuned.pt"):
        np.testing.assert_array_equal(Checkpoint.load(name).scaler.mean, imported().scaler.mean)


def test_the_command_that_bench_recommends_runs(cli, frame, monkeypatch):
    def no_compiler(_):
        raise BackendError("there is no C compiler here")

    def onnx_is_fastest(timers, *_):
        return {key: [1 if place == 2 else 2] for place, key in enumerate(timers)}

    monkeypatch.setattr(library, "find_compiler", no_compiler)
    monkeypatch.setattr(latency, "measure", onnx_is_fastest)
    printed = cli("bench", "ckpt.pt", *IMPORT_WITH_DATA, "--all", "--batch", 1, "--json").stdout
    (fastest,) = json.loads(printed)["fastest"]
    assert "wrote ckpt.onnx" in cli(*shlex.split(fastest["command"])[1:]).stdout


def test_it_is_scored_as_a_teacher_and_starts_a_search(cli, frame):
    cli("compress", "ckpt.pt", *IMPORT_WITH_DATA, fails="as small as the smallest student")
    search = ("--candidates", 1, "--epochs", 1, "-o", "tuned.pt")
    cli("tune", "data.csv", "--init", "ckpt.pt", *IMPORT, *search)
    assert Checkpoint.load("tuned.pt").config.width == imported().config.width


def test_no_output_replaces_a_file_that_the_import_reads(cli, frame):
    before = Path("ckpt.pt").read_bytes()
    cli("train", "data.csv", "--init", "ckpt.pt", *IMPORT, "--force", fails="also an input")
    for output in ("ckpt.pt", "config.json"):
        cli("onnx", "ckpt.pt", *IMPORT_WITH_DATA, "-o", output, "--force", fails="also an input")
    assert Path("ckpt.pt").read_bytes() == before


def test_missing_and_needless_flags_are_named(cli, frame):
    cli("bench", "ckpt.pt", fails="--config")
    cli("predict", "ckpt.pt", "data.csv", "--config", "config.json", fails="--scaler")
    ours = FIXTURES / "format-4" / "model.pt"
    cli("bench", ours, "--config", "config.json", fails="own settings, so drop --config")


@pytest.mark.parametrize("name", ["onnx", "native"])
def test_a_file_that_is_no_checkpoint_is_called_what_it_is(cli, name):
    shutil.copy(FIXTURES / "format-4" / "fp32.onnx", "model.onnx")
    output = ("-o", "out.so" if name == "native" else "out.onnx")
    cli(
        name, "model.onnx", *output, fails="model.onnx is an ONNX file, and this needs a checkpoint"
    )
    table = FIXTURES / "format-4" / "table.csv"
    cli(name, table, *output, fails="is a text file, and this needs a checkpoint")
