"""The scorer, which serves backtests, training, tuning and the export gates alike.

Scaled units are each channel's standard deviations in training. Raw units are the table's own.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

import numpy as np

from duet_core.data.arrays import Booleans, Floats, Forecast, Integers, interval_quantiles
from duet_core.data.windows import Windows
from duet_core.errors import DataError
from duet_core.scoring.accumulator import Accumulator, Breakdown, Groups, divide
from duet_core.scoring.predictor import Predictor, forecast_batch

# Huber's loss turns from a square into a line at this error, in scaled units, as in DUET's code.
HUBER_DELTA = 0.5

Figure = float | None  # A figure is None where nothing was counted.


def pinball(error: Floats, quantile_level: float) -> Floats:
    """Return a quantile's loss, from how far it lies above the outcome."""
    return np.asarray(np.maximum((1 - quantile_level) * error, -quantile_level * error))


def interval_score(width: Floats, outside: Floats, level: float) -> Floats:
    """Return Winkler's score: the width, plus a penalty for how far the outcome lies outside."""
    miss_rate = (100 - level) / 100
    return np.asarray(width + 2 * outside / miss_rate)


# Each metric takes the errors and the outcomes, both in scaled units.
METRICS: dict[str, Callable[[Floats, Floats], Floats]] = {
    "mse": lambda error, _: np.square(error),
    "mae": lambda error, _: np.abs(error),
    "error": lambda error, _: error,
    "size": lambda _, outcomes: np.abs(outcomes),
}


class Scores(TypedDict):
    """The errors of a point forecast. `mse` and `mae` are in scaled units."""

    mse: Figure
    mae: Figure
    raw_mse: Figure
    raw_mae: Figure
    mase: Figure
    wape: Figure  # This is in percent of the outcomes' total size.
    bias: Figure  # This is too, and it is above zero where forecasts are too high.


class Coverage(TypedDict):
    """How often an interval held the outcome, in percent, and how wide it was."""

    coverage: Figure
    width: Figure
    raw_width: Figure
    score: Figure  # This is Winkler's score, in scaled units.
    below: Figure  # This is the percentage of outcomes under the lower bound.
    above: Figure


class QuantileScores(TypedDict):
    """A quantile's scaled pinball loss, and the percentage of outcomes at or under it."""

    pinball: Figure
    under: Figure


@dataclass(frozen=True)
class QuantileRequest:
    """The intervals and quantiles to score. With neither, the forecast's own quantiles are."""

    levels: Sequence[float] = ()
    quantiles: Sequence[float] = ()

    @property
    def all_quantiles(self) -> list[float]:
        """The quantiles that a predictor must give for both."""
        return sorted({*self.quantiles, *interval_quantiles(self.levels)})


def dead_channels(windows: Windows) -> Booleans:
    """Mark the channels that have no reading in a window's history, `[windows, channels]`."""
    # Most histories end in a reading, so only the others need to be copied.
    is_dead = np.isnan(windows.values[windows.last_rows])
    in_doubt = np.flatnonzero(is_dead.any(axis=1))
    for span in windows[in_doubt].spans():
        is_dead[in_doubt[span]] = np.isnan(windows[in_doubt[span]].past()).all(axis=1)
    return np.asarray(is_dead)


@dataclass(frozen=True)
class Scorer:
    """Scores forecasts of `windows` on `channels`.

    An outcome that is absent or was filled in never counts. Nor does a channel with no reading in
    its window's history, since nothing can be forecast from that. Any other NaN in a point
    forecast makes the score NaN.
    """

    windows: Windows
    std: Floats  # This is the scaled unit of every channel, scored or not.
    channels: list[int]
    metrics: Sequence[str] = ("mse", "mae", "error", "size")
    naive_errors: Floats | None = None  # This is the scale of MASE, [entities, every channel].
    by_window: bool = False  # If this is true, each window's sums are kept too.
    sizes: Floats | None = None  # A panel's units in place of `std` are [entities, every channel].
    steps: slice = field(default_factory=lambda: slice(None))  # Only these steps count.
    periods: Mapping[Breakdown, Integers] = field(default_factory=dict)  # Each row has a period.
    # These are [windows, every channel]. Two models that are compared leave out each other's.
    left_out: Booleans | None = None

    def score(
        self,
        predictors: Mapping[str, Predictor],
        asked: Mapping[str, QuantileRequest] | None = None,
        each_batch: Callable[[Windows, Mapping[str, Forecast]], None] | None = None,
    ) -> dict[str, "Errors"]:
        """Score each predictor, and the intervals and quantiles that are `asked` of it by name.

        `each_batch` is called with every batch of windows and its forecasts.
        """
        requests = {name: (asked or {}).get(name, QuantileRequest()) for name in predictors}
        errors = {name: Errors(self, request) for name, request in requests.items()}
        left_out = dead_channels(self.windows) if self.left_out is None else self.left_out
        for span in self.windows.spans():
            batch = self.windows[span]
            outcomes = batch.outcomes()
            if left_out[span].any():
                outcomes = np.where(left_out[span, None], np.nan, outcomes)
            groups = self._groups(batch)
            forecasts = {}
            for name, predictor in predictors.items():
                forecasts[name] = forecast_batch(predictor, batch, requests[name].all_quantiles)
                errors[name].add(groups, forecasts[name], outcomes)
            if each_batch is not None:
                each_batch(batch, forecasts)
        return errors

    def errors(self, predictor: Predictor, asked: QuantileRequest | None = None) -> "Errors":
        """Score one predictor."""
        return self.score({"model": predictor}, {"model": asked or QuantileRequest()})["model"]

    def _groups(self, batch: Windows) -> Groups:
        scored_rows = batch.last_rows[:, None] + 1 + np.arange(batch.horizon)[self.steps]
        groups = {by: period_of_row[scored_rows] for by, period_of_row in self.periods.items()}
        groups["entity"] = batch.entities()
        return groups


class Errors:
    """The running sums of one predictor's errors, and the figures that follow from them.

    A method that takes `by` gives a figure for each group of that breakdown, or else one overall.
    """

    def __init__(self, scorer: Scorer, asked: QuantileRequest) -> None:
        self._scorer = scorer
        self._asked = asked
        self._std = scorer.std[scorer.channels]

        windows = scorer.windows
        steps = len(range(windows.horizon)[scorer.steps])
        group_counts = {by: int(of_row.max()) + 1 for by, of_row in scorer.periods.items()}
        group_counts["entity"] = 1 if windows.entity is None else int(windows.entity[-1]) + 1

        def new_sums(keeps_windows: bool = False) -> Accumulator:
            return Accumulator(steps, len(scorer.channels), group_counts, keeps_windows)

        self.point = new_sums(scorer.by_window)
        self.pinball = new_sums(scorer.by_window)  # This has the mean over the quantiles.
        self._over_naive = new_sums()
        self._intervals = {level: new_sums() for level in asked.levels}
        self._quantiles: dict[float, Accumulator] = defaultdict(new_sums)
        self._quantiles_of_totals: dict[float, Accumulator] = defaultdict(new_sums)

    def add(self, groups: Groups, forecast: Forecast, outcomes: Floats) -> None:
        """Add a batch of whole horizons and all channels. NaN marks an outcome to leave out."""
        scorer = self._scorer

        def scored_part(array: Floats) -> Floats:
            return array[:, scorer.steps][..., scorer.channels]

        unit = self._std
        if scorer.sizes is not None:
            unit = scorer.sizes[groups["entity"]][:, None, scorer.channels]
        scored_forecast = forecast.apply(scored_part)
        scored_outcomes = scored_part(outcomes)
        self._add_point(groups, scored_forecast.point, scored_outcomes, unit)
        self._add_intervals(groups, scored_forecast, scored_outcomes)

        quantile_levels = self._quantiles_to_score(forecast)
        losses = []
        for level in quantile_levels:
            quantile = scored_forecast.quantiles[level]
            loss = pinball((quantile - scored_outcomes) / unit, level)
            is_under = scored_outcomes <= quantile
            self._quantiles[level].add(groups, ~np.isnan(loss), pinball=loss, under=is_under)
            losses.append(loss)
        if losses:
            mean_loss = np.mean(losses, axis=0)
            self.pinball.add(groups, ~np.isnan(mean_loss), pinball=mean_loss)

        if forecast.sums:
            totals = scored_part(outcomes.cumsum(axis=1))
            totals[:, :-1] = np.nan  # Only the total up to the last scored step counts.
            for level in quantile_levels:
                quantile = scored_forecast.sums[level]
                loss = pinball((quantile - totals) / unit, level)
                sums = self._quantiles_of_totals[level]
                sums.add(groups, ~np.isnan(loss), pinball=loss, under=totals <= quantile)

    def _add_point(self, groups: Groups, point: Floats, outcomes: Floats, unit: Floats) -> None:
        scorer = self._scorer
        is_known = ~np.isnan(outcomes)
        error = (point - outcomes) / unit
        scaled_outcomes = outcomes / unit
        metrics = {name: METRICS[name](error, scaled_outcomes) for name in scorer.metrics}
        self.point.add(groups, is_known, **metrics)
        if scorer.naive_errors is not None:
            naive_error = scorer.naive_errors[groups["entity"]][:, None, scorer.channels]
            mase = np.abs(point - outcomes) / naive_error
            self._over_naive.add(groups, is_known & ~np.isnan(naive_error), mase=mase)

    def _add_intervals(self, groups: Groups, forecast: Forecast, outcomes: Floats) -> None:
        for level, sums in self._intervals.items():
            lower, upper = forecast.interval(level)
            width = (upper - lower) / self._std
            outside = np.maximum(np.maximum(lower - outcomes, outcomes - upper), 0) / self._std
            sums.add(
                groups,
                ~np.isnan(outcomes) & ~np.isnan(width),
                held=outside == 0,
                width=width,
                score=interval_score(width, outside, level),
                below=outcomes < lower,
                above=outcomes > upper,
            )

    def _quantiles_to_score(self, forecast: Forecast) -> list[float]:
        if self._asked.quantiles or self._asked.levels:
            # A baseline gives no quantiles, whatever is asked of it.
            return [level for level in self._asked.quantiles if level in forecast.quantiles]
        return list(forecast.quantiles)

    @property
    def count(self) -> int:
        """The number of outcomes that were scored."""
        return int(self.point.total("count"))

    def loss(self, metric: str) -> float:
        """Return the mean of one metric. It is NaN if a forecast was."""
        if not self.count:
            raise DataError("every value to be forecast is absent, or a filled gap")
        return float(self.point.mean(metric))

    def mean_pinball(self, by: Breakdown | None = None) -> Any:
        """Return the scaled pinball loss over all the quantiles, or None if there are none."""
        return _as_figures(self.pinball.mean("pinball", by))

    def quantile_scores(
        self, by: Breakdown | None = None, of_sums: bool = False
    ) -> dict[str, list[QuantileScores]]:
        """Return the figures of each quantile, or of its totals, under its level as text."""
        scored = self._quantiles_of_totals if of_sums else self._quantiles
        return {
            f"{quantile_level:g}": _by_group(
                pinball=sums.mean("pinball", by), under=100 * sums.mean("under", by)
            )
            for quantile_level, sums in scored.items()
        }

    def scores(self, by: Breakdown | None = None) -> list[Scores]:
        """Return the point forecast's figures."""
        sums = self.point
        raw_size = sums.total("size", by, self._std)
        return _by_group(
            mse=sums.mean("mse", by),
            mae=sums.mean("mae", by),
            raw_mse=sums.mean("mse", by, self._std**2),
            raw_mae=sums.mean("mae", by, self._std),
            mase=self._over_naive.mean("mase", by),
            wape=100 * divide(sums.total("mae", by, self._std), raw_size),
            bias=100 * divide(sums.total("error", by, self._std), raw_size),
        )

    def coverages(self, by: Breakdown | None = None) -> dict[str, list[Coverage]]:
        """Return each interval's figures, under its level as text."""
        return {
            f"{level:g}": _by_group(
                coverage=100 * sums.mean("held", by),
                width=sums.mean("width", by),
                raw_width=sums.mean("width", by, self._std),
                score=sums.mean("score", by),
                below=100 * sums.mean("below", by),
                above=100 * sums.mean("above", by),
            )
            for level, sums in self._intervals.items()
        }

    def overall_coverage(self) -> dict[str, Coverage]:
        """Return each interval's figures over everything that was scored."""
        return {level: groups[0] for level, groups in self.coverages().items()}


def _by_group(**figures: Floats) -> list[Any]:
    """Turn an array for each figure into a dictionary of figures for each group."""
    columns = [_as_figures(np.atleast_1d(values)) for values in figures.values()]
    return [dict(zip(figures, row, strict=True)) for row in zip(*columns, strict=True)]


def _as_figures(values: Floats) -> Any:
    """Return Python numbers, with None for NaN, as JSON needs them."""
    return np.where(np.isfinite(values), values, None).tolist()  # type: ignore[call-overload]
