"""The channel mask, the graph's second step function. Never below float32."""

import numpy as np

from duet_core.data.arrays import Floats
from duet_core.model.constants import DISTANCE_EPSILON, MAX_PROBABILITY
from duet_export.formats.metadata import Metadata
from duet_export.graph.builder import Operand, Value
from duet_export.graph.distances import direct, far_from_itself, half_gram
from duet_export.graph.mask_form import MaskForm, mask_form
from duet_export.graph.precision import Float32Layers
from duet_export.graph.spectrum import magnitudes
from duet_export.graph.split_mask import split_keep

MASK = "mask"  # the tensor's name, for looking inside a file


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
    assert layers.weights.metric is not None
    spectra = magnitudes(series.reshape(-1, config.lookback), config.lookback)
    metric = layers.exact(layers.weights.metric, series.dtype)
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
    slack: Operand = (reach - 1) * DISTANCE_EPSILON * unit
    if floor := metadata.distance_floor:
        lengths = projected.reduce("SumSquare")
        slack = (lengths + DISTANCE_EPSILON / floor) * ((reach - 1) * floor * unit)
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
    floor = (reach - 1) * (metadata.distance_floor or 0) * length
    epsilon = np.full(channels**2, (reach - 1) * DISTANCE_EPSILON / config.bins)
    return as_square((distance - floor) / reach, -epsilon / reach) < nearest
