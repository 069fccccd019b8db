"""The seasonal head: a small pretrained router that mixes fixed linear experts, step by step.

It reads how naive rules have done in a window, and gives each step the weights of the experts and
the increments of its quantiles. No weight depends on the season, so one set serves every table.
"""

from importlib import resources
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softsign

from duet_core.model.constants import ERROR_FLOOR, NEAR_ZERO, REACH, STEP_WIDTH, WINDOW_WIDTH
from duet_core.model.lags import SCATTERS, STEP_EXPERTS, WINDOW_EXPERTS, Filter, Tables


class Features(NamedTuple):
    """What the network reads of each row, in that row's `unit` and counted from its `level`."""

    level: Tensor  # [rows, 1], as is the next
    unit: Tensor
    statistics: Tensor  # [rows, features]
    window_experts: Tensor  # [rows, WINDOW_EXPERTS + 1]
    step_experts: Tensor  # [rows, steps, STEP_EXPERTS + SCATTERS]
    about_window: Tensor
    about_steps: Tensor


class Reader(nn.Module):
    """Computes the features. A checkpoint keeps its tables, so a later release changes nothing."""

    if TYPE_CHECKING:  # every table is a buffer

        def __getattr__(self, name: str) -> Tensor: ...

    def __init__(self, tables: Tables) -> None:
        super().__init__()
        self.cycle, self.filters = tables.cycle, (tables.across_cycles, tables.within_cycle)
        for name, table in tables._asdict().items():
            values = torch.tensor(getattr(table, "weights", table))
            is_kept = values.is_floating_point()  # the rest are places
            if name != "cycle":
                self.register_buffer(name, values.float() if is_kept else values, is_kept)

    def forward(self, series: Tensor, zero: Tensor) -> Features:
        """Read standardised `[rows, lookback]`, in whose units a raw 0 lies at `zero`."""
        stretched = series.index_select(1, self.stretch)
        errors, shape = self._score_rules(stretched.detach(), zero.detach())
        unit = errors.mean(1, keepdim=True)
        level, changes = (series @ self.of_window).split([1, WINDOW_EXPERTS - 1], 1)
        to_zero = (zero - level) / unit
        experts = torch.cat([changes / unit, -level / unit, REACH * softsign(to_zero / REACH)], 1)
        sizes = torch.cat([errors / unit, unit, 1 + to_zero.abs().clamp(max=1e3)], 1)
        statistics = torch.cat([sizes.log(), shape], 1)
        step_experts = self._step_experts(series, stretched) / unit[..., None]
        return Features(
            level, unit, statistics, experts, step_experts, self.about_window, self.about_steps
        )

    def _score_rules(self, stretched: Tensor, zero: Tensor) -> tuple[Tensor, Tensor]:
        """Return each rule's recent errors, and how skewed and how seldom zero the rows are."""
        across, within = self.filters
        residuals = _filtered(stretched, across, self.across_cycles)
        errors = _filtered(residuals, within, self.within_cycle).abs() @ self.fading
        recent = stretched[:, -within.rows :]
        skew = softsign((recent * recent.abs()) @ self.fading)
        off_zero = ((recent - zero).abs() / NEAR_ZERO).clamp(max=1) @ self.fading
        return errors.flatten(1) + ERROR_FLOOR, torch.cat([skew, off_zero], 1)

    def _step_experts(self, series: Tensor, stretched: Tensor) -> Tensor:
        phases, sources = self.phase_rows.shape
        levels = stretched.view(-1, self.of_levels.shape[0], self.cycle).mean(2)
        rows = series.index_select(1, self.phase_rows.flatten()).view(-1, phases, sources)
        by_phase = rows @ self.of_phases + (levels @ self.of_levels)[:, None]
        by_cycle = torch.stack(by_phase.split(STEP_EXPERTS + SCATTERS, 2), 1)
        by_step = by_cycle.flatten(1, 2)[:, : self.about_steps.shape[0]]
        experts, surprises = by_step.split([STEP_EXPERTS, SCATTERS], 2)
        return torch.cat([experts, surprises.abs()], 2)


def _filtered(series: Tensor, table: Filter, weights: Tensor) -> Tensor:
    """Apply a filter to `[..., time]`, which gives `[..., outputs, rows]`."""
    start = series.shape[-1] - table.rows
    lagged = [series[..., start - lag : start - lag + table.rows] for lag in table.lags]
    return weights @ torch.stack(lagged, -2)


class SeasonalHead(nn.Module):
    """The network. Its first half runs once for each row, and its second once for each step."""

    def __init__(self, increments: int) -> None:
        super().__init__()
        wide, narrow, experts = WINDOW_WIDTH, STEP_WIDTH, WINDOW_EXPERTS + 1
        self.about_window = nn.Linear(8, wide, bias=False)
        self.read = nn.Linear(80 + experts, wide)
        self.think, self.settle = nn.Linear(wide, wide), nn.Linear(wide, wide)
        self.steer = nn.Linear(wide, 4 * narrow + experts)
        self.carry = nn.Linear(experts, narrow, bias=False)

        self.about_steps = nn.Linear(8, narrow, bias=False)
        self.step = nn.Linear(STEP_EXPERTS + SCATTERS, narrow)
        self.up = nn.ModuleList(nn.Linear(narrow, narrow, bias=False) for _ in range(2))
        self.down = nn.ModuleList(nn.Linear(narrow, narrow) for _ in range(2))
        self.weigh = nn.Linear(narrow, STEP_EXPERTS + SCATTERS)
        self.spread = nn.Linear(narrow, increments)

    def forward(self, seen: Features, context: Tensor | float = 0.0) -> tuple[Tensor, Tensor]:
        """Return the mean, `[rows, steps]`, and its log increments, `[rows, increments, steps]`."""
        read = torch.cat([seen.statistics, softsign(seen.window_experts / REACH) * REACH], 1)
        summary = (self.read(read) + self.about_window(seen.about_window) + context).relu()
        summary = summary + self.settle(self.think(summary).relu())
        steering = self.steer(summary)[:, None].split([STEP_WIDTH] * 4 + [WINDOW_EXPERTS + 1], 2)
        gain, shift, *biases, gates = steering
        carried = self.carry(gates * seen.window_experts[:, None])

        state = self.step(softsign(seen.step_experts / REACH) * REACH)
        state = torch.addcmul(shift, state + self.about_steps(seen.about_steps), gain)
        for up, down, bias in zip(self.up, self.down, biases, strict=True):
            state = state + down((up(state) + bias).relu())
        change = (self.weigh(state) * seen.step_experts + state * carried).sum(2)
        log_increments = self.spread(state).transpose(1, 2) + seen.unit.log()[..., None]
        return seen.level + seen.unit * change, log_increments

    def load_pretrained(self) -> None:
        """Take the weights that ship with the package, less any increments that this one lacks."""
        path = resources.files(__package__).joinpath("seasonal.npz")
        with path.open("rb") as file, np.load(file) as stored:
            for name, weight in self.state_dict().items():
                weight.copy_(torch.from_numpy(stored[name][: len(weight)]))
