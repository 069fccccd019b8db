"""The one place where a model's settings get their values, each with its reason.

The first of these to name a setting decides it: the user, a candidate of `tune`, an earlier
model, the table, and the recipe.
"""

import math
from typing import Any, NamedTuple, Unpack, cast

from msgspec.structs import replace as replace_fields

from duet_core.config import (
    GRID,
    MAX_SUMMED,
    ModelConfig,
    Settings,
    TrainConfig,
    as_settings,
    recipe_settings,
    resolve,
    spelled,
)
from duet_core.errors import ConfigError
from duet_core.head_config import PRETRAINED
from duet_core.messages import option
from duet_core.preparation.array_model import Reasons
from duet_core.preparation.facts import TableFacts
from duet_core.preparation.lookbacks import linear_lookbacks, seasonal_lookback
from duet_core.preparation.request import Request

# One expert needs no choosing, so the router shrinks to nothing.
NO_ROUTER: Settings = {"experts": 1, "top_k": 1, "router_width": 1}

_OF_THE_BODY = (
    "width",
    "ff_width",
    "layers",
    "heads",
    "experts",
    "top_k",
    "router_width",
    "channel_independent",
    "noisy_gating",
    "moving_average",
    "activation",
    "dropout",
    "head_dropout",
    "threshold",
    "feed_forward",
)
_OF_KNOWN_VALUES = ("known_width", "known_level", "known_regression")
# Each of these settings of the seasonal head has a value that asks nothing of it.
_OF_THE_SEASONAL_HEAD = {"season": 1, "long_season": 0, "anchor": 0.0, "known_regression": True}

# These do not change what the weights mean, so fine-tuning may change them.
_FREE_TO_FINE_TUNE = {
    "dropout",
    "head_dropout",
    "threshold",
    "noisy_gating",
    "non_negative",
    "clipped_channels",
}
# These only say when a run ends, so a resumed run may change them.
_FREE_TO_RESUME = {"epochs", "patience"}

# A step of the seasonal head reads about this many series. With known values each costs double.
_SERIES_IN_A_STEP = 64
_SERIES_IN_A_STEP_WITH_KNOWN = 32

# The linear head's rate decays by the epoch, so a short table needs small batches to get this many
# steps into each. With known values a step costs more, and larger batches score as well.
_STEPS_IN_AN_EPOCH = 128
_SMALLEST_BATCH = 8
_USUAL_BATCH = 32
_LARGEST_BATCH_WITH_KNOWN = 128
_RATE_AT_USUAL_BATCH = 0.001


class Choice(NamedTuple):
    """A model's settings, and why each has its value. One without a reason is the recipe's."""

    config: ModelConfig
    training: TrainConfig
    reasons: Reasons


class _Decisions:
    """The settings that have been decided so far. A setting keeps its first value."""

    def __init__(self) -> None:
        self.settings: Settings = {}
        self.reasons: Reasons = {}

    def decide(self, reason: str, /, **settings: Unpack[Settings]) -> None:
        """Give these values to the settings that are still open."""
        for name in settings:
            self.reasons.setdefault(name, reason)
        self.settings = settings | self.settings

    def overrule(self, reason: str, /, **settings: Unpack[Settings]) -> None:
        """Give these values to their settings, whether or not those are open."""
        self.reasons |= dict.fromkeys(settings, reason)
        self.settings |= settings


def asks_for_seasonal_head(request: Request) -> bool:
    """Tell whether a new model will have the pretrained head."""
    return (recipe_settings(request.recipe) | request.settings).get("head") == "seasonal"


def choose_settings(
    request: Request,
    facts: TableFacts,
    earlier: Choice | None = None,
    trial: Settings | None = None,
) -> Choice:
    """Choose every setting. The result depends on the arguments alone, and nothing is logged.

    `earlier` is the choice of a model that is fine-tuned or resumed. `trial` has the settings
    that make one of `tune`'s candidates differ from the others.
    """
    given = request.settings
    decisions = _Decisions()
    decisions.decide("given", **given)
    decisions.decide("tried by tune", **(trial or {}))
    if given.get("channels", facts.channels) != facts.channels:
        raise ConfigError(
            f"{spelled('channels')} is {given['channels']}, and the table has {facts.channels}"
        )
    decisions.overrule("the table's", channels=facts.channels, cardinalities=facts.cardinalities)
    if given.get("non_negative") is False:
        decisions.decide("non_negative is off", clipped_channels=())

    if earlier is not None:
        _inherit(decisions, request, earlier)
    is_seasonal = (recipe_settings(request.recipe) | decisions.settings).get("head") == "seasonal"
    if request.recipe == "default":
        _suit_to_table(decisions, facts, is_seasonal)
    if is_seasonal:
        _suit_seasonal_head(decisions, request, facts)
    else:
        _suit_linear_head(decisions, request, facts)
    _clip_only_what_was_never_negative(decisions, facts)

    config, training = resolve(decisions.settings, request.recipe)
    if not (training.epochs or earlier or is_seasonal):
        raise ConfigError("the linear head starts from random weights, so it needs an epoch")
    if config.reads_raw_windows:
        config = _with_parts_for(training, config, earlier)
    # A search may try models that a setting does not suit, and a resumed run was checked once.
    if not (trial or request.resume):
        _check_every_setting_acts(given, config)
    return Choice(config, training, decisions.reasons)


def _with_parts_for(
    training: TrainConfig, config: ModelConfig, earlier: Choice | None
) -> ModelConfig:
    """Set the point that the loss aims at, and give known values a network if it trains."""
    has_network = training.epochs > 0 or (earlier is not None and earlier.config.has_known_network)
    return with_head(config, point_is_median=training.loss == "mae", known_network=has_network)


def with_head(config: ModelConfig, **changes: object) -> ModelConfig:
    """Return a config with these changes to its `head_config`."""
    return replace_fields(config, head_config=replace_fields(config.head_config, **changes))


def without_body(choice: Choice, reason: str) -> Choice:
    """Return the choice of a seasonal model for its head alone."""
    if not choice.config.body:
        return choice
    config = replace_fields(choice.config, body=False, **NO_ROUTER)
    reasons = choice.reasons | dict.fromkeys(NO_ROUTER, "there is no body") | {"body": reason}
    return Choice(config, choice.training, reasons)


def _with_regression(choice: Choice, reason: str) -> Choice:
    """Give known values their regression back, since it is all that acts without training."""
    if choice.config.known_regression:
        return choice
    config = replace_fields(choice.config, known_regression=True)
    return Choice(config, choice.training, choice.reasons | {"known_regression": reason})


def without_epochs(choice: Choice, earlier: Choice | None, reason: str) -> Choice:
    """Return the choice for a model that is not trained after all."""
    if earlier is None:
        choice = _with_regression(without_body(choice, reason), reason)
    config = choice.config
    training = replace_fields(choice.training, epochs=0)
    if config.reads_raw_windows:
        config = _with_parts_for(training, config, earlier)
    return Choice(config, training, choice.reasons | {"epochs": reason})


def check_compatible(request: Request, earlier: Choice) -> None:
    """Refuse a given setting that contradicts what is taken over from an earlier model."""
    if request.continues_training:
        fixed = as_settings(earlier.config, earlier.training)
        free = _FREE_TO_RESUME
        keyword = option("resume", True)
    else:
        fixed = as_settings(earlier.config) | {"scale": earlier.training.scale}
        free = _FREE_TO_FINE_TUNE
        keyword = option("init")
    for name, value in request.settings.items():
        if name in fixed and name not in free and value != fixed[name]:
            raise ConfigError(
                f"{spelled(name)} is {fixed[name]} in the checkpoint, and cannot become {value} "
                f"with {keyword}"
            )


def _inherit(decisions: _Decisions, request: Request, earlier: Choice) -> None:
    """Take over an earlier model's function and, unless a recipe is named, its way of training."""
    inherited: dict[str, Any] = as_settings(earlier.config) | {"scale": earlier.training.scale}
    if request.continues_training:
        inherited |= as_settings(earlier.training)
    elif request.recipe == "default" and earlier.training.epochs:
        inherited |= as_settings(earlier.training)
        # The earlier model may have been trained on a GPU, and this one need not be.
        del inherited["mixed_precision"]
        del inherited["least_gain"]  # It follows from the call, and has no flag to undo it.
    decisions.decide("the earlier model's", **cast(Settings, inherited))


def _suit_to_table(decisions: _Decisions, facts: TableFacts, is_seasonal: bool) -> None:
    """Decide what follows from the kind of table, for either head."""
    if facts.is_skewed:
        decisions.decide("medians would add up to too little", loss="mse")
    # The seasonal head decides for each window whether zero is a floor.
    if not is_seasonal and decisions.settings.get("non_negative") is None:
        decisions.decide("these rest on zero", clipped_channels=facts.resting_on_zero)

    is_unlike_the_papers_tasks = (
        is_seasonal
        or facts.is_panel
        or facts.cardinalities
        or facts.pads_short_entities
        or decisions.settings.get("quantiles")
    )
    if facts.channels > 1 and not is_unlike_the_papers_tasks:
        return  # This is the table that DUET was made for, so the recipe suits it.
    decisions.decide("series of any size then share the model", window_units=True)
    decisions.decide("it would blur a forecast in a window's units", head_dropout=0.0)
    if facts.channels == 1:
        decisions.decide("one channel has no attention to pass", feed_forward=True)
    if facts.is_panel:
        decisions.decide("small entities count as much as large ones", window_loss=True)
    if is_seasonal and facts.has_outliers:
        decisions.decide("outliers would set the table's unit", window_loss=True)


def _suit_seasonal_head(decisions: _Decisions, request: Request, facts: TableFacts) -> None:
    """Decide how the pretrained head is shaped, and how it is fitted to the table."""
    decisions.decide("the pretrained head's", head_config=PRETRAINED, window_units=True)
    _choose_seasons(decisions, facts)
    season = decisions.settings["season"]
    lookback = seasonal_lookback(facts, season, decisions.settings["long_season"])
    decisions.decide(lookback.reason, lookback=lookback.rows)

    if not decisions.settings.get("quantiles"):
        decisions.overrule("the head's own give the bands", quantiles=PRETRAINED.grid)
        asks_for_totals = request.settings.get("sums", False)
        decisions.decide("none were asked for", shows_quantiles=asks_for_totals)
        can_sum = decisions.settings["horizon"] <= MAX_SUMMED
        decisions.decide("the head gives totals wherever the horizon allows", sums=can_sum)

    _choose_body(decisions, request, facts)
    has_only_known_network = bool(facts.cardinalities) and not decisions.settings["body"]
    if request.is_hurried and facts.is_long and has_only_known_network:
        decisions.decide("the known values' network must grow in few epochs", learning_rate=0.015)
    if decisions.settings["body"]:
        decisions.decide("it suits a body that starts from nothing", learning_rate=0.003)
    else:
        decisions.decide("there is no body", **NO_ROUTER)
        decisions.decide("it suits the head alone", learning_rate=0.006)
    decisions.decide(
        "it suits a pretrained head",
        schedule="constant",
        epochs=40,
        clip_norm=1.0,
        balance_weight=0.1,
        weight_decay=0.1,
    )
    series = _SERIES_IN_A_STEP_WITH_KNOWN if facts.cardinalities else _SERIES_IN_A_STEP
    batch_size = max(series // facts.channels, 1)
    decisions.decide(f"a step reads about {series} series", batch_size=batch_size)
    if request.is_hurried:
        # On hourly demand this halves the epochs, and costs under half a percent of the loss.
        patience = 3 if facts.is_long else 2
        decisions.decide("fit stops once the gains are small", patience=patience, least_gain=0.01)
    elif facts.is_long:
        decisions.decide("the table is long", patience=5)
    else:
        decisions.decide("the table is short", patience=2)
    if facts.is_long and facts.cardinalities:
        decisions.decide("the known values' network is fitted to the trained head", anchor=0.0)
    else:
        decisions.decide("half-way has most of the gain, and less of the risk", anchor=0.5)


def _choose_seasons(decisions: _Decisions, facts: TableFacts) -> None:
    """Take the table's seasons. Its long season may not fit a season that the user gave."""
    season, long_season, _ = facts.seasons
    reason = "the calendar's" if facts.seasons_are_the_calendars else "a backtest prefers it"
    decisions.decide(reason, season=season)
    if decisions.settings["season"] == season:
        decisions.decide(reason, long_season=long_season)
    else:
        decisions.decide("another season was given", long_season=0)


def _choose_body(decisions: _Decisions, request: Request, facts: TableFacts) -> None:
    """Decide whether DUET's body lies under the seasonal head."""
    if request.trains_nothing:
        if request.settings.get("body") and request.init is None:
            raise ConfigError(f"{option('body', True)} starts from nothing, so it needs training")
        decisions.decide("nothing is trained", body=False)
    elif shaping := _shaping_the_body(request.settings):
        decisions.decide(f"{shaping[0]} was given", body=True)
    elif facts.channels == 1:
        decisions.decide("one channel has none to attend to", body=False)
    elif facts.is_long:
        decisions.decide("a long table has several channels", body=True)
    else:
        decisions.decide("the table is short", body=False)


def _shaping_the_body(given: Settings) -> list[str]:
    """Return the given settings that mean something only to a model with a body."""
    named = [(name, value) for name, value in given.items() if name in _OF_THE_BODY]
    return [name for name, value in named if value != NO_ROUTER.get(name)]


def _suit_linear_head(decisions: _Decisions, request: Request, facts: TableFacts) -> None:
    """Decide what the paper's head needs. The authors' recipe leaves only the lookback open."""
    horizon = decisions.settings["horizon"]
    shortest = linear_lookbacks(facts, horizon)[0]
    decisions.decide("the shortest that suits the table", lookback=shortest)
    if request.recipe != "default":
        return
    if facts.cardinalities:
        if "quantiles" not in decisions.settings:
            reason = "a band must tell a rush hour from a night"
            decisions.decide(reason, quantiles=GRID, shows_quantiles=False)
        if facts.is_long:
            decisions.decide("steps with known values cost more", epochs=40)

    window_length = decisions.settings["lookback"] + horizon
    windows = max(facts.training_rows - window_length * len(facts.entity_lengths), 1)
    largest = _LARGEST_BATCH_WITH_KNOWN if facts.cardinalities else _USUAL_BATCH
    power_of_two = 2 ** math.floor(math.log2(max(windows / _STEPS_IN_AN_EPOCH, 1)))
    batch_size = min(max(power_of_two, _SMALLEST_BATCH), largest)
    decisions.decide(f"an epoch has at least {_STEPS_IN_AN_EPOCH} steps", batch_size=batch_size)
    if batch_size > _USUAL_BATCH:
        rate = _RATE_AT_USUAL_BATCH * math.sqrt(batch_size / _USUAL_BATCH)
        decisions.decide("it grows with the root of the batch", learning_rate=round(rate, 4))


def _clip_only_what_was_never_negative(decisions: _Decisions, facts: TableFacts) -> None:
    """Drop the clip of an earlier model from a channel that has since been below zero."""
    clipped = decisions.settings.get("clipped_channels", ())
    kept = tuple(channel for channel in clipped if channel in facts.never_negative)
    if kept != clipped:
        decisions.overrule("the others have been below zero", clipped_channels=kept)


def _check_every_setting_acts(given: Settings, config: ModelConfig) -> None:
    """Refuse a given setting that this model would ignore."""
    if not config.is_seasonal:
        for name, asks_nothing in _OF_THE_SEASONAL_HEAD.items():
            if given.get(name, asks_nothing) != asks_nothing:
                raise ConfigError(
                    f"{option(name)} is for the seasonal head, and this one is linear"
                )
    if not config.body and (shaping := _shaping_the_body(given)):
        raise ConfigError(
            f"{option(shaping[0])} shapes DUET's body, and this model has none. Leave it out"
        )
    if not config.cardinalities:
        for name in _OF_KNOWN_VALUES:
            if name in given:
                raise ConfigError(f"{option(name)} is for known values, and this model has none")
    elif given.get("known_regression") is False and not config.has_known_network:
        raise ConfigError(
            f"with {option('known_regression', False)}, known values act only after training"
        )
