"""The model as users get it: an `nn.Module` from raw units to raw units, which can be traced."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from duet_core.data import arrays
from duet_core.data.bands import QuantileCalibration, calibration_matrix
from duet_core.data.schema import Scaler
from duet_core.errors import DataError
from duet_core.model.devices import full_precision, suited_threads
from duet_core.model.duet import NO_OVERRIDES, Duet, Output, Overrides
from duet_core.model.quantiles import consistent_totals


class DuetModule(nn.Module):
    """Takes `history` and any `known`, and gives the tensors of the model's ONNX file in order.

    One output is a bare tensor. In train mode the model is the paper's: its mask is sampled,
    nothing is calibrated or clipped, and the router's balance loss follows the outputs.
    """

    moments: Tensor  # [2, channels]: the means, and then the standard deviations
    known_moments: Tensor  # [2, features]
    calibration: Tensor  # [channels, rows, rows], if the model has quantiles
    clipped: Tensor  # [channels]
    source: Any  # the checkpoint that it came from, less its weights and its rows

    def __init__(
        self, model: Duet, scaler: Scaler, calibration: QuantileCalibration | None = None
    ) -> None:
        super().__init__()
        self.model, self.training = model, model.training
        for name, one in (("moments", scaler), ("known_moments", scaler.known or scaler)):
            self.register_buffer(name, torch.tensor(np.array([one.mean, one.std], np.float64)))
        self.clips = any(model.config.clipped)
        self.register_buffer("clipped", torch.tensor(model.config.clipped), persistent=False)
        if model.config.quantiles:
            matrix = calibration_matrix(model.config, calibration)
            self.register_buffer("calibration", torch.tensor(matrix))
        self.to(model.router.mix.device)

    def make_traceable(self) -> None:
        """Swap in the forms that depend on no data and need no complex numbers."""
        config = self.model.config
        if config.body:
            self.model.experts.large = False
        if config.has_mask:
            transform = torch.fft.rfft(torch.eye(config.lookback, dtype=torch.float64))
            self.model.mask.fourier = torch.cat([transform.real, transform.imag], 1)

    def forward(self, history: Tensor, known: Tensor | None = None) -> Tensor | tuple[Tensor, ...]:
        """Forecast `[batch, lookback, channels]`, with `[batch, lookback + horizon, features]`."""
        self._check_shapes(history, known)
        raw, output = self.run(history, known)
        results = [one.float() for one in raw.values()]
        if self.training and output.routing.balance_loss is not None:
            results.append(output.routing.balance_loss)
        return results[0] if len(results) == 1 else tuple(results)

    def _check_shapes(self, history: Tensor, known: Tensor | None) -> None:
        config, features = self.model.config, len(self.model.config.cardinalities)
        wanted = [[config.lookback, config.channels], [config.lookback + config.horizon, features]]
        wanted = wanted[: 1 + bool(features)]
        shapes = [list(one.shape[1:]) for one in (history, known) if one is not None]
        # TorchScript's tracer warns of any comparison.
        if not torch.jit.is_tracing() and shapes != wanted:  # type: ignore[attr-defined, no-untyped-call]
            raise DataError(f"after the batch axis, the inputs must be {wanted}; got {shapes}")

    def run(
        self, history: Tensor, known: Tensor | None = None, given: Overrides = NO_OVERRIDES
    ) -> tuple[dict[str, Tensor], Output]:
        """Return the raw float64 outputs by name, and the model's own output in scaled units."""
        # Float32 cannot rank channels that agree to five digits. Training does not need to, and
        # the reference model is the baseline for speed, so those stay in the weights' type.
        config, is_plain = self.model.config, self.training or self.model.reference
        dtype = self.model.router.mix.dtype if is_plain else torch.float64
        (mean, std), (known_mean, known_std) = self.moments.unbind(), self.known_moments.unbind()
        if known is not None:
            known = ((known - known_mean) / known_std).to(dtype)
        with nullcontext() if self.training else full_precision(mean):  # a host may mix it
            output: Output = self.model(((history - mean) / std).to(dtype), known, given=given)
        raw = {arrays.FORECAST: output.forecast * std + mean}
        if (scaled := output.quantiles) is not None:
            if not self.training:
                by_channel = scaled.double().permute(0, 3, 1, 2)
                scaled = (self.calibration @ by_channel).permute(0, 2, 3, 1)
            raw[arrays.QUANTILES], *means = (scaled * std + mean).split(len(config.quantiles), 1)
            for one in means:
                raw[arrays.SUM_QUANTILES] = one * torch.ones_like(one).cumsum(2)
        if self.clips and not self.training:
            # Not clamp, which some runtimes let turn a NaN into zero.
            for name, one in raw.items():
                raw[name] = torch.where(self.clipped, (one + one.abs()) / 2, one)
        if config.sums and config.consistent_sums and not self.training:
            kinds = raw[arrays.QUANTILES], raw[arrays.SUM_QUANTILES]
            raw[arrays.SUM_QUANTILES] = consistent_totals(*kinds, self.clipped, config.horizon)
        return raw, output

    def tensors(self, inputs: arrays.Tensors) -> tuple[Tensor, Tensor | None]:
        copy = partial(torch.tensor, device=self.moments.device)
        known = inputs.get(arrays.KNOWN)
        return copy(inputs[arrays.HISTORY]), None if known is None else copy(known)

    @torch.inference_mode()
    def outputs(self, inputs: arrays.Tensors) -> dict[str, arrays.Floats]:
        """Return the outputs for named arrays, in float64."""
        with suited_threads(self.model.config):
            raw, _ = self.run(*self.tensors(inputs))
        return {name: one.cpu().numpy() for name, one in raw.items()}

    def forecast(self, inputs: arrays.Tensors) -> arrays.Forecast:
        """Forecast named arrays, in float64."""
        return arrays.Forecast.from_tensors(self.outputs(inputs), self.model.config.quantiles)
