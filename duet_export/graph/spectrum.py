"""The magnitudes of `rfft`, as products with fixed matrices."""

import numpy as np

from duet_export.graph.builder import Value
from duet_export.graph.folding import half_fourier
from duet_export.graph.work import count_segments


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
