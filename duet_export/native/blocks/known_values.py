"""Scaling and screening the known values."""

from duet_export.graph.folding import split_mean
from duet_export.native.blob import padded
from duet_export.native.declarations import Declarations


def declare(c: Declarations) -> None:
    """Declare what known_values.h needs."""
    config = c.config
    scaler = c.metadata.scaling.known
    assert scaler is not None
    mean, rounding = split_mean(scaler.mean)
    c.floats("known_mean", mean, "[column]")
    c.floats("known_mean_rounding", rounding, "[column]: what float32 lost of the mean")
    c.floats("known_inverse_std", 1 / scaler.std, "[column]")
    c.floats("known_category_counts", config.cardinalities, "[column]: 0 for a number")

    c.buffer(
        "known_scaled",
        (config.lookback + config.horizon, padded(len(config.cardinalities))),
        "[step][column]: one window's known values",
    )
    if config.reads_raw_windows:
        c.buffer(
            "is_used_step",
            (c.most_windows, config.lookback),
            "[window][past step]: it has a reading, and every known value",
            "bool",
        )
