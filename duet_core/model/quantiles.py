"""The quantile head: positive increments around the point, so that quantiles never cross."""

import numpy as np
import torch
from torch import Tensor, nn

from duet_core.config import ModelConfig
from duet_core.data.bands import increment_matrix, normal_scores

_FIRST_SPREAD = 0.6  # of the untrained quantiles, in units of the window's own spread
_FIRST_MEDIAN_INCREMENT = 0.15


class QuantileHead(nn.Linear):
    """Maps a token to the logarithms of its increments. It starts as a normal distribution."""

    offsets: Tensor  # [kinds * quantiles, increments]

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config.width, config.increments * config.horizon)
        self.config = config
        offsets = torch.tensor(increment_matrix(config)).float()
        self.register_buffer("offsets", offsets, persistent=False)
        scores, median = normal_scores(config.quantiles), config.quantiles.index(0.5)
        increments = np.insert(_FIRST_SPREAD * np.diff(scores), median, _FIRST_MEDIAN_INCREMENT)
        increments = np.append(increments, _FIRST_MEDIAN_INCREMENT)[:, None]
        steps = np.arange(1, config.horizon + 1)
        kinds = [increments * np.ones(config.horizon), increments * steps**-0.25][: 1 + config.sums]
        nn.init.zeros_(self.weight)
        self.bias.data = torch.tensor(np.log(kinds).ravel()).float()

    def around(self, point: Tensor, tokens: Tensor, log_factors: Tensor | float) -> Tensor:
        """Return the quantiles of single steps, and then any of running means.

        `point` is `[batch, channels, horizon]`, and the result is
        `[batch, channels, kinds * quantiles, horizon]`.
        """
        shape = -1, self.config.channels, self.config.increments, self.config.horizon
        increments = (self(tokens).view(shape) + log_factors).exp()
        centres = [point.detach()]  # which its own loss trains
        if self.config.sums:
            centres.append(running_mean(centres[0], -1))
        centre = torch.stack(centres, 2).repeat_interleave(len(self.config.quantiles), 2)
        quantiles: Tensor = centre + self.offsets @ increments
        return quantiles


def running_mean(series: Tensor, axis: int) -> Tensor:
    """Return the mean of the first 1, 2, 3 and so on steps along an axis."""
    return series.cumsum(axis) / torch.ones_like(series).cumsum(axis)
