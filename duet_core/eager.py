"""The eager model as a function of raw arrays."""

import torch

from duet_core.data.arrays import Float32, Floats
from duet_core.data.scaler import Scaler
from duet_core.model.duet import Duet


def scaled_input(model: Duet, scaler: Scaler, history: Floats) -> torch.Tensor:
    return torch.from_numpy(scaler.scale(history)).to(model.head.weight)


@torch.inference_mode()
def forecast(model: Duet, scaler: Scaler, history: Float32) -> Floats:
    """Raw `[batch, lookback, channels]` to raw `[batch, horizon, channels]`, in float64."""
    with torch.autocast(model.head.weight.device.type, enabled=False):  # the host's, if any
        scaled = model(scaled_input(model, scaler, history)).forecast
    return scaler.unscale(scaled.cpu().numpy())
