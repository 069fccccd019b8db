"""The model as users get it: an `nn.Module` from raw units to raw units, which can be traced."""

from contextlib import nullcontext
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
from duet_core.model.quantiles import consistent_totals, steps_so_far


class DuetModule(nn.Module):
    """Takes `history` and any `known`, and gives the tensors of the model's ONNX file in order.

    One output is a bare tensor. In train mode the model is the paper's: its mask is sampled,
    nothing is calibrated or clipped, and the router's balance loss follows the outputs.
    """

    moments: Tensor  # [2, channels]: the means and standard deviations that scale a history
    known_moments: Tensor  # [2, features]
    calibration: Tensor  # [channels, quantiles, quantiles], if the model has quantiles
    clipped: Tensor  # [channels]: whether each is always clipped at zero
    source: Any  # The checkpoint that it came from, less its weights and its rows.

    def __init__(
        self, model: Duet, scaler: Scaler, calibration: QuantileCalibration | None = None
    ) -> None:
        super().__init__()
        config = model.config
        self.model = model
        self.training = model.training
        # A model that reads raw windows finds its own units, so its history is not scaled.
        of_history = Scaler.identity(config.channels) if config.reads_raw_windows else scaler
        self.register_buffer("moments", _moments_of(of_history))
        # Without known values this buffer is never read, and the channels' moments fill it.
        self.register_buffer("known_moments", _moments_of(scaler.known or scaler))
        self.may_clip = any(config.clipped) or config.window_decides_floor
        self.register_buffer("clipped", torch.tensor(config.clipped), persistent=False)
        if config.quantiles:
            matrix = calibration_matrix(config, calibration)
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
        results = [tensor.float() for tensor in raw.values()]
        if self.training and output.routing.balance_loss is not None:
            results.append(output.routing.balance_loss)
        return results[0] if len(results) == 1 else tuple(results)

    def _check_shapes(self, history: Tensor, known: Tensor | None) -> None:
        # TorchScript's tracer warns of any comparison of shapes.
        if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            return
        config = self.model.config
        wanted = [[config.lookback, config.channels]]
        if config.cardinalities:
            wanted.append([config.lookback + config.horizon, len(config.cardinalities)])
        shapes = [list(tensor.shape[1:]) for tensor in (history, known) if tensor is not None]
        if shapes != wanted:
            raise DataError(f"after the batch axis, the inputs must be {wanted}; got {shapes}")

    def run(
        self, history: Tensor, known: Tensor | None = None, given: Overrides = NO_OVERRIDES
    ) -> tuple[dict[str, Tensor], Output]:
        """Return the raw float64 outputs by name, and the output of the model within."""
        # Float32 cannot rank channels that agree to five digits. Training does not need to, and
        # the reference model is the baseline for speed, so those stay in the weights' type.
        is_plain = self.training or self.model.reference
        dtype = self.model.router.mix.dtype if is_plain else torch.float64
        history = _scaled(history, self.moments).to(dtype)
        if known is not None:
            known = _scaled(known, self.known_moments).to(dtype)
        # A host program may have turned mixed precision on around this call.
        with nullcontext() if self.training else full_precision(history):
            output: Output = self.model(history, known, given=given)

        raw = self._in_raw_units(output)
        if not self.training:
            raw = self._bounded(raw, output)
        if output.is_void is not None:
            raw = {name: _voided(tensor, output.is_void) for name, tensor in raw.items()}
        return raw, output

    def _in_raw_units(self, output: Output) -> dict[str, Tensor]:
        config = self.model.config
        mean, std = self.moments.unbind()
        raw = {arrays.FORECAST: output.forecast * std + mean}
        if output.quantiles is None:
            return raw
        quantiles = output.quantiles if self.training else self._calibrated(output.quantiles)
        of_steps, *of_running_means = (quantiles * std + mean).split(len(config.quantiles), 1)
        raw[arrays.QUANTILES] = of_steps
        if config.sums:
            (means,) = of_running_means
            raw[arrays.SUM_QUANTILES] = means * steps_so_far(means, 2)
        return raw

    def _calibrated(self, quantiles: Tensor) -> Tensor:
        by_channel = quantiles.movedim(3, 1)  # [batch, channels, kinds * quantiles, horizon]
        # The buffer is cast here, since `Module.float` would have made it float32.
        calibrated = self.calibration.double() @ by_channel.double()
        return calibrated.movedim(1, 3)

    def _bounded(self, raw: dict[str, Tensor], output: Output) -> dict[str, Tensor]:
        """Clip at zero where that is a floor, and keep the totals consistent with their steps."""
        config = self.model.config
        is_clipped = None
        if self.may_clip:
            is_clipped = self.clipped[None, None]  # [batch, 1, channels]
            if config.window_decides_floor and output.rests_on_zero is not None:
                is_clipped = is_clipped | output.rests_on_zero
            raw = {name: _clipped(tensor, is_clipped) for name, tensor in raw.items()}
        if config.sums and config.consistent_sums:
            raw[arrays.SUM_QUANTILES] = consistent_totals(
                raw[arrays.QUANTILES], raw[arrays.SUM_QUANTILES], is_clipped, config.horizon
            )
        return raw

    def tensors(self, inputs: arrays.Tensors) -> tuple[Tensor, Tensor | None]:
        """Copy a history and any known values to the model's device."""
        device = self.moments.device
        history = torch.tensor(inputs[arrays.HISTORY], device=device)
        known = inputs.get(arrays.KNOWN)
        return history, None if known is None else torch.tensor(known, device=device)

    def outputs(self, inputs: arrays.Tensors) -> dict[str, arrays.Floats]:
        """Return the outputs for named arrays, in float64."""
        with torch.inference_mode(), suited_threads(self.model.config):
            raw, _ = self.run(*self.tensors(inputs))
            return {name: tensor.cpu().numpy() for name, tensor in raw.items()}

    def forecast(self, inputs: arrays.Tensors) -> arrays.Forecast:
        """Forecast named arrays, in float64."""
        return arrays.Forecast.from_tensors(self.outputs(inputs), self.model.config.quantiles)


def _moments_of(scaler: Scaler) -> Tensor:
    return torch.tensor(np.array([scaler.mean, scaler.std], np.float64))


def _scaled(raw: Tensor, moments: Tensor) -> Tensor:
    mean, std = moments.unbind()
    return (raw - mean) / std


def _like(flags: Tensor, tensor: Tensor) -> Tensor:
    """Give `[batch, 1, channels]` the axis of quantiles, if the tensor has one."""
    return flags if tensor.dim() == flags.dim() else flags[:, None]


def _clipped(tensor: Tensor, is_clipped: Tensor) -> Tensor:
    # This is not `clamp`, which some runtimes let turn a NaN into zero.
    return torch.where(_like(is_clipped, tensor), (tensor + tensor.abs()) / 2, tensor)


def _voided(tensor: Tensor, is_void: Tensor) -> Tensor:
    return torch.where(_like(is_void, tensor), torch.nan, tensor)
