"""Estimates for a raw series' absent steps and outliers."""

from duet_core.model.lags import layout_of
from duet_core.model.window_tables import window_tables
from duet_export.native.blob import DenseLayer, padded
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
    c.dense(
        "level_kernel", DenseLayer(tables.level_kernel), "It blends each cycle with the others."
    )
    c.floats("cycle_ageing", tables.profile_weights, "[cycle]: its weight in the profile")

    # These serve one series at a time.
    cycles = padded(layout.cycles)
    with_margins = (layout.rows + 2 * neighbours,)
    c.buffer("cycle_sums", (2, cycles), "[2][cycle]: of the weights, and of the weighted values")
    c.buffer("blended_sums", (2, cycles), "[2][cycle]: the same, blended with the cycles around")
    c.buffer("local_levels", (cycles,), "[cycle]")
    c.buffer("profile", (layout.cycle,), "[phase]: what it usually adds to its cycle's level")
    c.buffer("profile_weights", (layout.cycle,), "[phase]: how much that rests on")
    c.buffer("usual", (layout.rows,), "[step]: its level and its profile together")
    c.buffer("neighbour_weights", with_margins, "[step]: `step_weights`, between margins")
    c.buffer("neighbour_surprises", with_margins, "[step]: its weighted distance from `usual`")
