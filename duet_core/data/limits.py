"""The inputs that a model cannot answer, in tables and arrays alike, and in NumPy alone.

Four things are refused: a code that stands for a missing value, changes too fine for float32, a
channel below a floor that training fixed, and a known number far outside the range in which its
effect was learned. Any other value gets a forecast, though `scoring/ranges.py` may warn of it.
"""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from duet_core.data.arrays import Booleans, Floats, Integers
from duet_core.data.schema import Range, Task
from duet_core.errors import DataError
from duet_core.messages import option

# A model follows a known number past its learned range by this share of that range's width.
MARGIN = 0.25

# Loggers and archives write these for no reading. Real price caps, such as 999.99, are left out.
_NEGATIVE_CODES = (-99, -99.9, -99.99, -888, -998, -999.25, -999.99, -6999, -7777, -7999, -8888)
_LONG_NEGATIVE_CODES = (-9998, -9999.99, -666_666_666)
# These are the ends of 16-bit and 32-bit integers, some of them in tenths.
_INTEGER_ENDS = (-(2**15), -3276.8, 2**16 - 1, 6553.5, 2**32 - 1)
_NINES = tuple(10**digits - 1 for digits in range(3, 11))
_CODES_OF_EITHER_SIGN = (*_NINES, 999.9, 9999.9, 99_999.9, 2**15 - 1, 2**31 - 1)
_CODES = np.sort(
    [
        *_NEGATIVE_CODES,
        *_LONG_NEGATIVE_CODES,
        *_INTEGER_ENDS,
        *_CODES_OF_EITHER_SIGN,
        *np.negative(_CODES_OF_EITHER_SIGN),
    ]
).astype(np.float32)
# NetCDF files mark a missing value with a number of at least this size.
_SMALLEST_FILL_VALUE = 1e20

# A code passes for a reading within so many widths of its column's range. Real spikes mostly go
# up, so the limit above is the wider one.
_PLAUSIBLE_WIDTHS_BELOW = 2
_PLAUSIBLE_WIDTHS_ABOVE = 8

# A column that was never negative may turn so, as a temperature does in winter, but not this far.
# Every negative code lies below this too.
BELOW_ZERO = -50.0

# A clipped channel has really turned negative when so many last rows all lie below zero, by this
# share of its highest value. Less than that is a sensor's noise.
_NEGATIVE_ROWS = 3
_CLEARLY_NEGATIVE = 0.05

# A known number outside its range has drifted there if this share of the recent rows lie near it.
# The recent rows are a horizon's worth, and at least the fewest given here.
_DRIFTED_SHARE = 0.2
_FEWEST_RECENT_ROWS = 16

# Float32 loses a change if its spacing there is over this share of that change.
_COARSEST_SPACING = 0.25
# A change below this share of float32's spacing is only float64's own rounding.
_ROUNDING_OF_FLOAT64 = 1e-6
# So many lost changes can be chance, however short the column.
_LOST_BY_CHANCE = 2
# A table is screened so many values at a time, which stay in a core's cache.
_VALUES_SCREENED_AT_ONCE = 2**15

_FLOAT32 = np.finfo(np.float32)


def rounded_outward(low: float, high: float) -> tuple[float, float]:
    """Widen a range to two digits of its width, so that a file gives away no cell of a table."""
    if not low < high:
        return low, high
    decimals = 1 - math.floor(math.log10(high - low))
    scale = 10.0**decimals
    # Each end is rounded first, because 0.3 as float32 lies just above 0.3.
    rounded_low = math.floor(round(low * scale, 3)) / scale
    rounded_high = math.ceil(round(high * scale, 3)) / scale
    return rounded_low, rounded_high


def is_code(values: Floats) -> Booleans:
    """Mark the values that are commonly written for no reading, such as -999."""
    with np.errstate(over="ignore"):
        rounded = values.astype(np.float32)
    nearest_code = _CODES.take(np.searchsorted(_CODES, rounded), mode="clip")
    return np.asarray((nearest_code == rounded) | (np.abs(rounded) >= _SMALLEST_FILL_VALUE))


def sentinels(values: Floats, learned: Sequence[Range] | None) -> Booleans:
    """Mark the cells of `[..., rows, columns]` that stand for a missing value.

    Such a cell holds a usual code, and lies far from its column's other values and learned range.
    """
    lowest = np.fmin.reduce(values, axis=-2)
    highest = np.fmax.reduce(values, axis=-2)
    if not ((lowest <= BELOW_ZERO) | is_code(highest)).any():
        return np.zeros(values.shape, bool)

    holds_code = is_code(values) & (np.abs(values) <= _FLOAT32.max)
    others = np.where(holds_code | np.isinf(values), np.nan, values)
    low = np.fmin.reduce(others, axis=-2, keepdims=True)
    high = np.fmax.reduce(others, axis=-2, keepdims=True)
    if learned:
        low = np.fmin(low, [column.low for column in learned])
        high = np.fmax(high, [column.high for column in learned])
    least, most = _plausible_limits(low, high)
    # Beside only one other value, such as a zero, a code may be a fixed amount.
    others_vary = low < high
    return np.asarray(holds_code & others_vary & ((values < least) | (values > most)))


def _plausible_limits(low: Floats, high: Floats) -> tuple[Floats, Floats]:
    """Return the limits within which any value passes for a reading of a column in this range."""
    width = high - low
    least = low - _PLAUSIBLE_WIDTHS_BELOW * width
    most = high + _PLAUSIBLE_WIDTHS_ABOVE * width
    return np.where(low >= 0, np.maximum(least, BELOW_ZERO), least), most


def check_precision(values: Floats, names: Sequence[str]) -> None:
    """Refuse `[..., rows, columns]` if float32 would round most of a column's changes away."""
    with np.errstate(all="ignore"):
        rounded = values.astype(np.float32)
        spacing = np.spacing(np.abs(rounded[..., 1:, :]))
        changes = np.abs(np.diff(values, axis=-2))
        has_moved = changes > _ROUNDING_OF_FLOAT64 * spacing
        is_inexact = (rounded != values)[..., 1:, :]
        is_lost = has_moved & is_inexact & (spacing > _COARSEST_SPACING * changes)
    most_lost = np.maximum(has_moved.sum(axis=-2) / 2, _LOST_BY_CHANCE)
    is_too_coarse = is_lost.sum(axis=-2) > most_lost
    if not is_too_coarse.any():
        return
    *window, column = np.argwhere(is_too_coarse)[0]
    level = np.nanmedian(values[(*window, ..., column)])
    raise DataError(
        f"{names[column]!r} lies near {level:.3g}, where a model's float32 moves in steps of "
        f"{np.spacing(np.float32(abs(level))):.3g}, and its changes would be lost. Subtract "
        "its level or, for a meter, forecast its differences"
    )


def check_precision_by_entity(values: Floats, offsets: Integers, names: Sequence[str]) -> None:
    """Run `check_precision` on each entity of `[rows, columns]`, whose rows start at `offsets`.

    One cheap pass finds the few entities that have changes small enough to be lost.
    """
    rows_with_small_change = [np.zeros(0, np.int64)]
    block_rows = max(_VALUES_SCREENED_AT_ONCE // values.shape[1], 1)
    for start in range(0, len(values), block_rows):
        block = values[start : start + block_rows + 1]
        with np.errstate(all="ignore"):
            changes = np.abs(np.diff(block, axis=0))
            largest_spacing = np.maximum(np.abs(block[1:]), _FLOAT32.tiny) * _FLOAT32.eps
        # The factor of 2 allows for the rounding of the value itself.
        is_small = (changes > 0) & (_COARSEST_SPACING * changes < 2 * largest_spacing)
        rows_with_small_change.append(start + 1 + np.nonzero(is_small)[0])
    owners = np.searchsorted(offsets, np.concatenate(rows_with_small_change), "right") - 1
    for entity in np.flatnonzero(np.bincount(owners) > _LOST_BY_CHANCE):
        check_precision(values[offsets[entity] : offsets[entity + 1]], names)


class InputCheck:
    """Refuses the windows that a model cannot answer. Ordinary ones cost a few comparisons."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self._names = task.schema.channels
        channels = len(self._names)
        ranges = task.schema.ranges or (Range(-np.inf, np.inf, 0),) * channels
        self._channel_ranges = ranges[:channels]
        self._set_history_limits()
        self._set_known_limits(ranges[channels:])

    def _set_history_limits(self) -> None:
        low = np.array([channel.low for channel in self._channel_ranges])
        high = np.array([channel.high for channel in self._channel_ranges])
        clipped = list(self.task.clipped)
        self._clearly_negative = np.full(len(low), -np.inf)
        self._clearly_negative[clipped] = -_CLEARLY_NEGATIVE * high[clipped]

        least, most = _plausible_limits(low, high)
        self._least_usual = _for_each_row(least, self.task.lookback)
        self._most_usual = _for_each_row(most, self.task.lookback)
        # A negative last row is unusual too, so that the check of the sign gets to run.
        self._least_usual[0, -1] = np.maximum(least, self._clearly_negative)

    def _set_known_limits(self, column_ranges: Sequence[Range]) -> None:
        features = self.task.schema.known
        self._known_low = np.full(len(features), -np.inf)
        self._known_high = np.full(len(features), np.inf)
        for index, learned in enumerate(column_ranges):
            # Any value will do for a number that has no effect, as one that never varied has none.
            has_effect = learned.low < learned.high and index not in self.task.idle_known
            if features[index].kind == "number" and has_effect:
                self._known_low[index] = learned.low
                self._known_high[index] = learned.high
        self._known_margin = MARGIN * (self._known_high - self._known_low)
        rows = 1 + self.task.horizon  # The history's last row is checked too.
        self._least_known = _for_each_row(self._known_low - self._known_margin, rows)
        self._most_known = _for_each_row(self._known_high + self._known_margin, rows)

    def is_usual(self, history: Floats) -> bool:
        """Tell whether `[batch, lookback, channels]` lies where no check can find fault."""
        return not np.count_nonzero((history < self._least_usual) | (history > self._most_usual))

    def find_sentinels(self, history: Floats) -> Booleans:
        """Mark the cells of a history of any length that stand for a missing value."""
        schema = self.task.schema
        found = sentinels(history, self._channel_ranges if schema.ranges else None)
        # Training was told that these values are real. One that is no number matches no cell.
        real_values = schema.reading.real if schema.reading else ()
        for text in real_values:
            with suppress(ValueError), np.errstate(over="ignore"):
                found &= history.astype(np.float32) != np.float32(text)
        return found

    def refuse_sentinels(self, history: Floats, first_window: int = 0) -> None:
        """Refuse `[batch, lookback, channels]` if a cell stands for a missing value.

        `first_window` is the number that a message gives to the first of these windows.
        """
        found = self.find_sentinels(history)
        if not found.any():
            return
        window, row, channel = np.argwhere(found)[0]
        raise DataError(
            f"history holds {history[window, row, channel]:.7g} (channel "
            f"{self._names[channel]!r}, window {first_window + window}, row "
            f"{row - self.task.lookback}). It seems to stand for a missing value, and "
            f"{option('fill', True)} carries an earlier reading over it. If it is real, change its "
            f"last digit, or name it with {option('real')} when you train"
        )

    def check_history(self, history: Floats) -> None:
        """Refuse `[batch, lookback, channels]` for a new sign or for lost precision."""
        if self.is_usual(history):
            return
        stays_negative = (history[:, -_NEGATIVE_ROWS:] < self._clearly_negative).all(axis=1)
        if stays_negative.any():
            channel = stays_negative.any(axis=0).argmax()
            raise DataError(
                f"{self._names[channel]!r} has gone below zero, where the model clips it, as it "
                f"never was in training. Train again with {option('non_negative', False)}"
            )
        check_precision(history, self._names)

    def beyond_range(self, known: Floats) -> Booleans:
        """Mark the known numbers that lie too far out to follow, `[batch, steps ahead, features]`.

        A forecast carries on from the recent rows. So a far value passes if those are near it, as
        in a drift. After a far last row, only values near the recent rows pass.
        """
        lookback = self.task.lookback
        ahead = known[:, lookback - 1 :]  # Its step 0 is the history's last row.
        is_far = self._is_far(ahead)
        if not np.count_nonzero(is_far):
            return is_far[:, 1:]

        recent = known[:, :lookback][:, -max(ahead.shape[1], _FEWEST_RECENT_ROWS) :]
        rows_near = np.zeros(ahead.shape, np.int64)
        for row in recent.swapaxes(0, 1):
            rows_near += np.abs(ahead - row[:, None]) <= self._known_margin
        rows_present = np.maximum(np.isfinite(recent).sum(axis=1, keepdims=True), 1)
        has_drifted = rows_near >= _DRIFTED_SHARE * rows_present
        is_suspect = is_far | is_far[:, :1]
        # A value that is not finite is refused elsewhere, with a message of its own.
        is_beyond: Booleans = is_suspect & ~has_drifted & np.isfinite(ahead)
        return is_beyond[:, 1:]

    def _is_far(self, ahead: Floats) -> Booleans:
        """Mark the known numbers outside their limits, from the history's last row onwards."""
        least = self._least_known
        most = self._most_known
        if ahead.shape[1] != least.shape[1]:
            # This is another horizon than the model's, so one row of limits serves every step.
            least = least[:, :1]
            most = most[:, :1]
        is_far: Booleans = (ahead < least) | (ahead > most)
        return is_far

    def refuse_far_known(self, known: Floats) -> None:
        """Refuse `[batch, lookback + steps, features]` if `beyond_range` marks any of it."""
        if not np.count_nonzero(self._is_far(known[:, self.task.lookback - 1 :])):
            return
        beyond = self.beyond_range(known)
        if beyond.any():
            raise DataError(self.describe_beyond(known, beyond))

    def clip_known(self, known: Floats) -> Floats:
        """Return a copy that would not be refused, with the numbers at fault moved to their limits.

        A number that has drifted stays as it is, and so does every row before the history's last.
        """
        lookback = self.task.lookback
        at_limits = known.clip(self._least_known[:, :1], self._most_known[:, :1])
        clipped = known.copy()
        # A far last row puts the steps after it in doubt, so it moves first, and may clear them.
        has_fault = self.beyond_range(clipped).any(axis=1)
        np.copyto(clipped[:, lookback - 1], at_limits[:, lookback - 1], where=has_fault)
        np.copyto(clipped[:, lookback:], at_limits[:, lookback:], where=self.beyond_range(clipped))
        return clipped

    def describe_beyond(self, known: Floats, beyond: Booleans) -> str:
        """Say what is wrong with the first known number that `beyond_range` has marked."""
        window, steps_before, column = np.argwhere(beyond)[0]
        values = known[window, self.task.lookback - 1 :, column]
        step = steps_before + 1
        if self._least_known[0, 0, column] <= values[step] <= self._most_known[0, 0, column]:
            # That value is in range, so the far one is in the history's last row.
            step = 0
        return (
            f"the known column {self.task.schema.known[column].name!r} is {values[step]:.7g} at "
            f"step {step}, and the model learned its effect only from "
            f"{self._known_low[column]:.6g} to {self._known_high[column]:.6g}. Check its units, or "
            "train on rows that hold such values. To accept the forecast at the edge of that "
            "range, clip the column to it"
        )


def _for_each_row(limits: Floats, rows: int) -> Floats:
    """Lay each column's limit out as one window, `[1, rows, columns]`.

    NumPy compares arrays of one shape several times faster than it broadcasts a row.
    """
    return np.tile(limits.astype(np.float32), (1, rows, 1))
