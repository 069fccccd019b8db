"""The inputs that a model cannot answer, in tables and arrays alike, and in NumPy alone."""

import math
from collections.abc import Sequence

import numpy as np

from duet_core.data.arrays import Booleans, Floats
from duet_core.data.schema import Range, Task
from duet_core.errors import DataError

MARGIN = 0.25  # of a known number's range, beyond which a model follows it no further
SENTINEL_ADVICE = "It seems to stand for a missing value; if it is real, change its last digit"
# What loggers and archives write for no reading. Real price caps, such as 999.99, are not here.
_CODES = [-99, -99.9, -99.99, -888, -998, -999.25, -999.99, -3276.8, -6999, -7777, -7999, -8888]
_CODES += [-9998, -9999.99, -(2**15), -666_666_666, 6553.5, 2**16 - 1, 2**32 - 1]
_EITHER_SIGN = [*(10 ** np.arange(3, 11) - 1), 999.9, 9999.9, 99_999.9, 2**15 - 1, 2**31 - 1]
_SENTINELS = np.sort([*_CODES, *_EITHER_SIGN, *np.negative(_EITHER_SIGN)]).astype(np.float32)
_FILL_VALUE = 1e20  # and above, as in NetCDF
_BELOW, _ABOVE = 2, 8  # widths of a range, beyond which such a value is no reading; spikes go up
BELOW_ZERO = -50.0  # in a column that never was, this far is no cold day
_RECENT, _OFTEN = 16, 0.2  # at least so many rows, and the share of them that make a level usual
_LONGEST_SPACING = 0.25  # of float32, as a share of a column's usual change


def rounded_outward(low: float, high: float) -> tuple[float, float]:
    """Widen a range to two digits of its width, so that a file gives away no cell of a table."""
    if not low < high:
        return low, high
    digits = 1 - math.floor(math.log10(high - low))
    # Rounded first, or 0.3 as float32 would lie above 0.3.
    least, most = (round(one * 10.0**digits, 3) for one in (low, high))
    return math.floor(least) / 10.0**digits, math.ceil(most) / 10.0**digits


def sentinels(values: Floats, learned: Sequence[Range] | None) -> Booleans:
    """Mark the cells of `[..., rows, columns]` that stand for a missing value.

    Such a cell holds a usual code, and lies far from its column's other values and learned range.
    """
    lowest, highest = (way.reduce(values, -2) for way in (np.fmin, np.fmax))
    if not ((lowest <= BELOW_ZERO) | _is_code(highest)).any():
        return np.zeros(values.shape, bool)
    is_code = _is_code(values) & (np.abs(values) <= np.finfo(np.float32).max)
    others = np.where(is_code | np.isinf(values), np.nan, values)
    low, high = (way.reduce(others, -2, keepdims=True) for way in (np.fmin, np.fmax))
    if learned:
        low = np.fmin(low, [one.low for one in learned])
        high = np.fmax(high, [one.high for one in learned])
    least, most = _plausible(low, high)
    # Beside one other value, such as a zero, it may be a fixed amount.
    return np.asarray(is_code & (low < high) & ((values < least) | (values > most)))


def _is_code(values: Floats) -> Booleans:
    with np.errstate(over="ignore"):
        nearest = np.searchsorted(_SENTINELS, rounded := values.astype(np.float32))
    is_listed = _SENTINELS.take(nearest, mode="clip") == rounded
    return np.asarray(is_listed | (np.abs(rounded) >= _FILL_VALUE))


def _plausible(low: Floats, high: Floats) -> tuple[Floats, Floats]:
    """Return the limits within which any value passes for a reading."""
    least, most = low - _BELOW * (high - low), high + _ABOVE * (high - low)
    return np.where(low >= 0, np.maximum(least, BELOW_ZERO), least), most


def check_precision(values: Floats, names: Sequence[str]) -> None:
    """Refuse `[..., rows, columns]` if float32 would round a column's changes away."""
    with np.errstate(all="ignore"):
        rounded = values.astype(np.float32)
        spacing, changes = np.spacing(np.abs(rounded[..., 1:, :])), np.abs(np.diff(values, axis=-2))
        moves = changes > 1e-6 * spacing  # a smaller change is only float64's own rounding
        lost = moves & (spacing > _LONGEST_SPACING * changes) & (rounded != values)[..., 1:, :]
    if (coarse := lost.sum(-2) > np.maximum(moves.sum(-2) / 2, 2)).any():
        *window, column = np.argwhere(coarse)[0]
        level = np.nanmedian(values[(*window, ..., column)])
        raise DataError(
            f"{names[column]!r} lies near {level:.3g}, where a model's float32 moves in steps of "
            f"{np.spacing(np.float32(abs(level))):.3g}, and its changes would be lost. Subtract "
            "its level or, for a meter, forecast its differences"
        )


class InputCheck:
    """Refuses the windows that a model cannot answer. Ordinary ones cost a few comparisons."""

    def __init__(self, task: Task) -> None:
        schema, self._lookback = task.schema, task.lookback
        self._schema, channels = schema, len(schema.channels)
        self._ranges = schema.ranges or (Range(-np.inf, np.inf, 0),) * channels
        low, high = np.array([(one.low, one.high) for one in self._ranges]).T
        self._low, self._high = np.full((2, len(schema.known)), [[-np.inf], [np.inf]])
        for index, own in enumerate(self._ranges[channels:]):
            if schema.known[index].kind == "number" and own.low < own.high:  # or it has no effect
                self._low[index], self._high[index] = own.low, own.high
        self._margin = MARGIN * (self._high - self._low)
        # Laid out as one window is, which NumPy compares several times faster than a row.
        limits = np.array(_plausible(low, high), np.float32)[:, None, None, :channels]
        self._least, self._most = limits.repeat(task.lookback, 2)
        self._under_zero = np.full(channels, -np.inf)  # clearly, for a channel that is clipped
        self._under_zero[[*task.clipped]] = -0.05 * high[[*task.clipped]]
        self._least[0, -1] = np.maximum(self._least[0, -1], self._under_zero)
        limits = np.array([self._low - self._margin, self._high + self._margin], np.float32)
        self._lowest, self._highest = limits[:, None, None].repeat(1 + task.horizon, 2)

    def without_sentinels(self, history: Floats) -> Floats:
        """Return a history of any length, with NaN in place of each sentinel."""
        learned = self._schema.ranges and self._ranges[: history.shape[-1]]
        return np.where(sentinels(history, learned), np.nan, history)

    def check_history(self, history: Floats, first: int = 0) -> None:
        """Refuse `[batch, lookback, channels]` for a sentinel, a new sign or lost precision."""
        if not np.count_nonzero((history < self._least) | (history > self._most)):
            return
        names = self._schema.channels
        if (found := sentinels(history, self._ranges[: len(names)])).any():
            window, row, channel = at = tuple(np.argwhere(found)[0])
            raise DataError(
                f"history holds {history[at]:.7g} (channel {names[channel]!r}, window "
                f"{first + window}, row {row - self._lookback}). {SENTINEL_ADVICE}. fill=True "
                "carries an earlier reading over it"
            )
        if (is_negative := (history[:, -3:] < self._under_zero).all(1).any(0)).any():
            raise DataError(
                f"{names[is_negative.argmax()]!r} has gone below zero, where the model clips it, "
                "as it never was in training. Train again with --no-non-negative"
            )
        check_precision(history, names)

    def beyond_range(self, known: Floats) -> Booleans:
        """Mark the known numbers that lie too far out to follow, `[batch, steps ahead, features]`.

        A forecast carries on from the recent rows. So a far value passes if those are near it, as
        in a drift, and after far ones no other does.
        """
        ahead, lowest, highest = known[:, self._lookback - 1 :], self._lowest, self._highest
        if ahead.shape[1] != lowest.shape[1]:  # another horizon
            lowest, highest = lowest[:, :1], highest[:, :1]
        beyond: Booleans = (ahead < lowest) | (ahead > highest)
        if np.count_nonzero(beyond):
            recent = known[:, : self._lookback][:, -max(ahead.shape[1], _RECENT) :].swapaxes(0, 1)
            near = sum(np.abs(ahead - row[:, None]) <= self._margin for row in recent)
            beyond = (beyond | beyond[:, :1]) & (near < _OFTEN * len(recent))
            beyond &= np.isfinite(ahead)  # which is refused by its own name
        return beyond[:, 1:]

    def describe_beyond(self, known: Floats, beyond: Booleans) -> str:
        """Say what is wrong with the first known number that `beyond_range` has marked."""
        window, step, column = np.argwhere(beyond)[0]
        values = known[window, self._lookback - 1 :, column]  # step 0 is the history's last row
        is_far = not self._lowest[0, 0, column] <= values[step + 1] <= self._highest[0, 0, column]
        step = step + 1 if is_far else 0
        return (
            f"the known column {self._schema.known[column].name!r} is {values[step]:.7g} at step "
            f"{step}, and the model learned its effect only from {self._low[column]:.6g} to "
            f"{self._high[column]:.6g}. Check its units, or train on rows that hold such values. "
            "To accept the forecast at the edge of that range, clip the column to it"
        )
