"""The readings of a raw window: which cells hold one, and where most of them lie.

Everything here compares readings or picks one, and sums none. So it is exact in float32, at any
scale. Series are `[series, rows]`, and their rows are whole cycles.
"""

from typing import NamedTuple

import torch
from einops import rearrange, reduce
from torch import Tensor, nn

from duet_core.head_config import WindowConfig
from duet_core.model.lags import Layout
from duet_core.model.window_tables import LOWEST, RECURRENCES, TINY, window_tables


class Readings(NamedTuple):
    """What a raw window holds."""

    values: Tensor  # [series, rows], with 0 where a cell is absent
    is_seen: Tensor  # [series, rows]
    is_kept: Tensor  # [series, rows]: it is seen, and is no burst
    is_newest: Tensor  # [series, rows]: it is one of the few newest readings
    voters: Tensor  # [series, 1]: the number of kept readings in cycles that are not all zero
    is_dead: Tensor  # [series, 1]: it has no reading, and is read as a window of zeros
    rests_on_zero: Tensor  # [series, 1]


class Bulk(NamedTuple):
    """The range that holds most of a window. All is `[series, 1]`."""

    low: Tensor
    high: Tensor
    width: Tensor  # It is 0 only in a window of zeros.
    size: Tensor  # The larger end's distance from zero.


class ReadingFinder(nn.Module):
    """Finds the readings of raw series, and sets aside those of another order of size."""

    def __init__(self, config: WindowConfig, layout: Layout) -> None:
        super().__init__()
        self.config = config
        self.cycle = layout.cycle
        self.recurring_lags = window_tables(layout).recurring_lags

    def forward(self, raw: Tensor) -> Readings:
        """Read `[series, rows]`, in which NaN marks an absent cell."""
        is_seen = raw.abs() < self.config.largest_reading
        values = torch.where(is_seen, raw, 0)
        is_dead = ~is_seen.any(1, keepdim=True)
        is_seen = is_seen | is_dead
        readings_from_here = is_seen.to(raw.dtype).flip(1).cumsum(1).flip(1)
        is_newest = is_seen & (readings_from_here <= self.config.lasting_readings)

        sizes = values.abs()
        is_kept = is_seen & ~self._is_burst(sizes, is_newest)
        kept = is_kept.to(raw.dtype)
        by_cycle = "series (cycle phase) -> series cycle"
        counts = reduce(kept, by_cycle, "sum", phase=self.cycle)
        peaks = reduce(sizes * kept, by_cycle, "max", phase=self.cycle)
        # A cycle of zeros says nothing of a sale's size, so a sparse series keeps its sales.
        voters = torch.where(peaks > 0, counts, 0).sum(1, keepdim=True)

        lowest = torch.where(is_seen, values, -LOWEST).amin(1, keepdim=True)
        highest = peaks.amax(1, keepdim=True)
        rests_on_zero = (lowest >= 0) & (lowest * self.config.resting_ratio <= highest)
        return Readings(values, is_seen, is_kept, is_newest, voters, is_dead, rests_on_zero)

    def _is_burst(self, sizes: Tensor, is_newest: Tensor) -> Tensor:
        """Mark the readings that dwarf all that has lasted or recurred of late."""
        recurring = []
        for lag in self.recurring_lags:
            recent = sizes[:, -RECURRENCES * lag :]
            by_phase = reduce(recent, "series (season phase) -> series phase", "min", phase=lag)
            recurring.append(by_phase.amax(1, keepdim=True))
        recurring_size = torch.cat(recurring, 1).amax(1, keepdim=True)
        lasting_size = torch.where(is_newest, sizes, -LOWEST).amin(1, keepdim=True)
        limit = self.config.burst_ratio * recurring_size.maximum(lasting_size)
        # Where nothing recurs, the series is sparse or short, and any size may be its own.
        return (sizes > limit) & (recurring_size > 0)


class BulkFinder(nn.Module):
    """Finds the range that three quarters of a window's cycles stay within.

    It ranks the cycles' peaks and troughs, and not the rows. So a peak that most cycles have lies
    inside the range, however short it is.
    """

    readings_for_rank: Tensor  # `WindowTables` describes it.

    def __init__(self, config: WindowConfig, layout: Layout) -> None:
        super().__init__()
        self.config = config
        self.cycle = layout.cycle
        needed = torch.tensor(window_tables(layout).readings_for_rank, dtype=torch.float32)
        self.ranks = len(needed)
        self.register_buffer("readings_for_rank", needed, persistent=False)

    def forward(self, values: Tensor, readings: Readings) -> Bulk:
        """Measure `values`, which are the readings, or those less the known values' effects."""
        # The troughs of a series are the peaks of its negative, so one pass finds both.
        sides = rearrange([values, -values], "side series row -> series side row")
        kept = torch.where(readings.is_kept[:, None], sides, LOWEST)
        peaks = reduce(
            kept, "series side (cycle phase) -> series side cycle", "max", phase=self.cycle
        )
        ranked = peaks.topk(self.ranks).values
        # The more readings there are, the more of the highest peaks are left outside the range.
        is_outvoted = readings.voters[:, None] >= self.readings_for_rank
        ends = torch.where(is_outvoted, ranked, -LOWEST).amin(2)

        # The range also reaches as far as all of the newest readings do.
        lasting = torch.where(readings.is_newest[:, None], sides, -LOWEST).amin(2)
        high, negative_low = ends.maximum(lasting).split(1, 1)
        size = high.abs().maximum(negative_low.abs())
        # Under a steep trend the two ends can cross.
        width = (high + negative_low).abs() + self.config.least_width * size
        return Bulk(-negative_low, high, width, size)


def above_zero(divisor: Tensor) -> Tensor:
    """Keep a divisor positive. Graph optimisers would delete the addition of so small a number."""
    return divisor.clamp(min=TINY)


def beyond(values: Tensor, bulk: Bulk) -> Tensor:
    """Return how far each value lies outside the bulk, in the series' own units."""
    return (values - bulk.high).maximum(bulk.low - values).relu()
