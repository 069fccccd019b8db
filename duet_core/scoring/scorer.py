"""The one scorer. It serves backtests, training, tuning and the export gates."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypedDict

import numpy as np

from duet_core.data.arrays import Booleans, Floats, Forecast, Integers, interval_quantiles
from duet_core.data.windows import Windows
from duet_core.errors import DataError
from duet_core.scoring.predictor import Predictor, forecast_batch

Breakdown = str  # "channel", "step", "entity", or a period such as "month"
# Each group's number: `[batch]` for whole windows, or `[batch, horizon]` for their steps.
Groups = Mapping[Breakdown, Integers]

HUBER_DELTA = 0.5
Figure = float | None  # None where nothing was counted


def huber(error: Floats) -> Floats:
    """Return Huber's loss, which is quadratic near zero and linear beyond."""
    inner = np.minimum(np.abs(error), HUBER_DELTA)
    return np.asarray(inner * (np.abs(error) - inner / 2))


# Each takes the errors and the outcomes, both in units of the channels' standard deviations.
METRICS: dict[str, Callable[[Floats, Floats], Floats]] = {
    "mse": lambda error, _: np.square(error),
    "mae": lambda error, _: np.abs(error),
    "huber": lambda error, _: huber(error),
    "error": lambda error, _: error,
    "size": lambda _, outcomes: np.abs(outcomes),
}


def pinball(error: Floats, share: float) -> Floats:
    """Return the loss of a quantile with this probability, from its error above the outcome."""
    return np.asarray(error * ((error > 0) - share))


def interval_score(width: Floats, outside: Floats, level: float) -> Floats:
    """Return Winkler's score: the width, plus a penalty for how far the outcome lies outside."""
    return np.asarray(width + outside * 200 / (100 - level))


class Accumulator:
    """Sums of named `[batch, horizon, channels]` quantities, by step, channel and other groups."""

    def __init__(
        self, horizon: int, channels: int, groups: Mapping[Breakdown, int], by_window: bool = False
    ) -> None:
        """`groups` holds the number of entities, and of any periods."""
        self._sums: dict[Breakdown, dict[str, Floats]] = {
            by: defaultdict(partial(np.zeros, (count, channels)))
            for by, count in {"step": horizon, **groups}.items()
        }
        self._by_window: dict[str, list[Floats]] = defaultdict(list)
        self._keeps_windows = by_window

    def add(self, groups: Groups, counted: Booleans, **quantities: Floats | Booleans) -> None:
        """Add the `counted` cells of each quantity. Their number is kept as "count"."""
        everything = counted.all()
        for name, values in {**quantities, "count": counted}.items():
            cells = values if everything else np.where(counted, values, 0)
            of_windows = cells.sum(1, np.float64)
            self._sums["step"][name] += cells.sum(0, np.float64)
            for by, group in groups.items():
                np.add.at(self._sums[by][name], group, of_windows if group.ndim == 1 else cells)
            if self._keeps_windows:
                self._by_window[name].append(of_windows)

    def total(self, name: str, by: Breakdown | None = None, unit: Floats | float = 1.0) -> Floats:
        """Return the sum for each group, after multiplying each channel by its `unit`."""
        if by is None or by == "channel":
            return np.asarray((self._sums["step"][name] * unit).sum(0 if by else None))
        return np.asarray((self._sums[by][name] * unit).sum(1))

    def mean(self, name: str, by: Breakdown | None = None, unit: Floats | float = 1.0) -> Floats:
        """Return the mean for each group, or NaN where nothing was counted."""
        return ratio(self.total(name, by, unit), self.total("count", by))

    def by_window(self, name: str) -> Floats:
        """Return the sums over the steps, `[windows, channels]`, if the sums keeps them."""
        return np.concatenate(self._by_window[name])


def ratio(total: Floats, count: Floats) -> Floats:
    """Divide, giving NaN where the divisor is zero."""
    return np.asarray(total / np.where(count == 0, np.nan, count))


class Scores(TypedDict):
    """The errors of a point forecast. `mse` and `mae` are in scaled units."""

    mse: Figure
    mae: Figure
    raw_mse: Figure
    raw_mae: Figure
    mase: Figure
    wape: Figure  # percent, as is the next
    bias: Figure  # above zero where forecasts are too high


class Coverage(TypedDict):
    """How often an interval held the outcome, and how wide it was."""

    coverage: Figure
    width: Figure
    raw_width: Figure
    score: Figure  # Winkler's, in scaled units
    below: Figure  # the percentage of outcomes under the lower bound
    above: Figure


class QuantileScores(TypedDict):
    """A quantile's scaled pinball loss, and the percentage of outcomes at or under it."""

    pinball: Figure
    under: Figure


@dataclass(frozen=True)
class QuantileRequest:
    """The intervals and quantiles to score. With no `quantiles`, those are the forecast's own."""

    levels: Sequence[float] = ()
    quantiles: Sequence[float] = ()

    @property
    def all_quantiles(self) -> list[float]:
        """The quantiles that a predictor must give for both."""
        return sorted({*self.quantiles, *interval_quantiles(self.levels)})


@dataclass(frozen=True)
class Scorer:
    """Scores forecasts of `windows` on `channels`, in units of `std`. Filled cells never count."""

    windows: Windows
    std: Floats  # of every channel
    channels: list[int]
    metrics: Sequence[str] = ("mse", "mae", "error", "size")
    naive_errors: Floats | None = None  # MASE's scale, [entities, every channel]
    by_window: bool = False  # whether each window's sums are kept too
    sizes: Floats | None = None  # [entities, every channel]: units in place of `std`, for a panel
    steps: slice = field(default_factory=lambda: slice(None))  # the part of the horizon that counts
    periods: Mapping[Breakdown, Integers] = field(default_factory=dict)  # each row's, by unit

    def score(
        self,
        predictors: Mapping[str, Predictor],
        asked: Mapping[str, QuantileRequest] | None = None,
        each_batch: Callable[[Windows, Mapping[str, Forecast]], None] | None = None,
    ) -> dict[str, "Errors"]:
        """Score each predictor, and the intervals and quantiles that are `asked` of it by name."""
        wanted = {name: (asked or {}).get(name, QuantileRequest()) for name in predictors}
        errors = {name: Errors(self, wanted[name]) for name in predictors}
        for batch in self.windows.batches():
            forecasts = {
                name: forecast_batch(one, batch, wanted[name].all_quantiles)
                for name, one in predictors.items()
            }
            rows = batch.starts[:, None] + batch.lookback + np.arange(batch.horizon)[self.steps]
            groups = {by: of_row[rows] for by, of_row in self.periods.items()}
            groups["entity"], outcomes = batch.entities(), batch.outcomes()
            for name, forecast in forecasts.items():
                errors[name].add(groups, forecast, outcomes)
            if each_batch is not None:
                each_batch(batch, forecasts)
        return errors

    def errors(self, predictor: Predictor, asked: QuantileRequest | None = None) -> "Errors":
        return self.score({"": predictor}, {"": asked or QuantileRequest()})[""]


class Errors:
    """The running sums of one predictor's errors, and the figures that follow from them."""

    def __init__(self, scorer: Scorer, asked: QuantileRequest) -> None:
        self._scorer, self._std = scorer, scorer.std[scorer.channels]
        windows = scorer.windows
        entities = 1 if windows.entity is None else int(windows.entity[-1]) + 1
        periods = {by: int(one.max()) + 1 for by, one in scorer.periods.items()}
        groups = {"entity": entities} | periods
        sizes = len(range(windows.horizon)[scorer.steps]), len(self._std), groups
        self.point = Accumulator(*sizes, scorer.by_window)
        self._over_naive = Accumulator(*sizes)
        self._intervals = {level: Accumulator(*sizes) for level in asked.levels}
        self._asked = asked
        self.pinball = Accumulator(*sizes, scorer.by_window)  # the mean over the quantiles
        self._quantiles: dict[float, Accumulator] = defaultdict(lambda: Accumulator(*sizes))
        self._of_totals: dict[float, Accumulator] = defaultdict(lambda: Accumulator(*sizes))

    def add(self, groups: Groups, forecast: Forecast, outcomes: Floats) -> None:
        """Add a batch. NaN marks an outcome that is not known."""
        scorer, entity = self._scorer, groups["entity"]

        def scored(array: Floats) -> Floats:
            return array[:, scorer.steps][..., scorer.channels]

        totals = scored(outcomes.cumsum(1)) if forecast.sums else None
        forecast, outcomes = forecast.apply(scored), scored(outcomes)
        unit = self._std if scorer.sizes is None else scorer.sizes[entity][:, None, scorer.channels]
        known, error = ~np.isnan(outcomes), (forecast.point - outcomes) / unit
        scaled = outcomes / unit
        self.point.add(groups, known, **{m: METRICS[m](error, scaled) for m in scorer.metrics})
        if scorer.naive_errors is not None:
            scale = scorer.naive_errors[entity][:, None, scorer.channels] / self._std
            self._over_naive.add(groups, known & ~np.isnan(scale), mase=np.abs(error) / scale)
        for level, sums in self._intervals.items():
            lower, upper = forecast.interval(level)
            width = (upper - lower) / self._std
            outside = np.maximum(np.maximum(lower - outcomes, outcomes - upper), 0) / self._std
            score = interval_score(width, outside, level)
            sums.add(
                groups,
                known & ~np.isnan(width),
                held=outside == 0,
                width=width,
                score=score,
                below=outcomes < lower,
                above=outcomes > upper,
            )
        self._add_quantiles(groups, forecast, outcomes, totals, unit)

    def _add_quantiles(
        self,
        groups: Groups,
        forecast: Forecast,
        outcomes: Floats,
        totals: Floats | None,
        unit: Floats,
    ) -> None:
        def add(sums: Accumulator, share: float, quantile: Floats, actual: Floats) -> Floats:
            loss = pinball((quantile - actual) / unit, share)
            sums.add(groups, ~np.isnan(loss), pinball=loss, under=actual <= quantile)
            return loss

        wanted = self._asked.quantiles or (() if self._intervals else forecast.quantiles)
        given = [one for one in wanted if one in forecast.quantiles]
        losses = [add(self._quantiles[q], q, forecast.quantiles[q], outcomes) for q in given]
        if losses:  # a baseline has none
            mean = np.mean(losses, 0)
            self.pinball.add(groups, ~np.isnan(mean), pinball=mean)
        if totals is not None:
            totals[:, :-1] = np.nan  # a total is scored at its last step
            for share in given:
                add(self._of_totals[share], share, forecast.sums[share], totals)

    @property
    def count(self) -> int:
        """The number of outcomes that were scored."""
        return int(self.point.total("count"))

    def loss(self, metric: str) -> float:
        """Return the mean of one metric. It is NaN if a forecast was."""
        if not self.count:
            raise DataError("every value to be forecast is a filled gap")
        return float(self.point.mean(metric))

    def objective(self, metric: str) -> float:
        """Return what training minimises: the loss, plus twice any quantiles' pinball loss."""
        return self.loss(metric) + 2 * (self.mean_pinball() or 0.0)

    def objective_by_window(self, metric: str) -> Floats:
        """Return each window's sum of the objective, if the scorer keeps the windows' sums."""
        total = self.point.by_window(metric).sum(1)
        if self.mean_pinball() is not None:
            total = total + 2 * self.pinball.by_window("pinball").sum(1)
        return np.asarray(total)

    def mean_pinball(self, by: Breakdown | None = None) -> Any:
        """Return the scaled pinball loss over all the quantiles, or None if there are none."""
        return _plain(self.pinball.mean("pinball", by))

    def quantile_scores(
        self, by: Breakdown | None = None, of_sums: bool = False
    ) -> dict[str, list[QuantileScores]]:
        """Return each quantile's figures for each group, under its level as text."""
        found = {}
        for share, one in (self._of_totals if of_sums else self._quantiles).items():
            pinball, under = one.mean("pinball", by), 100 * one.mean("under", by)
            found[f"{share:g}"] = _by_group(pinball=pinball, under=under)
        return found

    def scores(self, by: Breakdown | None = None) -> list[Scores]:
        """Return the point forecast's figures for each group. Without `by` there is one."""
        mean, total, std = self.point.mean, self.point.total, self._std
        size = total("size", by, std)
        return _by_group(
            mse=mean("mse", by),
            mae=mean("mae", by),
            raw_mse=mean("mse", by, std**2),
            raw_mae=mean("mae", by, std),
            mase=self._over_naive.mean("mase", by),
            wape=100 * ratio(total("mae", by, std), size),
            bias=100 * ratio(total("error", by, std), size),
        )

    def coverages(self, by: Breakdown | None = None) -> dict[str, list[Coverage]]:
        """Return each interval's figures likewise, under its level as text."""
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
        return {level: overall for level, (overall,) in self.coverages().items()}


def _by_group(**columns: Floats) -> list[Any]:
    rows = zip(*(_plain(np.atleast_1d(one)) for one in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def _plain(values: Floats) -> Any:
    """Return Python numbers, with None for NaN."""
    return np.where(np.isfinite(values), values, None).tolist()  # type: ignore[call-overload]
