"""The gate refuses a wrong graph, and excuses only what rounding explains."""

import numpy as np
import onnxscript
import pytest
import torch
from torch import nn

import duet_export
from duet_core.config import ModelConfig
from duet_core.data.schema import Scaler
from duet_export import ParityError
from duet_export.tracing import trace
from duet_export.tracing.eager import EagerModule
from duet_export.tracing.survey import surveyed
from tests.export.tracing.forecasters import ChangedDuet, SparseDispatcher
from tests.export.tracing.support import CHANNELS, HORIZON, LOOKBACK, SIZES, Applying, table

pytestmark = pytest.mark.slow

CONFIG = ModelConfig(channels=CHANNELS, body=False, traced=True, **SIZES)
HISTORY = np.random.default_rng(0).normal(size=(4, LOOKBACK, CHANNELS))


def test_the_exporters_own_optimiser_is_caught(duet, tmp_path, monkeypatch):
    """The same module passes with our optimiser, in the fixture."""
    graphs = []

    def as_the_exporter_does(model):
        onnxscript.optimizer.optimize(model)
        graphs.append(model.graph)

    monkeypatch.setattr(trace, "optimise", as_the_exporter_does)
    path = tmp_path / "model.onnx"
    path.write_bytes(duet.path.read_bytes())
    with pytest.raises(ParityError, match="real window .* is off by .* and no decision"):
        duet_export.export_module(duet.module, path, data=table(), **SIZES)
    assert path.read_bytes() == duet.path.read_bytes()

    # The cause is that the guard of the mask's division is gone.
    guard = np.float32(1e-10).tobytes()
    assert guard in duet.path.read_bytes()
    assert guard not in [value.const_value.tobytes() for value in graphs[0].initializers.values()]


class Choosing(nn.Module):
    """It forecasts by the larger of its first channel's last two values, which `blur` rounds."""

    def __init__(self, blur, by_topk):
        super().__init__()
        self.blur = blur
        self.by_topk = by_topk

    def forward(self, history):
        scores = history[:, -2:, 0] + self.blur
        second_wins = scores.topk(1).indices if self.by_topk else scores.argmax(1, keepdim=True)
        return history[:, -HORIZON:] + second_wins[..., None]


def export_with_ties(path, rows, by_topk):
    """In these rows the first channel rises by so little that float32 loses it, after the blur."""
    frame = table()
    frame["a"] = np.random.default_rng(0).permutation(len(frame)) / 100
    for row in rows:
        frame.loc[row - 1 : row, "a"] = [1.005, 1.005001]
    module = Choosing(blur=1000.0, by_topk=by_topk)
    return duet_export.export_module(module, path, data=frame, scaler=False, **SIZES)["parity"]


def real_ones(windows):
    return [window for window in windows if window["window"].startswith("real")]


def test_a_near_tie_is_excused_and_listed(tmp_path):
    parity = export_with_ties(tmp_path / "model.onnx", [100, 300], by_topk=True)
    excused = real_ones(parity["boundary_windows"])
    assert [window["window"].split()[2] for window in excused] == ["77", "277"]
    assert all(window["routing_flips"] == 1 for window in excused)
    assert not real_ones(parity["rounded_windows"])


def test_a_module_that_disagrees_with_itself_is_excused_and_listed(tmp_path):
    parity = export_with_ties(tmp_path / "model.onnx", [100], by_topk=False)
    (excused,) = real_ones(parity["rounded_windows"])
    assert excused["window"].startswith("real window 77 ")
    assert excused["eager_tolerance_used"] > 1


def test_at_most_one_real_window_in_fifty_is_excused(tmp_path):
    # The table has 577 windows, of which 11 may be excused.
    with pytest.raises(ParityError, match="more than 2% of the real windows. In 12 a near-tie"):
        export_with_ties(tmp_path / "model.onnx", range(100, 220, 10), by_topk=True)


def test_the_oracle_stays_in_float64_where_a_module_names_float32():
    kept = torch.ones(CHANNELS, CHANNELS).triu()

    def narrowing(history):
        copied = torch.zeros(history.shape, dtype=torch.float32)
        copied[:] = history.float().to(torch.float32)
        return copied @ kept @ torch.eye(CHANNELS)

    module = Applying(narrowing)
    forecast = EagerModule(module, None, CONFIG, None).forecasts(HISTORY)
    weight = module.linear.weight.detach().double().numpy()
    bias = module.linear.bias.detach().double().numpy()
    expected = weight @ HISTORY.cumsum(axis=2) + bias[:, None]
    np.testing.assert_allclose(forecast, expected, rtol=0, atol=1e-13)


def test_a_dispatcher_of_logarithms_is_recognised():
    class OfLogarithms(SparseDispatcher):
        def combine(self, outputs):
            return super().combine([output.exp() for output in outputs]).log()

    module = ChangedDuet(LOOKBACK, HORIZON, CHANNELS)
    module.dispatcher = OfLogarithms
    eager = EagerModule(module, None, CONFIG, None)
    described = surveyed(eager, HISTORY, Scaler.identity(CHANNELS)).described()
    assert "OfLogarithms runs dense masked experts, combined in logarithms" in described
