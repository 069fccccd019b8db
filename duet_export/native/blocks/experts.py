"""DUET's experts, which turn each series into a token."""

from duet_export.native.blob import DenseLayer, padded
from duet_export.native.declarations import Declarations


def declare(c: Declarations) -> None:
    """Declare what experts.h needs."""
    config = c.config
    c.macro("WIDTH", config.width, "This is the width of a token.")

    # The graph runs all experts in one product. The C runs only the chosen ones, so it splits them.
    c.replace("experts.weight", "experts.offsets")
    together = c.layer("experts.weight")
    biases = c.weights["experts.offsets"][: config.experts]
    layers = []
    for expert, bias in enumerate(biases):
        columns = slice(expert * config.width, (expert + 1) * config.width)
        scales = None if together.scales is None else together.scales[columns]
        layers.append(DenseLayer(together.weight[:, columns], bias, scales))
    c.dense_array("experts", layers, "Each has LOOKBACK inputs and WIDTH outputs.")

    tokens = (c.most_series, padded(config.width))
    c.buffer("tokens", tokens, "[series][unit]")
    c.buffer("update", tokens, "[series][unit]: a layer's result, before it is added to the tokens")
