"""Amplitude spectra as matrix products, since TensorRT and older runtimes have no DFT."""

import numpy as np

from duet_export.graph.builder import Value
from duet_export.graph.folding import half_fourier
from duet_export.graph.weights import count_segments


def magnitudes(rows: Value, steps: int) -> Value:
    """Write the amplitude spectra of `[rows, steps]`, which are `[rows, steps // 2 + 1]`."""
    # ONNX Runtime 1.17 would fuse the float64 transposes into a kernel that it does not have.
    segments = None if rows.is_float64 else count_segments(steps)
    if segments is None:
        return _by_symmetry(rows, steps)
    return _in_two_stages(rows, steps, segments)


def halves(series: Value, axis: int, steps: int) -> tuple[Value, Value]:
    """Return the first half of a series, and its second backwards. A middle row is in both."""
    half = (steps + 1) // 2
    early = series.slice(axis, 0, half)
    late = series.slice(axis, -1, -half - 1, -1)
    return early, late


def _by_symmetry(rows: Value, steps: int) -> Value:
    """Cosines are even about the window's middle and sines are odd, which halves both products."""
    cosine, sine = half_fourier(steps)
    early, late = halves(rows, 1, steps)
    return _length((early + late) @ cosine, (early - late) @ sine)


def _in_two_stages(rows: Value, steps: int, segments: int) -> Value:
    """Take one Cooley-Tukey step: a transform across the segments, and then one along them.

    Bin k needs only frequency k % segments of the first stage. A real series needs only the lower
    half of those, as the bins that they leave out mirror the ones that they give.
    """
    length = steps // segments
    coarse = np.arange(segments // 2 + 1)
    angles = 2 * np.pi * np.outer(coarse, np.arange(segments)) / segments
    across = np.stack([np.cos(angles), -np.sin(angles)], axis=1).reshape(-1, segments)
    by_segment = rows.transpose(1, 0).reshape(segments, -1)
    # For each coarse frequency, this has a segment's real parts and then its imaginary parts.
    parts = (across @ by_segment).reshape(len(coarse), 2 * length, -1)

    bins = coarse[:, None] + segments * np.arange(length)
    angles = 2 * np.pi * bins[:, :, None] * np.arange(length) / steps
    cosine = np.cos(angles)
    sine = np.sin(angles)
    real = np.concatenate([cosine, sine], axis=2) @ parts
    imaginary = np.concatenate([-sine, cosine], axis=2) @ parts

    unordered = _length(real, imaginary).reshape(bins.size, -1)
    mirrored_bins = np.minimum(bins, steps - bins)
    _, order = np.unique(mirrored_bins, return_index=True)
    return unordered.gather(0, order).transpose(1, 0)


def _length(real: Value, imaginary: Value) -> Value:
    return (real * real + imaginary * imaginary).sqrt()
