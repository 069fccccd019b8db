"""The quantile head: positive increments around the point, so that quantiles never cross."""

import numpy as np
import torch
from torch import Tensor, nn

from duet_core.config import ModelConfig
from duet_core.data.bands import normal_scores

_FIRST_SPREAD = 0.6  # of the untrained quantiles, in units of the window's own spread
_FIRST_MEDIAN_INCREMENT = 0.15


class QuantileHead(nn.Linear):
    """Maps a token to the logarithms of its increments. It starts as a normal distribution."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config.width, config.increments * config.horizon)
        scores, median = normal_scores(config.quantiles), config.quantiles.index(0.5)
        increments = np.insert(_FIRST_SPREAD * np.diff(scores), median, _FIRST_MEDIAN_INCREMENT)
        increments = np.append(increments, _FIRST_MEDIAN_INCREMENT)[:, None]
        steps = np.arange(1, config.horizon + 1)
        kinds = [increments * np.ones(config.horizon), increments * steps**-0.25][: 1 + config.sums]
        nn.init.zeros_(self.weight)
        self.bias.data = torch.tensor(np.log(kinds).ravel()).float()


def around(point: Tensor, offsets: Tensor, config: ModelConfig) -> Tensor:
    """Return the quantiles of single steps, and then any of running means.

    `point` is `[batch, channels, horizon]`. `offsets` and the result are
    `[batch, channels, kinds * quantiles, horizon]`.
    """
    # The point is trained by its own loss alone.
    centres = [point.detach()]
    if config.sums:
        # A running sum loses digits at a high level, so it is counted from the first step.
        first = centres[0][..., :1]
        centres.append(first + running_mean(centres[0] - first, -1))
    return torch.stack(centres, 2).repeat_interleave(len(config.quantiles), 2) + offsets


def running_mean(series: Tensor, axis: int) -> Tensor:
    """Return the mean of the first 1, 2, 3 and so on steps along an axis."""
    return series.cumsum(axis) / steps_so_far(series, axis)


def steps_so_far(series: Tensor, axis: int) -> Tensor:
    """Return 1, 2, 3 and so on along an axis, in a shape that broadcasts against the series."""
    shape = [1] * series.dim()
    shape[axis] = -1
    steps = torch.arange(1, series.shape[axis] + 1, dtype=series.dtype, device=series.device)
    return steps.view(shape)


def consistent_totals(steps: Tensor, totals: Tensor, clipped: Tensor, horizon: int) -> Tensor:
    """Mend the quantiles of totals. Both kinds are `[batch, quantiles, horizon, channels]`.

    A total of one step is that step. A total of values that are never negative is at least its
    last step, and at least every earlier total.
    """
    totals = torch.cat([steps[:, :, :1], totals[:, :, 1:]], 2)
    padded = nn.functional.pad(totals.maximum(steps).float(), (0, 0, horizon - 1, 0))
    rising = nn.functional.max_pool2d(padded, (horizon, 1), 1)  # not every tracer has cummax
    return torch.where(clipped, rising + 0 * totals, totals)  # pooling may drop a NaN
