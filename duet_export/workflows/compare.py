"""Comparing two models on the same forecast origins, in the old one's scaled units."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from msgspec import UNSET, UnsetType

from duet_core.data.arrays import Floats
from duet_core.data.forecast import interval_level
from duet_core.errors import ConfigError, check_number
from duet_core.files import PathLike
from duet_core.reports import Report
from duet_core.scoring.comparison import Change, PairedErrors
from duet_core.scoring.origins import shared_origins
from duet_core.scoring.ranges import note_unusual_windows
from duet_core.scoring.schedule import Schedule, Steps
from duet_core.scoring.scorer import Asked, Coverage, Errors, Figure, Scorer
from duet_core.scoring.selection import Scope, Seen, Selection, count_seen
from duet_core.table_options import TableOptions
from duet_core.tables import Source
from duet_export.backends.runner import LoadedModel
from duet_export.runtime import arrays, bounds
from duet_export.runtime.forecaster import Forecaster, opened
from duet_export.runtime.predictor import ModelPredictor
from duet_export.workflows import latency

METRICS = ("mse", "mae", "pinball")
_TIMING_SECONDS = 0.25


class ModelScore(Report, frozen=True):
    """One of the two models' figures."""

    model: str
    mse: float
    mae: float
    intervals: dict[str, Coverage[Figure]]
    pinball: Figure  # over the quantiles that both models can give
    latency_ms: float  # the median for one window
    seen: Seen | None


class Comparison(Report, frozen=True):
    """The report of `compare`."""

    windows: int
    horizon: int
    period: list[str]
    old: ModelScore
    new: ModelScore
    metric: str  # that `change`, `interval` and `passed` are of
    change: Figure
    interval: list[float] | None
    max_increase: float | None
    passed: bool | None  # None without a limit
    channels: dict[str, Change]
    entities: dict[str, Change] | UnsetType = UNSET


def compare(
    old: Forecaster | PathLike,
    new: Forecaster | PathLike,
    data: Source,
    *,
    from_time: object = None,
    every: int = 1,
    steps: Steps | None = None,
    metric: str = "mse",
    max_increase: float | None = None,
    target: Sequence[str] | None = None,
    level: Sequence[float] | None = None,
    device: str | None = None,
    threads: int | None = None,
    table: TableOptions | None = None,
) -> dict[str, Any]:
    """Score two models on the same rows, by default those that neither has seen.

    The report's `passed` is False if the new model's `metric` is over `max_increase` percent worse.
    """
    check_number("--max-increase", max_increase, "a percentage")
    if metric not in METRICS:
        raise ConfigError(f"--metric must be one of {', '.join(METRICS)}; got {metric!r}")
    with opened(old, device, threads) as first, opened(new, device, threads) as second:
        models = [first, second]
        scope = Scope(target=target, from_time=from_time, schedule=Schedule(every, steps))
        selections = shared_origins(first.metadata.task, second.metadata.task, data, table, scope)
        std = first.metadata.scaling.std[selections[0].channels]
        pairs = list(zip(models, selections, strict=True))
        asked = [bounds.what_to_score(one.metadata, level, own.channels) for one, own in pairs]
        shares = _shared_quantiles(models, asked, metric)
        errors = [
            _score(*pair, std, Asked(own.levels, shares))
            for pair, own in zip(pairs, asked, strict=True)
        ]
        latencies = _latencies(models, selections)
    sides = zip((old, new), models, selections, errors, latencies, strict=True)
    scores = [
        ModelScore(
            model=str(name),
            mse=own.loss("mse"),
            mae=own.loss("mae"),
            intervals=own.coverages(),
            pinball=own.mean_pinball(),
            latency_ms=milliseconds,
            seen=count_seen(selection, model.metadata.table),
        )
        for name, model, selection, own, milliseconds in sides
    ]
    return _report(selections[0], errors, scores, metric, max_increase).as_dict()


def _shared_quantiles(models: list[LoadedModel], asked: list[Asked], metric: str) -> list[float]:
    """Return the quantiles of either model that the other can give too."""
    highest = min(bounds.highest_level(one.metadata) for one in models)
    shares = {q for one in asked for q in one.quantiles if interval_level(q) <= highest}
    if metric == "pinball" and not shares - {0.5}:
        raise ConfigError("--metric pinball needs an interval or quantiles that both models have")
    return sorted(shares)


def _score(model: LoadedModel, selection: Selection, old_std: Floats, asked: Asked) -> Errors:
    note_unusual_windows(selection.table, model.metadata.task, selection.windows)
    std = np.ones(len(selection.table.channels))
    std[selection.channels] = old_std
    scorer = Scorer(
        selection.windows,
        std,
        selection.channels,
        ("mse", "mae"),
        by_window=True,
        steps=selection.steps,
    )
    return scorer.errors(ModelPredictor(model), asked)


def _latencies(models: list[LoadedModel], selections: Sequence[Selection]) -> list[float]:
    windows = [selection.windows[:1] for selection in selections]
    calls = [
        partial(arrays.predict, model, window.inputs(), window.horizon)
        for model, window in zip(models, windows, strict=True)
    ]
    return latency.median_ms(calls, _TIMING_SECONDS)


def _report(
    selection: Selection,
    errors: list[Errors],
    scores: list[ModelScore],
    metric: str,
    max_increase: float | None,
) -> Comparison:
    table, windows = selection.table, selection.windows
    overlapping = math.ceil(selection.steps.stop / selection.schedule.every)
    paired = PairedErrors(
        errors[0], errors[1], table.step_of_row[windows.starts], overlapping, metric
    )
    overall, (old, new) = paired.change(), scores
    before, after = overall.old_error or 0, overall.new_error or 0
    entities = {}
    if table.ids is not None:
        scored, firsts, counts = np.unique(
            windows.entities(), return_index=True, return_counts=True
        )
        for entity, first, count in zip(scored, firsts, counts, strict=True):
            entities[table.ids[entity]] = paired.change(slice(first, first + count))
    return Comparison(
        windows=len(windows),
        horizon=windows.horizon,
        period=selection.period,
        old=old,
        new=new,
        metric=metric,
        change=overall.change,
        interval=overall.interval,
        max_increase=max_increase,
        passed=None if max_increase is None else after <= before * (1 + max_increase / 100),
        channels={
            name: paired.change(channels=slice(index, index + 1))
            for index, name in enumerate(selection.names)
        },
        entities=entities or UNSET,
    )
