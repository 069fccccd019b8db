"""Linear experts over a trend and seasonal decomposition."""

import torch
from torch import Tensor, nn

from duet_core.config import ModelConfig

_SMALL = 2**17  # weights of all experts together, below which dispatch costs more than it saves


def moving_average(series: Tensor, window: int) -> Tensor:
    """Average `[rows, channels, time]` over an odd window, repeating the ends."""
    if series.is_cpu:
        padded = nn.functional.pad(series, (window // 2, window // 2), mode="replicate")
    else:  # that padding's gradient is not repeatable on CUDA
        first, last = (series.narrow(-1, at, 1).expand(-1, -1, window // 2) for at in (0, -1))
        padded = torch.cat([first, series, last], -1)
    return nn.functional.avg_pool1d(padded, window, stride=1)


class Expert(nn.Module):
    """One linear map of the trend and one of the rest, which add up to a token."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.seasonal = nn.Linear(config.lookback, config.width)
        self.trend = nn.Linear(config.lookback, config.width)
        if not config.window_units:  # the authors' start, from which all units learn alike at first
            nn.init.constant_(self.seasonal.weight, 1 / config.lookback)
            nn.init.constant_(self.trend.weight, 1 / config.lookback)

    def forward(self, series: Tensor, trend: Tensor) -> Tensor:
        """Return the token of a series whose moving average is `trend`."""
        token: Tensor = self.seasonal(series - trend) + self.trend(trend)
        return token


class Experts(nn.ModuleList):
    """From `[rows, channels, time]` and gates `[rows, experts]` to `[rows, channels, width]`."""

    def __init__(self, config: ModelConfig, reference: bool) -> None:
        super().__init__(Expert(config) for _ in range(config.experts))
        self.window, self.width = config.moving_average, config.width
        self.reference = reference
        self.large = config.lookback * config.experts * config.width > _SMALL

    def forward(self, series: Tensor, gates: Tensor) -> Tensor:
        trend = moving_average(series, self.window)
        # On a GPU, finding each expert's rows would wait for the device.
        is_sparse = self.reference or (self.large and series.is_cpu)
        return (self._sparse if is_sparse else self._dense)(series, trend, gates)

    def _sparse(self, series: Tensor, trend: Tensor, gates: Tensor) -> Tensor:
        """Each expert on the rows routed to it. An idle one gets no gradient, so Adam skips it."""
        tokens = gates.new_zeros(*series.shape[:2], self.width)
        for expert, gate in zip(self, gates.T, strict=True):
            if len(rows := gate.nonzero()[:, 0]):
                own = expert(series.index_select(0, rows), trend.index_select(0, rows))
                tokens = tokens.index_add(0, rows, own * gate.index_select(0, rows)[:, None, None])
        return tokens

    def _dense(self, series: Tensor, trend: Tensor, gates: Tensor) -> Tensor:
        """Every expert on every row. The gates are zero where an expert was not chosen."""

        def through(part: str, rows: Tensor) -> Tensor:
            layers = [getattr(expert, part) for expert in self]
            weight = torch.cat([one.weight for one in layers])
            bias = torch.cat([one.bias for one in layers])
            return nn.functional.linear(rows.flatten(0, 1), weight, bias)

        outputs = through("seasonal", series - trend) + through("trend", trend)
        outputs = outputs.view(-1, series.shape[1], len(self), self.width)
        return (outputs * gates[:, None, :, None]).sum(2)
