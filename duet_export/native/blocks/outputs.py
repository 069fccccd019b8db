"""The outputs in raw units: quantiles, bounds and the clip at zero."""

from duet_core.data.arrays import interval_quantiles
from duet_core.data.bands import interpolation
from duet_core.model.pretrained import median_offsets
from duet_export.graph.folding import quantile_mix
from duet_export.native.declarations import Declarations


def declare(c: Declarations) -> None:
    """Declare what outputs.h needs."""
    flags = [int(is_clipped) for is_clipped in c.config.clipped]
    c.table("int", "CLIPPED", flags, "[channel]: whether it is clipped at zero")
    c.macro("WINDOW_DECIDES_FLOOR", c.config.window_decides_floor)
    point_is_median = c.config.is_seasonal and c.config.head_config.point_is_median
    c.macro("POINT_IS_MEDIAN", point_is_median, "Otherwise it is the head's mean.")
    if point_is_median:
        c.floats("median_mix", median_offsets(c.config), "[increment]: from the mean to the median")
    if c.config.quantiles:
        _declare_quantiles(c)
    elif c.metadata.levels:
        _declare_conformal_bounds(c)


def _declare_quantiles(c: Declarations) -> None:
    config = c.config
    mix = quantile_mix(config, c.metadata.calibration)
    c.macro("INCREMENTS_PER_KIND", mix.shape[-1], "Steps and totals each have this many.")
    c.macro("CONSISTENT_SUMS", config.consistent_sums)
    c.floats("quantile_mix", mix, "[kind][channel][quantile][increment of that kind]")
    if c.metadata.levels:
        # These come in pairs for each level, and the outputs have all the lower bounds first.
        paired = interval_quantiles(c.metadata.levels)
        bound_mix = interpolation(config.quantiles, [*paired[0::2], *paired[1::2]])
        c.floats("bound_mix", bound_mix, "[lower bounds, then upper][quantile]")


def _declare_conformal_bounds(c: Declarations) -> None:
    intervals = c.metadata.intervals
    assert intervals is not None
    c.macro("INTERVAL_FLOOR", float(intervals.floor), "This is added to a history's spread.")
    c.floats("half_widths", c.metadata.half_widths(), "[level][step][channel]: at a spread of 1")
