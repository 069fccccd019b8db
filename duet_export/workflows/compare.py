"""`compare` scores two models at the same origins, and says how sure their difference is."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NotRequired, TypedDict, Unpack

import numpy as np

from duet_core.data.arrays import Floats, Integers
from duet_core.data.schema import Part, Shares
from duet_core.errors import ConfigError
from duet_core.keywords import check_number, public
from duet_core.messages import listing, option
from duet_core.scoring.backtest import BacktestOptions, Selection, StepRange
from duet_core.scoring.leakage import Seen
from duet_core.scoring.paired import paired_ratio
from duet_core.scoring.predictor import forecast_batch
from duet_core.scoring.scorer import Coverage, Errors, Figure
from duet_core.table_options import TableKeywords, TableOptions, merge_options
from duet_core.tables import Source
from duet_export.formats.file import ModelSource
from duet_export.runtime.forecaster import opened
from duet_export.workflows import latency
from duet_export.workflows.backtests import Backtest, backtests

METRICS = ("mse", "mae", "pinball")

# This is long enough for a steady median, and short beside the backtest itself.
_TIMING_SECONDS = 0.1
_ALL = slice(None)


class Change(TypedDict):
    """How the compared metric changes from the old model to the new."""

    change: Figure  # This is in percent of the old error, and above zero where the new is worse.
    interval: list[float] | None  # This is its 95% interval, or None with too few origins.
    old_error: Figure
    new_error: Figure


class ModelScore(TypedDict):
    """The figures of one of the two models."""

    model: str
    mse: float
    mae: float
    intervals: dict[str, Coverage]
    pinball: Figure  # This is over the quantiles that both models can give.
    latency_ms: float  # This is the median time for one window.
    seen: Seen | None


class Comparison(TypedDict):
    """The report of `compare`."""

    windows: int
    horizon: int
    period: list[str]
    old: ModelScore
    new: ModelScore
    metric: str  # `change`, `interval` and `passed` are of this metric.
    change: Figure
    interval: list[float] | None
    max_increase: float | None
    passed: bool | None  # It is None without a `max_increase`.
    channels: dict[str, Change]
    entities: NotRequired[dict[str, Change]]


@public
def compare(
    old: ModelSource,
    new: ModelSource,
    data: Source,
    *,
    metric: str = "mse",
    max_increase: float | None = None,
    part: Part | None = None,
    split: Shares | None = None,
    rows: int | None = None,
    from_time: object = None,
    every: int = 1,
    steps: StepRange | None = None,
    target: Sequence[str] | None = None,
    level: float | Sequence[float] | None = None,
    device: str | None = None,
    threads: int | None = None,
    trust: bool = False,
    table: TableOptions | None = None,
    **table_keywords: Unpack[TableKeywords],
) -> Comparison:
    """Score two models on the same outcomes, by default those that neither has seen.

    Errors are in the old model's scaled units, over the shorter of the two horizons. A channel is
    left out of a window for both models if either has no reading of it there.

    Args:
        old: The model in use: a checkpoint, an exported file or a `Forecaster`.
        new: The model that may replace it.
        data: A frame, or the path of a table.
        metric: "mse", "mae" or "pinball".
        max_increase: The report's `passed` is False if `new` is over so many percent worse.
        part: A part of the old model's split to score, in place of the unseen rows.
        split: Other shares for that split.
        rows: How many of the table's first time steps to split.
        from_time: A time from which to score to the table's end.
        every: The rows from one origin to the next.
        steps: The first and the last step to score, such as (13, 36), counted from 1.
        target: The channels to score. The default is the old model's targets.
        level: The intervals to score, in percent. The default is 80 and 95.
        device: Where the models run, as for `Forecaster.load`.
        threads: The number of threads that they run on.
        trust: Whether an engine or a library, which holds code, may be loaded.
        table: The options for reading `data`.
        **table_keywords: The same options one by one, such as `fill=True`.

    Returns:
        The report that `duet-export compare --json` prints.

    Raises:
        ConfigError: An argument is invalid, or a model lacks the quantiles that are asked for.
        DataError: The table cannot be read, has no window that is new to both models, or gives
            them different outcomes.
        ModelFileError: A model cannot be loaded.
    """
    check_number(option("max_increase"), max_increase, "a percentage")
    if metric not in METRICS:
        raise ConfigError(f"{option('metric')} must be one of {', '.join(METRICS)}; got {metric!r}")
    if part is None and (split is not None or rows is not None) and from_time is None:
        raise ConfigError(f"{option('split')} and {option('rows')} need a {option('part')}")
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

    with (
        opened(old, device, threads, trust) as old_model,
        opened(new, device, threads, trust) as new_model,
    ):
        old_test, new_test = backtests([old_model, new_model], data, table_options, options, level)
        if metric == "pinball" and set(old_test.asked.quantiles) <= {0.5}:
            raise ConfigError(
                f"{option('metric', 'pinball')} needs an interval or quantiles in both models"
            )
        old_errors = _errors_by_window(old_test)
        new_errors = _errors_by_window(new_test)
        if metric == "pinball":
            _check_all_have_quantiles([old_errors, new_errors], old_test.selection.names)
        old_ms, new_ms = _latencies([old_test, new_test])

    selection = old_test.selection
    paired = _PairedErrors.of(old_errors, new_errors, metric, selection)
    overall = paired.change(_ALL, _ALL)
    report = Comparison(
        windows=len(selection.windows),
        horizon=selection.windows.horizon,
        period=selection.period,
        old=_model_score(old, old_test, old_errors, old_ms),
        new=_model_score(new, new_test, new_errors, new_ms),
        metric=metric,
        max_increase=max_increase,
        passed=_has_passed(overall, max_increase),
        channels={
            name: paired.change(_ALL, slice(channel, channel + 1))
            for channel, name in enumerate(selection.names)
        },
        change=overall["change"],
        interval=overall["interval"],
    )
    if (ids := selection.table.ids) is not None:
        # An entity's windows lie together.
        entities, firsts, counts = np.unique(
            selection.windows.entities(), return_index=True, return_counts=True
        )
        report["entities"] = {
            ids[entity]: paired.change(slice(first, first + count), _ALL)
            for entity, first, count in zip(entities, firsts, counts, strict=True)
        }
    return report


def _errors_by_window(backtest: Backtest) -> Errors:
    return replace(backtest.scorer, by_window=True).errors(backtest.predictor, backtest.asked)


def _check_all_have_quantiles(both: Sequence[Errors], names: Sequence[str]) -> None:
    """Refuse a channel that a model has no band for, since its loss there would count as zero."""
    for role, errors in zip(("old", "new"), both, strict=True):
        is_lacking = errors.pinball.total("count", "channel") < errors.point.total(
            "count", "channel"
        )
        if is_lacking.any():
            raise ConfigError(
                f"{option('metric', 'pinball')} needs intervals, and the {role} model has none for "
                f"{listing(np.array(names)[is_lacking])}. Name the other channels with "
                f"{option('target')}, or choose another metric"
            )


def _latencies(both: Sequence[Backtest]) -> Sequence[float]:
    """Return each model's median milliseconds for its first window."""
    calls = [partial(forecast_batch, test.predictor, test.selection.windows[:1]) for test in both]
    return latency.median_ms(calls, _TIMING_SECONDS)


def _model_score(
    model: ModelSource, backtest: Backtest, errors: Errors, latency_ms: float
) -> ModelScore:
    return ModelScore(
        model=str(model),
        mse=errors.loss("mse"),
        mae=errors.loss("mae"),
        intervals=errors.overall_coverage(),
        pinball=errors.mean_pinball(),
        latency_ms=latency_ms,
        seen=backtest.seen,
    )


def _has_passed(overall: Change, max_increase: float | None) -> bool | None:
    if max_increase is None:
        return None
    allowed_error = (overall["old_error"] or 0) * (1 + max_increase / 100)
    return (overall["new_error"] or 0) <= allowed_error


@dataclass(frozen=True)
class _PairedErrors:
    """Both models' sums of one metric, and the outcomes in each sum, as `[windows, channels]`."""

    old: Floats
    new: Floats
    counts: Floats
    origins: Integers  # This is each window's time step.
    horizon: int

    @classmethod
    def of(cls, old: Errors, new: Errors, metric: str, selection: Selection) -> "_PairedErrors":
        """Take the sums of a metric from two backtests on the windows of `selection`."""

        def sums(errors: Errors) -> Floats:
            return (errors.pinball if metric == "pinball" else errors.point).by_window(metric)

        return cls(
            old=sums(old),
            new=sums(new),
            counts=old.point.by_window("count"),
            origins=selection.table.step_of_row[selection.origins],
            horizon=selection.steps.stop,
        )

    def change(self, windows: slice, channels: slice) -> Change:
        """Return the change over some of the windows and channels."""
        count = self.counts[windows, channels].sum()
        if count == 0:
            return Change(change=None, interval=None, old_error=None, new_error=None)
        old = self.old[windows, channels].sum(axis=1)
        new = self.new[windows, channels].sum(axis=1)
        ratio = paired_ratio(new, old, self.origins[windows], self.horizon)

        # No percentage can say how much worse a model is than one with no error.
        percent = None if math.isinf(ratio.value) else 100 * (ratio.value - 1)
        interval = None
        if percent is not None and ratio.margin is not None:
            interval = [percent - 100 * ratio.margin, percent + 100 * ratio.margin]
        return Change(
            change=percent,
            interval=interval,
            old_error=float(old.sum() / count),
            new_error=float(new.sum() / count),
        )
