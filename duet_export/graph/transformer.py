"""The masked transformer over channels as ONNX nodes. Tokens are `[batch * channels, width]`."""

import math

from duet_core.config import ModelConfig
from duet_export.graph.builder import Value
from duet_export.graph.folding import score_lift
from duet_export.graph.precision import Float32Layers


def transform(
    layers: Float32Layers, config: ModelConfig, tokens: Value, mask: Value | None
) -> Value:
    """Write every layer, under a mask `[batch, channels, channels]`. One channel has no mask."""
    if mask is not None:
        mask = mask.cast(layers.dtype)
        if config.heads > 1:
            mask = mask.reshape(-1, 1, config.channels, config.channels)
    for index in range(config.layers):
        layer = f"layer{index}"
        with layers.graph.scope(layer):
            if mask is not None:
                tokens = _attention(layers, config, layer, tokens, mask)
            tokens = _feed_forward(layers, config, layer, tokens)
    # The last norm's gain and shift are in the weights of the heads.
    return layers.norm(tokens, None)


def _attention(
    layers: Float32Layers, config: ModelConfig, layer: str, tokens: Value, mask: Value
) -> Value:
    attend = _one_head if config.heads == 1 else _many_heads
    mixed = attend(layers, config, layer, tokens, mask).reshape(-1, config.width)
    update = layers.dense(mixed, f"{layer}.out")
    return layers.norm(tokens + update, f"{layer}.attention_norm")


def _one_head(
    layers: Float32Layers, config: ModelConfig, layer: str, tokens: Value, mask: Value
) -> Value:
    """Attend with the tokens themselves as keys and values, which folding has made possible."""
    by_window = tokens.reshape(-1, config.channels, config.width)
    query = layers.dense(tokens, f"{layer}.query").reshape(-1, config.channels, config.width)
    lift = layers.dense(tokens, f"{layer}.row").reshape(-1, config.channels, 1)
    scores = query @ by_window.transpose(0, 2, 1)
    # A softmax ignores a shift of its row, and after this one a masked score is zero.
    return ((scores + lift) * mask).softmax() @ by_window


def _many_heads(
    layers: Float32Layers, config: ModelConfig, layer: str, tokens: Value, mask: Value
) -> Value:
    def by_head(projection: str) -> Value:
        projected = layers.dense(tokens, f"{layer}.{projection}")
        return projected.reshape(-1, config.channels, config.heads, config.width // config.heads)

    query = by_head("query").transpose(0, 2, 1, 3)  # [batch, heads, channels, head width]
    key = by_head("key").transpose(0, 2, 3, 1)  # [batch, heads, head width, channels]
    value = by_head("value").transpose(0, 2, 1, 3)
    attention = ((query @ key + score_lift(config)) * mask).softmax()
    return (attention @ value).transpose(0, 2, 1, 3)


def _feed_forward(layers: Float32Layers, config: ModelConfig, layer: str, tokens: Value) -> Value:
    hidden = layers.dense(tokens, f"{layer}.expand")
    hidden = hidden.relu() if config.activation == "relu" else _gelu(hidden)
    update = layers.dense(hidden, f"{layer}.contract")
    return layers.norm(tokens + update, f"{layer}.output_norm")


def _gelu(value: Value) -> Value:
    """Write the exact GELU, in the spelling that runtimes recognise and fuse."""
    twice_cdf = (value / math.sqrt(2)).in_float32("Erf") + 1
    return value * twice_cdf * 0.5
