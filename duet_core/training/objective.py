"""What a training step minimises: the error from outcomes, or the distance from a teacher."""

from functools import partial

import torch
from torch import Tensor

from duet_core.config import TrainConfig
from duet_core.data.arrays import HISTORY
from duet_core.model.duet import Duet, Output
from duet_core.model.quantiles import running_mean
from duet_core.training.batches import Batch
from duet_core.training.losses import (
    PINBALL_WEIGHT,
    POINT_LOSSES,
    CellLoss,
    masked_mean,
    pinball_loss,
)

# This share of its entity's spread is added to a window's unit. In its own unit alone, a nearly
# flat window would have huge errors.
_OF_ENTITY_SPREAD = 0.2

# An outcome of zero is learned as lying this far below zero, in the units of the loss.
_BELOW_ZERO = 0.3
# An outcome within this share of a flat window's least spread counts as zero, despite rounding.
_ROUNDING_AT_ZERO = 0.1


class Objective:
    """The losses of one model. Nothing here reads a value back from the device."""

    def __init__(self, model: Duet, training: TrainConfig, device: torch.device, has_gaps: bool):
        """Without `has_gaps` no outcome is NaN, and the losses skip their masks."""
        config = model.config
        self._model = model
        self._training = training
        self._has_gaps = has_gaps
        self._is_clipped = torch.tensor(config.clipped, device=device)
        # It is `[quantiles, 1, 1]`, to broadcast over the steps and the channels.
        quantile_levels = torch.tensor(config.quantiles, device=device).view(-1, 1, 1)
        self._pinball = partial(pinball_loss, quantile_levels=quantile_levels)

    def error(self, output: Output, batch: Batch) -> Tensor:
        """Return the point forecast's loss, plus the pinball loss of each kind of quantile."""
        config = self._model.config
        unit = self._unit(output, batch)
        point_loss = POINT_LOSSES[self._training.loss]
        loss = self._mean(point_loss, output.forecast, batch.outcomes, unit)
        if output.quantiles is None:
            return loss

        # These are `[batch, kinds, 1, horizon, channels]`, to broadcast over the quantiles.
        kinds = [batch.outcomes]
        if config.sums:
            kinds.append(running_mean(batch.outcomes, 1))
        targets = torch.stack(kinds, 1)[:, :, None]
        unit = None if unit is None else unit[:, None, None]
        targets = self._with_zeros_lowered(targets, unit)
        quantiles = output.quantiles.unflatten(1, (len(kinds), -1))
        pinball = self._mean(self._pinball, quantiles, targets, unit)
        return loss + PINBALL_WEIGHT * len(kinds) * pinball

    def distance(self, output: Output, batch: Batch) -> Tensor:
        """Return how far the model is from a teacher's point, and from any quantiles it gives."""
        horizon = self._model.config.horizon
        unit = self._unit(output, batch)
        taught_point = batch.outcomes[:, :horizon]
        taught_quantiles = batch.outcomes[:, horizon:]
        # In a window's unit a few errors are huge, and their squares would drown the rest.
        metric = POINT_LOSSES["mse" if unit is None else "mae"]
        loss = self._mean(metric, output.forecast, taught_point, unit)
        if output.quantiles is None or not taught_quantiles.numel():
            return loss
        # The totals' quantiles come last, and a teacher may give none of those.
        quantiles = output.quantiles.flatten(1, 2)[:, : taught_quantiles.shape[1]]
        return loss + PINBALL_WEIGHT * self._mean(metric, quantiles, taught_quantiles, unit)

    def _unit(self, output: Output, batch: Batch) -> Tensor | None:
        """Return any unit in which each window's errors count, `[batch, 1, channels]`."""
        if not self._training.window_loss:
            return None
        window_spread = batch.inputs[HISTORY].std(1, correction=0, keepdim=True)
        return window_spread + _OF_ENTITY_SPREAD * batch.entity_spreads

    def _with_zeros_lowered(self, targets: Tensor, unit: Tensor | None) -> Tensor:
        """Move the zeros of clipped channels below zero.

        A quantile that is truly zero would hover around it, and be above it half the time. Learned
        as lying below, it is clipped to exactly zero, and no other quantile moves.
        """
        units = self._model.units
        if units is None or not any(self._model.config.clipped):
            return targets
        highest_zero = (units.zero + _ROUNDING_AT_ZERO * units.least).mT
        is_zero = (targets <= highest_zero) & self._is_clipped
        depth = _BELOW_ZERO if unit is None else _BELOW_ZERO * unit
        return torch.where(is_zero, targets - depth, targets)

    def _mean(
        self, loss: CellLoss, forecast: Tensor, outcomes: Tensor, unit: Tensor | None
    ) -> Tensor:
        forecast = forecast.float()  # Mixed precision gives bfloat16.
        if unit is not None:
            forecast = forecast / unit
            outcomes = outcomes / unit
        if self._has_gaps:
            return masked_mean(loss, forecast, outcomes)
        return loss(forecast, outcomes).mean()
