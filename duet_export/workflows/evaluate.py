"""Rolling-origin scores of models on a table, and the report that puts one beside the baselines."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, NotRequired

import numpy as np
import pandas as pd

from duet_core.data.arrays import Forecast, interval_level
from duet_core.data.schema import Part
from duet_core.data.windows import Windows
from duet_core.errors import ConfigError, DataError
from duet_core.files import PathLike, check_plot, check_writable, permissions, writing
from duet_core.keywords import check_number
from duet_core.scoring import backtest
from duet_core.scoring import scorer as scoring
from duet_core.scoring.backtest import PERIODS, BacktestOptions, Seen, Selection
from duet_core.scoring.baselines import MovingMean, Naive, naive_errors, naive_periods
from duet_core.scoring.predictor import Predictor
from duet_core.scoring.ranges import note_unusual_windows
from duet_core.table_options import TableOptions
from duet_core.tables import Source, choose_format, frame_writer, times_as_given
from duet_export.backends.runner import LoadedModel
from duet_export.formats.file import ModelSource
from duet_export.runtime import bounds, frames
from duet_export.runtime.arrays import ModelPredictor
from duet_export.runtime.forecaster import opened

BREAKDOWNS = ("channel", "step", "entity", *PERIODS)
Recorder = Callable[[Windows, Forecast], None]
Columns = dict[str, list[scoring.Figure]]  # a list for each figure, with an entry for each step


class Baseline(scoring.Scores):
    """A naive baseline's scores, and the rows that it repeats or averages."""

    season: int


class GroupScores(scoring.Scores):
    """The scores of one channel, entity or period, beside the baselines' there."""

    baselines: dict[str, scoring.Scores]
    sum_quantiles: dict[str, scoring.QuantileScores]
    windows: NotRequired[int]  # of an entity
    pinball: NotRequired[scoring.Figure]  # of a period, as is the next
    intervals: NotRequired[dict[str, scoring.Coverage]]


class IntervalScores(scoring.Coverage):
    """One interval's figures, overall and by group."""

    channels: dict[str, scoring.Coverage]
    steps: Columns
    entities: NotRequired[dict[str, scoring.Coverage]]


class Evaluation(scoring.Scores):
    """The report of `evaluate`."""

    windows: int
    part: Part
    period: list[str]
    seen: Seen | None  # None where it is not known
    baselines: dict[str, Baseline]
    channels: dict[str, GroupScores]
    steps: dict[str, Columns]
    intervals: dict[str, IntervalScores]
    pinball: scoring.Figure  # the mean over `quantiles`, in scaled units
    quantiles: dict[str, scoring.QuantileScores]
    sum_quantiles: dict[str, scoring.QuantileScores]  # of the total up to the last scored step
    every: int
    scored_steps: list[int]  # the first and the last, counted from 1
    beaten_by: dict[str, str | None]  # for "mse" and "mae", the best baseline that does better
    periods: dict[str, dict[str, GroupScores]]  # by unit, and then by date
    min_coverage: float | None
    stock: float | None
    passed: bool | None  # None without a limit
    entities: NotRequired[dict[str, GroupScores]]


class Backtest(NamedTuple):
    """One model's part in a backtest."""

    predictor: Predictor
    selection: Selection
    scorer: scoring.Scorer  # in the first model's scaled units
    asked: scoring.QuantileRequest
    seen: Seen | None


def backtests(
    models: Sequence[LoadedModel],
    data: Source,
    table: TableOptions | None,
    options: BacktestOptions,
    level: Sequence[float] | None,
) -> list[Backtest]:
    """Set models up to be scored on the same outcomes, and on the quantiles that all can give."""
    described = [model.metadata for model in models]
    selections = backtest.select_windows([one.task for one in described], data, table, options)
    pairs = zip(described, selections, strict=True)
    asked = [bounds.what_to_score(one, level, own.channels) for one, own in pairs]
    widest = min(one.bands.widest for one in described) if models[1:] else 100
    wanted_by_any = {share for one in asked for share in one.quantiles}
    quantile_levels = sorted(one for one in wanted_by_any if interval_level(one) <= widest)
    tests = []
    for model, own, wanted in zip(models, selections, asked, strict=True):
        note_unusual_windows(own.table, model.metadata.task, own.windows)
        std = np.ones(len(own.table.channels))
        std[own.channels] = described[0].scaling.std[selections[0].channels]
        scorer = scoring.Scorer(own.windows, std, own.channels, steps=own.steps)
        request = scoring.QuantileRequest(wanted.levels, quantile_levels)
        seen = backtest.count_seen(own, model.metadata.table)
        tests.append(Backtest(ModelPredictor(model), own, scorer, request, seen))
    return tests


def evaluate(
    model: ModelSource,
    data: Source,
    *,
    part: Part = "test",
    level: Sequence[float] | None = None,
    season: int | None = None,
    by: str | Sequence[str] = (),
    min_coverage: float | None = None,
    stock: float | None = None,
    forecasts: PathLike | None = None,
    plot: PathLike | None = None,
    device: str | None = None,
    threads: int | None = None,
    table: TableOptions | None = None,
    trust: bool = False,
    force: bool = False,
    **windows_wanted: Any,
) -> Evaluation:
    """Score the windows of `part`. `split`, `rows`, `target` and `from_time` choose others.

    A forecast is made `every` so many rows, and its `steps`, such as (13, 36), are scored. `by`
    names periods: "day", "week" or "month". `forecasts` is a table to write each forecast to.
    `stock` is a quantile of totals to score, which `min_coverage` then tests in place of a level.
    """
    by = [by] if isinstance(by, str) else by
    _check_figures(by, [stock] if stock else level, min_coverage)
    if plot is not None:
        check_plot(plot, model, data, force=force)
        from duet_export.runtime import plots
    if forecasts is not None:
        check_writable(forecasts, model, data, plot)
        if not force:
            frames.check_is_forecast(forecasts, choose_format(forecasts, None))
    options = BacktestOptions(part=part, **windows_wanted)
    with opened(model, device, threads, trust) as loaded:
        (test,) = backtests([loaded], data, table, options, level)
        if stock is not None:
            bounds.chosen_quantiles(loaded.metadata, [stock], None, sums=True)
            wanted = sorted({*test.asked.quantiles, stock})
            test = test._replace(asked=replace(test.asked, quantiles=wanted))
        read, windows = test.selection.table, test.selection.windows
        if part != "train":
            backtest.check_not_refitted(test.selection, loaded.metadata.table, test.seen, model)
        if "entity" in by and read.ids is None:
            raise ConfigError("--by entity needs a panel: name its column with --id-column")
        seasons = naive_periods(read, windows, season)
        baselines: dict[str, Predictor] = {name: Naive(one) for name, one in seasons.items()}
        baselines["moving_mean"] = MovingMean.suited_to(read, windows, season)
        periods = {unit: backtest.periods_of(read, unit) for unit in PERIODS if unit in by}
        scorer = replace(
            test.scorer,
            naive_errors=naive_errors(read, windows, seasons.get("seasonal_naive", 1)),
            periods={unit: of_row for unit, (_, of_row) in periods.items()},
        )
        written = scoring.QuantileRequest(test.asked.levels, loaded.metadata.model.shown_quantiles)
        with recording(forecasts, test.selection, written, permissions(data)) as record:
            errors = scorer.score(
                {"model": test.predictor, **baselines},
                {"model": test.asked},
                lambda batch, made: record(batch, made["model"]),
            )
            if not errors["model"].count:
                raise DataError(
                    f"every value to be forecast in the {test.selection.part} part is a filled gap"
                )
        names = {unit: own for unit, (own, _) in periods.items()}
        report = _report(test, errors, baselines, names, options.every, min_coverage, stock)
        if plot is not None:
            plots.plot_evaluation(report, test.selection, test.predictor, plot)
    return report


def _check_figures(by: Sequence[str], level: Sequence[float] | None, limit: float | None) -> None:
    if unknown := [one for one in by if one not in BREAKDOWNS]:
        raise ConfigError(f"a period is one of {', '.join(PERIODS)}; got {unknown[0]!r}")
    check_number("--min-coverage", limit, "a percentage")
    if limit is not None and not 0 <= limit <= 100:
        raise ConfigError(f"--min-coverage is a percentage, got {limit:g}")
    if limit is not None and len(bounds.as_levels(level)) != 1:
        raise ConfigError("--min-coverage needs one --level, such as 80, or else a --stock")


def _report(
    test: Backtest,
    errors: dict[str, scoring.Errors],
    baselines: Mapping[str, Predictor],
    periods: Mapping[str, list[str]],
    every: int,
    min_coverage: float | None,
    stock: float | None,
) -> Evaluation:
    selection, own = test.selection, errors["model"]

    def groups(by: str, names: Sequence[str]) -> dict[str, GroupScores]:
        rows = {name: one.scores(by) for name, one in errors.items()}
        totals = own.quantile_scores(by, of_sums=True)
        return {
            name: GroupScores(
                **rows["model"][at],  # type: ignore[typeddict-item]
                baselines={one: rows[one][at] for one in baselines},
                sum_quantiles={share: one[at] for share, one in totals.items()},
            )
            for at, name in enumerate(names)
        }

    def by_period(unit: str) -> dict[str, GroupScores]:
        scores = groups(unit, periods[unit])
        pinball, held = own.mean_pinball(unit), own.coverages(unit)
        for at, one in enumerate(scores.values()):
            one.update({"pinball": pinball[at], "intervals": {n: held[n][at] for n in held}})
        return {name: one for name, one in scores.items() if one["mse"] is not None}

    def best_baseline(metric: str) -> str | None:
        best = min(baselines, key=lambda name: errors[name].loss(metric))
        return best if errors[best].loss(metric) < own.loss(metric) else None

    by_channel, by_step = own.coverages("channel"), own.coverages("step")
    report = Evaluation(
        **own.scores()[0],  # type: ignore[typeddict-item]
        windows=len(selection.windows),
        part=selection.part,
        period=selection.period,
        seen=test.seen,
        baselines={
            name: Baseline(**errors[name].scores()[0], season=one.lookback)
            for name, one in baselines.items()
        },
        channels=groups("channel", selection.names),
        steps={name: _columns(one.scores("step")) for name, one in errors.items()},
        intervals={
            level: IntervalScores(
                **overall,  # type: ignore[typeddict-item]
                channels=dict(zip(selection.names, by_channel[level], strict=True)),
                steps=_columns(by_step[level]),
            )
            for level, overall in own.overall_coverage().items()
        },
        pinball=own.mean_pinball(),
        quantiles={share: one for share, (one,) in own.quantile_scores().items()},
        sum_quantiles={share: one for share, (one,) in own.quantile_scores(None, True).items()},
        every=every,
        scored_steps=[selection.steps.start + 1, selection.steps.stop],
        beaten_by={metric: best_baseline(metric) for metric in ("mse", "mae")},
        periods={unit: by_period(unit) for unit in periods},
        min_coverage=min_coverage,
        stock=stock,
        passed=None,
    )
    if (ids := selection.table.ids) is not None:
        report["entities"] = groups("entity", ids.tolist())
        counts = np.bincount(selection.windows.entities(), minlength=len(ids))
        for one, count in zip(report["entities"].values(), counts.tolist(), strict=True):
            one["windows"] = count
        for level, held in own.coverages("entity").items():
            report["intervals"][level]["entities"] = dict(zip(ids, held, strict=True))
    if min_coverage is not None:
        overall, *others = held_in_each_period(report).values()
        counted = [one for one in (overall, *others) if one is not None]
        report["passed"] = overall is not None and min(counted) >= min_coverage
    return report


def held_in_each_period(report: Evaluation) -> dict[str, scoring.Figure]:
    """Return the coverage of a report's stock level or one interval, overall and by period."""

    def held(scores: Any) -> Any:
        if report["stock"]:
            return scores["sum_quantiles"][f"{report['stock']:g}"]["under"]
        return next(iter(scores["intervals"].values()))["coverage"]

    periods = report["periods"].items()
    groups = {f"{unit} {name}": one for unit, own in periods for name, one in own.items()}
    return {name: held(one) for name, one in ({"all rows": report} | groups).items()}


def _columns(rows: Sequence[Mapping[str, Any]]) -> Columns:
    return {name: [row[name] for row in rows] for name in rows[0]}


@contextmanager
def recording(
    path: PathLike | None, selection: Selection, asked: scoring.QuantileRequest, allowed: int
) -> Iterator[Recorder]:
    """Yield what writes a batch of forecasts to a table at `path`, if there is one."""
    if path is None:
        yield lambda *_: None
        return
    with writing(path, allowed) as file, frame_writer(file, choose_format(path, None)) as write:
        yield lambda batch, made: write(backtest_frame(selection, asked, batch, made))


def backtest_frame(
    selection: Selection, asked: scoring.QuantileRequest, batch: Windows, forecast: Forecast
) -> pd.DataFrame:
    """Return a row for each window and step. `cutoff` is the last time of the window's history."""
    table, channels = selection.table, selection.channels
    time_column = "row" if table.axis.unit == "row" else frames.time_name(table)
    step_name = "step" if "step" not in (time_column, *table.channels) else "steps ahead"
    scored = np.arange(1, batch.horizon + 1)[selection.steps]
    steps = np.tile(scored, len(batch))
    cutoffs = (batch.starts + batch.lookback - 1).repeat(len(scored))
    forecast = forecast.apply(lambda one: one[:, selection.steps])
    ticks = table.ticks[cutoffs], table.ticks[cutoffs + steps]
    cutoff, time = (times_as_given(table, table.axis.times(one)) for one in ticks)
    columns = [
        *frames.entity_columns(table, table.entity_of_row[cutoffs]),
        *[("cutoff", cutoff), (time_column, time), (step_name, steps)],
        *frames.value_columns(table, channels, forecast.point),
        *frames.value_columns(table, channels, batch.outcomes()[:, selection.steps], "-actual"),
        *frames.bound_columns(table, channels, forecast, asked),
    ]
    return frames.as_frame(frames.named_once(columns))
