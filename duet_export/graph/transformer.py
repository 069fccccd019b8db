"""The masked transformer over channels, on tokens laid out as `[batch * channels, width]`."""

import math

from duet_core.config import ModelConfig
from duet_export.graph.builder import Value
from duet_export.graph.folding import score_lift
from duet_export.graph.precision import Float32Layers


def transform(
    layers: Float32Layers, config: ModelConfig, tokens: Value, mask: Value | None
) -> Value:
    """Write every layer of the transformer. One channel has no mask, and no attention."""
    if mask is not None:
        mask = mask.cast(layers.dtype)
        if config.heads > 1:
            mask = mask.reshape(-1, 1, config.channels, config.channels)
    for layer in map("layer{}".format, range(config.layers)):
        with layers.graph.scope(layer):
            tokens = _layer(layers, config, layer, tokens, mask)
    # The last norm's affine step is in the head's weights.
    return layers.norm(tokens, None)


def _layer(
    layers: Float32Layers, config: ModelConfig, layer: str, tokens: Value, mask: Value | None
) -> Value:
    if mask is not None:
        attend = _one_head if config.heads == 1 else _many_heads
        mixed = attend(layers, config, layer, tokens, mask).reshape(-1, config.width)
        tokens = tokens + layers.dense(mixed, f"{layer}.out")
        tokens = layers.norm(tokens, f"{layer}.attention_norm")
    hidden = layers.dense(tokens, f"{layer}.expand")
    hidden = hidden.relu() if config.activation == "relu" else gelu(hidden)
    return layers.norm(tokens + layers.dense(hidden, f"{layer}.contract"), f"{layer}.output_norm")


def _one_head(
    layers: Float32Layers, config: ModelConfig, layer: str, tokens: Value, mask: Value
) -> Value:
    shape = (-1, config.channels, config.width)
    query = layers.dense(tokens, f"{layer}.query").reshape(*shape)
    lift = layers.dense(tokens, f"{layer}.row").reshape(-1, config.channels, 1)
    windows = tokens.reshape(*shape)
    scores = query @ windows.transpose(0, 2, 1)
    # A softmax ignores a shift of its row, and after this one a masked score is zero.
    return ((scores + lift) * mask).softmax() @ windows


def _many_heads(
    layers: Float32Layers, config: ModelConfig, layer: str, tokens: Value, mask: Value
) -> Value:
    shape = (-1, config.channels, config.heads, config.width // config.heads)
    parts = (f"{layer}.{name}" for name in ("query", "key", "value"))
    query, key, value = (layers.dense(tokens, part).reshape(*shape) for part in parts)
    scores = query.transpose(0, 2, 1, 3) @ key.transpose(0, 2, 3, 1)
    attention = ((scores + score_lift(config)) * mask).softmax()
    return (attention @ value.transpose(0, 2, 1, 3)).transpose(0, 2, 1, 3)


def gelu(value: Value) -> Value:
    """Exact GELU, in the spelling that runtimes recognise and fuse."""
    twice_cdf = (value / math.sqrt(2)).op("Erf") + 1
    return value * twice_cdf * 0.5
