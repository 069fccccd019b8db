"""Comparing two models on the same forecast origins, and saying how sure the difference is."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NotRequired, TypedDict

import numpy as np

from duet_core.data.arrays import Floats
from duet_core.errors import ConfigError
from duet_core.keywords import check_number
from duet_core.scoring.backtest import BacktestOptions, Seen, Selection
from duet_core.scoring.predictor import forecast_batch
from duet_core.scoring.scorer import Coverage, Errors, Figure
from duet_core.table_options import TableOptions
from duet_core.tables import Source
from duet_export.formats.file import ModelSource
from duet_export.runtime.forecaster import opened
from duet_export.workflows import latency
from duet_export.workflows.evaluate import backtests

METRICS = ("mse", "mae", "pinball")
_TIMING_SECONDS = 0.1
# The 97.5% point under a Bartlett kernel, as a polynomial in its share of the sample (Kiefer and
# Vogelsang, 2005). The normal 1.96 would be too sure of itself on a few horizons of data.
_CRITICAL = np.polynomial.Polynomial([1.96, 2.9694, 0.4160, -0.5324])
_FEWEST_HORIZONS = 3


class Change(TypedDict):
    """The change in percent of the old error. It is above zero where the new model is worse."""

    change: Figure
    interval: list[float] | None  # 95%; None with too few origins
    old_error: Figure  # by the metric that is compared, as is the next
    new_error: Figure


class ModelScore(TypedDict):
    """One of the two models' figures."""

    model: str
    mse: float
    mae: float
    intervals: dict[str, Coverage]
    pinball: Figure  # over the quantiles that both models can give
    latency_ms: float  # the median for one window
    seen: Seen | None


class Comparison(TypedDict):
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
    entities: NotRequired[dict[str, Change]]


def compare(
    old: ModelSource,
    new: ModelSource,
    data: Source,
    *,
    metric: str = "mse",
    max_increase: float | None = None,
    level: Sequence[float] | None = None,
    device: str | None = None,
    threads: int | None = None,
    table: TableOptions | None = None,
    trust: bool = False,
    **windows_wanted: Any,
) -> Comparison:
    """Score two models on the same rows, by default those that neither has seen.

    The report's `passed` is False if the new model's `metric` is over `max_increase` percent worse.
    `target`, `from_time`, `every` and `steps` are as for `evaluate`.
    """
    check_number("--max-increase", max_increase, "a percentage")
    if metric not in METRICS:
        raise ConfigError(f"--metric must be one of {', '.join(METRICS)}; got {metric!r}")
    options = BacktestOptions(**windows_wanted)
    with (
        opened(old, device, threads, trust) as first,
        opened(new, device, threads, trust) as second,
    ):
        tests = backtests([first, second], data, table, options, level)
        if metric == "pinball" and not {*tests[0].asked.quantiles} - {0.5}:
            raise ConfigError("--metric pinball needs an interval or quantiles in both models")
        tests = [one._replace(scorer=replace(one.scorer, by_window=True)) for one in tests]
        errors = [one.scorer.errors(one.predictor, one.asked) for one in tests]
        calls = [partial(forecast_batch, one.predictor, one.selection.windows[:1]) for one in tests]
        latencies = latency.median_ms(calls, _TIMING_SECONDS)
    scores = [
        ModelScore(
            model=str(name),
            mse=own.loss("mse"),
            mae=own.loss("mae"),
            intervals=own.overall_coverage(),
            pinball=own.mean_pinball(),
            latency_ms=milliseconds,
            seen=test.seen,
        )
        for name, test, own, milliseconds in zip((old, new), tests, errors, latencies, strict=True)
    ]
    selection = tests[0].selection
    change = _paired(errors, selection, metric, math.ceil(selection.steps.stop / options.every))
    overall, everything = change(slice(None), slice(None)), slice(None)
    before, after = overall["old_error"] or 0, overall["new_error"] or 0
    report = Comparison(
        windows=len(selection.windows),
        horizon=selection.windows.horizon,
        period=selection.period,
        old=scores[0],
        new=scores[1],
        metric=metric,
        max_increase=max_increase,
        passed=None if max_increase is None else after <= before * (1 + max_increase / 100),
        channels={
            name: change(everything, slice(at, at + 1)) for at, name in enumerate(selection.names)
        },
        change=overall["change"],
        interval=overall["interval"],
    )
    if (ids := selection.table.ids) is not None:
        runs = zip(*np.unique(selection.windows.entities(), True, return_counts=True), strict=True)
        report["entities"] = {
            ids[one]: change(slice(at, at + n), everything) for one, at, n in runs
        }
    return report


def _paired(
    errors: list[Errors], selection: Selection, metric: str, overlapping: int
) -> Callable[[slice, slice], Change]:
    """Return the function that gives the change over some windows and channels."""
    sums = [(one.pinball if metric == "pinball" else one.point).by_window(metric) for one in errors]
    sums.append(errors[0].point.by_window("count"))
    origins = selection.table.step_of_row[selection.origins]

    def change(windows: slice, channels: slice) -> Change:
        # Entities at one origin share the same luck, so their errors are added up first.
        _, origin = np.unique(origins[windows], return_inverse=True)
        old, new, cells = (np.bincount(origin, one[windows, channels].sum(1)) * 1.0 for one in sums)
        if not cells.any():
            return Change(change=None, interval=None, old_error=None, new_error=None)
        before, after = float(old.sum() / cells.sum()), float(new.sum() / cells.sum())
        percent = 100 * (after / before - 1) if before else None if after else 0.0
        interval = None
        if percent is not None and (margin := ratio_margin(new, old, overlapping)) is not None:
            interval = [percent - 100 * margin, percent + 100 * margin]
        return Change(change=percent, interval=interval, old_error=before, new_error=after)

    return change


def ratio_margin(new: Floats, old: Floats, horizon: int) -> float | None:
    """Return half the 95% interval of `new.sum() / old.sum()`, or None with too few origins.

    Each array holds one sum of errors for each forecast origin, in order of time. The variance is
    Newey and West's, as in the Diebold-Mariano test.
    """
    origins = len(old)
    if origins < _FEWEST_HORIZONS * max(horizon, 3) or not old.sum():
        return None
    bandwidth = min(max(3 * horizon, round(1.3 * np.sqrt(origins))), origins)
    deviations = new - old * (new.sum() / old.sum())
    # The Bartlett estimate is the mean square of all moving sums of that length.
    running = np.cumsum(np.pad(deviations, bandwidth))
    variance = np.square(running[bandwidth:] - running[:-bandwidth]).sum() / bandwidth
    return float(_CRITICAL(bandwidth / origins) * np.sqrt(variance) / old.sum())
