"""The seasonal head: a small pretrained network that mixes fixed linear experts, step by step.

It reads how naive rules have done in a window, and gives each step the weights of the experts and
the increments of its quantiles. No weight depends on the season, so one set serves every table.
"""

import torch
from einops import rearrange
from torch import Tensor, nn

from duet_core.head_config import STEP_FACTS, WINDOW_FACTS, HeadConfig
from duet_core.model.features import Features, squashed


class SeasonalHead(nn.Module):
    """The network. Its first half runs once for each series, and its second once for each step."""

    def __init__(self, config: HeadConfig, increments: int) -> None:
        super().__init__()
        self.config = config
        window_width = config.window_width
        step_width = config.step_width
        blocks = range(config.step_blocks)

        # These summarise a window. `think` and `settle` are the layers of one residual block.
        self.about_window = nn.Linear(WINDOW_FACTS, window_width, bias=False)
        self.read = nn.Linear(config.statistics + config.window_features, window_width)
        self.think = nn.Linear(window_width, window_width)
        self.settle = nn.Linear(window_width, window_width)
        # These hand the summary, and a gated mix of the window's experts, to every step.
        self.steer = nn.Linear(window_width, config.steering)
        self.carry = nn.Linear(config.window_features, step_width, bias=False)

        # These give each step a state. `up` and `down` are the layers of its residual blocks.
        self.about_steps = nn.Linear(STEP_FACTS, step_width, bias=False)
        self.step = nn.Linear(config.step_features, step_width)
        self.up = nn.ModuleList(nn.Linear(step_width, step_width, bias=False) for _ in blocks)
        self.down = nn.ModuleList(nn.Linear(step_width, step_width) for _ in blocks)
        # These turn a state into the weights of the step's experts, and into its log increments.
        self.weigh = nn.Linear(step_width, config.step_features)
        self.spread = nn.Linear(step_width, increments)

    def forward(self, features: Features, context: Tensor | float = 0.0) -> tuple[Tensor, Tensor]:
        """Return the mean, `[series, steps]`, and log increments, `[series, increments, steps]`.

        `context` is `[series, window width]`, and is added to each window's summary.
        """
        config = self.config
        steering = self.steer(self._summary(features, context))[:, None]
        sizes = [config.step_width] * (2 + config.step_blocks) + [config.window_features]
        gain, shift, *biases, gates = steering.split(sizes, 2)
        carried = self.carry(gates * features.window_experts[:, None])

        state = self.step(squashed(features.step_experts, config.reach))
        state = torch.addcmul(shift, state + self.about_steps(features.about_steps), gain)
        for up, down, bias in zip(self.up, self.down, biases, strict=True):
            state = state + down((up(state) + bias).relu())

        of_step_experts = (self.weigh(state) * features.step_experts).sum(2)
        of_window_experts = (state * carried).sum(2)
        mean = features.level + features.unit * (of_step_experts + of_window_experts)
        log_increments = rearrange(self.spread(state), "series step each -> series each step")
        return mean, log_increments + features.unit.log()[..., None]

    def _summary(self, features: Features, context: Tensor | float) -> Tensor:
        experts = squashed(features.window_experts, self.config.reach)
        first = self.read(torch.cat([features.statistics, experts], 1))
        summary: Tensor = (first + self.about_window(features.about_window) + context).relu()
        settled: Tensor = self.settle(self.think(summary).relu())
        return summary + settled
