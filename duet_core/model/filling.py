"""Estimates for a window's absent cells and outliers, from the level and the phase."""

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn.functional import pad

from duet_core.head_config import WindowConfig
from duet_core.model.lags import Layout
from duet_core.model.readings import above_zero
from duet_core.model.window_tables import window_tables


class Filler(nn.Module):
    """Moves each row towards its estimate, by as much as its weight falls short of 1."""

    level_kernel: Tensor
    profile_weights: Tensor

    def __init__(self, config: WindowConfig, layout: Layout) -> None:
        super().__init__()
        self.config = config
        self.cycle = layout.cycle
        self.has_season = layout.has_season
        tables = window_tables(layout)
        kernel = torch.tensor(tables.level_kernel, dtype=torch.float32)
        profile_weights = torch.tensor(tables.profile_weights[:, None], dtype=torch.float32)
        self.register_buffer("level_kernel", kernel, persistent=False)
        self.register_buffer("profile_weights", profile_weights, persistent=False)

    def forward(self, values: Tensor, weights: Tensor) -> Tensor:
        """Fill `[series, rows]`. A row whose weight is 1 stays exactly as it is."""
        usual = self._level_and_profile(values, weights)
        surprise = self._of_neighbours(weights * (values - usual))
        estimate = usual + surprise / (self._of_neighbours(weights) + self.config.neighbour_prior)
        return weights * values + (1 - weights) * estimate

    def _level_and_profile(self, values: Tensor, weights: Tensor) -> Tensor:
        """Return each row's local level, plus what its phase usually adds."""
        values = rearrange(values, "series (cycle phase) -> series cycle phase", phase=self.cycle)
        weights = rearrange(weights, "series (cycle phase) -> series cycle phase", phase=self.cycle)
        level_weight = above_zero(weights.sum(2) @ self.level_kernel)

        def level_of(rows: Tensor) -> Tensor:
            return ((weights * rows).sum(2) @ self.level_kernel / level_weight)[..., None]

        usual = level_of(values).expand_as(values)
        if self.has_season:
            by_age = weights * self.profile_weights
            profile_weight = by_age.sum(1, keepdim=True) + self.config.profile_prior
            profile = (by_age * (values - usual)).sum(1, keepdim=True) / profile_weight
            # A cycle that was seen only at night seemed low, so the levels are found again.
            usual = level_of(values - profile) + profile
        return rearrange(usual, "series cycle phase -> series (cycle phase)")

    def _of_neighbours(self, rows: Tensor) -> Tensor:
        """Return the weighted sum of the few rows on both sides of each row."""
        reach = len(self.config.neighbour_weights)
        padded = pad(rows, (reach, reach))
        length = rows.shape[1]
        total = torch.zeros_like(rows)
        for distance, weight in enumerate(self.config.neighbour_weights, 1):
            before = padded.narrow(1, reach - distance, length)
            after = padded.narrow(1, reach + distance, length)
            total = total + weight * (before + after)
        return total
