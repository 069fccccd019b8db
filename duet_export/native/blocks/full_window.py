"""Scaling a history that has no absent cell."""

from duet_export.native.declarations import Declarations


def declare(c: Declarations) -> None:
    """Declare what full_window.h needs."""
    scaler = c.metadata.scaling
    c.doubles("scaler_mean", scaler.mean, "[channel]")
    c.doubles("scaler_std", scaler.std, "[channel]")
    c.buffer("variance", (c.most_series,), "[series]: in the table's scaled units, with no floor")
