"""The eager model as a function of raw, named arrays."""

import torch

from duet_core.data.arrays import Floats
from duet_core.data.scaler import Scaler
from duet_core.data.tensors import HISTORY, Tensors
from duet_core.model.duet import Duet


def scaled_inputs(model: Duet, scaler: Scaler, inputs: Tensors) -> dict[str, torch.Tensor]:
    """The model's keyword arguments, in its own type and on its device."""
    scaled = {HISTORY: scaler.scale(inputs[HISTORY])}
    return {name: torch.from_numpy(array).to(model.head.weight) for name, array in scaled.items()}


@torch.inference_mode()
def forecast(model: Duet, scaler: Scaler, inputs: Tensors) -> Floats:
    """The raw `[batch, horizon, channels]` forecast, in float64."""
    with torch.autocast(model.head.weight.device.type, enabled=False):  # the host's, if any
        scaled = model(**scaled_inputs(model, scaler, inputs)).forecast
    return scaler.unscale(scaled.cpu().numpy())
