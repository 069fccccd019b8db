"""The channel mask, the graph's second step function. Never below float32."""

import numpy as np

from duet_core.model.constants import DISTANCE_EPSILON, MAX_PROBABILITY
from duet_export.formats.metadata import Metadata
from duet_export.graph.builder import Operand, Value
from duet_export.graph.distances import DIRECT_CHANNELS, direct, half_gram
from duet_export.graph.precision import Float32Layers
from duet_export.graph.spectrum import magnitudes

MASK = "mask"  # the tensor's name, for looking inside a file


def channel_mask(layers: Float32Layers, metadata: Metadata, series: Value) -> Value:
    """`[batch, channels, channels]` of ones and zeros. `series` is float64 in that form alone."""
    graph, config = layers.graph, metadata.model
    spectra = magnitudes(series.reshape(-1, config.lookback), config.lookback)
    metric = layers.exact("mask.metric", series.dtype)
    projected = (spectra @ metric).reshape(-1, config.channels, config.bins)
    is_wide = config.channels > DIRECT_CHANNELS
    if metadata.distances == "gram" or (metadata.distances == "float64" and is_wide):
        distances, unit = half_gram(projected, config), 0.5
    else:
        distances, unit = direct(projected, config), 1.0
    distances = distances.cast(np.float32)

    index = np.arange(config.channels)
    itself = graph.constant(index[:, None], np.int32).equals(index).cast(np.float32)
    nearest = (distances + itself * 1e38).op("ReduceMin", axes=[-1]).relu()
    # p > threshold without a division. The epsilon stays on its own side of the comparison,
    # because graph optimisers delete the addition of so small a number.
    reach = MAX_PROBABILITY / config.threshold
    slack: Operand = (reach - 1) * DISTANCE_EPSILON * unit
    if floor := metadata.distance_floor:
        lengths = projected.op("ReduceSumSquare", axes=[-1]).cast(np.float32)
        slack = (lengths + DISTANCE_EPSILON / floor) * ((reach - 1) * floor * unit)
    keep = distances - nearest * reach < slack
    return graph.named(keep.cast(np.float32), MASK)
