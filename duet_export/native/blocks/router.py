"""The router, which chooses among DUET's experts."""

from duet_core.model.constants import GATE_EPSILON
from duet_export.native.blob import padded
from duet_export.native.declarations import Declarations


def declare(c: Declarations) -> None:
    """Declare what router.h needs."""
    config = c.config
    series_per_group = 1 if config.channel_independent else config.channels
    c.macro("SERIES_PER_GROUP", series_per_group, "The series of a group share their gates.")
    c.macro("EXPERTS", config.experts)
    c.macro("TOP_K", config.top_k)
    c.macro("ROUTER_WIDTH", config.router_width)
    c.macro("GATE_EPSILON", GATE_EPSILON)

    groups = c.most_series // series_per_group
    c.buffer(
        "gathered",
        (c.most_series, padded(config.lookback)),
        "[group][step]: what the router reads; later [user][step]: what one expert reads",
    )
    c.buffer("router_hidden", (groups, padded(config.router_width)), "[group][unit]")
    c.buffer("gates", (groups, padded(config.experts)), "[group][expert]: zero outside the top k")
