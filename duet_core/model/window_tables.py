"""The fixed tables with which a raw window is read, in NumPy alone. Every form shares them."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from duet_core.data.arrays import Floats
from duet_core.model.lags import Layout, mean_of

# The bulk leaves out the highest of so many cycles' peaks, and the lowest of their troughs.
_CYCLES_PER_OUTLIER = 4
# A phase's weight in its usual value has halved at this age, in cycles.
_PROFILE_HALF_AGE = 8
# A cycle's weight in another's level falls with this power of their distance. Unlike an
# exponential, it never rounds to zero, so that even the furthest empty cycle gets a level.
_LEVEL_FALL = 4
# Only a long season of at most a week's cycles can make a size recur. With a year, a change of
# units would count for a year after it.
_MOST_RECURRING_CYCLES = 7
# A size recurs when so many seasons in a row have it at one phase.
RECURRENCES = 3
# This stands for "no reading" in a maximum. It is finite, as some runtimes mishandle infinities.
LOWEST = -1e37
# This keeps a division by an empty sum, or by the width of a window of zeros, finite.
TINY = 1e-30
# This is far below what any one row adds to a sum. It keeps a constant column's system finite.
NO_INFORMATION = 1e-9
# The share of outliers is multiplied by this before a softsign, so that one row in 20 gives 0.5.
OUTLIER_GAIN = 20.0
# Logarithms are divided by this before the network reads them, which brings them near 1.
LOG_SCALE = 4.0


class WindowTables(NamedTuple):
    """The tables for one layout."""

    # [ranks]: with so many readings, the bulk ends at the peak of this rank, where 0 is highest.
    readings_for_rank: Floats
    recurring_lags: tuple[int, ...]  # A size that recurs at one of these lags is no burst.
    excusing_lags: tuple[int, ...]  # An outlier is excused by a like one, so many rows away.
    level_kernel: Floats  # [cycles, cycles]: the weight of each cycle in each cycle's level
    profile_weights: Floats  # [cycles]: the weight of each cycle in a phase's usual value
    age_bands: Floats  # [rows, AGE_BANDS]: means over stretches of the past
    regression_weights: Floats  # [rows - 1]: how much the regression counts each pair of rows


@lru_cache(maxsize=8)
def window_tables(layout: Layout) -> WindowTables:
    """Build the tables for raw windows of this layout."""
    excusing_lags = [layout.cycle] if layout.has_season else []
    recurring_lags = [layout.cycle]
    if layout.has_long_season:
        excusing_lags.append(layout.long_season)
        fits_the_window = RECURRENCES * layout.long_cycles <= layout.cycles
        if fits_the_window and layout.long_cycles <= _MOST_RECURRING_CYCLES:
            recurring_lags.append(layout.long_season)

    cycles = np.arange(layout.cycles)
    distance = np.abs(cycles[:, None] - cycles)
    age_of_pair = np.arange(layout.rows - 1)[::-1]
    return WindowTables(
        readings_for_rank=_readings_for_rank(layout),
        recurring_lags=tuple(recurring_lags),
        excusing_lags=tuple(excusing_lags),
        level_kernel=(1.0 + distance) ** -_LEVEL_FALL,
        profile_weights=1 / (1 + cycles[::-1] / _PROFILE_HALF_AGE),
        age_bands=_age_bands(layout),
        # The oldest rows count about a seventh as much as the newest.
        regression_weights=np.exp(-2 * age_of_pair / layout.rows),
    )


def _readings_for_rank(layout: Layout) -> Floats:
    """Return how many readings a window needs to leave 0, 1, 2 and more peaks outside its bulk.

    The first peak takes over two cycles of readings. With only two, a sale in one and a refund in
    the other would leave a bulk of no width. The second takes seven cycles, and each later one
    takes four more.
    """
    later_ranks = np.arange(2 * _CYCLES_PER_OUTLIER - 1, layout.cycles + 1, _CYCLES_PER_OUTLIER)
    return np.array([0, 2 * layout.cycle + 1, *(later_ranks * layout.cycle)], float)


def _age_bands(layout: Layout) -> Floats:
    """Return means over the newest rows, over cycles of growing age, and over long seasons."""

    def cycles_back(first: int, last: int) -> Floats:
        return mean_of(range((first - 1) * layout.cycle + 1, last * layout.cycle + 1), layout.rows)

    bands = [mean_of([1], layout.rows), mean_of([2, 3], layout.rows)]
    # The spans double, up to the 23 cycles that the pretrained head reads.
    bands += [cycles_back(*span) for span in ((1, 1), (2, 2), (3, 4), (5, 8), (9, 16), (17, 23))]
    # These are the cycles that the origin was in, one, two and three long seasons ago.
    origins = [seasons * layout.long_cycles + 1 for seasons in (1, 2, 3)]
    bands += [cycles_back(origin, origin) for origin in origins]
    return np.stack(bands, 1)
