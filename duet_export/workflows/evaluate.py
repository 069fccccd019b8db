"""`evaluate` scores a model at every origin of a table's part, beside naive baselines."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Unpack

import numpy as np
import pandas as pd

from duet_core.data.arrays import Forecast
from duet_core.data.schema import Part, Shares
from duet_core.data.windows import Windows
from duet_core.errors import ConfigError, DataError
from duet_core.files import (
    PathLike,
    check_plot,
    check_writable,
    permissions,
    writing_table,
)
from duet_core.keywords import check_number, public
from duet_core.messages import option
from duet_core.scoring.backtest import PERIODS, BacktestOptions, Selection, StepRange, periods_of
from duet_core.scoring.baselines import MovingMean, naive_baselines, naive_errors
from duet_core.scoring.leakage import check_not_refitted
from duet_core.scoring.predictor import Predictor
from duet_core.scoring.scorer import QuantileRequest
from duet_core.table_options import TableKeywords, TableOptions, merge_options
from duet_core.tables import Source, choose_format, frame_writer, times_as_given
from duet_export.formats.file import ModelSource
from duet_export.runtime import bounds, columns
from duet_export.runtime.forecaster import opened
from duet_export.runtime.outputs import check_is_forecast
from duet_export.workflows.backtests import Backtest, backtests
from duet_export.workflows.evaluation_report import Evaluation, Results

BREAKDOWNS = ("channel", "step", "entity", *PERIODS)

# A recorder is called with each batch of windows, and its forecasts by the forecaster's name.
_Recorder = Callable[[Windows, Mapping[str, Forecast]], None]


@public
def evaluate(
    model: ModelSource,
    data: Source,
    *,
    part: Part = "test",
    split: Shares | None = None,
    rows: int | None = None,
    from_time: object = None,
    every: int = 1,
    steps: StepRange | None = None,
    target: Sequence[str] | None = None,
    level: float | Sequence[float] | None = None,
    season: int | None = None,
    by: str | Sequence[str] = (),
    min_coverage: float | None = None,
    stock: float | None = None,
    forecasts: PathLike | None = None,
    plot: PathLike | None = None,
    device: str | None = None,
    threads: int | None = None,
    trust: bool = False,
    force: bool = False,
    table: TableOptions | None = None,
    **table_keywords: Unpack[TableKeywords],
) -> Evaluation:
    """Score a model's forecasts from every origin in a part of a table, beside naive baselines.

    An outcome that is absent or filled in is not scored. Nor is a channel whose history has no
    reading.

    Args:
        model: A checkpoint, an exported file or a `Forecaster`.
        data: A frame, or the path of a table.
        part: "test", "validation", "train" or "all", by the split that the model recorded.
        split: Other shares for the three parts, such as (0.7, 0.1, 0.2).
        rows: How many of the table's first time steps to split.
        from_time: A time from which to score to the table's end, in place of a part.
        every: The rows from one origin to the next. Whole days follow the local clock.
        steps: The first and the last step to score, such as (13, 36), counted from 1.
        target: The channels to score. The default is the model's targets.
        level: The intervals to score, in percent. The default is 80 and 95.
        season: The rows in a season, for the seasonal baseline and for MASE.
        by: "day", "week" or "month", for scores in each such period. The report always has them
            by channel, step and entity.
        min_coverage: The percentage that the one `level`, or `stock`, must cover overall and in
            each period for the report's `passed` to be True.
        stock: A quantile of the horizon's total to score, such as 0.95.
        forecasts: A table file in which to write each forecast beside its outcome.
        plot: A picture file to draw the scores in.
        device: Where the model runs, as for `Forecaster.load`.
        threads: The number of threads that it runs on.
        trust: Whether an engine or a library, which holds code, may be loaded.
        force: Whether `forecasts` and `plot` may replace a file of another kind.
        table: The options for reading `data`.
        **table_keywords: The same options one by one, such as `fill=True`.

    Returns:
        The report that `duet-export evaluate --json` prints.

    Raises:
        ConfigError: An argument is invalid, or the model lacks an interval that is asked for.
        DataError: The table cannot be read, has no window to score, or is one that the model was
            refitted on.
        ModelFileError: The model cannot be loaded.
        OutputError: A file cannot be written.
    """
    table_options = merge_options(table, table_keywords)
    options = BacktestOptions(
        part=part,
        split=split,
        rows=rows,
        target=target,
        from_time=from_time,
        every=every,
        steps=steps,
    )
    breakdowns = [by] if isinstance(by, str) else list(by)
    _check_breakdowns(breakdowns)
    _check_min_coverage(min_coverage, level, stock)
    if plot is not None:
        check_plot(plot, model, data, force=force)
        from duet_export.runtime import plots  # A missing matplotlib is named before the work.
    if forecasts is not None:
        check_writable(forecasts, model, data, plot)
        if not force:
            check_is_forecast(forecasts, choose_format(forecasts, None))

    with opened(model, device, threads, trust) as loaded:
        metadata = loaded.metadata
        (backtest,) = backtests([loaded], data, table_options, options, level)
        selection = backtest.selection
        if stock is not None:
            bounds.chosen_quantiles(metadata, [stock], None, sums=True)
            with_stock = sorted({*backtest.asked.quantiles, stock})
            backtest = backtest._replace(asked=replace(backtest.asked, quantiles=with_stock))
        if part != "train":
            check_not_refitted(metadata.table, selection.part, backtest.seen, str(model))
        if "entity" in breakdowns and selection.table.ids is None:
            raise ConfigError(
                f"{option('by', 'entity')} needs a panel: name its column with "
                f"{option('id_column')}"
            )

        written = QuantileRequest(backtest.asked.levels, metadata.model.shown_quantiles)
        with _recording(forecasts, selection, written, permissions(data), force) as record:
            results = _run(backtest, season, breakdowns, record)
        report = results.report(every, min_coverage, stock)
        if plot is not None:
            plots.plot_evaluation(report, selection, backtest.predictor, plot)
    return report


def _check_breakdowns(breakdowns: Sequence[str]) -> None:
    for name in breakdowns:
        if name not in BREAKDOWNS:
            raise ConfigError(f"a period is one of {', '.join(PERIODS)}; got {name!r}")


def _check_min_coverage(
    min_coverage: float | None, level: float | Sequence[float] | None, stock: float | None
) -> None:
    check_number(option("min_coverage"), min_coverage, "a percentage")
    if min_coverage is None:
        return
    if not 0 <= min_coverage <= 100:
        raise ConfigError(f"{option('min_coverage')} is a percentage, got {min_coverage:g}")
    if not stock and len(bounds.as_levels(level)) != 1:
        raise ConfigError(
            f"{option('min_coverage')} needs one {option('level')}, such as 80, or else a "
            f"{option('stock')}"
        )


def _run(
    backtest: Backtest, season: int | None, breakdowns: Sequence[str], record: _Recorder
) -> Results:
    """Score the model and its baselines in one pass over the windows."""
    table = backtest.selection.table
    windows = backtest.selection.windows
    naive = naive_baselines(table, windows, season)
    moving_mean = MovingMean.suited_to(table, windows, season)
    baselines: dict[str, Predictor] = {**naive, "moving_mean": moving_mean}
    baseline_rows = {name: baseline.season for name, baseline in naive.items()}
    baseline_rows["moving_mean"] = moving_mean.rows

    periods = {unit: periods_of(table, unit) for unit in PERIODS if unit in breakdowns}
    scorer = replace(
        backtest.scorer,
        naive_errors=naive_errors(table, windows, baseline_rows.get("seasonal_naive", 1)),
        periods={unit: of_unit.of_row for unit, of_unit in periods.items()},
    )
    predictors = {"model": backtest.predictor, **baselines}
    errors = scorer.score(predictors, {"model": backtest.asked}, record)
    model_errors = errors.pop("model")
    if not model_errors.count:
        raise DataError(
            f"every value to be forecast in the {backtest.selection.part} part is absent, or a "
            "filled gap"
        )
    period_names = {unit: of_unit.names for unit, of_unit in periods.items()}
    return Results(backtest, model_errors, errors, baseline_rows, period_names)


@contextmanager
def _recording(
    path: PathLike | None, selection: Selection, asked: QuantileRequest, allowed: int, force: bool
) -> Iterator[_Recorder]:
    """Yield a recorder that writes the model's forecasts to a table at `path`, if there is one.

    The file gets no permission beyond those that are `allowed`.
    """
    if path is None:
        yield lambda batch, forecasts: None
        return
    with (
        writing_table(path, allowed, force=force) as file,
        frame_writer(file, choose_format(path, None)) as write,
    ):

        def record(batch: Windows, forecasts: Mapping[str, Forecast]) -> None:
            write(_forecast_rows(selection, asked, batch, forecasts["model"]))

        yield record


def _forecast_rows(
    selection: Selection, asked: QuantileRequest, batch: Windows, forecast: Forecast
) -> pd.DataFrame:
    """Return a row for each window and step. `cutoff` is the last time of the window's history."""
    table = selection.table
    channels = selection.channels
    time_name = "row" if table.axis.unit == "row" else columns.time_name(table)
    step_name = "steps ahead" if "step" in (time_name, *table.channels) else "step"

    scored_steps = np.arange(1, batch.horizon + 1)[selection.steps]
    steps = np.tile(scored_steps, len(batch))
    cutoff_rows = batch.last_rows.repeat(len(scored_steps))
    cutoffs = times_as_given(table, table.axis.times(table.ticks[cutoff_rows]))
    times = times_as_given(table, table.axis.times(table.ticks[cutoff_rows + steps]))
    forecast = forecast.apply(lambda array: array[:, selection.steps])
    outcomes = batch.outcomes()[:, selection.steps]
    named_columns = [
        *columns.entity_columns(table, table.entity_of_row[cutoff_rows]),
        ("cutoff", cutoffs),
        (time_name, times),
        (step_name, steps),
        *columns.value_columns(table, channels, forecast.point),
        *columns.value_columns(table, channels, outcomes, "-actual"),
        *columns.bound_columns(table, channels, forecast, asked),
    ]
    return columns.as_frame(columns.named_once(named_columns))
