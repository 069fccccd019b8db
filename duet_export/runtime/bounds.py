"""The lower and upper bounds around a forecast."""

import logging
from collections.abc import Sequence

import numpy as np

from duet_core.data.arrays import Booleans, Float32
from duet_core.data.intervals import Intervals
from duet_core.errors import ConfigError, check_number, listing
from duet_export.formats.metadata import Metadata
from duet_export.runtime.arrays import count_steps

log = logging.getLogger(__name__)

_BLOCK_VALUES = 2**18  # held in float64 at a time


def check_levels(
    metadata: Metadata,
    levels: Sequence[float],
    horizon: int | None = None,
    channels: Sequence[int] | None = None,
) -> None:
    """Refuse what the model's intervals do not reach, and name the `channels` that have none."""
    intervals, names = _intervals(metadata), metadata.table.channels
    if count_steps(metadata, horizon) > metadata.model.horizon:
        raise ConfigError(
            f"intervals end at the trained horizon of {metadata.model.horizon} steps, since no "
            "later residual was measured. Shorten the horizon, or leave out the level"
        )
    wanted = range(len(names)) if channels is None else channels
    for level in levels:
        absent = np.isnan(intervals.quantile(level, len(names))[0])
        if lacking := [names[channel] for channel in wanted if absent[channel]]:
            reason = (
                f"there is no {level:g}% interval for {listing(lacking)}, as too much of the "
                "validation part was filled in there"
            )
            if len(lacking) == len(wanted):
                raise ConfigError(f"{reason}. Train on rows where it was observed")
            log.warning("%s; those bounds are left empty", reason)


def _intervals(metadata: Metadata) -> Intervals:
    if metadata.intervals is None:
        raise ConfigError(
            "this model has no intervals, as it was imported without validation data. "
            "Import it again with --data and --split"
        )
    return metadata.intervals


def around(
    metadata: Metadata,
    forecast: Float32,
    history: Float32,
    level: float,
    observed: Booleans | None = None,
) -> tuple[Float32, Float32]:
    """Overwrites `forecast`, which becomes the upper bound. NaN where there is no interval."""
    config = metadata.model
    lower, upper = np.empty_like(forecast), forecast
    block = max(_BLOCK_VALUES // (max(config.lookback, config.horizon) * config.channels), 1)
    for start in range(0, len(forecast), block):
        span = slice(start, start + block)
        seen = None if observed is None else observed[span]
        lower[span], upper[span] = metadata.bounds(forecast[span], history[span], level, seen)
    return lower, upper


def as_levels(level: float | Sequence[float] | None) -> list[float]:
    """Return one level, or several or none, as a list."""
    levels = [] if level is None else np.ravel(np.array(level, object)).tolist()
    for one in levels:
        check_number("a level", np.nan if one is None else one, "a percentage such as 80")
    return levels
