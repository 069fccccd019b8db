"""Checking the intervals and quantiles that are asked of a model."""

from collections.abc import Sequence

import numpy as np

from duet_core.config import listed_quantiles
from duet_core.data.arrays import interval_level, interval_quantiles
from duet_core.errors import ConfigError
from duet_core.keywords import check_number
from duet_core.logs import export_log
from duet_core.messages import listing
from duet_core.scoring.scorer import QuantileRequest
from duet_export.formats.metadata import Metadata
from duet_export.runtime.arrays import count_steps

_USUAL_LEVELS, _USUAL_QUANTILES = (80, 95), (0.1, 0.5, 0.9)


def check_levels(
    metadata: Metadata,
    levels: Sequence[float],
    horizon: int | None = None,
    channels: Sequence[int] | None = None,
) -> None:
    """Refuse what the model's intervals do not reach, and name the `channels` that have none."""
    _check_horizon(metadata, horizon, "intervals", "the level")
    if wrong := [level for level in levels if not 1 <= level < 100]:
        raise ConfigError(f"a level is a percentage from 1 to 99, got {wrong[0]:g}")
    metadata.bands.check([0.5, *interval_quantiles(levels)])
    if (intervals := metadata.intervals) is None:
        return
    names = metadata.table.channels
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
            export_log.warning("%s; those bounds are left empty", reason)


def chosen_quantiles(
    metadata: Metadata, asked: Sequence[float] | str | None, horizon: int | None, sums: bool = False
) -> list[float]:
    """Return the quantiles that were asked for, in their order, or else all that it learned."""
    config = metadata.model
    if asked is None and not config.quantiles:
        raise ConfigError(
            "this is a point model, which learned no quantiles. Name those that you want, such as "
            "0.1,0.9, or train with --quantiles"
        )
    if sums and not config.sums:
        raise ConfigError("this model has no quantiles of running totals. Train with --sums")
    _check_horizon(metadata, horizon, "quantiles", "the quantiles")
    if asked is None:
        return list(config.quantiles)
    quantile_levels = listed_quantiles(asked)
    if not quantile_levels:
        raise ConfigError("no quantile was given")
    metadata.bands.check(quantile_levels)
    return quantile_levels


def _check_horizon(metadata: Metadata, horizon: int | None, what: str, request: str) -> None:
    if count_steps(metadata, horizon) > metadata.model.horizon:
        raise ConfigError(
            f"{what} end at the trained horizon of {metadata.model.horizon} steps, since no "
            f"later residual was measured. Shorten the horizon, or leave out {request}"
        )


def as_levels(level: float | Sequence[float] | None) -> list[float]:
    """Return one level, or several or none, as a list."""
    levels = [] if level is None else np.ravel(np.array(level, object)).tolist()
    for one in levels:
        check_number("a level", np.nan if one is None else one, "a percentage such as 80")
    return levels


def what_to_score(
    metadata: Metadata, levels: Sequence[float] | None, channels: list[int]
) -> QuantileRequest:
    """Return the levels that were asked for or the usual ones, and the quantiles to score.

    A point model is scored on its median and its 80% interval's bounds, where it has them.
    """
    highest = metadata.bands.widest
    usual = _USUAL_QUANTILES if highest >= interval_level(_USUAL_QUANTILES[0]) else ()
    quantiles = metadata.model.shown_quantiles or usual
    if levels is not None:
        check_levels(metadata, as_levels(levels), channels=channels)
        return QuantileRequest(as_levels(levels), quantiles)
    reached = [level for level in _USUAL_LEVELS if level <= highest]
    if metadata.model.quantiles:
        return QuantileRequest(reached or [highest] * (highest > 0), quantiles)
    for level in _USUAL_LEVELS[len(reached) :]:
        export_log.info("no coverage at %d%%: the model has no intervals at that level", level)
    return QuantileRequest(reached, quantiles)
