"""The sizes of the model as a whole, the switches of its blocks, and what passes between them."""

import math

from duet_core.config import ModelConfig
from duet_core.model.constants import VARIANCE_EPSILON
from duet_core.model.lags import layout_of
from duet_export.formats.metadata import Metadata
from duet_export.native.blob import STRIP, padded
from duet_export.native.declarations import Declarations
from duet_export.native.low_precision import WEIGHTS_PER_WORD


def input_steps(config: ModelConfig) -> int:
    """Return the length of a series. A raw one begins with absent steps, up to whole cycles."""
    return layout_of(config).rows if config.reads_raw_windows else config.lookback


def public_sizes(metadata: Metadata) -> dict[str, int]:
    """Return the sizes that callers need too. The public header has them under its prefix."""
    config = metadata.model
    return {
        "LOOKBACK": config.lookback,
        "HORIZON": config.horizon,
        "CHANNELS": config.channels,
        "KNOWN": len(config.cardinalities),
        "QUANTILES": len(config.quantiles),
        "SUM_QUANTILES": len(config.quantiles) if config.sums else 0,
        "LEVELS": len(metadata.levels),
        "READS_RAW_WINDOWS": int(config.reads_raw_windows),
    }


def declare(c: Declarations) -> None:
    """Declare what forecast.h, model.h, vector.h and dense.h need."""
    _declare_sizes(c)
    _declare_switches(c)
    _declare_series(c)
    _declare_results(c)
    if c.rounded:
        widest = max(len(layer.weight) for layer in c.rounded.values())
        c.buffer(
            "prepared_inputs",
            (c.most_series * padded(widest),),
            "[series][input]: what an fp16 or int8 layer reads, as floats or as bytes",
        )


def _declare_sizes(c: Declarations) -> None:
    config = c.config
    for name, size in public_sizes(c.metadata).items():
        c.macro(name, size)
    c.macro("INPUT_STEPS", input_steps(config), "A series has this many steps.")
    c.macro("LEAD", input_steps(config) - config.lookback, "So many come before the history.")
    c.macro("STRIP", STRIP, "The widest vector holds this many floats.")
    c.macro("MOST_WINDOWS", c.most_windows, "The kernel takes this many at once.")
    c.macro("MOST_SERIES", c.most_series)
    c.macro("WEIGHTS_PER_WORD", WEIGHTS_PER_WORD[c.metadata.precision])
    c.macro("VARIANCE_EPSILON", VARIANCE_EPSILON)
    window = config.head_config.window if config.reads_raw_windows else None
    c.macro("LARGEST_READING", window.largest_reading if window else math.inf)


def _declare_switches(c: Declarations) -> None:
    config = c.config
    c.macro("RAW", config.reads_raw_windows, "The model reads raw windows, with absent cells.")
    c.macro("WINDOW_UNITS", config.window_units, "It reads each window in that window's units.")
    c.macro("REGRESSION", config.has_regression, "It has a regression on the known values.")
    c.macro("KNOWN_NETWORK", config.has_known_network, "It has a trained network for them.")
    c.macro("BODY", config.body, "It has DUET's router and experts.")
    c.macro("MASK", config.has_mask, "It has a channel mask, and attention.")
    c.macro("LAYERS", config.layers if config.has_layers else 0, "These are the transformer's.")
    c.macro("SEASONAL", config.is_seasonal, "It has the seasonal head, and not the linear one.")


def _declare_series(c: Declarations) -> None:
    """Declare what reading a window leaves for the other blocks."""
    steps = padded(input_steps(c.config))
    c.buffer("values", (c.most_series, steps), "[series][step]: the history, centred")

    each_series = (c.most_series,)
    c.buffer("pivot", each_series, "[series]: a raw value, from which the others are counted")
    c.buffer("offset", each_series, "[series]: its mean, counted from the pivot in raw units")
    c.buffer("spread", each_series, "[series]: its standard deviation with a floor, in raw units")
    c.buffer("mean", each_series, "[series]: its mean, in the table's scaled units")
    c.buffer("band_unit", each_series, "[series]: its spread, or a stand-in if it is all zeros")
    c.buffer("std", each_series, "[series]: its spread, in the table's scaled units")
    c.buffer("zero", each_series, "[series]: a raw zero, in spreads from its mean")
    c.buffer("adjusted_mean", each_series, "[series]: its mean without known effects, in spreads")
    c.buffer("adjusted_std", each_series, "[series]: its spread without known effects, in spreads")


def _declare_results(c: Declarations) -> None:
    """Declare what a head leaves for the outputs."""
    config = c.config
    series = c.most_series
    c.buffer(
        "forecast",
        (series, padded(config.horizon)),
        "[series][step]: the point forecast, in spreads until the outputs are written",
    )
    if config.quantiles:
        c.macro("INCREMENTS", config.increments, "The quantiles of a step are sums of these.")
        c.buffer(
            "increments",
            (series, padded(config.increments * config.horizon)),
            "[series][increment * HORIZON + step]: logarithms, until the outputs are written",
        )
