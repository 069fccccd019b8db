"""The losses that training, validation and pretraining share. Each has a value for every cell."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from duet_core.scoring.scorer import HUBER_DELTA

# It takes forecasts and outcomes, of one shape or broadcast to one.
CellLoss = Callable[[Tensor, Tensor], Tensor]

POINT_LOSSES: dict[str, CellLoss] = {
    "huber": partial(functional.huber_loss, delta=HUBER_DELTA, reduction="none"),
    "mae": partial(functional.l1_loss, reduction="none"),
    "mse": partial(functional.mse_loss, reduction="none"),
}

# The median's pinball loss is half its absolute error. Doubled, it weighs as much as a point's.
PINBALL_WEIGHT = 2


def pinball_loss(quantiles: Tensor, outcomes: Tensor, quantile_levels: Tensor) -> Tensor:
    """Return the loss whose mean is least where the quantiles are the outcomes' true ones."""
    error = outcomes - quantiles
    return error * torch.where(error < 0, quantile_levels - 1, quantile_levels)


def masked_losses(loss: CellLoss, forecast: Tensor, outcomes: Tensor) -> Tensor:
    """Return each cell's loss, and 0 where the outcome is NaN, whatever the forecast is there."""
    is_absent = outcomes.isnan()
    # Both are replaced before the loss, since a NaN inside it would reach the gradient.
    return loss(forecast.masked_fill(is_absent, 0), outcomes.masked_fill(is_absent, 0))


def masked_mean(loss: CellLoss, forecast: Tensor, outcomes: Tensor) -> Tensor:
    """Return the mean loss over the outcomes that are not NaN, or 0 if all are."""
    cells = masked_losses(loss, forecast, outcomes)
    present = (~outcomes.isnan()).expand_as(cells).sum()
    return cells.sum() / present.clamp(min=1)
