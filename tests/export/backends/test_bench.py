"""What `bench` does with forms that fail or disagree."""

import shlex
from dataclasses import replace

import numpy as np
import pytest

from duet_core import TableOptions
from duet_core.messages import NAMES_FLAGS
from duet_export import BackendError, ParityError
from duet_export.backends.registry import open_model
from duet_export.cli import exporting
from duet_export.cli.parsing import table_options
from duet_export.formats.file import ModelFile
from duet_export.workflows import bench
from duet_export.workflows.bench_forms import Exports, Form

BENCH = bench.Bench(batches=[1, 3], devices=["cpu"], threads=1, seconds=0)


def test_a_batch_for_which_no_form_was_built_has_no_row(trained):
    def fail():
        raise BackendError("no room")

    forms = [
        Form("for 1", "cpu", lambda: ModelFile.read(trained.onnx), batch=1),
        Form("for 3", "cpu", fail, batch=3),
    ]
    report = BENCH._time_forms(forms, excused=(BackendError,))
    assert [(row["batch"], row["device"]) for row in report["fastest"]] == [(1, "cpu")]
    assert report["unavailable"] == [{"model": "for 3", "device": "cpu", "reason": "no room"}]


def test_a_nan_that_only_one_form_gives_is_not_hidden(trained, monkeypatch):
    model = open_model(trained.onnx)

    def spoiled(inputs):
        return {"forecast": np.full_like(model.runner(inputs)["forecast"], np.nan)}

    # The runtime's own check of a forecast would otherwise refuse the NaN first.
    monkeypatch.setattr(bench, "run_once", lambda *_: None)
    form = Form("model", "cpu", lambda: None)
    contenders = [
        bench._Contender(form, 0, model),
        bench._Contender(form, 0, replace(model, runner=spoiled)),
    ]
    inputs = trained.checkpoint.validation.exactly(2).inputs()
    with pytest.raises(ParityError, match="NaN in different places"):
        bench._time_side_by_side(contenders, inputs, seconds=0)


def test_the_command_for_the_fastest_form_reads_the_table_as_the_bench_did(trained, tmp_path):
    table = TableOptions(fill=True, pad=False, exclude=["a b", "c"], missing=("-9", "n/a"))
    exports = Exports(ModelFile.read(trained.pt), "cpu", tmp_path, "rows.csv", table)
    wording = NAMES_FLAGS.set(True)
    try:
        (form,) = (form for form in exports.forms([1]) if form.name == "ONNX fp32")
    finally:
        NAMES_FLAGS.reset(wording)
    _, _, *words = shlex.split(form.command)
    parsed = exporting.onnx.make_context("onnx", words).params
    assert parsed["data"] == "rows.csv"
    assert table_options(parsed) == table
