"""What `bench` does with forms that fail or disagree."""

from dataclasses import replace

import numpy as np
import pytest

from duet_export import BackendError, ParityError
from duet_export.backends.registry import open_model
from duet_export.formats.file import ModelFile
from duet_export.workflows import bench
from duet_export.workflows.bench_forms import Form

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
