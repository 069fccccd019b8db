"""Quantiles as positive increments around the point forecast, so that they never cross."""

import numpy as np
import torch
from torch import Tensor, nn

from duet_core.config import ModelConfig
from duet_core.data.bands import normal_scores

# An untrained band is that of a normal distribution with this share of the window's spread.
_FIRST_SPREAD = 0.6
# The median lies one increment above the point and another below it. Both start at this size.
_FIRST_MEDIAN_INCREMENT = 0.15
# A running mean's band starts narrower by this power of its steps. That is half-way between
# errors that cancel, whose power is 0.5, and errors that last, whose power is 0.
_FIRST_NARROWING = 0.25


class QuantileHead(nn.Linear):
    """The linear head's map from a token to its log increments."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config.width, config.increments * config.horizon)
        between_quantiles = _FIRST_SPREAD * np.diff(normal_scores(config.quantiles))
        median = config.quantiles.index(0.5)
        increments = np.insert(between_quantiles, median, _FIRST_MEDIAN_INCREMENT)
        increments = np.append(increments, _FIRST_MEDIAN_INCREMENT)[:, None]

        steps = np.arange(1, config.horizon + 1)
        kinds = [increments * np.ones(config.horizon)]
        if config.sums:
            kinds.append(increments * steps**-_FIRST_NARROWING)
        nn.init.zeros_(self.weight)
        self.bias.data = torch.tensor(np.log(kinds).ravel()).float()


def around(point: Tensor, offsets: Tensor, config: ModelConfig) -> Tensor:
    """Return the quantiles of single steps, and then any of running means.

    `point` is `[batch, channels, horizon]`. `offsets` and the result are
    `[batch, channels, kinds * quantiles, horizon]`.
    """
    # The point is trained by its own loss alone.
    point = point.detach()
    centres = [point]
    if config.sums:
        # A running sum loses digits at a high level, so it is counted from the first step.
        first = point[..., :1]
        centres.append(first + running_mean(point - first, -1))
    by_kind = torch.stack(centres, 2)  # [batch, channels, kinds, horizon]
    return by_kind.repeat_interleave(len(config.quantiles), 2) + offsets


def running_mean(series: Tensor, axis: int) -> Tensor:
    """Return the mean of the first 1, 2, 3 and so on steps along an axis."""
    return series.cumsum(axis) / steps_so_far(series, axis)


def steps_so_far(series: Tensor, axis: int) -> Tensor:
    """Return 1, 2, 3 and so on along an axis, in a shape that broadcasts against the series."""
    shape = [1] * series.dim()
    shape[axis] = -1
    steps = torch.arange(1, series.shape[axis] + 1, dtype=series.dtype, device=series.device)
    return steps.view(shape)


def consistent_totals(
    steps: Tensor, totals: Tensor, is_clipped: Tensor | None, horizon: int
) -> Tensor:
    """Mend the quantiles of totals. Both kinds are `[batch, quantiles, horizon, channels]`.

    A total of one step is that step. Where values are never negative, a total is at least its
    last step, and at least every earlier total. `is_clipped` marks those, and is None if none is.
    """
    totals = torch.cat([steps[:, :, :1], totals[:, :, 1:]], 2)
    if is_clipped is None:
        return totals
    # Not every tracer has a running maximum. Here each pass doubles the steps that it has covered.
    rising = totals.maximum(steps)
    for doubling in range((horizon - 1).bit_length()):
        covered = 2**doubling
        earlier = torch.cat([rising[:, :, :covered], rising[:, :, :-covered]], 2)
        rising = rising.maximum(earlier)
    # Some runtimes' maximum drops a NaN, and the product with zero brings it back.
    return torch.where(is_clipped[:, None], rising + 0 * totals, totals)
