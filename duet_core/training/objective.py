"""What a training step minimises: the error from outcomes, or the distance from a teacher."""

from functools import partial

import torch
from torch import Tensor

from duet_core.config import ModelConfig, TrainConfig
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

# A raw window's unit is this many of its own spreads at most. Where bursts set the table's unit,
# the calm windows would otherwise count for nothing, and their bands would drift wide.
_MOST_WINDOW_SPREADS = 5

# Beyond this many units, a distance counts for less and less, so that an outlier does not outweigh
# all other errors. A sale on one day in a hundred is half as far out.
_MOST_UNITS_OFF = 100

# An outcome of zero is learned as lying this many units below zero, as it is in pretraining.
_BELOW_ZERO = 0.3
# An outcome within this share of a flat window's least spread counts as zero, despite rounding.
_ROUNDING_AT_ZERO = 0.1


def outcomes_to_count(output: Output, outcomes: Tensor) -> Tensor:
    """Return the outcomes, with NaN where the model gave no forecast."""
    return outcomes if output.is_void is None else outcomes.masked_fill(output.is_void, torch.nan)


def point_losses(loss: CellLoss, output: Output, outcomes: Tensor, unit: Tensor) -> Tensor:
    """Return each cell's loss in this unit, and 0 where the outcome is NaN.

    A wild outcome pulls on a raw head's forecast the less the further out it lies. The head cannot
    reach a burst, and under a steady pull towards one its state would grow until it overflowed.
    """
    # Mixed precision gives a forecast in bfloat16.
    errors = (output.forecast.float() - outcomes).masked_fill(outcomes.isnan(), 0) / unit
    if output.is_void is not None:
        errors = _pulled_in(errors) * (2 - 1 / _times_too_far(errors))  # It nears twice the limit.
    return loss(errors, torch.zeros_like(errors))


def on_pinball_scale(values: Tensor, output: Output, unit: Tensor) -> Tensor:
    """Return quantiles or outcomes, `[batch, any, horizon, channels]`, as their loss counts them.

    After a burst a raw head's far quantiles rightly reach its size, and their errors would drown
    all others. So its scale is compressed, which leaves the loss least at the true quantiles.
    """
    if output.is_void is None:
        return values.float() / unit[:, None]
    distance = (values - output.forecast.detach()[:, None]) / unit[:, None]
    # This has no ceiling, beyond which nothing would pull a quantile back.
    return _pulled_in(distance) * (1 + _times_too_far(distance).log())


def _pulled_in(distance: Tensor) -> Tensor:
    return distance.clamp(-_MOST_UNITS_OFF, _MOST_UNITS_OFF)


def _times_too_far(distance: Tensor) -> Tensor:
    """Return a distance over its limit, or 1 if it lies within that."""
    return (distance.abs() / _MOST_UNITS_OFF).clamp(min=1)


def where_clipped(config: ModelConfig, output: Output, always_clipped: Tensor) -> Tensor:
    """Mark the series whose forecasts will be clipped at zero, `[batch or 1, 1, channels]`."""
    if config.window_decides_floor and output.rests_on_zero is not None:
        return always_clipped | output.rests_on_zero
    return always_clipped[None, None]


class Objective:
    """The losses of one model. Nothing here reads a value back from the device."""

    def __init__(
        self, model: Duet, training: TrainConfig, device: torch.device, has_filled_cells: bool
    ) -> None:
        config = model.config
        self._model = model
        self._training = training
        # Where no outcome can be NaN, the losses skip their masks.
        self._has_gaps = has_filled_cells or config.reads_raw_windows
        self._always_clipped = torch.tensor(config.clipped, device=device)
        # It is `[quantiles, 1, 1]`, to broadcast over the steps and the channels.
        quantile_levels = torch.tensor(config.quantiles, device=device).view(-1, 1, 1)
        self._pinball = partial(pinball_loss, quantile_levels=quantile_levels)

    def error(self, output: Output, batch: Batch) -> Tensor:
        """Return the point forecast's loss, plus the pinball loss of each kind of quantile."""
        config = self._model.config
        uncapped_unit = self._unit(output, batch)
        unit = _capped(uncapped_unit, output)
        # A square's pull grows as its unit shrinks, so a shower after a drizzle would set the step.
        point_unit = uncapped_unit if self._training.loss == "mse" else unit
        outcomes = outcomes_to_count(output, batch.outcomes)
        cells = point_losses(POINT_LOSSES[self._training.loss], output, outcomes, point_unit)
        loss = cells.sum() / (~outcomes.isnan()).sum().clamp(min=1)
        if output.quantiles is None:
            return loss

        # An absent outcome leaves every later total unknown, so those are NaN too.
        kinds = [outcomes, running_mean(outcomes, 1)] if config.sums else [outcomes]
        lowered = [self._with_zeros_lowered(kind, output, unit) for kind in kinds]
        # These are `[batch, kinds, quantiles, horizon, channels]`, or broadcast to that.
        targets = on_pinball_scale(torch.stack(lowered, 1), output, unit)[:, :, None]
        quantiles = on_pinball_scale(output.quantiles, output, unit).unflatten(1, (len(kinds), -1))
        pinball = self._mean(self._pinball, quantiles, targets)
        return loss + PINBALL_WEIGHT * len(kinds) * pinball

    def distance(self, output: Output, batch: Batch) -> Tensor:
        """Return how far the model is from a teacher's point, and from any quantiles it gives."""
        horizon = self._model.config.horizon
        unit = self._unit(output, batch)
        taught = outcomes_to_count(output, batch.outcomes) / unit
        taught_point = taught[:, :horizon]
        taught_quantiles = taught[:, horizon:]
        # In a window's unit a few errors are huge, and their squares would drown the rest.
        metric = POINT_LOSSES["mae" if self._training.window_loss else "mse"]
        loss = self._mean(metric, output.forecast.float() / unit, taught_point)
        if output.quantiles is None or not taught_quantiles.numel():
            return loss
        # The totals' quantiles come last, and a teacher may give none of those.
        quantiles = output.quantiles.flatten(1, 2)[:, : taught_quantiles.shape[1]]
        of_quantiles = self._mean(metric, quantiles.float() / unit, taught_quantiles)
        return loss + PINBALL_WEIGHT * of_quantiles

    def _unit(self, output: Output, batch: Batch) -> Tensor:
        """Return the unit in which each window's errors count, `[batch, 1, channels]`."""
        if self._training.window_loss:
            window_spread = output.spread
            if window_spread is None:
                window_spread = batch.inputs[HISTORY].std(1, correction=0, keepdim=True)
            return window_spread.detach() + _OF_ENTITY_SPREAD * batch.entity_spreads
        if self._model.config.reads_raw_windows:
            return batch.entity_spreads  # These are the table's standard deviations.
        return torch.ones_like(batch.entity_spreads)

    def _with_zeros_lowered(self, targets: Tensor, output: Output, unit: Tensor) -> Tensor:
        """Move the zeros of clipped series below zero, in `[batch, horizon, channels]`.

        A quantile that is truly zero would hover around it, and be above it half the time. Learned
        as lying below, it is clipped to exactly zero, and no other quantile moves.
        """
        config = self._model.config
        units = self._model.units
        if output.spread is not None:
            is_zero = targets == 0
            depth = _BELOW_ZERO * output.spread.detach()
        elif units is not None and any(config.clipped):
            is_zero = targets <= (units.zero + _ROUNDING_AT_ZERO * units.least).mT
            depth = _BELOW_ZERO * unit
        else:
            return targets
        is_floor = is_zero & where_clipped(config, output, self._always_clipped)
        return torch.where(is_floor, targets - depth, targets)

    def _mean(self, loss: CellLoss, forecast: Tensor, outcomes: Tensor) -> Tensor:
        if self._has_gaps:
            return masked_mean(loss, forecast, outcomes)
        return loss(forecast, outcomes).mean()


def _capped(unit: Tensor, output: Output) -> Tensor:
    """Keep the unit of a raw window near its own spread. In a table of zeros it has none."""
    if output.spread is None:
        return unit
    most = _MOST_WINDOW_SPREADS * output.spread.detach()
    return torch.where(most > 0, unit.minimum(most), unit)
