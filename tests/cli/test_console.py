"""Streams that are closed, full or fed hostile text."""

import csv
import gzip
import io
import os
import shlex
import subprocess
import sys

import pytest
import torch

from duet_core.training import checkpoint
from tests.support import make_frame

QUICK = ("--lookback", 24, "--horizon", 6, "--epochs", 1, "--batch-size", 64)


def shell(script, trained, folder, **variables):
    predict = shlex.join([sys.executable, "-m", "duet_export.cli", "predict", str(trained.onnx)])
    script = script.format(predict=predict, table=trained.csv)
    environment = os.environ | variables
    return subprocess.run(
        ["bash", "-c", script], capture_output=True, text=True, cwd=folder, env=environment
    )


@pytest.mark.parametrize(
    ("script", "unbuffered", "message"),
    [
        ("ulimit -f 1; {predict} {table} --level 80 --level 90 >f", "1", "cannot write to stdout"),
        ("ulimit -f 1; {predict} {table} --level 80 --level 90 >f", "", "cannot write to stdout"),
        ("{predict} {table} >&-", "", "cannot write to stdout, which is closed"),
        ("{predict} - <&-", "", "cannot read the table from stdin, which is closed"),
    ],
)
@pytest.mark.slow
def test_a_stream_that_fails_is_one_message(trained, tmp_path, script, unbuffered, message):
    done = shell(script, trained, tmp_path, PYTHONUNBUFFERED=unbuffered)
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert message in line


def test_a_closed_stderr_loses_only_the_notes(trained, tmp_path):
    done = shell("{predict} {table} --horizon 9 2>&-", trained, tmp_path)
    assert (done.returncode, done.stdout.count("\n")) == (0, 10)


def test_pytorch_running_out_of_memory_is_one_message(cli, trained, monkeypatch):
    monkeypatch.setattr(checkpoint, "Duet", lambda *_: torch.empty(2**50))
    cli("train", trained.csv, *QUICK, fails="out of memory")


@pytest.mark.parametrize(("form", "delimiter"), [("csv", ","), ("tsv", "\t")])
@pytest.mark.parametrize("name", ["a\r=1+1", "a\r\nb", "a\nb"])
def test_a_line_break_in_an_id_stays_in_its_cell(cli, trained, form, delimiter, name):
    trained.frame.assign(site=name).to_parquet("t.parquet")
    printed = cli("predict", trained.onnx, "t.parquet", "--id-column", "site", "--format", form)
    text = io.StringIO(printed.stdout_bytes.decode(), newline="")
    assert [row[0] for row in csv.reader(text, delimiter=delimiter)] == ["site"] + [name] * 6


def test_control_characters_in_names_are_escaped_in_text_and_kept_in_json(cli):
    name = "\x1b[31mred\x9b"
    make_frame(300, names=[name, "b"]).assign(site="\x07x").to_csv("t.csv", index=False)
    results = [
        cli("train", "t.csv", *QUICK, "--id-column", "site"),
        cli("inspect", "ckpt.pt", "--data", "t.csv"),
        cli("evaluate", "ckpt.pt", "t.csv", "--by", "channel", "--by", "entity"),
    ]
    for result in results:
        assert not {"\x1b", "\x9b", "\x07"} & set(result.output)
    assert all("\\x1b[31mred" in result.stdout for result in results[1:])
    assert "\\u001b[31mred" in cli("inspect", "ckpt.pt", "--json").stdout


def test_compressed_input_on_stdin_is_told_to_use_a_path(cli, trained):
    content = gzip.compress(trained.csv.read_bytes())
    cli("predict", trained.onnx, "-", stdin=content, fails="Compressed input needs a path")
