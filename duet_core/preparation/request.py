"""What a call to `train`, `tune` or `fit` asks for. Its keywords are parsed here, and only here."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any, NamedTuple, Unpack, cast

import numpy as np

from duet_core.config import (
    SettingKeywords,
    Settings,
    SettingsSource,
    checked_settings,
    not_set,
    read_settings,
    recipe_settings,
)
from duet_core.data.schema import Shares
from duet_core.errors import ConfigError
from duet_core.files import PathLike
from duet_core.messages import option
from duet_core.table_options import TableKeywords, TableOptions, merge_options, with_usual_ids

# `fit` ends by learning from every row, so it sets none aside for a test.
_SPLIT_OF_FIT = (0.8, 0.2, 0.0)

# These are the limits of `tune`, unless others are given.
DEFAULT_MINUTES = 10
_DEFAULT_CANDIDATES = 8


class RowKeywords(TableKeywords, total=False):
    """The keywords that say how a table is read, and which of its rows and channels count."""

    table: TableOptions | None
    split: Shares | None
    rows: int | None
    target: Sequence[str] | str | None


class TrainKeywords(SettingKeywords, RowKeywords, total=False):
    """The keywords that `train`, `tune` and `fit` share."""

    known: Sequence[str] | str | None
    calendar: bool | None
    holidays: str | None
    config: SettingsSource | None
    recipe: str | None
    init: Any  # It is a path, a `Checkpoint` or a `Forecaster`.
    refit: bool | None
    device: str | None
    progress: bool | None


class FitKeywords(TrainKeywords, total=False):
    """The keywords of `fit`, which passes the last two on to `tune`."""

    candidates: int | None
    teacher: Any  # It is a `Predictor`, or the name or the folder of a Chronos-2 model.


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """The part of a request that chooses the data to learn from."""

    table: TableOptions = field(default_factory=TableOptions)
    split: Shares | None = None
    rows: int | None = None
    target: Sequence[str] | None = None
    known: Sequence[str] = ()
    calendar: bool | None = None  # With None, it is taken if the day of the month matters.
    holidays: str | None = None


class Search(NamedTuple):
    """The limits of a search among candidates, and any teacher for them."""

    minutes: float
    candidates: int
    teacher: Any


@dataclass(frozen=True, kw_only=True)
class Request:
    """All that a user asked for, checked as far as that can be done without the table."""

    settings: Settings  # These were given, and nothing overrides them.
    config_file: PathLike | None = None  # Some of the settings came from it.
    recipe: str = "default"
    data: DataOptions = field(default_factory=DataOptions)
    init: Any = None
    refit: bool = False
    resume: bool = False
    force: bool = False
    device: str = "cpu"
    progress: bool = False
    is_hurried: bool = False  # Whether training stops once its gains are small, as in `fit`.
    search: Search | None = None  # Without one, a single model is trained to its end.

    @property
    def trains_nothing(self) -> bool:
        """Whether the model is to stay as it begins."""
        return self.settings.get("epochs") == 0

    @property
    def continues_training(self) -> bool:
        """Whether the output's model is trained on. A resumed search takes it as a candidate."""
        return self.resume and self.search is None

    def check_horizon(self) -> None:
        """Refuse a request for a new model that does not say how far it is to forecast."""
        if "horizon" not in self.settings:
            raise not_set("horizon")


def parse_request(
    horizon: int | None, keywords: TrainKeywords, *, resume: bool = False, force: bool = False
) -> Request:
    """Check a call's keywords. A keyword wins over `config`, and None means that it is absent."""
    given = {name: value for name, value in keywords.items() if value is not None}
    setting_keywords = _only(given, SettingKeywords)
    if horizon is not None:
        setting_keywords["horizon"] = horizon
    config = keywords.get("config")
    if not isinstance(config, Mapping | str | os.PathLike | None):
        raise ConfigError(f"{option('config')} takes a mapping or a path, got {config!r}")
    settings = read_settings(config) | read_settings(setting_keywords)

    recipe = _text("recipe", keywords.get("recipe")) or "default"
    recipe_settings(recipe)
    return Request(
        settings=checked_settings(settings),
        config_file=None if isinstance(config, Mapping) else config,
        recipe=recipe,
        data=replace(
            row_options(keywords),
            known=_names("known", keywords.get("known")),
            calendar=switch("calendar", keywords.get("calendar")),
            holidays=_text("holidays", keywords.get("holidays")),
        ),
        init=keywords.get("init"),
        refit=bool(switch("refit", keywords.get("refit"))),
        resume=bool(switch("resume", resume)),
        force=bool(switch("force", force)),
        device=_text("device", keywords.get("device")) or "cpu",
        progress=bool(switch("progress", keywords.get("progress"))),
    )


def row_options(keywords: RowKeywords) -> DataOptions:
    """Gather the keywords that say how a table is read, and which of its cells count."""
    table_keywords = cast(TableKeywords, _only(keywords, TableKeywords))
    return DataOptions(
        table=merge_options(keywords.get("table"), table_keywords),
        split=keywords.get("split"),
        rows=keywords.get("rows"),
        target=_names("target", keywords.get("target")) or None,
    )


def with_search(request: Request, minutes: object, candidates: object, teacher: Any) -> Request:
    """Return the request with a time limit, within which candidates are tried."""
    if isinstance(minutes, bool) or not (
        isinstance(minutes, Real) and 0 <= float(minutes) < math.inf
    ):
        raise ConfigError(f"{option('minutes')} takes a number from 0 up, got {minutes!r}")
    if minutes == 0:
        _check_no_training_is_asked(request, candidates, teacher)
        request = replace(request, settings=request.settings | {"epochs": 0})
    if candidates is None:
        candidates = _DEFAULT_CANDIDATES
    if isinstance(candidates, bool) or not (
        isinstance(candidates, Integral) and int(candidates) > 0
    ):
        raise ConfigError(
            f"{option('candidates')} takes a whole number above 0, got {candidates!r}"
        )
    return replace(request, search=Search(float(minutes), int(candidates), teacher))


def _check_no_training_is_asked(request: Request, candidates: object, teacher: object) -> None:
    """Refuse the keywords that mean nothing in a search of no minutes."""
    asked = {"epochs": request.settings.get("epochs") or None, "teacher": teacher}
    if candidates != 1:
        asked["candidates"] = candidates
    for name, value in asked.items():
        if value is not None:
            raise ConfigError(
                f"{option('minutes', 0)} trains nothing, so it cannot follow {option(name)}"
            )


def fit_request(
    horizon: int, *, minutes: float | None = None, **keywords: Unpack[FitKeywords]
) -> Request:
    """Parse a call to `fit`, which learns from all rows and knows the usual names of ids."""
    if keywords.get("split") is None:
        keywords["split"] = _SPLIT_OF_FIT
    if keywords.get("refit") is None:
        keywords["refit"] = True
    if keywords.get("progress") is None:
        keywords["progress"] = True
    request = parse_request(horizon, keywords)
    request = replace(request, data=replace(request.data, table=with_usual_ids(request.data.table)))
    if minutes is not None:
        return with_search(request, minutes, keywords.get("candidates"), keywords.get("teacher"))
    for name in ("candidates", "teacher"):
        if keywords.get(name) is not None:
            raise ConfigError(f"{option(name)} is for tuning, so it needs {option('minutes')}")
    return replace(request, is_hurried=not request.settings.keys() & {"epochs", "patience"})


def switch(name: str, value: object) -> bool | None:
    """Refuse anything but True, False and None. As a truth value, "no" would mean yes."""
    if value is None:
        return None
    if not isinstance(value, bool | np.bool_):
        raise ConfigError(f"{option(name)} takes True or False, got {value!r}")
    return bool(value)


def _only(keywords: Mapping[str, Any], group: type) -> dict[str, Any]:
    """Return the keywords that a TypedDict declares."""
    return {name: value for name, value in keywords.items() if name in group.__annotations__}


def _text(name: str, value: object) -> str | None:
    if value is None or (isinstance(value, str) and value):
        return value
    raise ConfigError(f"{option(name)} takes a name, got {value!r}")


def _names(name: str, value: Any) -> tuple[str, ...]:
    """Return the names of columns. A single name may stand alone."""
    if value is None:
        return ()
    if isinstance(value, str):
        return (value,)
    try:
        return tuple(value)
    except TypeError as error:
        raise ConfigError(f"{option(name)} takes names of columns, got {value!r}") from error
