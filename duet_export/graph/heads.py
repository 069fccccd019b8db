"""From standardised series to a forecast in their units: DUET's body, and the heads on it."""

from typing import NamedTuple

from duet_core.config import ModelConfig
from duet_export.graph.builder import Value
from duet_export.graph.experts import mix_experts
from duet_export.graph.features import read_features
from duet_export.graph.precision import Float32Layers
from duet_export.graph.seasonal import HeadOutput, seasonal_head
from duet_export.graph.transformer import transform
from duet_export.graph.window import Window


class Decisions(NamedTuple):
    """The router's gates and the channel mask. One channel has no mask."""

    gates: Value
    mask: Value | None


def write_tokens(
    layers: Float32Layers, config: ModelConfig, decisions: Decisions, centred: Value, spread: Value
) -> Value:
    """Write the tokens, `[batch * channels, width]`, of `centred` series in units of `spread`."""
    with layers.graph.scope("experts"):
        tokens = mix_experts(layers, config, centred, spread, decisions.gates)
    if not config.has_layers:
        return tokens
    with layers.graph.scope("transformer"):
        return transform(layers, config, tokens, decisions.mask)


def linear_forecast(layers: Float32Layers, config: ModelConfig, tokens: Value) -> Value:
    """Write each token's forecast, `[batch, channels, horizon]`."""
    with layers.graph.scope("head"):
        steps = layers.dense(tokens, "head").as_float()
        return steps.reshape(-1, config.channels, config.horizon)


def seasonal_forecast(
    layers: Float32Layers,
    config: ModelConfig,
    series: Value,
    zero: Value,
    tokens: Value | None,
    window: Window | None = None,
) -> HeadOutput:
    """Write the seasonal head. A token enters its summary, and adds a linear forecast."""
    with layers.graph.scope("features"):
        features = read_features(layers, config, series, zero, window)
    with layers.graph.scope("head"):
        output = seasonal_head(layers, config, features, tokens)
        if tokens is None:
            return output
        return output._replace(point=output.point + linear_forecast(layers, config, tokens))
