"""The channel mask, the graph's second step function. Never below float32."""

import numpy as np

from duet_core.config import ModelConfig
from duet_core.data.arrays import Floats
from duet_core.model.constants import DISTANCE_EPSILON, DISTANCE_FLOOR, MAX_PROBABILITY
from duet_export.formats.framing import MASK
from duet_export.formats.metadata import Metadata
from duet_export.graph.builder import Value
from duet_export.graph.folding import half_fourier
from duet_export.graph.mask_form import MaskForm, mask_form
from duet_export.graph.precision import Float32Layers
from duet_export.graph.split_mask import diagonal, far_from_itself, split_keep
from duet_export.graph.weights import count_segments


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
