"""The trained network for known values."""

import numpy as np

from duet_core.model.constants import LEVEL_REACH
from duet_export.native.blob import DenseLayer, padded
from duet_export.native.declarations import Declarations


def declare(c: Declarations) -> None:
    """Declare what known.h needs."""
    config = c.config
    c.macro("KNOWN_WIDTH", config.known_width)
    c.macro("KNOWN_READS_LEVEL", config.known_level, "The correction reads a series' moments.")
    c.macro("LEVEL_REACH", LEVEL_REACH)
    _declare_first_layer(c)

    # These serve one window, or one series, at a time.
    steps = config.lookback + config.horizon
    width = padded(config.known_width)
    step_inputs = len(c.weights["known.of_step.weight"])
    c.buffer("known_first", (steps, width), "[step][unit]: the first layer of either network")
    c.buffer("known_second", (steps, width), "[step][unit]: the second layer of either network")
    c.buffer(
        "known_effects",
        (steps, padded(2 * config.channels)),
        "[step][2 * channel]: every channel's shift, and then every channel's log factor",
    )
    c.buffer(
        "correction_inputs",
        (config.horizon, padded(step_inputs)),
        "[step ahead][3]: the forecast, the shift and the log factor",
    )
    c.buffer(
        "corrections",
        (config.horizon, padded(1 + config.increments)),
        "[step ahead][1 + increment]: of the forecast, and of each increment's logarithm",
    )

    # These last from the effects' removal until they are restored.
    effects = (c.most_series, padded(steps))
    c.buffer("shifts", effects, "[series][step]: in spreads")
    c.buffer("log_factors", effects, "[series][step]: before they are bounded")
    c.buffer("factors", effects, "[series][step]")
    c.buffer(
        "step_context",
        (c.most_windows, config.horizon, width),
        "[window][step ahead][unit]: what the correction reads of the known values",
    )
    c.buffer("newest", (c.most_series,), "[series]: its newest value, in spreads")
    c.buffer("newest_adjusted", (c.most_series,), "[series]: the same, without the effects")


def _declare_first_layer(c: Declarations) -> None:
    """The graph multiplies one-hot categories by a matrix. The C looks that matrix's rows up."""
    c.replace("known.numbers.weight", "known.categories.weight")
    categories = c.weights["known.categories.weight"]
    c.padded_matrix("known_categories", categories[:-1], "[category of any column][unit]")

    # A category's code is no number, so its column gets no weight here.
    is_number = np.equal(c.config.cardinalities, 0)
    numbers = np.where(is_number[:, None], c.weights["known.numbers.weight"], 0)
    # Every valid step adds the categories' last row, so that is part of the bias.
    bias = c.weights["known.numbers.bias"] + categories[-1]
    c.dense("known_numbers", DenseLayer(numbers, bias), "KNOWN inputs, KNOWN_WIDTH outputs")

    if c.config.window_units:
        # A category's position must come through unchanged, so it gets no bounds.
        c.replace("known.low", "known.high")
        c.floats("known_low", np.where(is_number, c.weights["known.low"], -np.inf), "[column]")
        c.floats("known_high", np.where(is_number, c.weights["known.high"], np.inf), "[column]")
