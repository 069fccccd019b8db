"""The seasonal head's network."""

from duet_export.native.blob import padded
from duet_export.native.declarations import Declarations


def declare(c: Declarations) -> None:
    """Declare what seasonal.h needs."""
    head = c.config.head_config
    c.macro("WINDOW_WIDTH", head.window_width)
    c.macro("STEP_WIDTH", head.step_width)
    c.macro("STEP_LAYERS", head.step_blocks, "The steps' network has this many residual layers.")

    for direction in ("up", "down"):
        names = [f"seasonal.{direction}.{layer}.weight" for layer in range(head.step_blocks)]
        c.replace(*names)
        c.dense_array(f"seasonal_{direction}", [c.layer(name) for name in names], "[layer]")

    series = c.most_series
    summaries = (series, padded(head.window_width))
    c.buffer("summary", summaries, "[series][unit]: what the network makes of a series as a whole")
    c.buffer("summary_hidden", summaries, "[series][unit]: the hidden layer of its residual block")
    c.buffer("summary_update", summaries, "[series][unit]: a layer's result, before it is added")
    c.buffer(
        "steering",
        (series, padded(head.steering)),
        "[series][output]: the gain, shift and biases of the steps' network, and experts' gates",
    )
    c.buffer(
        "carried",
        (series, padded(head.step_width)),
        "[series][unit]: the gated window experts, as the steps' network mixes them",
    )
