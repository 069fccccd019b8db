"""Estimates for a raw series' absent steps and outliers."""

import numpy as np

from duet_core.model.lags import layout_of
from duet_core.model.window_tables import window_tables
from duet_export.native.blob import padded
from duet_export.native.declarations import Declarations


def declare(c: Declarations) -> None:
    """Declare what filling.h needs. `WindowConfig` says why each threshold has its value."""
    window = c.window_config
    neighbours = len(window.neighbour_weights)
    c.macro("PROFILE_PRIOR", window.profile_prior)
    c.macro("NEIGHBOUR_PRIOR", window.neighbour_prior)
    c.macro("NEIGHBOURS", neighbours, "A step has this many on each side.")
    c.table("float", "NEIGHBOUR_WEIGHTS", window.neighbour_weights, "[distance - 1]")

    layout = layout_of(c.config)
    tables = window_tables(layout)
    cycles = padded(layout.cycles)
    c.macro("BLENDED_CYCLES", cycles, "These are the cycles, padded to whole vectors.")
    # A cycle's share in another's level depends on their distance alone.
    by_distance = tables.level_kernel[0]
    shares = np.concatenate([by_distance[:0:-1], by_distance, np.zeros(cycles - layout.cycles)])
    c.doubles("level_shares", shares, "[CYCLES - 1 + signed distance in cycles]")
    c.floats("cycle_ageing", tables.profile_weights, "[cycle]: its weight in the profile")

    # These serve one series at a time.
    with_margins = (layout.rows + 2 * neighbours,)
    c.buffer("blended_weights", (cycles,), "[cycle]: of its steps and those around", "double")
    c.buffer("blended_sums", (cycles,), "[cycle]: the same, of the weighted values", "double")
    c.buffer("local_levels", (cycles,), "[cycle]")
    c.buffer("profile", (layout.cycle,), "[phase]: what it usually adds to its cycle's level")
    c.buffer("profile_weights", (layout.cycle,), "[phase]: how much that rests on")
    c.buffer("usual", (layout.rows,), "[step]: its level and its profile together")
    c.buffer("neighbour_weights", with_margins, "[step]: `step_weights`, between margins")
    c.buffer("neighbour_surprises", with_margins, "[step]: its weighted distance from `usual`")
