"""The channel mask as ONNX nodes. It is a step function, so it is never below float32.

Each channel's amplitude spectrum is projected by the learned metric. `pairs.py` has the rule that
turns the distances between those into the mask, and `mask_form.py` chooses how they are computed.
"""

import numpy as np

from duet_core.config import ModelConfig
from duet_core.data.arrays import Floats
from duet_core.data.schema import Scaler
from duet_export.formats.framing import MASK
from duet_export.formats.metadata import Metadata
from duet_export.graph import pairs
from duet_export.graph.builder import Value
from duet_export.graph.mask_form import MaskForm, mask_form
from duet_export.graph.precision import Float32Layers
from duet_export.graph.spectrum import magnitudes
from duet_export.graph.split_mask import keep_in_split_float32


def channel_mask(
    layers: Float32Layers, metadata: Metadata, scaler: Scaler, raw: Value, scaled: Value
) -> Value:
    """Write the mask, `[batch, channels, channels]` of ones and zeros.

    `raw` is the history as `[batch, channels, lookback]`, and `scaled` is that in the `scaler`'s
    units. The finer forms scale it again themselves, with less rounding.
    """
    config = metadata.model
    form = mask_form(metadata)
    if form is MaskForm.SPLIT:
        keep = keep_in_split_float32(layers, config, scaler, raw)
    else:
        if form.in_float64:
            scaled = (raw.cast(np.float64) - scaler.mean[:, None]) / scaler.std[:, None]
        keep = _keep(form, config, _projected_spectra(layers, config, scaled))
    return layers.graph.named(keep.as_float(), MASK)


def _projected_spectra(layers: Float32Layers, config: ModelConfig, scaled: Value) -> Value:
    spectra = magnitudes(scaled.reshape(-1, config.lookback), config.lookback)
    projected = spectra @ layers.weight("mask.metric", scaled.dtype)
    return projected.reshape(-1, config.channels, config.bins)


def _keep(form: MaskForm, config: ModelConfig, projected: Value) -> Value:
    """Decide which pairs to keep, from the projected spectra `[batch, channels, bins]`."""
    if form is MaskForm.PAIRS:
        return _keep_by_pairs(config, projected)
    if form.by_differences:
        distances = _distances_by_differences(config, projected)
        slack = pairs.slack(config, projected, scale=1)
    else:
        distances = _half_distances_by_gram(config, projected).cast(projected.dtype)
        slack = pairs.slack(config, projected, scale=0.5)
    to_others = distances + pairs.far_from_itself(projected, config.channels)
    nearest = to_others.reduce("Min").relu()
    return distances - nearest * pairs.reach(config) < slack


def _distances_by_differences(config: ModelConfig, projected: Value) -> Value:
    """Subtract every pair. That is sound in float32, and holds channels^2 x bins values."""
    left = projected.reshape(-1, config.channels, 1, config.bins)
    right = projected.reshape(-1, 1, config.channels, config.bins)
    return (left - right).reduce("SumSquare", keep=False)


def _half_distances_by_gram(config: ModelConfig, projected: Value) -> Value:
    """Take half of each distance from a float64 Gram matrix. In float32 they would be noise."""
    channels = config.channels
    # The reshape keeps ONNX Runtime 1.17 from fusing a float64 kernel that it does not have.
    turned = projected.transpose(0, 2, 1).reshape(-1, config.bins, channels)
    gram = projected.cast(np.float64) @ turned.cast(np.float64)
    # The lengths come from the same product, so that exact copies cancel exactly.
    half_lengths = pairs.diagonal(gram, channels) * 0.5
    return half_lengths.reshape(-1, channels, 1) - gram + half_lengths.reshape(-1, 1, channels)


def _keep_by_pairs(config: ModelConfig, projected: Value) -> Value:
    """Apply the rule from each pair's difference once. Products with 0, 1 and -1 are exact."""
    channels = config.channels
    identity = np.eye(channels)
    first, second = np.triu_indices(channels, 1)
    pair_count = len(first)
    # These rows are each pair's difference, and then each channel itself.
    signs = np.vstack([identity[first] - identity[second], identity])
    rows = projected.like(signs) @ projected
    mean_squares = (rows * rows).reduce("Mean", keep=False)

    # These two place each of those mean squares in a [channels, channels] matrix.
    to_distances = np.zeros((pair_count + channels, channels, channels))
    to_distances[np.arange(pair_count), first, second] = 1
    to_distances[np.arange(pair_count), second, first] = 1
    to_lengths = np.zeros_like(to_distances)
    to_lengths[pair_count + np.arange(channels), np.arange(channels)] = 1

    def as_matrix(placement: Floats, offset: Floats) -> Value:
        flat = mean_squares.affine(placement.reshape(-1, channels**2), offset.ravel())
        return flat.reshape(-1, channels, channels)

    nearest = as_matrix(to_distances, pairs.FAR * identity).reduce("Min")
    # The rule is solved for the nearest distance, so that its other side is one product.
    reach = pairs.reach(config)
    factor, constant = pairs.slack_terms(config)
    less_slack = to_distances - factor * to_lengths
    offset = np.full(channels**2, -constant / config.bins)  # The squares are means over the bins.
    return as_matrix(less_slack / reach, offset / reach) < nearest
