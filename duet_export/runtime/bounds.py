"""Checking the intervals and quantiles that are asked of a model."""

from collections.abc import Sequence

import numpy as np

from duet_core.config import listed_quantiles
from duet_core.data.arrays import interval_level, interval_quantiles
from duet_core.errors import ConfigError
from duet_core.keywords import check_number
from duet_core.logs import export_log
from duet_core.messages import listing, option
from duet_core.scoring.scorer import QuantileRequest
from duet_export.formats.metadata import Metadata
from duet_export.runtime.inputs import count_steps

# These intervals and quantiles are scored where the user names none.
_USUAL_LEVELS = (80, 95)
_USUAL_QUANTILES = (0.1, 0.5, 0.9)

# A lower level is most likely a share, such as 0.8, that was meant as a percentage.
_LOWEST_LEVEL = 1

# One level in percent, or several, or none.
Levels = float | Sequence[float] | None

# Quantiles as numbers, or as text such as "0.1,0.9". None stands for the model's own.
Quantiles = Sequence[float] | str | None


def as_levels(level: Levels) -> list[float]:
    """Return one level, or several or none, as a list."""
    if level is None:
        return []
    levels: list[float] = np.ravel(np.array(level, object)).tolist()
    for given in levels:
        # `check_number` lets None pass as not given, so NaN stands in for it.
        check_number("a level", np.nan if given is None else given, "a percentage such as 80")
    return levels


def check_levels(
    metadata: Metadata,
    levels: Sequence[float],
    horizon: int | None = None,
    channels: Sequence[int] | None = None,
) -> None:
    """Refuse what the model's intervals do not reach, and name the `channels` that have none."""
    _check_horizon(metadata, horizon, "intervals", "the level")
    for level in levels:
        if not _LOWEST_LEVEL <= level < 100:
            raise ConfigError(f"a level is a percentage from 1 to 99.9, got {level:g}")
    metadata.bands.check([0.5, *interval_quantiles(levels)])
    if channels is None:
        channels = range(metadata.model.channels)
    for level in levels:
        _check_channels_have_intervals(metadata, level, channels)


def _check_channels_have_intervals(
    metadata: Metadata, level: float, channels: Sequence[int]
) -> None:
    """Name the channels that lack a point model's interval, and refuse it if all of them do."""
    if metadata.intervals is None:
        return
    names = metadata.table.channels
    is_absent = np.isnan(metadata.intervals.quantile(level, len(names))[0])
    lacking = [names[channel] for channel in channels if is_absent[channel]]
    if not lacking:
        return
    reason = (
        f"there is no {level:g}% interval for {listing(lacking)}, as too much of the validation "
        "part was filled in there"
    )
    if len(lacking) == len(channels):
        raise ConfigError(f"{reason}. Train on rows where it was observed")
    export_log.warning("%s; those bounds are left empty", reason)


def chosen_quantiles(
    metadata: Metadata, asked: Quantiles, horizon: int | None, sums: bool = False
) -> list[float]:
    """Return the quantiles that were asked for, in their order, or else all that were learned."""
    config = metadata.model
    if sums not in (True, False, None):
        raise ConfigError(f"{option('sums')} is True or False, got {sums!r}")
    if asked is None and not config.quantiles:
        raise ConfigError(
            "this is a point model, which learned no quantiles. Name those that you want, such as "
            f"0.1,0.9, or train with {option('quantiles')}"
        )
    if sums and not config.sums:
        raise ConfigError(
            f"this model has no quantiles of running totals. Train with {option('sums', True)}"
        )
    _check_horizon(metadata, horizon, "quantiles", "the quantiles")
    if asked is None:
        return list(config.quantiles)
    quantile_levels = listed_quantiles(asked)
    if not quantile_levels:
        raise ConfigError("no quantile was given")
    metadata.bands.check(quantile_levels)
    return quantile_levels


def _check_horizon(metadata: Metadata, horizon: int | None, bands: str, request: str) -> None:
    if count_steps(metadata, horizon) > metadata.model.horizon:
        raise ConfigError(
            f"{bands} end at the trained horizon of {metadata.model.horizon} steps, since no "
            f"later residual was measured. Shorten the horizon, or leave out {request}"
        )


def what_to_score(metadata: Metadata, levels: Levels, channels: list[int]) -> QuantileRequest:
    """Return the levels that were asked for or the usual ones, and the quantiles to score.

    A model that shows no quantiles is scored on its median and on the bounds of its 80% interval,
    where it has them.
    """
    widest = metadata.bands.widest
    quantiles = metadata.model.shown_quantiles
    if not quantiles and widest >= interval_level(_USUAL_QUANTILES[0]):
        quantiles = _USUAL_QUANTILES
    if levels is not None:
        asked = as_levels(levels)
        check_levels(metadata, asked, channels=channels)
        return QuantileRequest(asked, quantiles)

    reached: list[float] = [level for level in _USUAL_LEVELS if level <= widest]
    if not metadata.model.quantiles:
        for level in _USUAL_LEVELS[len(reached) :]:
            export_log.info("no coverage at %d%%: the model has no intervals at that level", level)
    elif not reached and widest > 0:
        reached = [widest]
    return QuantileRequest(reached, quantiles)
