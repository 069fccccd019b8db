"""The magnitudes of `rfft`, as products with fixed matrices."""

import numpy as np
from numpy.typing import DTypeLike

from duet_core.data.arrays import Floats
from duet_export.graph.builder import Builder

# ONNX Runtime cuts longer sums into blocks that can differ between columns. Copies of a channel
# would then no longer get the very same spectrum.
_LONGEST_SUM = 128
_WORTH_TWO_STAGES = 3  # times less arithmetic, to pay for two transposes


def magnitudes(graph: Builder, rows: str, steps: int, dtype: DTypeLike) -> str:
    """`[rows, steps]` to `[rows, steps // 2 + 1]`."""
    # ONNX Runtime 1.17 would fuse the float64 transposes into a kernel that it does not have.
    segments = count_segments(steps) if dtype is np.float32 else None
    if segments is None:
        return _by_symmetry(graph, rows, steps, dtype)
    return _in_two_stages(graph, rows, steps, segments)


def count_segments(steps: int) -> int | None:
    """The cheapest way to cut a window into equal segments, if any way is worth it."""
    work = {
        count: (count // 2 + 1) * (2 * steps + 4 * (steps // count) ** 2)
        for count in range(2, _LONGEST_SUM + 1)
        if steps % count == 0 and 2 * steps // count <= _LONGEST_SUM
    }
    best = min(work, key=work.__getitem__, default=None)
    return best if best and _WORTH_TWO_STAGES * work[best] <= steps**2 / 2 else None


def half_fourier(steps: int) -> tuple[Floats, Floats]:
    """Cosine and sine matrices for the sums and differences of steps t and `steps` - 1 - t.

    Time is counted from the window's centre, which changes no magnitude.
    """
    time = np.arange((steps + 1) // 2) - (steps - 1) / 2
    angles = 2 * np.pi * np.outer(time, np.arange(steps // 2 + 1)) / steps
    cosine, sine = np.cos(angles), np.sin(angles)
    if steps % 2:
        cosine[-1] /= 2  # the middle step is added to itself
    return cosine, sine


def _by_symmetry(graph: Builder, rows: str, steps: int, dtype: DTypeLike) -> str:
    cosine, sine = half_fourier(steps)
    half = len(cosine)
    early, late = graph.slice(rows, 1, 0, half), graph.slice(rows, 1, -1, -half - 1, -1)
    real = graph.MatMul(graph.Add(early, late), graph.constant(cosine, dtype))
    imaginary = graph.MatMul(graph.Sub(early, late), graph.constant(sine, dtype))
    return _length(graph, real, imaginary)


def _in_two_stages(graph: Builder, rows: str, steps: int, segments: int) -> str:
    """One Cooley-Tukey step: a transform across the segments, then one along them.

    Bin k needs only frequency k % segments of the first. A real series needs only the lower
    half of those, as the bins that they leave out mirror the ones that they give.
    """
    length, coarse = steps // segments, np.arange(segments // 2 + 1)
    angles = 2 * np.pi * np.outer(coarse, np.arange(segments)) / segments
    across = np.stack([np.cos(angles), -np.sin(angles)], 1).reshape(-1, segments)
    columns = graph.reshape(graph.Transpose(rows, perm=[1, 0]), segments, -1)
    parts = graph.MatMul(graph.constant(across), columns)
    parts = graph.reshape(parts, len(coarse), 2 * length, -1)  # real steps, then imaginary

    bins = coarse[:, None] + segments * np.arange(length)
    angles = 2 * np.pi * bins[:, :, None] * np.arange(length) / steps
    cosine, sine = np.cos(angles), np.sin(angles)
    real = graph.MatMul(graph.constant(np.concatenate([cosine, sine], 2)), parts)
    imaginary = graph.MatMul(graph.constant(np.concatenate([-sine, cosine], 2)), parts)

    unordered = graph.reshape(_length(graph, real, imaginary), bins.size, -1)
    _, order = np.unique(np.minimum(bins, steps - bins), return_index=True)
    ordered = graph.Gather(unordered, graph.constant(order, np.int32))
    return str(graph.Transpose(ordered, perm=[1, 0]))


def _length(graph: Builder, real: str, imaginary: str) -> str:
    return str(graph.Sqrt(graph.Add(graph.Mul(real, real), graph.Mul(imaginary, imaginary))))
