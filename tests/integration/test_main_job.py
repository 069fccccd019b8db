"""The main job, from the wheel and outside the checkout."""

import io
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch

from duet_core import import_checkpoint
from duet_export import Forecaster
from tests.support import assert_parity, case_folder, shared

pytestmark = pytest.mark.integration

ROWS = 14400
SPLIT = "0.6,0.2,0.2"


def test_the_authors_checkpoint_goes_through_every_command_as_it_is(installed, tmp_path):
    folder = case_folder("etth1_trained")
    data = shared("data", "ETTh1.csv")
    shutil.copy(folder / "ckpt.pt", tmp_path)
    protocol = ["--config", folder / "config.json", "--rows", ROWS, "--split", SPLIT]
    flags = [*protocol, "--data", data]

    installed("wheel", "onnx", "ckpt.pt", *flags)
    assert "parity" in installed("wheel", "verify", "ckpt.onnx", "--against", "ckpt.pt", *flags)
    assert "wrote ckpt.engine" in installed("wheel", "tensorrt", "ckpt.pt", *flags)

    # Each form's error is its distance from the reference eager model, in scaled units.
    timing = ["--all", "--seconds", 0, "--batch", 8, "--json"]
    report = json.loads(installed("wheel", "bench", "ckpt.pt", *flags, *timing))
    errors = {row["model"]: row["max_error"] for row in report["rows"]}
    assert max(errors["ONNX fp32"], errors["native fp32"]) < 1e-4

    from_checkpoint = installed("wheel", "predict", "ckpt.pt", data, *protocol)
    from_onnx = installed("wheel", "predict", "ckpt.onnx", data)
    forecasts = [
        pd.read_csv(io.StringIO(text), index_col=0) for text in (from_checkpoint, from_onnx)
    ]
    assert forecasts[0].shape == (96, 7)
    pd.testing.assert_frame_equal(*forecasts, atol=1e-3)
    assert [path.name for path in tmp_path.glob("*.pt")] == ["ckpt.pt"]

    # The outputs of the authors' own code are the reference, for the file and the traced module.
    reference = np.load(folder / "eval.npz")
    history = torch.tensor(reference["history"], dtype=torch.float32)
    checkpoint = import_checkpoint(
        folder / "ckpt.pt", config=folder / "config.json", data=data, rows=ROWS, split=SPLIT
    )
    batch = [{0: torch.export.Dim.DYNAMIC}]
    program = torch.export.export(checkpoint.to_module(), (history[:2],), dynamic_shapes=batch)
    traced = program.module()(history).detach().numpy()
    for forecast in (Forecaster.load(tmp_path / "ckpt.onnx").predict(history), traced):
        assert_parity(forecast, reference["forecast"], checkpoint.scaler)


def test_three_days_of_quarter_hours_are_forecast_and_pass_the_gate(installed):
    table = shared("faults", "office-load.csv.gz")
    arguments = ["forecast", table, "--horizon", 288]
    forecast = pd.read_csv(io.StringIO(installed("server", *arguments)), index_col=0)
    assert len(forecast) == 288
    assert forecast.index[0].startswith("2024-01-27")
    assert np.isfinite(forecast).all(axis=None)
    installed("wheel", *arguments, "--save", "office.onnx")
    assert "passes" in installed("server", "verify", "office.onnx")
