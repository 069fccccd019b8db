"""The noisy top-k router, which chooses each series' experts, and its balance loss."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from duet_core.config import ModelConfig
from duet_core.model.constants import GATE_EPSILON

# These are the authors' values. The noise's standard deviation is at least the first, and the
# second keeps the balance loss finite when no expert has any load.
_LEAST_NOISE = 0.01
_BALANCE_EPSILON = 1e-10


class Routing(NamedTuple):
    """The router's decision. The first three are `[series, experts]`."""

    gates: Tensor  # Each expert's weight, which is zero outside the top k.
    shares: Tensor  # Each expert's probability, before the top k are kept.
    chosen: Tensor  # Whether each expert is among the top k.
    balance_loss: Tensor | None  # It is given in training only.


def _scorer(config: ModelConfig) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(config.lookback, config.router_width, bias=False),
        nn.ReLU(),
        nn.Linear(config.router_width, config.experts, bias=False),
    )


def _unevenness(amounts: Tensor) -> Tensor:
    """Return the squared coefficient of variation, which is 0 when all experts have as much."""
    if len(amounts) == 1:
        return amounts.new_zeros(())
    return amounts.var() / (amounts.mean().square() + _BALANCE_EPSILON)


class Router(nn.Module):
    """Chooses the top k experts for each of `[series, lookback]`, and their weights."""

    is_earlier: Tensor  # [experts, experts]: whether the column's expert comes before the row's

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.top_k = config.top_k
        self.noisy = config.noisy_gating
        # Without window units, a lone expert's router still draws noise, as the authors' does.
        self.has_no_choice = config.experts == 1 and config.window_units
        self.score = _scorer(config)
        self.noise = _scorer(config)
        # The authors mix the noisy logits by this matrix, in training only.
        self.mix = nn.Parameter(torch.eye(config.experts))
        experts = torch.arange(config.experts)
        self.register_buffer("is_earlier", experts < experts[:, None], persistent=False)

    def forward(
        self, series: Tensor, draw: Tensor | None = None, chosen: Tensor | None = None
    ) -> Routing:
        """Route the series. `draw` replaces the normal noise, and `chosen` the top-k decision."""
        if self.has_no_choice:
            ones = torch.ones_like(series[:, :1])
            return Routing(ones / (1 + GATE_EPSILON), ones, ones.bool(), series.new_zeros(()))
        clean = self.score(series)
        logits = clean
        adds_noise = self.training and self.noisy
        if adds_noise:
            noise_std = nn.functional.softplus(self.noise(series)) + _LEAST_NOISE
            noisy = clean + noise_std * (torch.randn_like(clean) if draw is None else draw)
            logits = noisy @ self.mix

        probabilities = logits.softmax(-1)
        if chosen is None:
            chosen = self._top_k(logits)
        kept = probabilities * chosen
        gates = kept / (kept.sum(-1, keepdim=True) + GATE_EPSILON)
        if not self.training:
            return Routing(gates, probabilities, chosen, None)

        if adds_noise and self.top_k < gates.shape[1]:
            load = self._expected_load(clean, noisy, noise_std, probabilities)
        else:
            load = (gates > 0).sum(0).to(gates.dtype)
        balance_loss = _unevenness(gates.sum(0)) + _unevenness(load)
        return Routing(gates, probabilities, chosen, balance_loss)

    def _top_k(self, logits: Tensor) -> Tensor:
        """Choose the experts that fewer than k others beat. The lowest index wins a tie."""
        # Logits are ranked, and not probabilities, since softmax can round two of them together.
        expert = logits[:, :, None]
        rival = logits[:, None]
        beats = (rival > expert) | ((rival == expert) & self.is_earlier)
        return beats.sum(-1) < self.top_k

    def _expected_load(
        self, clean: Tensor, noisy: Tensor, noise_std: Tensor, probabilities: Tensor
    ) -> Tensor:
        """Return how many series each expert would get under fresh noise, which has a gradient."""
        last_in, first_out = probabilities.topk(self.top_k + 1).values[:, -2:].T
        # This compares logits with probabilities. That is odd, but it is how DUET is trained.
        to_beat = torch.where(noisy > first_out[:, None], first_out[:, None], last_in[:, None])
        load: Tensor = torch.special.ndtr((clean - to_beat) / noise_std).sum(0)
        return load
