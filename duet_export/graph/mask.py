"""The channel mask, the graph's second step function. Never below float32."""

import numpy as np

from duet_core.model.constants import DISTANCE_EPSILON, MAX_PROBABILITY
from duet_export.formats.metadata import Metadata
from duet_export.graph.builder import Operand, Value
from duet_export.graph.distances import DIRECT_CHANNELS, direct, far_from_itself, half_gram
from duet_export.graph.precision import Float32Layers
from duet_export.graph.sizes import FLOAT32_CHANNELS
from duet_export.graph.spectrum import magnitudes
from duet_export.graph.split_mask import split_keep

MASK = "mask"  # the tensor's name, for looking inside a file


def channel_mask(layers: Float32Layers, metadata: Metadata, raw: Value, series: Value) -> Value:
    """`[batch, channels, channels]` of ones and zeros. `series` is `raw`, scaled."""
    very_wide = metadata.distances == "gram" and metadata.model.channels > FLOAT32_CHANNELS
    if metadata.split_distances:
        keep = split_keep(layers, metadata, raw)
    elif metadata.distances == "float64" or very_wide:
        mean, std = metadata.scaling.mean[:, None], metadata.scaling.std[:, None]
        keep = _keep(layers, metadata, (raw.cast(np.float64) - mean) / std)
    else:
        keep = _keep(layers, metadata, series)
    return layers.graph.named(keep.cast(np.float32), MASK)


def _keep(layers: Float32Layers, metadata: Metadata, series: Value) -> Value:
    config = metadata.model
    spectra = magnitudes(series.reshape(-1, config.lookback), config.lookback)
    metric = layers.exact("mask.metric", series.dtype)
    projected = (spectra @ metric).reshape(-1, config.channels, config.bins)
    if metadata.distances == "direct" or config.channels <= DIRECT_CHANNELS:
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
