"""Linear experts over a trend and seasonal decomposition."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor, nn

from duet_core.config import ModelConfig
from duet_core.model.dispatcher import SparseDispatcher
from duet_core.model.kernels import Linear

_SMALL = 2**17  # weights of all experts together, below which dispatch costs more than it saves
_LONGEST_MATRIX = 512  # steps


def moving_average(series: Tensor, window: int) -> Tensor:
    """Average `[rows, channels, time]` over an odd window, repeating the ends."""
    if series.is_cpu:
        padded = nn.functional.pad(series, (window // 2, window // 2), mode="replicate")
    else:  # that padding's gradient is not repeatable on CUDA
        first, last = (series.narrow(-1, at, 1).expand(-1, -1, window // 2) for at in (0, -1))
        padded = torch.cat([first, series, last], -1)
    return nn.functional.avg_pool1d(padded, window, stride=1)


@cache  # never evicted, as a CUDA graph may hold its address
@torch.inference_mode(False)  # it outlives the call, and training may use it next
def _averaging_matrix(steps: int, window: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    identity = torch.eye(steps, dtype=torch.float64)[None]
    return moving_average(identity, window)[0].to(device, dtype)


class Expert(nn.Module):
    """One linear map of the trend and one of the rest, which add up to a token."""

    def __init__(self, config: ModelConfig, literal: bool) -> None:
        super().__init__()
        self.seasonal = Linear(config.lookback, config.width, literal)
        self.trend = Linear(config.lookback, config.width, literal)
        if not config.window_units:  # the authors' start, from which all units learn alike at first
            nn.init.constant_(self.seasonal.weight, 1 / config.lookback)
            nn.init.constant_(self.trend.weight, 1 / config.lookback)

    def forward(self, series: Tensor, trend: Tensor) -> Tensor:
        """Return the token of a series whose moving average is `trend`."""
        token: Tensor = self.seasonal(series - trend) + self.trend(trend)
        return token


class Experts(nn.ModuleList):
    """From `[rows, channels, time]` and gates `[rows, experts]` to `[rows, channels, width]`."""

    def __init__(self, config: ModelConfig, literal: bool) -> None:
        self._all = [Expert(config, literal) for _ in range(config.experts)]
        super().__init__(self._all)
        self.literal, self.window = literal, config.moving_average
        self.small = config.lookback * config.experts * config.width <= _SMALL

    def forward(self, series: Tensor, gates: Tensor) -> Tensor:
        """Return the experts' tokens, mixed by the gates."""
        steps = series.shape[-1]
        if self.literal or steps > _LONGEST_MATRIX:
            trend = moving_average(series, self.window)
        else:
            trend = series @ _averaging_matrix(steps, self.window, series.dtype, series.device)
        if self.literal or (series.is_cpu and not self.small):
            return self._dispatched(series, trend, gates)
        if not series.is_cpu:  # finding out which experts are idle would wait for the device
            return _dense(self._all, series, trend, gates)
        # An idle expert is left out, so that it gets no gradient and Adam skips it.
        used = gates.any(0).tolist()
        busy = [expert for expert, is_used in zip(self._all, used, strict=True) if is_used]
        return _dense(busy, series, trend, gates if all(used) else gates[:, used])

    def _dispatched(self, series: Tensor, trend: Tensor, gates: Tensor) -> Tensor:
        dispatcher = SparseDispatcher(gates)
        trends = dispatcher.dispatch(trend)
        outputs = {
            expert: self[expert](rows, trends[expert])
            for expert, rows in dispatcher.dispatch(series).items()
        }
        return dispatcher.combine(outputs)


def _dense(experts: Sequence[Expert], series: Tensor, trend: Tensor, gates: Tensor) -> Tensor:
    """Every expert on every row. The gates are zero where an expert was not chosen."""

    def through(layers: list[Linear], rows: Tensor) -> Tensor:
        weight = torch.cat([one.weight for one in layers])
        bias = torch.cat([one.bias for one in layers])
        return nn.functional.linear(rows.flatten(0, 1), weight, bias)

    outputs = through([expert.seasonal for expert in experts], series - trend)
    outputs = outputs + through([expert.trend for expert in experts], trend)
    outputs = outputs.view(*series.shape[:2], len(experts), -1)
    return (outputs * gates.view(len(gates), 1, -1, 1)).sum(2)
