"""RevIN's gain and shift, around DUET's body."""

from duet_export.graph.folding import inverse_gain
from duet_export.native.blob import padded
from duet_export.native.declarations import Declarations


def declare(c: Declarations) -> None:
    """Declare what revin.h needs."""
    histories = (c.most_series, padded(c.config.lookback))
    c.buffer("normalised", histories, "[series][step]: what DUET's experts read")
    if not c.config.is_seasonal:
        c.floats("revin_inverse_gain", inverse_gain(c.weights), "[channel]")
