"""The channel mask in split float32, for TensorRT, which has no float64.

It needs no tensor of N^2 F values. It also decides near-ties as float64 does, which plain float32
cannot: among 862 channels' pairs, one window in ten has a tie within float32's rounding.
"""

import math

import numpy as np

from duet_core.data.scaler import Scaler
from duet_core.model.constants import DISTANCE_EPSILON, MAX_PROBABILITY
from duet_export.formats.metadata import Metadata
from duet_export.graph.builder import Value
from duet_export.graph.distances import diagonal, far_from_itself
from duet_export.graph.double_float import (
    ROW_BITS,
    DoubleFloat,
    power_of_two_above,
    row_step,
    to_multiple,
)
from duet_export.graph.folding import half_fourier, split_mean
from duet_export.graph.precision import Float32Layers


def split_keep(layers: Float32Layers, metadata: Metadata, raw: Value) -> Value:
    """Which pairs to keep, from the raw `[batch, channels, lookback]`."""
    config, floor = metadata.model, metadata.distance_floor
    assert floor is not None  # without it, the low parts' rounding would rank exact copies
    spectra = _magnitudes(_scaled(raw, metadata.scaling), config.lookback)
    metric = layers.weights.metric
    assert metric is not None
    projected = spectra.through(metric.values.astype(np.float64), layers.exact(metric))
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
    slack = (lengths + DISTANCE_EPSILON / floor) * ((reach - 1) * floor / 2)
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
