"""The notes and warnings about a model that hold whether or not it is trained."""

from duet_core.config import ModelConfig
from duet_core.data.schema import Schema
from duet_core.logs import log
from duet_core.messages import listing, option
from duet_core.preparation.facts import TableFacts
from duet_core.preparation.request import Request


def note_idle_known(config: ModelConfig) -> None:
    """Warn if a finished model has known values, and no way for them to act."""
    if config.cardinalities and not (config.has_regression or config.has_known_network):
        log.warning(
            "the known values have no effect on this model, since these rows show none that holds"
        )


def note_season(request: Request, facts: TableFacts) -> None:
    """Say so if a new model follows another season than the calendar's."""
    if facts.seasons_are_the_calendars or "season" in request.settings:
        return
    season, long_season, _ = facts.seasons
    longer = f" and every {long_season:,}" if long_season else ""
    log.info(
        "the values repeat every %s rows%s; %s sets another season",
        f"{season:,}",
        longer,
        option("season"),
    )


def note_negative_channels(config: ModelConfig, schema: Schema) -> None:
    """Warn of channels that have been below zero, if the user has forbidden such forecasts."""
    # The ranges of any known columns follow those of the channels.
    ranges = zip(schema.channels, schema.ranges or (), strict=False)
    negative = [name for name, seen in ranges if seen.low < 0]
    if config.non_negative and negative:
        log.warning(
            "%s has values below zero, which %s never forecasts",
            listing(negative),
            option("non_negative", True),
        )
