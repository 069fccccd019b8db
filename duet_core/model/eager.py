"""The eager model between raw units: the scaler, then DUET, then the scaler undone."""

import numpy as np
import torch
from torch import Tensor, nn

from duet_core.data.arrays import Floats
from duet_core.data.forecast import Forecast
from duet_core.data.quantiles import QuantileCalibration, calibration_matrix
from duet_core.data.scaler import Scaler
from duet_core.data.tensors import FORECAST, QUANTILES, SUM_QUANTILES, Tensors
from duet_core.model.duet import NO_OVERRIDES, Duet, Output, Overrides


class RawDuet(nn.Module):
    """Takes and gives raw units. On a GPU it never waits for the host, so it can be captured."""

    moments: Tensor  # [2, channels]: the means, and then the standard deviations
    known_moments: Tensor  # [2, features]
    calibration: Tensor  # [channels, rows, rows], if the model has quantiles

    def __init__(
        self, model: Duet, scaler: Scaler, calibration: QuantileCalibration | None = None
    ) -> None:
        super().__init__()
        self.model = model
        for name, one in (("moments", scaler), ("known_moments", scaler.known or scaler)):
            self.register_buffer(name, torch.tensor(np.array([one.mean, one.std], np.float64)))
        if model.config.quantiles:
            matrix = calibration_matrix(model.config, calibration)
            self.register_buffer("calibration", torch.tensor(matrix))
        self.to(model.head.weight.device)

    def run(
        self, history: Tensor, known: Tensor | None = None, given: Overrides = NO_OVERRIDES
    ) -> tuple[dict[str, Tensor], Output]:
        """Return the raw float64 outputs by name, and the model's own output in scaled units."""
        # Float32 cannot rank channels that agree to five digits. The literal model is the baseline
        # for speed, and stays in its own type.
        dtype = self.model.head.weight.dtype if self.model.literal else torch.float64
        (mean, std), (known_mean, known_std) = self.moments, self.known_moments
        if known is not None:
            known = ((known - known_mean) / known_std).to(dtype)
        with torch.autocast(mean.device.type, enabled=False):  # the host's, if any
            output: Output = self.model(((history - mean) / std).to(dtype), known, given=given)
        config, raw = self.model.config, {FORECAST: output.forecast * std + mean}
        if output.quantiles is not None:
            scaled = torch.einsum("ckq,bqhc->bkhc", self.calibration, output.quantiles.double())
            raw[QUANTILES], *means = (scaled * std + mean).split(len(config.quantiles), 1)
            for one in means:
                raw[SUM_QUANTILES] = one * torch.ones_like(one).cumsum(2)
        if config.non_negative:
            raw = {name: one.clamp(min=0) for name, one in raw.items()}
        return raw, output

    def forward(self, history: Tensor, known: Tensor | None = None) -> dict[str, Tensor]:
        """Return the output tensors under the names that they have in a file."""
        return self.run(history, known)[0]

    def tensors(self, inputs: Tensors) -> dict[str, Tensor]:
        """Copy named arrays to the model's device."""
        return {name: torch.tensor(one, device=self.moments.device) for name, one in inputs.items()}

    @torch.inference_mode()
    def arrays(self, inputs: Tensors) -> dict[str, Floats]:
        """Return the outputs for named arrays, in float64."""
        return {name: one.cpu().numpy() for name, one in self(**self.tensors(inputs)).items()}

    def forecast(self, inputs: Tensors) -> Forecast:
        """Forecast named arrays, in float64."""
        return Forecast.from_tensors(self.arrays(inputs), self.model.config.quantiles)
