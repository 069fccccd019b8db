"""The sizes of the model as a whole, the switches of its blocks, and what passes between them."""

from duet_core.config import ModelConfig
from duet_export.formats.metadata import Metadata
from duet_export.native.blob import STRIP, padded
from duet_export.native.declarations import Declarations
from duet_export.native.low_precision import WEIGHTS_PER_WORD


def has_known_network(config: ModelConfig) -> bool:
    """Tell whether the model has the trained network for known values."""
    return bool(config.cardinalities)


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
    }


def declare(c: Declarations) -> None:
    """Declare what forecast.h, model.h and dense.h need."""
    config = c.config
    for name, size in public_sizes(c.metadata).items():
        c.macro(name, size)
    c.macro("STRIP", STRIP, "The widest vector holds this many floats.")
    c.macro("MOST_WINDOWS", c.most_windows, "The kernel takes this many at once.")
    c.macro("MOST_SERIES", c.most_series)
    c.macro("WEIGHTS_PER_WORD", WEIGHTS_PER_WORD[c.metadata.precision])

    c.macro("BODY", config.body, "The model has DUET's router and experts.")
    c.macro("MASK", config.has_mask, "It has a channel mask, and attention.")
    c.macro("LAYERS", config.layers if config.has_layers else 0, "These are the transformer's.")
    c.macro("SEASONAL", config.is_seasonal, "It has the seasonal head, and not the linear one.")
    c.macro("KNOWN_NETWORK", has_known_network(config))

    series = c.most_series
    c.buffer(
        "forecast",
        (series, padded(config.horizon)),
        "[series][step]: the point forecast, in units of `std` until the outputs are written",
    )
    if config.quantiles:
        c.macro("INCREMENTS", config.increments, "The quantiles of a step are sums of these.")
        c.buffer(
            "increments",
            (series, padded(config.increments * config.horizon)),
            "[series][increment * HORIZON + step]: logarithms, until the outputs are written",
        )
    if c.rounded:
        widest = max(len(layer.weight) for layer in c.rounded.values())
        c.buffer(
            "prepared_inputs",
            (series * padded(widest),),
            "[series][input]: what an fp16 or int8 layer reads, as floats or as bytes",
        )
