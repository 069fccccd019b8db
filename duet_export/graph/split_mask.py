"""The channel mask in split float32, which decides near-ties as float64 does.

TensorRT has no float64, so this is its finer mask. It needs no tensor of channels^2 x bins values.
A number is kept as `high + low`. Each row's high parts are whole multiples of one power of two, and
so few digits long that their products and sums are exact in any order (Ozaki et al., 2012). Only
the small terms with a low part are rounded.
"""

import math
from typing import NamedTuple

import numpy as np

from duet_core.config import ModelConfig
from duet_core.data.arrays import Floats
from duet_core.data.schema import Scaler
from duet_export.graph import pairs
from duet_export.graph.builder import Value
from duet_export.graph.folding import half_fourier, split_mean
from duet_export.graph.precision import Float32Layers
from duet_export.graph.spectrum import halves

# A row's high parts have a length of at most 2^10 steps, and a constant's have 2^12. Their product
# leaves two of float32's 24 bits spare for sums.
_ROW_BITS = 10
_CONSTANT_BITS = 12

# A row's length is rounded up to one of these. Its square overflows float32 beyond the last.
_POWERS_OF_TWO = 2.0 ** np.arange(-40, 64)

# This stands in for a magnitude of zero in a denominator, whose numerator is then zero too.
_LEAST_MAGNITUDE = 1e-30


class SplitFloat(NamedTuple):
    """A number that is kept as the sum of two float32 tensors."""

    high: Value
    low: Value

    @property
    def rounded(self) -> Value:
        """The number as one float32."""
        return self.high + self.low

    def shortened(self, step: Value | None = None) -> "SplitFloat":
        """Return the same number, with `high` a multiple of `step`: by default, each row's step."""
        whole = self.rounded
        high = _to_multiple(whole, _row_step(whole) if step is None else step)
        return SplitFloat(high, self.high - high + self.low)

    def times(self, factor: Floats) -> "SplitFloat":
        """Multiply a `shortened` number by a constant."""
        short = _shortened_constant(factor, np.abs(factor))
        low = self.high * (factor - short) + self.low * factor
        return SplitFloat(self.high * short, low)

    def through(self, matrix: Floats, written: Value | None = None) -> "SplitFloat":
        """Multiply a `shortened` number by a matrix, which may be `written` already."""
        short = _shortened_constant(matrix, np.linalg.norm(matrix, axis=0))
        low = self.high @ (matrix - short) + self.low @ (matrix if written is None else written)
        return SplitFloat(self.high @ short, low)

    def plus(self, term: Value) -> "SplitFloat":
        """Add a term, and keep what the addition rounds away, as in Dekker's two-sum."""
        total = self.high + term
        rounded_away = term - (total - self.high)
        return SplitFloat(total, self.low + rounded_away)


def keep_in_split_float32(
    layers: Float32Layers, config: ModelConfig, scaler: Scaler, raw: Value
) -> Value:
    """Decide which pairs to keep, from the raw `[batch, channels, lookback]`."""
    spectra = _magnitudes(_scaled(raw, scaler), config.lookback)
    metric = layers.weights["mask.metric"].astype(np.float64)
    projected = spectra.through(metric, layers.weight("mask.metric"))
    half_distances = _half_distances(projected, config.channels, config.bins)

    limit = _nearest(half_distances, config.channels).times(np.array(pairs.reach(config)))
    slack = pairs.slack(config, projected.rounded, scale=0.5)
    # The high parts cancel first, so that the low parts decide a near-tie.
    return half_distances.high - limit.high + half_distances.low < limit.low + slack


def _to_multiple(value: Value, step: Value) -> Value:
    return (value / step).op("Round") * step


def _row_step(rows: Value) -> Value:
    """Return the power of two in whose multiples each row has a length of `_ROW_BITS` bits."""
    length = rows.reduce("SumSquare").sqrt()
    # The power is found by comparisons, since no GPU's Pow need be exact.
    reached = (length > _POWERS_OF_TWO / 2).cast(np.float32) * _POWERS_OF_TWO
    return reached.reduce("Max").maximum(_POWERS_OF_TWO[0]) * 2.0**-_ROW_BITS


def _power_of_two_above(values: Floats) -> Floats:
    _, exponents = np.frexp(values)
    return np.asarray(np.ldexp(1.0, exponents))


def _shortened_constant(constant: Floats, size: Floats) -> Floats:
    step = _power_of_two_above(size) * 2.0**-_CONSTANT_BITS
    return np.asarray((constant / step).round() * step)


def _scaled(raw: Value, scaler: Scaler) -> SplitFloat:
    """Convert the raw history to scaled units, with none of float32's rounding."""
    unit = _power_of_two_above(scaler.std)[:, None]  # Dividing by it is exact.
    values = raw * (1 / unit)
    mean, mean_remainder = map(raw.like, split_mean(scaler.mean[:, None] / unit))
    step = _row_step(values - mean)
    values_high = _to_multiple(values, step)
    mean_high = _to_multiple(mean, step)
    mean_low = mean - mean_high + mean_remainder
    centred = SplitFloat(values_high - mean_high, (values - values_high) - mean_low)
    return centred.times(unit / scaler.std[:, None]).shortened()


def _magnitudes(series: SplitFloat, steps: int) -> SplitFloat:
    """Write the amplitude spectra of `[batch, channels, steps]`."""
    cosine, sine = half_fourier(steps)
    early_high, late_high = halves(series.high, 2, steps)
    early_low, late_low = halves(series.low, 2, steps)
    real = SplitFloat(early_high + late_high, early_low + late_low).through(cosine)
    imaginary = SplitFloat(early_high - late_high, early_low - late_low).through(sine)

    rough = (real.rounded * real.rounded + imaginary.rounded * imaginary.rounded).sqrt()
    step = _row_step(rough)
    high = _to_multiple(rough, step)
    real = real.shortened(step)
    imaginary = imaginary.shortened(step)
    # magnitude - high = (magnitude^2 - high^2) / (magnitude + high), whose large terms are exact.
    large_terms = real.high * real.high + imaginary.high * imaginary.high - high * high
    small_real = real.low * (real.high + real.rounded)
    small_imaginary = imaginary.low * (imaginary.high + imaginary.rounded)
    numerator = large_terms + (small_real + small_imaginary)
    return SplitFloat(high, numerator / (rough + high).maximum(_LEAST_MAGNITUDE))


def _half_distances(projected: SplitFloat, channels: int, bins: int) -> SplitFloat:
    """Write half of each squared distance. Near copies cancel so far that a row is cut in four."""
    step = _row_step(projected.rounded)
    first, rest = projected.shortened(step)
    # An entry of `rest` is at most half a step, so its length is at most sqrt(bins) / 2 steps.
    finer = 2.0 ** (math.ceil(math.log2(bins) / 2) - 1 - _ROW_BITS)
    second = _to_multiple(rest, step * finer)
    tail = rest - second
    third = _to_multiple(tail, step * finer**2)
    fourth = tail - third

    def paired(left: Value, right: Value) -> Value:
        """Write `(left_i - left_j) . (right_i - right_j)` for every pair i, j."""
        product = left @ right.transpose(0, 2, 1)
        one_way = pairs.diagonal(product, channels).reshape(-1, channels, 1) - product
        return one_way + one_way.transpose(0, 2, 1)

    # These are the terms of (first + second + tail)^2 / 2. Only the smallest are rounded.
    largest = paired(first, first * 0.5)
    large = paired(first, second)
    middling = paired(second, second * 0.5) + paired(first, third)
    smallest = paired(fourth, first) + paired(tail, second + tail * 0.5)
    return SplitFloat(largest, smallest).plus(large).plus(middling)


def _nearest(distances: SplitFloat, channels: int) -> SplitFloat:
    """Write each channel's least distance to another, `shortened`, as `[batch, channels, 1]`."""
    far = pairs.far_from_itself(distances.high, channels)
    roughly = (distances.rounded + far).reduce("Min")
    # `_row_step` squares what it is given, which could overflow, so it is given the root.
    root_step = _row_step(roughly.relu().sqrt())
    high = _to_multiple(roughly, root_step * root_step * 2.0**_ROW_BITS)
    low = (distances.high - high + distances.low + far).reduce("Min")
    return SplitFloat(high, low)
