import logging
import random
import warnings
from unittest.mock import patch

import numpy as np
import torch
from torch import nn

from tests.export.tracing import forecasters
from tests.support import make_frame

LOOKBACK = 24
HORIZON = 6
CHANNELS = 4
SIZES = {"lookback": LOOKBACK, "horizon": HORIZON}
NAMES = ["a", "b", "c", "d"]
ROWS = 600
TRAINING_ROWS = 420


def table():
    """Waves at unlike levels and sizes, so that a wrong scaler shows."""
    frame = make_frame(ROWS, names=NAMES)
    frame[NAMES] = frame[NAMES] * [1, 30, 0.01, 2] + [0, -500, 3, 100]
    return frame


def histories(count):
    values = table()[NAMES].to_numpy(np.float32)
    return np.stack([values[start : start + LOOKBACK] for start in range(0, 7 * count, 7)])


def own_forecast(module, history, call=None, scaled=True):
    """What a user gets from their module in float32, with no code of duet-export's."""
    training = table()[NAMES].to_numpy()[:TRAINING_ROWS]
    mean = training.mean(0) if scaled else 0
    std = training.std(0) if scaled else 1

    def likeliest(logits, hard):
        return nn.functional.one_hot(logits.argmax(-1), logits.shape[-1]).float()

    was_training = module.training
    inputs = torch.tensor((history - mean) / std, dtype=torch.float32)
    with torch.no_grad(), patch.object(forecasters, "gumbel_softmax", likeliest):
        result = call(module.eval(), inputs) if call else module.eval()(inputs)
    module.train(was_training)
    forecast = result[0] if isinstance(result, tuple) else result
    return forecast.numpy() * std + mean


def assert_same_forecast(actual, expected):
    """Two float32 forecasts agree within the gate's tolerance."""
    std = table()[NAMES].to_numpy()[:TRAINING_ROWS].std(0)
    assert actual.shape == expected.shape
    assert (np.abs(actual - expected) <= 1e-4 * std + 2 * np.spacing(np.abs(actual))).all()


def state_of(module):
    """All that an export might change in a module, in its dispatcher and in the process."""
    return {
        "weights": {
            name: (value.dtype, value.tolist()) for name, value in module.state_dict().items()
        },
        "gradients": [parameter.requires_grad for parameter in module.parameters()],
        "modes": [layer.training for layer in module.modules()],
        "attributes": [
            {name: id(value) for name, value in vars(layer).items()} for layer in module.modules()
        ],
        "hooks": [len(layer._forward_hooks) for layer in module.modules()],
        "dispatcher": dict(vars(forecasters.SparseDispatcher)),
        "functions": (nn.functional.gumbel_softmax, torch.fft.rfft, torch.topk),
        "default type": torch.get_default_dtype(),
        "gradient mode": torch.is_grad_enabled(),
        "function modes": torch.overrides.has_torch_function((torch.zeros(1),)),
        "exporting": (torch.compiler.is_compiling(), torch.onnx.is_in_onnx_export()),
        "backends": (torch.backends.mkldnn.enabled, torch.backends.mha.get_fastpath_enabled()),
        "threads": torch.get_num_threads(),
        "generators": (
            torch.get_rng_state().tolist(),
            np.random.get_state()[1].tolist(),  # noqa: NPY002
            np.random.get_state()[2],  # noqa: NPY002
            random.getstate(),
        ),
        "logging": logging.root.manager.disable,
        "ignores every warning": ("ignore", None, Warning, None, 0) in warnings.filters,
    }


class Applying(nn.Module):
    """A linear forecast of some function of the history."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.linear = nn.Linear(LOOKBACK, HORIZON)

    def forward(self, history):
        return self.linear(self.function(history).transpose(1, 2)).transpose(1, 2)
