"""The channel mask, the graph's second step function. Never below float32.

TensorRT has no float64, so its finer mask is in split float32. That needs no tensor of N^2 F
values, and decides near-ties as float64 does. A number is kept as `high + low`. Each row's high
parts are whole multiples of one power of two, and so few digits long that their products and sums
are exact in any order (Ozaki et al., 2012). Only the small terms with a low part are rounded.
"""

import math
from typing import NamedTuple

import numpy as np

from duet_core.config import ModelConfig
from duet_core.data.arrays import Floats
from duet_core.data.schema import Scaler
from duet_core.model.constants import DISTANCE_EPSILON, DISTANCE_FLOOR, MAX_PROBABILITY
from duet_export.formats.framing import MASK
from duet_export.formats.metadata import Metadata
from duet_export.graph.builder import Value
from duet_export.graph.folding import half_fourier, split_mean
from duet_export.graph.mask_form import MaskForm, mask_form
from duet_export.graph.precision import Float32Layers
from duet_export.graph.weights import count_segments

ROW_BITS = 10  # a row's high parts have a length of at most 2^10 steps
_CONSTANT_BITS = 12  # the two, and two spare bits for sums, fit float32's 24
_POWERS = 2.0 ** np.arange(-40, 64)


def channel_mask(layers: Float32Layers, metadata: Metadata, raw: Value, series: Value) -> Value:
    """`[batch, channels, channels]` of ones and zeros. `series` is `raw`, scaled."""
    form = mask_form(metadata)
    if form is MaskForm.SPLIT:
        keep = split_keep(layers, metadata, raw)
    elif form.in_float64:
        mean, std = metadata.scaling.mean[:, None], metadata.scaling.std[:, None]
        keep = _keep(layers, metadata, (raw.cast(np.float64) - mean) / std)
    else:
        keep = _keep(layers, metadata, series)
    return layers.graph.named(keep.cast(np.float32), MASK)


def _keep(layers: Float32Layers, metadata: Metadata, series: Value) -> Value:
    config, form = metadata.model, mask_form(metadata)
    spectra = magnitudes(series.reshape(-1, config.lookback), config.lookback)
    metric = layers.exact("mask.metric", series.dtype)
    projected = (spectra @ metric).reshape(-1, config.channels, config.bins)
    if form is MaskForm.PAIRS:
        return _keep_by_pairs(metadata, projected)
    if form.by_differences:
        distances, unit = direct(projected, config), 1.0
    else:
        distances, unit = half_gram(projected, config).cast(series.dtype), 0.5

    others = distances + far_from_itself(series, config.channels)
    nearest = others.reduce("Min").relu()
    # p > threshold without a division. The epsilon stays on its own side of the comparison,
    # because graph optimisers delete the addition of so small a number.
    reach = MAX_PROBABILITY / config.threshold
    lengths = projected.reduce("SumSquare") + DISTANCE_EPSILON / DISTANCE_FLOOR
    slack = lengths * ((reach - 1) * DISTANCE_FLOOR * unit)
    return distances - nearest * reach < slack


def _keep_by_pairs(metadata: Metadata, projected: Value) -> Value:
    """The same rule, from each pair's difference once. Products with 0, 1 and -1 are exact."""
    config, channels = metadata.model, metadata.model.channels
    first, second = np.triu_indices(channels, 1)
    identity = np.eye(channels)
    # Each pair's difference and then each channel itself, as mean squares over the bins.
    signs = np.vstack([identity[first] - identity[second], identity])
    rows = projected.graph.constant(signs) @ projected
    squares = (rows * rows).reduce("Mean", keep=False)

    distance, length = np.zeros((2, len(first) + channels, channels, channels))
    pair, own = np.arange(len(first)), np.arange(channels)
    distance[pair, first, second] = distance[pair, second, first] = 1
    length[len(first) + own, own] = 1

    def as_square(weights: Floats, offset: Floats) -> Value:
        flat = squares.op("Gemm", weights.reshape(-1, channels**2), offset.ravel())
        return flat.reshape(-1, channels, channels)

    nearest = as_square(distance, 1e38 * identity).reduce("Min")
    reach = MAX_PROBABILITY / config.threshold
    floor = (reach - 1) * DISTANCE_FLOOR * length
    epsilon = np.full(channels**2, (reach - 1) * DISTANCE_EPSILON / config.bins)
    return as_square((distance - floor) / reach, -epsilon / reach) < nearest


def direct(projected: Value, config: ModelConfig) -> Value:
    """Compute them from differences, which is sound in float32 and takes N^2 F values a window."""
    channels = config.channels
    left = projected.reshape(-1, channels, 1, config.bins)
    right = projected.reshape(-1, 1, channels, config.bins)
    return (left - right).reduce("SumSquare", keep=False)


def half_gram(projected: Value, config: ModelConfig) -> Value:
    """Compute half of each from a float64 Gram matrix. In float32 they would be noise."""
    channels = config.channels
    # The reshape keeps ONNX Runtime 1.17 from fusing a float64 kernel that it does not have.
    turned = projected.transpose(0, 2, 1).reshape(-1, config.bins, channels)
    gram = projected.cast(np.float64) @ turned.cast(np.float64)
    # Norms from the same product, so that exact copies cancel exactly.
    halves = diagonal(gram, channels) * 0.5
    return halves.reshape(-1, channels, 1) - gram + halves.reshape(-1, 1, channels)


def magnitudes(rows: Value, steps: int) -> Value:
    """`[rows, steps]` to `[rows, steps // 2 + 1]`."""
    # ONNX Runtime 1.17 would fuse the float64 transposes into a kernel that it does not have.
    segments = count_segments(steps) if rows.dtype is np.float32 else None
    if segments is None:
        return _by_symmetry(rows, steps)
    return _in_two_stages(rows, steps, segments)


def _by_symmetry(rows: Value, steps: int) -> Value:
    cosine, sine = half_fourier(steps)
    half = len(cosine)
    early, late = rows.slice(1, 0, half), rows.slice(1, -1, -half - 1, -1)
    return _length((early + late) @ cosine, (early - late) @ sine)


def _in_two_stages(rows: Value, steps: int, segments: int) -> Value:
    """One Cooley-Tukey step: a transform across the segments, then one along them.

    Bin k needs only frequency k % segments of the first. A real series needs only the lower
    half of those, as the bins that they leave out mirror the ones that they give.
    """
    length, coarse = steps // segments, np.arange(segments // 2 + 1)
    angles = 2 * np.pi * np.outer(coarse, np.arange(segments)) / segments
    across = np.stack([np.cos(angles), -np.sin(angles)], 1).reshape(-1, segments)
    columns = rows.transpose(1, 0).reshape(segments, -1)
    parts = (across @ columns).reshape(len(coarse), 2 * length, -1)  # real steps, then imaginary

    bins = coarse[:, None] + segments * np.arange(length)
    angles = 2 * np.pi * bins[:, :, None] * np.arange(length) / steps
    cosine, sine = np.cos(angles), np.sin(angles)
    real = np.concatenate([cosine, sine], 2) @ parts
    imaginary = np.concatenate([-sine, cosine], 2) @ parts

    unordered = _length(real, imaginary).reshape(bins.size, -1)
    _, order = np.unique(np.minimum(bins, steps - bins), return_index=True)
    return unordered.op("Gather", rows.graph.constant(order, np.int32)).transpose(1, 0)


def _length(real: Value, imaginary: Value) -> Value:
    return (real * real + imaginary * imaginary).sqrt()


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
    return (value / step).op("Round") * step


def row_step(rows: Value) -> Value:
    """A power of two for each row, found by comparison, since no GPU's Pow need be exact."""
    length = rows.reduce("SumSquare").sqrt()
    reached = (length > _POWERS / 2).cast(np.float32) * _POWERS
    return reached.reduce("Max").op("Max", _POWERS[0]) * 2.0**-ROW_BITS


def power_of_two_above(values: Floats) -> Floats:
    return np.asarray(np.ldexp(1.0, np.frexp(values)[1]))


def _shorten(constant: Floats, size: Floats) -> Floats:
    step = power_of_two_above(size) * 2.0**-_CONSTANT_BITS
    return np.asarray((constant / step).round() * step)


def diagonal(square: Value, size: int) -> Value:
    """Return the diagonal of each `[size, size]` matrix in a batch."""
    return square.reshape(-1, size**2).slice(1, 0, size**2, size + 1)


def far_from_itself(like: Value, channels: int) -> Value:
    """Added to distances, it keeps a channel from being its own nearest."""
    index = np.arange(channels)
    return like.graph.constant(index[:, None], np.int32).equals(index).cast(like.dtype) * 1e38


def split_keep(layers: Float32Layers, metadata: Metadata, raw: Value) -> Value:
    """Which pairs to keep, from the raw `[batch, channels, lookback]`."""
    config = metadata.model
    spectra = _magnitudes(_scaled(raw, metadata.scaling), config.lookback)
    metric = layers.weights["mask.metric"].astype(np.float64)
    projected = spectra.through(metric, layers.exact("mask.metric"))
    halves = _half_distances(projected, config.channels, config.bins)

    far = far_from_itself(raw, config.channels)
    roughly_nearest = (halves.rounded + far).reduce("Min")
    # The root, since `row_step` squares.
    step = row_step(roughly_nearest.relu().sqrt())
    base = to_multiple(roughly_nearest, step * step * 2.0**ROW_BITS)
    nearest = DoubleFloat(base, (halves.high - base + halves.low + far).reduce("Min"))
    reach = MAX_PROBABILITY / config.threshold
    limit = nearest.times(np.array(reach))
    lengths = projected.rounded.reduce("SumSquare")
    slack = (lengths + DISTANCE_EPSILON / DISTANCE_FLOOR) * ((reach - 1) * DISTANCE_FLOOR / 2)
    return halves.high - limit.high + halves.low < limit.low + slack


def _scaled(raw: Value, scaler: Scaler) -> DoubleFloat:
    unit = power_of_two_above(scaler.std)[:, None]  # dividing by it is exact
    mean, mean_rest = (raw.graph.constant(part) for part in split_mean(scaler.mean[:, None] / unit))
    values = raw * (1 / unit)
    step = row_step(values - mean)
    high, mean_high = to_multiple(values, step), to_multiple(mean, step)
    centred = DoubleFloat(high - mean_high, (values - high) - (mean - mean_high + mean_rest))
    return centred.times(unit / scaler.std[:, None]).shortened()


def _magnitudes(series: DoubleFloat, steps: int) -> DoubleFloat:
    cosine, sine = half_fourier(steps)
    half = len(cosine)
    early = DoubleFloat(*(part.slice(2, 0, half) for part in series))
    late = DoubleFloat(*(part.slice(2, -1, -half - 1, -1) for part in series))
    real = DoubleFloat(early.high + late.high, early.low + late.low).through(cosine)
    imaginary = DoubleFloat(early.high - late.high, early.low - late.low).through(sine)

    rough = (real.rounded * real.rounded + imaginary.rounded * imaginary.rounded).sqrt()
    step = row_step(rough)
    high, a, b = to_multiple(rough, step), real.shortened(step), imaginary.shortened(step)
    # magnitude - high = (magnitude^2 - high^2) / (magnitude + high), whose large terms are exact.
    exact = a.high * a.high + b.high * b.high - high * high
    small = a.low * (a.high + a.rounded) + b.low * (b.high + b.rounded)
    return DoubleFloat(high, (exact + small) / (rough + high).op("Max", 1e-30))


def _half_distances(projected: DoubleFloat, channels: int, bins: int) -> DoubleFloat:
    """Half of each squared distance. Near copies cancel so far that a row is cut in four."""
    step = row_step(projected.rounded)
    first, rest = projected.shortened(step)
    # An entry of `rest` is at most half a step, so its length is at most sqrt(bins) / 2 steps.
    finer = 2.0 ** (math.ceil(math.log2(bins) / 2) - 1 - ROW_BITS)
    second = to_multiple(rest, step * finer)
    tail = rest - second
    third = to_multiple(tail, step * finer**2)

    def paired(left: Value, right: Value) -> Value:
        """(left_i - left_j) . (right_i - right_j)"""
        product = left @ right.transpose(0, 2, 1)
        one_way = diagonal(product, channels).reshape(-1, channels, 1) - product
        return one_way + one_way.transpose(0, 2, 1)

    rounded = paired(tail - third, first) + paired(tail, second + tail * 0.5)
    halves = DoubleFloat(paired(first, first * 0.5), rounded).plus(paired(first, second))
    return halves.plus(paired(second, second * 0.5) + paired(first, third))
