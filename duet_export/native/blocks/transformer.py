"""The masked transformer, which mixes the tokens of a window's channels."""

from duet_core.model.constants import NORM_EPSILON
from duet_export.graph.folding import score_lift
from duet_export.native.blob import padded
from duet_export.native.declarations import Declarations


def declare(c: Declarations) -> None:
    """Declare what transformer.h needs."""
    config = c.config
    c.macro("FF_WIDTH", config.ff_width)
    c.macro("GELU", config.activation == "gelu", "Otherwise the activation is ReLU.")
    c.macro("NORM_EPSILON", NORM_EPSILON)
    c.buffer(
        "expanded",
        (c.most_series, padded(config.ff_width)),
        "[series][unit]: the hidden layer of a feed-forward block",
    )
    if config.has_mask:
        _declare_attention(c)


def _declare_attention(c: Declarations) -> None:
    config = c.config
    c.macro("HEADS", config.heads)
    tokens = (c.most_series, padded(config.width))
    c.buffer("queries", tokens, "[series][unit]: the queries, and then attention's result")
    c.buffer(
        "scores",
        (config.channels, padded(config.channels)),
        "[channel][channel]: one head's scores in one window, and then its weights",
    )
    if config.heads > 1:
        c.macro("SCORE_LIFT", score_lift(config), "Adding this brings a masked score to zero.")
        c.buffer("attention_keys", tokens, "[series][unit]")
        c.buffer("attention_values", tokens, "[series][unit]")
