"""DUET's experts. Each turns a series into a token, by linear maps of its trend and of the rest."""

import torch
from einops import rearrange
from torch import Tensor, nn

from duet_core.config import ModelConfig

# With fewer weights than this in all experts together, dispatch costs more than it saves.
_WORTH_DISPATCH = 2**17


def moving_average(series: Tensor, window: int) -> Tensor:
    """Average `[series, channels, rows]` over an odd number of rows, and repeat the ends."""
    reach = window // 2
    if series.is_cpu:
        padded = nn.functional.pad(series, (reach, reach), mode="replicate")
    else:  # That padding's gradient does not repeat on CUDA.
        before = series[..., :1].expand(-1, -1, reach)
        after = series[..., -1:].expand(-1, -1, reach)
        padded = torch.cat([before, series, after], -1)
    return nn.functional.avg_pool1d(padded, window, stride=1)


class Expert(nn.Module):
    """One linear map of the trend and one of the rest, which add up to a token."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.seasonal = nn.Linear(config.lookback, config.width)
        self.trend = nn.Linear(config.lookback, config.width)
        if not config.window_units:
            # The authors start every output as the window's mean, so all learn alike at first.
            nn.init.constant_(self.seasonal.weight, 1 / config.lookback)
            nn.init.constant_(self.trend.weight, 1 / config.lookback)

    def forward(self, series: Tensor, trend: Tensor) -> Tensor:
        """Return the token of a series whose moving average is `trend`."""
        token: Tensor = self.seasonal(series - trend) + self.trend(trend)
        return token


class Experts(nn.ModuleList):
    """Maps `[routed, channels, rows]` and gates `[routed, experts]` to `[routed, channels, width]`.

    The channels of one routed item share its gates. Where each channel is routed by itself, the
    middle axis has a length of 1.
    """

    def __init__(self, config: ModelConfig, reference: bool) -> None:
        super().__init__(Expert(config) for _ in range(config.experts))
        self.window = config.moving_average
        self.width = config.width
        self.reference = reference
        # Large experts run only on their own items. Tracing turns that off.
        self.large = config.lookback * config.experts * config.width > _WORTH_DISPATCH

    def forward(self, series: Tensor, gates: Tensor) -> Tensor:
        trend = moving_average(series, self.window)
        # On a GPU, finding each expert's items would wait for the device.
        if self.reference or (self.large and series.is_cpu):
            return self._sparse(series, trend, gates)
        return self._dense(series, trend, gates)

    def _sparse(self, series: Tensor, trend: Tensor, gates: Tensor) -> Tensor:
        """Run each expert on its own items. An idle one gets no gradient, so Adam skips it."""
        tokens = gates.new_zeros(*series.shape[:2], self.width)
        for expert, gate in zip(self, gates.T, strict=True):
            items = gate.nonzero()[:, 0]
            if len(items):
                token = expert(series.index_select(0, items), trend.index_select(0, items))
                weighted = token * gate.index_select(0, items)[:, None, None]
                tokens = tokens.index_add(0, items, weighted)
        return tokens

    def _dense(self, series: Tensor, trend: Tensor, gates: Tensor) -> Tensor:
        """Run every expert on every item. The gates are zero where an expert was not chosen."""

        def through_all(part: str, inputs: Tensor) -> Tensor:
            layers = [getattr(expert, part) for expert in self]
            weight = torch.cat([layer.weight for layer in layers])
            bias = torch.cat([layer.bias for layer in layers])
            return nn.functional.linear(inputs, weight, bias)

        tokens = rearrange(
            through_all("seasonal", series - trend) + through_all("trend", trend),
            "routed channel (expert width) -> routed channel expert width",
            width=self.width,
        )
        return (tokens * gates[:, None, :, None]).sum(2)
