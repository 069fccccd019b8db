"""The scaler, and each series' moments."""

from duet_core.model.constants import VARIANCE_EPSILON
from duet_export.graph.folding import inverse_gain
from duet_export.native.blob import padded
from duet_export.native.declarations import Declarations


def declare(c: Declarations) -> None:
    """Declare what revin.h needs."""
    config = c.config
    c.macro("VARIANCE_EPSILON", VARIANCE_EPSILON)
    c.macro("WINDOW_UNITS", config.window_units, "The floor of a variance follows the level.")

    scaler = c.metadata.scaling
    c.doubles("scaler_mean", scaler.mean, "[channel]")
    c.doubles("scaler_std", scaler.std, "[channel]")
    if not config.is_seasonal:
        c.floats("revin_inverse_gain", inverse_gain(c.weights), "[channel]")

    histories = (c.most_series, padded(config.lookback))
    c.buffer("values", histories, "[series][step]: the history, scaled and centred")
    if config.body:
        c.buffer("normalised", histories, "[series][step]: what DUET's experts read")

    each_series = (c.most_series,)
    c.buffer("pivot", each_series, "[series]: the raw value from which the others are counted")
    c.buffer("mean_from_pivot", each_series, "[series]: the scaled mean, counted from the pivot")
    c.buffer("mean", each_series, "[series]: the scaled mean")
    c.buffer("variance", each_series, "[series]: the scaled variance")
    c.buffer("std", each_series, "[series]: the root of the variance and its floor")
    c.buffer("adjusted_mean", each_series, "[series]: the mean without known effects, in `std`")
    c.buffer("adjusted_std", each_series, "[series]: the spread without known effects, in `std`")
    if config.window_units:
        c.buffer("zero", each_series, "[series]: a raw zero, scaled and counted from the mean")
