"""The rows that the stored regression reads, in units and groups like those of a window."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from duet_core.data.arrays import Booleans, Floats, Integers
from duet_core.data.known import Feature

# Rows are compared with others at their phase. Below so many rows a phase, on average, most have
# no other and would show no effect at all, so the season is ignored.
_FEWEST_ROWS_A_PHASE = 1.5
# The newest rows, this share of each entity's, test whether the older rows' effects hold.
_TESTED = 0.25
# A reading or an error counts as at most this many times the usual one.
FAR = 8.0
# This keeps divisions and logarithms finite. It is far below any error, in shares of a level.
TINY = 1e-12


class Rows(NamedTuple):
    """Rows of several entities, cut into stretches as long as a window."""

    values: Floats  # [rows, channels], in shares of their stretch's level; NaN where absent
    known: Floats  # [rows, features], scaled; NaN throughout a row that lacks any
    group: Integers  # [rows]: the rows of one phase in one stretch share a number
    entity: Integers  # [rows]
    is_tested: Booleans  # [rows]: it is among the newest of its entity
    season: int  # It is 1 where the rows are too few to use the table's.

    def scaled(self, features: Sequence[Feature]) -> "Rows":
        """Return these rows with their raw known values scaled, as a model reads them."""
        mean = np.array([feature.mean for feature in features])
        std = np.array([feature.std for feature in features])
        return self._replace(known=(self.known - mean) / std)

    def split_by(self, values: Floats) -> "Rows":
        """Return these rows with each group split by a column that has a few values."""
        labels = _numbered(values)
        return self._replace(group=_numbered(self.group * (labels.max() + 1) + labels))

    def changes_over_a_season(self, series: Floats) -> Floats:
        """Return each row less the one a season before, or NaN where its group has no such row."""
        season = self.season
        changes = np.full(len(series), np.nan)
        has_earlier = self.group[season:] == self.group[:-season]
        changes[season:] = np.where(has_earlier, series[season:] - series[:-season], np.nan)
        return changes


def sampled_rows(
    values: Floats, known: Floats, offsets: Integers, season: int, lookback: int, most_rows: int
) -> Rows:
    """Return the newest rows of evenly spaced entities, with each stretch in its own units."""
    lengths = np.minimum(np.diff(offsets), most_rows)
    every = max(int(lengths.sum()) // most_rows, 1)
    lengths = lengths[::every]
    ends = offsets[1:][::every]
    entity = np.repeat(np.arange(len(lengths)), lengths)
    age = np.cumsum(lengths)[entity] - 1 - np.arange(len(entity))
    chosen = ends[entity] - 1 - age

    # The oldest rows of an entity join the stretch after them, so that no stretch is short.
    last_stretch = np.maximum(lengths // lookback - 1, 0)
    stretch = _numbered(entity * most_rows + np.minimum(age // lookback, last_stretch[entity]))
    sampled_known = known[chosen].astype(float)
    has_known = np.isfinite(sampled_known).all(1, keepdims=True)
    sampled = np.where(has_known, values[chosen].astype(float), np.nan)
    for channel in sampled.T:
        channel /= _levels(channel, stretch)

    group = _numbered(stretch * season + age % season)
    if len(group) < _FEWEST_ROWS_A_PHASE * (group.max() + 1):
        group = stretch
        season = 1
    return Rows(
        values=sampled,
        known=np.where(has_known, sampled_known, np.nan),
        group=group,
        entity=entity,
        is_tested=age < _TESTED * lengths[entity],
        season=season,
    )


def _numbered(labels: Integers | Floats) -> Integers:
    """Replace the labels by 0, 1, 2 and so on, in their order."""
    return np.unique(labels, return_inverse=True)[1]


def _levels(series: Floats, stretch: Integers) -> Floats:
    """Return the mean absolute value of each row's stretch, or NaN where that is zero.

    As in a window, a far reading counts only as a fairly far one.
    """
    is_seen = np.isfinite(series)
    sizes = np.where(is_seen, np.abs(series), 0)
    is_nonzero = sizes > 0
    log_sizes = np.log(np.where(is_nonzero, sizes, 1))
    typical = np.exp(group_means(log_sizes, is_nonzero, stretch))
    levels = group_means(np.minimum(sizes, FAR * typical), is_seen, stretch)
    return np.where(levels > 0, levels, np.nan)


def group_means(series: Floats, weights: Floats | Booleans, group: Integers) -> Floats:
    """Return the weighted mean of each row's group, or the mean of its marked rows."""
    totals = np.bincount(group, series * weights)
    return np.asarray((totals / (np.bincount(group, weights) + TINY))[group])
