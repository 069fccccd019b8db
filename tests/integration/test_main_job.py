"""The authors' ETTh1 checkpoint goes to every form, and each that can run gives their outputs."""

import numpy as np
import pytest
import torch

from duet_core import Checkpoint
from duet_export import Forecaster
from tests.support import assert_parity, case_folder, shared

pytestmark = pytest.mark.integration


def test_every_form_of_the_authors_checkpoint_agrees_with_their_outputs(cli):
    folder, data = case_folder("etth1_trained"), shared("data", "ETTh1.csv")
    protocol = ("--data", data, "--rows", 14400, "--split", "0.6,0.2,0.2")
    theirs = (folder / "ckpt.pt", "--config", folder / "config.json")
    cli("onnx", *theirs, *protocol, "-o", "m.onnx", "--save-checkpoint", "m.pt")
    cli("native", "m.pt", "-o", "m.so")
    assert "wrote m.engine" in cli("tensorrt", "m.pt", "--builder", "rtx").stdout

    reference, checkpoint = np.load(folder / "eval.npz"), Checkpoint.load("m.pt")
    history = torch.tensor(reference["history"], dtype=torch.float32)
    batch = [{0: torch.export.Dim.DYNAMIC}]
    program = torch.export.export(checkpoint.to_module(), (history[:2],), dynamic_shapes=batch)
    forecasts = [Forecaster.load(name, trust=True).predict(history) for name in ("m.onnx", "m.so")]
    for forecast in (*forecasts, program.module()(history).detach().numpy()):
        assert_parity(forecast, reference["forecast"], checkpoint.scaler)
