"""Estimates for absent cells and outliers, `duet_core.model.filling`, as ONNX nodes.

Series are `[series, cycles, phases]`. A value only ever enters times its weight.
"""

import numpy as np

from duet_core.head_config import WindowConfig
from duet_core.model.lags import Layout
from duet_core.model.window_tables import TINY, window_tables
from duet_export.graph.builder import Value


def fill(config: WindowConfig, layout: Layout, weighted: Value, weights: Value) -> Value:
    """Move each row towards its estimate, by as much as its weight falls short of 1."""
    usual = _level_and_profile(config, layout, weighted, weights)
    surprise = _of_neighbours(config, layout, weighted - weights * usual, prior=0)
    support = _of_neighbours(config, layout, weights, prior=config.neighbour_prior)
    estimate = usual + (surprise / support).reshape(-1, layout.cycles, layout.cycle)
    return weighted + (1 - weights) * estimate


def _level_and_profile(
    config: WindowConfig, layout: Layout, weighted: Value, weights: Value
) -> Value:
    """Write each cycle's local level, plus what each phase usually adds if there is a season."""
    tables = window_tables(layout)
    kernel = weights.like(tables.level_kernel.T)
    level_weight = (kernel @ weights.reduce("Sum")).at_least(TINY)
    totals = weighted.reduce("Sum")
    level = kernel @ totals / level_weight  # [series, cycles, 1]
    if not layout.has_season:
        return level

    by_age = weights.like(tables.profile_weights[None])
    profile_weight = by_age @ weights + config.profile_prior
    # These products sum over the cycles without a tensor of every row's distance from its level.
    of_levels = (level.reshape(-1, 1, layout.cycles) * by_age) @ weights
    profile = (by_age @ weighted - of_levels) / profile_weight  # [series, 1, phases]
    # A cycle that was seen only at night seemed low, so the levels are found again.
    totals_of_profile = weights @ profile.reshape(-1, layout.cycle, 1)
    return kernel @ (totals - totals_of_profile) / level_weight + profile


def _of_neighbours(config: WindowConfig, layout: Layout, rows: Value, prior: float) -> Value:
    """Write `prior` plus the weighted sum of the few rows on both sides, `[series, 1, rows]`."""
    reach = len(config.neighbour_weights)
    kernel = np.array([*reversed(config.neighbour_weights), 0, *config.neighbour_weights])
    flat = rows.reshape(-1, 1, layout.rows)
    return flat.in_float32("Conv", kernel[None, None], [prior], pads=[reach, reach])
