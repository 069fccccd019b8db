"""Each module that no file can stand for gets one message, and is left as it was."""

import threading

import numpy as np
import pytest
import torch
from torch import nn

import duet_export
from duet_export import ConfigError, DataError
from tests.export.tracing.forecasters import ChangedDuet, ITransformer, SparseDispatcher
from tests.export.tracing.support import (
    CHANNELS,
    HORIZON,
    LOOKBACK,
    SIZES,
    Applying,
    state_of,
    table,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def refusal(tmp_path, capfd):
    """Export a module that must be refused, check that nothing changed, and give the message."""

    def refuse(module, **keywords):
        before = state_of(module)
        with pytest.raises(ConfigError) as caught:
            duet_export.export_module(
                module, tmp_path / "model.onnx", data=table(), **(SIZES | keywords)
            )
        assert state_of(module) == before
        assert not list(tmp_path.iterdir())
        assert "def forward" not in capfd.readouterr().err
        assert "\n" not in str(caught.value)
        return str(caught.value)

    return refuse


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, history):
        self.calls += 1
        return history + self.calls


def numpy_noise(history):
    return history + np.random.normal()  # noqa: NPY002


def seeded_noise(history):
    torch.manual_seed(0)
    return history + torch.rand(LOOKBACK, 1)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda history: history + torch.randn_like(history), "random numbers in randn_like"),
        (lambda history: nn.functional.dropout(history, 0.1), "random numbers in dropout"),
        (numpy_noise, "draws from NumPy"),
        (Counting(), "keeps state between calls"),
        (seeded_noise, "random numbers in RandomUniform"),
    ],
)
def test_a_random_module(refusal, function, cause):
    assert cause in refusal(Applying(function))


@pytest.mark.parametrize(
    ("function", "layer"),
    [
        (nn.BatchNorm1d(LOOKBACK, track_running_stats=False), "'function' (BatchNorm1d)"),
        (nn.TransformerEncoderLayer(CHANNELS, 1, 8), "'function.self_attn' (MultiheadAttention)"),
        (lambda history: history - history.mean(), None),
    ],
)
def test_a_module_that_mixes_windows(refusal, function, layer):
    message = refusal(Applying(function))
    assert "mixes the windows of a batch" in message
    assert f"in its layer {layer}" in message if layer else "in its layer" not in message


def by_a_branch(history):
    if history.abs().max() > 1e6:
        return history / 2
    return history


def window_by_window(history):
    return torch.stack([window.cumsum(0) for window in history])


def through_numpy(history):
    return torch.from_numpy(np.tanh(history.numpy()))


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (by_a_branch, "depends on the values of a tensor (in by_a_branch, at line"),
        (window_by_window, "fixes the size of the batch"),
        (through_numpy, "(in through_numpy, at line"),
        (torch.special.bessel_j0, "bessel_j0"),
    ],
)
def test_a_module_that_cannot_be_traced(refusal, function, cause):
    message = refusal(Applying(function))
    assert message.startswith("Applying cannot be traced")
    assert cause in message


def test_rewrites_are_undone_when_the_trace_fails(refusal):
    module = ChangedDuet(LOOKBACK, HORIZON, CHANNELS)
    message = refusal(module, call=lambda module, history: module(by_a_branch(history)))
    assert "depends on the values" in message


def test_a_dispatcher_that_does_something_else(refusal):
    class Squaring(SparseDispatcher):
        def combine(self, outputs):
            return super().combine(outputs).square()

    module = ChangedDuet(LOOKBACK, HORIZON, CHANNELS)
    module.dispatcher = Squaring
    methods = dict(vars(Squaring))
    assert "its Squaring does not give what dense masked experts do" in refusal(module)
    assert dict(vars(Squaring)) == methods


def test_a_module_that_is_called_wrongly(refusal):
    module = ITransformer(LOOKBACK, HORIZON)
    assert "missing 3 required" in refusal(module)
    assert "must use the module that it is given" in refusal(
        module, call=lambda _, history: module(history, None, None, None)
    )
    linear = Applying(nn.Identity())
    assert "Check lookback=" in refusal(linear, lookback=LOOKBACK + 1)
    assert f"returns [8, {HORIZON}, {CHANNELS}]" in refusal(linear, horizon=HORIZON + 1)
    assert "lookback" in refusal(linear, lookback=0)
    assert "for a history of [1," in refusal(
        linear, call=lambda module, history: module(history).squeeze()
    )
    assert "not finite" in refusal(Applying(torch.log))


def test_a_module_that_cannot_be_copied(refusal):
    module = Applying(nn.Identity())
    module.lock = threading.Lock()
    assert "cannot be copied" in refusal(module)


def test_arguments_of_the_wrong_kind(tmp_path):
    module = Applying(nn.Identity())
    path = tmp_path / "model.onnx"
    with pytest.raises(ConfigError, match="takes a torch.nn.Module, got OrderedDict"):
        duet_export.export_module(module.state_dict(), path, data=table(), **SIZES)
    with pytest.raises(ConfigError, match="takes a mapping of mean and std"):
        duet_export.export_module(module, path, data=table(), scaler=True, **SIZES)
    with pytest.raises(DataError, match="rows"):
        duet_export.export_module(module, path, data=table().iloc[:10], **SIZES)
