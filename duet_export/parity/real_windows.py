"""Choosing the real windows for a gate that cannot afford them all."""

import numpy as np

from duet_core.data.arrays import Floats, Integers
from duet_core.data.schema import Scaler
from duet_core.data.windows import Windows

# At most this part of the chosen windows are extremes. The rest are drawn at random.
_PART_FOR_EXTREMES = 0.5


def telling_windows(windows: Windows, count: int, scaler: Scaler) -> Windows:
    """Return at most `count` windows: extremes, where float32 fails first, and a random draw."""
    if len(windows) <= count:
        return windows
    rankings = np.stack([np.argsort(measure) for measure in _measures(windows, scaler)])
    # The ends of every ranking come first, then the places next to the ends, and so on.
    from_both_ends = np.concatenate([rankings[:, ::-1], rankings])[:, :count]
    extremes = _without_repeats(from_both_ends.T.ravel())[: int(_PART_FOR_EXTREMES * count)]
    drawn = np.random.default_rng(0).permutation(len(windows))[:count]
    chosen = _without_repeats(np.concatenate([extremes, drawn]))[:count]
    return windows[np.sort(chosen)]


def _measures(windows: Windows, scaler: Scaler) -> list[Floats]:
    """Measure each window's history in several ways, from its rows and without copying it."""
    in_spreads = windows.values / scaler.std
    is_absent = np.isnan(in_spreads)
    sizes = np.nan_to_num(np.abs(in_spreads)).max(axis=1)
    jumps = np.nan_to_num(np.abs(np.diff(in_spreads, axis=0, prepend=in_spreads[:1]))).max(axis=1)
    first_rows = windows.starts
    last_rows = windows.last_rows
    lengths = last_rows + 1 - first_rows

    def mean_over_history(by_row: Floats) -> Floats:
        totals = np.concatenate([[0], by_row.cumsum()])
        return np.asarray((totals[last_rows + 1] - totals[first_rows]) / np.maximum(lengths, 1))

    level = mean_over_history(sizes)
    return [
        level,
        mean_over_history(jumps**2),  # This finds the roughest and the flattest window.
        sizes[last_rows] - level,  # The model cannot yet tell whether a last row is an outlier.
        mean_over_history((~is_absent).mean(axis=1)) * lengths,  # This counts the readings.
    ]


def _without_repeats(numbers: Integers) -> Integers:
    """Keep the first occurrence of each number, in order."""
    _, firsts = np.unique(numbers, return_index=True)
    return numbers[np.sort(firsts)]
