"""The eager model as a function of raw, named arrays."""

import numpy as np
import torch

from duet_core.data.arrays import Floats
from duet_core.data.forecast import Forecast
from duet_core.data.scaler import Scaler
from duet_core.data.tensors import Tensors
from duet_core.model.duet import Duet


def scaled_inputs(model: Duet, scaler: Scaler, inputs: Tensors) -> dict[str, torch.Tensor]:
    """The model's keyword arguments, on its device."""
    scaled = scaler.scale_inputs(inputs)
    # Float32 cannot rank channels that agree to five digits. The literal model is the baseline
    # for speed, and stays in its own type.
    weight = model.head.weight
    dtype = weight.dtype if model.literal else torch.float64
    return {name: torch.from_numpy(one).to(weight.device, dtype) for name, one in scaled.items()}


@torch.inference_mode()
def forecast(model: Duet, scaler: Scaler, inputs: Tensors) -> Forecast:
    """The raw `[batch, horizon, channels]` forecast, in float64."""
    with torch.autocast(model.head.weight.device.type, enabled=False):  # the host's, if any
        scaled = model(**scaled_inputs(model, scaler, inputs)).forecast
    return Forecast(to_raw(model, scaler, scaled))


def to_raw(model: Duet, scaler: Scaler, scaled: torch.Tensor) -> Floats:
    raw = scaler.unscale(scaled.cpu().numpy())
    return np.maximum(raw, 0) if model.config.non_negative else raw
