"""Linear experts over a trend and seasonal decomposition."""

import torch
from torch import Tensor, nn

from duet_core.config import ModelConfig
from duet_core.model.kernels import Linear


def moving_average(series: Tensor, window: int) -> Tensor:
    """Average `[rows, channels, time]` over an odd window, repeating the ends."""
    if series.is_cpu:
        padded = nn.functional.pad(series, (window // 2, window // 2), mode="replicate")
    else:  # that padding's gradient is not repeatable on CUDA
        first, last = (series.narrow(-1, at, 1).expand(-1, -1, window // 2) for at in (0, -1))
        padded = torch.cat([first, series, last], -1)
    return nn.functional.avg_pool1d(padded, window, stride=1)


class Expert(nn.Module):
    def __init__(self, config: ModelConfig, literal: bool) -> None:
        super().__init__()
        self.seasonal = Linear(config.lookback, config.width, literal)
        self.trend = Linear(config.lookback, config.width, literal)
        nn.init.constant_(self.seasonal.weight, 1 / config.lookback)
        nn.init.constant_(self.trend.weight, 1 / config.lookback)

    def forward(self, series: Tensor, trend: Tensor) -> Tensor:
        token: Tensor = self.seasonal(series - trend) + self.trend(trend)
        return token
