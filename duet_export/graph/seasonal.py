"""The seasonal head's network, `duet_core.model.seasonal`, as ONNX nodes.

Only the layers that summarise a window may lose precision. The others hold few weights, and their
errors would go straight into the forecast.

A step's state is `[steps, series, width]`. What a series hands to all of its steps is then added in
a few long runs, which ONNX Runtime does three times as fast as many short ones. Nodes that read
only constants cost nothing: a runtime computes them when it loads the file.
"""

from typing import NamedTuple

import numpy as np

from duet_core.config import ModelConfig
from duet_core.head_config import HeadConfig
from duet_export.graph.builder import Value, concat, total
from duet_export.graph.features import Features
from duet_export.graph.precision import Float32Layers


class HeadOutput(NamedTuple):
    """What the head forecasts, in the units of the series that it read."""

    point: Value  # [batch, channels, horizon]
    log_increments: Value  # [batch, channels, increments, horizon], in the next field's unit
    unit: Value  # [batch, channels, 1]


def seasonal_head(
    layers: Float32Layers, config: ModelConfig, features: Features, tokens: Value | None
) -> HeadOutput:
    """Write the head. Any `tokens` of DUET's body enter the summary of each series."""
    head = config.head_config
    summary = _summary(layers, config, features, tokens)
    steering = layers.dense(summary, "seasonal.steer").as_float()
    sizes = [head.step_width] * (2 + head.step_blocks) + [head.window_features]
    gain, shift, *biases, gates = (steering + _steering_offsets(layers, head)).split(1, sizes)

    def weight(name: str) -> Value:
        return layers.weight(f"seasonal.{name}")

    about_steps = (weight("about_steps") + weight("step.bias")).reshape(-1, 1, head.step_width)
    state = features.step_experts.softsign() @ (weight("step.weight") * head.reach)
    state = (state + about_steps) * gain + shift
    for block, bias in enumerate(biases):
        hidden = (state @ weight(f"up.{block}.weight") + bias).relu()
        state = state + hidden @ weight(f"down.{block}.weight")

    # The model sums (state @ weigh + bias) * experts + state * carried over the last axis. With the
    # state taken out as a factor, that takes fewer passes over the steps.
    carried = (gates * features.window_experts) @ weight("carry.weight")
    per_state = features.step_experts @ weight("weigh.weight").transpose(1, 0) + carried
    change = (state * per_state) @ np.ones((head.step_width, 1))
    change = change + features.step_experts @ weight("weigh.bias").reshape(-1, 1)
    point = (change - features.to_mean) * features.expert_unit
    by_series = (state @ weight("spread.weight")).transpose(1, 2, 0)
    log_increments = by_series + weight("spread.bias").reshape(-1, 1)

    channels = config.channels
    by_increment = (-1, channels, config.increments, config.horizon)
    return HeadOutput(
        point=point.transpose(1, 2, 0).reshape(-1, channels, config.horizon),
        log_increments=log_increments.reshape(*by_increment),
        unit=features.unit.reshape(-1, channels, 1),
    )


def _summary(
    layers: Float32Layers, config: ModelConfig, features: Features, tokens: Value | None
) -> Value:
    """Write the summary of each series, `[series, window width]`."""
    head = config.head_config
    squashed_experts = features.window_experts.softsign() * head.reach
    inputs = concat([*features.statistics, squashed_experts], axis=1).cast(layers.dtype)
    summary = layers.dense(inputs, "seasonal.read")
    if tokens is not None:
        summary = summary + layers.dense(tokens, "of_token")
    of_channel = layers.weight("of_channel", layers.dtype).transpose(1, 0)
    if config.channels == 1:
        summary = (summary + of_channel).relu()
    else:
        by_channel = summary.reshape(-1, config.channels, head.window_width) + of_channel
        summary = by_channel.relu().reshape(-1, head.window_width)
    hidden = layers.dense(summary, "seasonal.think").relu()
    return summary + layers.dense(hidden, "seasonal.settle")


def _steering_offsets(layers: Float32Layers, head: HeadConfig) -> Value:
    """Move the biases of the blocks' `down` layers from every step to the steering.

    The shift adds them all to the state at the start. Each block's bias then takes out what its
    `up` layer would see too early.
    """
    blocks = range(head.step_blocks)
    down_biases = [layers.weight(f"seasonal.down.{block}.bias") for block in blocks]
    of_biases = [
        -total(down_biases[block:]) @ layers.weight(f"seasonal.up.{block}.weight")
        for block in blocks
    ]
    of_gain = layers.graph.constant(np.zeros(head.step_width))
    of_gates = layers.graph.constant(np.zeros(head.window_features))
    return concat([of_gain, total(down_biases), *of_biases, of_gates], axis=0)
