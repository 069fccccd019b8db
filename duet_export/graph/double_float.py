"""Arithmetic about a thousand times finer than float32, from float32 operations alone.

A number is kept as `high + low`. Each row's high parts are whole multiples of one power of two,
and so few digits long that their products and sums are exact, in any order of summation (Ozaki
et al., 2012). Only terms with a low part are rounded, and those are small.
"""

from typing import NamedTuple

import numpy as np

from duet_core.data.arrays import Floats
from duet_export.graph.builder import Value

ROW_BITS = 10  # a row's high parts have a length of at most 2^10 steps
_CONSTANT_BITS = 12  # the two, and two spare bits for sums, fit float32's 24
_POWERS = 2.0 ** np.arange(-40, 64)


class DoubleFloat(NamedTuple):
    """A number that is kept as the sum of two float32 tensors."""

    high: Value
    low: Value

    @property
    def rounded(self) -> Value:
        """The number as one float32."""
        return self.high + self.low

    def shortened(self, step: Value | None = None) -> "DoubleFloat":
        """The same number, with `high` a multiple of `step`: by default, each row's own."""
        whole = self.rounded
        high = to_multiple(whole, row_step(whole) if step is None else step)
        return DoubleFloat(high, self.high - high + self.low)

    def times(self, factor: Floats) -> "DoubleFloat":
        """Multiply by a constant. The number must have been `shortened`."""
        short = _shorten(factor, np.abs(factor))
        return DoubleFloat(self.high * short, self.high * (factor - short) + self.low * factor)

    def through(self, matrix: Floats, written: Value | None = None) -> "DoubleFloat":
        """Multiply a `shortened` number by a matrix, which may be `written` already."""
        short = _shorten(matrix, np.linalg.norm(matrix, axis=0))
        low = self.high @ (matrix - short) + self.low @ (matrix if written is None else written)
        return DoubleFloat(self.high @ short, low)

    def plus(self, term: Value) -> "DoubleFloat":
        """Keeps what the addition rounds away, as in Dekker's two-sum."""
        total = self.high + term
        return DoubleFloat(total, self.low + (term - (total - self.high)))


def to_multiple(value: Value, step: Value) -> Value:
    """Round to the nearest multiple of `step`."""
    return (value / step).op("Round") * step


def row_step(rows: Value) -> Value:
    """A power of two for each row, found by comparison, since no GPU's Pow need be exact."""
    length = rows.reduce("SumSquare").sqrt()
    reached = (length > _POWERS / 2).cast(np.float32) * _POWERS
    return reached.reduce("Max").op("Max", _POWERS[0]) * 2.0**-ROW_BITS


def power_of_two_above(values: Floats) -> Floats:
    """Return the smallest power of two above each value."""
    return np.asarray(np.ldexp(1.0, np.frexp(values)[1]))


def _shorten(constant: Floats, size: Floats) -> Floats:
    step = power_of_two_above(size) * 2.0**-_CONSTANT_BITS
    return np.asarray((constant / step).round() * step)
