"""The eager model between raw units: the scaler, then DUET, then the scaler undone."""

import numpy as np
import torch
from torch import Tensor, nn

from duet_core.data.forecast import Forecast
from duet_core.data.scaler import Scaler
from duet_core.data.tensors import FORECAST, Tensors
from duet_core.model.duet import NO_OVERRIDES, Duet, Output, Overrides


class RawDuet(nn.Module):
    """Takes and gives raw units. On a GPU it never waits for the host, so it can be captured."""

    moments: Tensor  # [2, channels]: the means, and then the standard deviations
    known_moments: Tensor  # [2, features]

    def __init__(self, model: Duet, scaler: Scaler) -> None:
        super().__init__()
        self.model = model
        for name, one in (("moments", scaler), ("known_moments", scaler.known or scaler)):
            self.register_buffer(name, torch.tensor(np.array([one.mean, one.std], np.float64)))
        self.to(model.head.weight.device)

    def run(
        self, history: Tensor, known: Tensor | None = None, given: Overrides = NO_OVERRIDES
    ) -> Output:
        """Return the model's output, with its forecast in raw float64."""
        # Float32 cannot rank channels that agree to five digits. The literal model is the baseline
        # for speed, and stays in its own type.
        dtype = self.model.head.weight.dtype if self.model.literal else torch.float64
        (mean, std), (known_mean, known_std) = self.moments, self.known_moments
        if known is not None:
            known = ((known - known_mean) / known_std).to(dtype)
        with torch.autocast(mean.device.type, enabled=False):  # the host's, if any
            output: Output = self.model(((history - mean) / std).to(dtype), known, given=given)
        raw = output.forecast * std + mean
        return output._replace(forecast=raw.clamp(min=0) if self.model.config.non_negative else raw)

    def forward(self, history: Tensor, known: Tensor | None = None) -> dict[str, Tensor]:
        """Return the output tensors under the names that they have in a file."""
        return {FORECAST: self.run(history, known).forecast}

    def tensors(self, inputs: Tensors) -> dict[str, Tensor]:
        """Copy named arrays to the model's device."""
        return {name: torch.tensor(one, device=self.moments.device) for name, one in inputs.items()}

    @torch.inference_mode()
    def forecast(self, inputs: Tensors) -> Forecast:
        """Forecast named arrays, in float64."""
        return Forecast(self(**self.tensors(inputs))[FORECAST].cpu().numpy())
