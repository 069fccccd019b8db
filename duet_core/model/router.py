"""The noisy top-k router and its balance loss."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from duet_core.config import ModelConfig
from duet_core.model.constants import GATE_EPSILON


class Routing(NamedTuple):
    """The router's decision for each row."""

    gates: Tensor  # [rows, experts], zero outside the top k
    shares: Tensor  # the softmax that was ranked
    chosen: Tensor  # bool
    balance_loss: Tensor | None  # in training


def _scorer(config: ModelConfig) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(config.lookback, config.router_width, bias=False),
        nn.ReLU(),
        nn.Linear(config.router_width, config.experts, bias=False),
    )


def _squared_variation(values: Tensor) -> Tensor:
    if len(values) == 1:
        return values.new_zeros(())
    return values.var() / (values.mean().square() + 1e-10)


class Router(nn.Module):
    """Chooses the top k experts for each row, and their weights."""

    is_earlier: Tensor  # [experts, experts]: whether the column comes before the row

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.top_k = config.top_k
        self.noisy = config.noisy_gating
        # Without window units, a lone expert's router still draws noise, as the authors' does.
        self.idle = config.experts == 1 and config.window_units
        self.score = _scorer(config)
        self.noise = _scorer(config)
        self.mix = nn.Parameter(torch.eye(config.experts))
        experts = torch.arange(config.experts)
        self.register_buffer("is_earlier", experts < experts[:, None], persistent=False)

    def forward(
        self, rows: Tensor, draw: Tensor | None = None, chosen: Tensor | None = None
    ) -> Routing:
        """`draw` replaces the normal noise, and `chosen` the top-k decision."""
        if self.idle:
            ones = torch.ones_like(rows[:, :1])
            return Routing(ones / (1 + GATE_EPSILON), ones, ones.bool(), rows.new_zeros(()))
        logits = clean = self.score(rows)
        add_noise = self.training and self.noisy
        if add_noise:
            sigma = nn.functional.softplus(self.noise(rows)) + 0.01
            noisy = clean + sigma * (torch.randn_like(clean) if draw is None else draw)
            logits = noisy @ self.mix
        shares = logits.softmax(-1)

        if chosen is None:
            # An expert's rank is how many beat it, and the lowest index wins a tie. It is taken
            # on logits, which softmax can round together.
            own, other = logits[:, :, None], logits[:, None]
            beats = (other > own) | ((other == own) & self.is_earlier)
            chosen = beats.sum(-1) < self.top_k
        kept = shares * chosen
        gates = kept / (kept.sum(-1, keepdim=True) + GATE_EPSILON)
        if not self.training:
            return Routing(gates, shares, chosen, None)

        if add_noise and self.top_k < gates.shape[1]:
            last_in, first_out = shares.topk(self.top_k + 1).values[:, -2:].T
            # Logits against probabilities: odd, but it is how DUET is trained.
            cut = torch.where(noisy > first_out[:, None], first_out[:, None], last_in[:, None])
            load = torch.special.ndtr((clean - cut) / sigma).sum(0)
        else:
            load = (gates > 0).sum(0).to(gates.dtype)
        balance = _squared_variation(gates.sum(0)) + _squared_variation(load)
        return Routing(gates, shares, chosen, balance)
