"""The readings of a raw window and their bulk, `duet_core.model.readings`, as ONNX nodes.

A series is one channel of one window. Its rows are laid out as `[series, cycles, phases]`, and what
describes a whole series is `[series, 1, 1]`, so that few nodes only reshape.

ONNX Runtime's Where takes four times as long as a sum. So a mask is 1 or 0, and a cell is kept out
of a minimum or a maximum by a barrier: a huge number that is added to it, or taken from it.
"""

from typing import NamedTuple

import numpy as np

from duet_core.head_config import WindowConfig
from duet_core.model.lags import Layout
from duet_core.model.window_tables import RECURRENCES, window_tables
from duet_export.graph.builder import Value, greatest

# This dwarfs any reading, and 200,000 times it is still finite in float32.
BARRIER = 2.0**110

WHOLE_SERIES = (1, 2)  # These are the axes of the cycles and of the phases.
_SIGN_OF_EACH_SIDE = np.array([1, -1]).reshape(2, 1, 1, 1)


class Readings(NamedTuple):
    """What a raw window holds. Masks and barriers have the shape of `values`."""

    values: Value  # It has 0 where a cell is absent.
    seen: Value
    kept: Value  # A kept cell is seen, and is no burst.
    unless_kept: Value  # This barrier is 0 at the kept cells.
    unless_newest: Value  # This one is 0 at the few newest readings.
    voters: Value  # It counts the kept readings, in cycles that are not all zero.
    is_alive: Value  # It is 0 for a series with no reading, which is read as a window of zeros.
    rests_on_zero: Value  # It is 1 or 0.
    sides: "Sides"


class Sides(NamedTuple):
    """A series and its negative, whose peaks are the troughs of the series."""

    series: Value
    both: Value  # [2, series, cycles, phases]
    peaks: Value  # [2, series, cycles, 1], of the kept cells


class Bulk(NamedTuple):
    """The range that holds most of a window."""

    low: Value
    width: Value
    size: Value  # It is the larger end's distance from zero.
    from_low: Value  # It says how far each cell lies above the low end.
    beyond: Value  # It says how far each cell lies outside the range, in the series' units.


def find_readings(config: WindowConfig, layout: Layout, raw: Value) -> Readings:
    """Read raw series, in which NaN marks an absent cell."""
    is_seen = raw.abs() < config.largest_reading  # This is false for NaN in every runtime.
    values = is_seen.where(raw, 0)
    sizes = values.abs()
    seen = is_seen.cast(raw.dtype)
    is_alive = seen.reduce("Max", WHOLE_SERIES)
    # In a series with no reading every cell counts as seen, and so is a zero.
    absent = is_alive - seen
    seen = 1 - absent

    unless_absent = absent * BARRIER
    unless_newest = _unless_newest(config, layout, seen) + unless_absent
    bursts = _bursts(config, layout, sizes, unless_newest)
    kept = seen - bursts
    unless_kept = (1 - kept) * BARRIER

    sides = sides_of(values, unless_kept)
    # A cycle with no kept cell has a peak of minus a barrier, and a count of zero.
    peak_sizes = sides.peaks.reduce("Max", axis=0, keep=False)
    voters = (kept.reduce("Sum", axis=2) * peak_sizes.sign()).reduce("Sum", axis=1)
    lowest = (values + unless_absent).reduce("Min", WHOLE_SERIES)
    highest = peak_sizes.reduce("Max", axis=1)
    # A window rests on zero unless one of these two margins is negative.
    margin = lowest.minimum(highest - lowest * config.resting_ratio)
    rests_on_zero = margin.sign().ramp(slope=1, offset=1)
    return Readings(
        values, seen, kept, unless_kept, unless_newest, voters, is_alive, rests_on_zero, sides
    )


def _unless_newest(config: WindowConfig, layout: Layout, seen: Value) -> Value:
    """Write a barrier for every cell that lies before the few newest readings."""
    # ONNX Runtime sums along the first axis several times as fast as along the last.
    by_row = seen.reshape(-1, layout.rows).transpose(1, 0)
    readings_from_here = by_row.running_sum(axis=0, reverse=True).transpose(1, 0)
    is_older = readings_from_here.ramp(slope=1, offset=-config.lasting_readings)
    return (is_older * BARRIER).reshape(-1, layout.cycles, layout.cycle)


def _bursts(config: WindowConfig, layout: Layout, sizes: Value, unless_newest: Value) -> Value:
    """Mark the readings that dwarf all that has lasted or recurred of late."""
    at_each_lag = []
    for lag in window_tables(layout).recurring_lags:
        recent = sizes.slice(1, layout.cycles - RECURRENCES * lag // layout.cycle, layout.cycles)
        if lag != layout.cycle:
            recent = recent.reshape(-1, RECURRENCES, lag)
        at_each_lag.append(recent.reduce("Min", axis=1).reduce("Max", axis=2))
    recurring_size = greatest(at_each_lag)
    lasting_size = (sizes + unless_newest).reduce("Min", WHOLE_SERIES)
    limit = recurring_size.maximum(lasting_size) * config.burst_ratio
    # Where nothing recurs, the series is sparse or short, and any size may be its own.
    limit = (recurring_size > 0).where(limit, BARRIER)
    return (sizes > limit).cast(sizes.dtype)


def sides_of(values: Value, unless_kept: Value) -> Sides:
    """Put series beside their negatives, so that one pass finds both peaks and troughs."""
    both = values * _SIGN_OF_EACH_SIDE
    return Sides(values, both, (both - unless_kept).reduce("Max", axis=3))


def find_bulk(
    config: WindowConfig,
    layout: Layout,
    sides: Sides,
    readings: Readings,
    origin: Value | None = None,
) -> Bulk:
    """Measure the `sides` of the readings, or of those less the known values' effects.

    If the sides are counted from an `origin`, then so is the bulk's low end.
    """
    needed = window_tables(layout).readings_for_rank
    ranked = sides.peaks.reshape(2, -1, 1, layout.cycles).largest(len(needed))
    # A side's end is the lowest of the ranked peaks for which there are enough voters.
    unless_outvoted = (needed - readings.voters).relu() * BARRIER
    ends = (ranked + unless_outvoted).reduce("Min", axis=3)
    # The range also reaches as far as all of the newest readings do.
    lasting = (sides.both + readings.unless_newest).reduce("Min", axis=(2, 3))
    ends = ends.maximum(lasting)  # These are the high end, and the negative of the low end.

    from_zero = ends if origin is None else ends + origin * _SIGN_OF_EACH_SIDE
    size = from_zero.abs().reduce("Max", axis=0, keep=False)
    # Under a steep trend the two ends can cross.
    span = ends.reduce("Sum", axis=0, keep=False)
    width = span.abs() + size * config.least_width
    low = -ends.gather(0, 1)
    from_low = sides.series - low
    beyond = (from_low - span).maximum(-from_low).relu()
    return Bulk(low, width, size, from_low, beyond)
