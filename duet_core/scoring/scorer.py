"""From forecasts and outcomes to the figures of an evaluation."""

from typing import Any, Generic, TypeVar

import numpy as np

from duet_core.data.arrays import Floats, Integers
from duet_core.reports import Report
from duet_core.scoring.metrics import Breakdown, Tally, interval_score, ratio

Figure = float | None  # None where nothing was counted
Figures = TypeVar("Figures")  # one Figure, or one for each step


class Scores(Report, Generic[Figures], frozen=True):
    mse: Figures
    mae: Figures
    raw_mse: Figures
    raw_mae: Figures
    mase: Figures
    wape: Figures  # percent, as is the next
    bias: Figures  # above zero where forecasts are too high


class Coverage(Report, Generic[Figures], frozen=True):
    coverage: Figures
    width: Figures
    raw_width: Figures
    score: Figures  # Winkler's, in scaled units


def plain(values: Floats) -> Any:
    """Python numbers, with None for NaN."""
    return np.where(np.isfinite(values), values, None).tolist()  # type: ignore[call-overload]


class Errors:
    """One forecaster's errors. Scaled figures are in units of `std`."""

    def __init__(self, horizon: int, std: Floats, naive_errors: Floats) -> None:
        """`naive_errors` is MASE's scale, `[entities, channels]`; NaN where there is none."""
        self._tally, self._std = Tally(horizon, *naive_errors.shape), std
        self._naive_errors = naive_errors

    def add(self, entity: Integers, forecast: Floats, outcomes: Floats) -> None:
        error = forecast - outcomes
        absolute = np.abs(error)
        relative = absolute / self._naive_errors[entity, None]
        self._tally.add(
            entity,
            error=error,
            squared=error**2,
            absolute=absolute,
            relative=relative,
            size=np.abs(outcomes),
        )

    def scores(self, by: Breakdown | None = None) -> Scores[Any]:
        mean, total = self._tally.mean, self._tally.total
        return Scores(
            mse=plain(mean("squared", by, self._std**2)),
            mae=plain(mean("absolute", by, self._std)),
            raw_mse=plain(mean("squared", by)),
            raw_mae=plain(mean("absolute", by)),
            mase=plain(mean("relative", by)),
            wape=plain(100 * ratio(total("absolute", by), total("size", by))),
            bias=plain(100 * ratio(total("error", by), total("size", by))),
        )


class Bands:
    """How often an interval held the outcome, and how wide it was."""

    def __init__(self, horizon: int, entities: int, std: Floats, level: float) -> None:
        self._tally, self._std, self._level = Tally(horizon, entities, len(std)), std, level

    def add(self, entity: Integers, lower: Floats, upper: Floats, outcomes: Floats) -> None:
        width = np.where(np.isnan(outcomes), np.nan, upper - lower)
        held = np.where(np.isnan(width), np.nan, (lower <= outcomes) & (outcomes <= upper))
        outside = np.maximum(np.maximum(lower - outcomes, outcomes - upper), 0)
        score = interval_score(width, outside, self._level)
        self._tally.add(entity, held=held, width=width, score=score)

    def scores(self, by: Breakdown | None = None) -> Coverage[Any]:
        mean = self._tally.mean
        return Coverage(
            coverage=plain(100 * mean("held", by)),
            width=plain(mean("width", by, self._std)),
            raw_width=plain(mean("width", by)),
            score=plain(mean("score", by, self._std)),
        )


def at(columns: Report, index: int) -> dict[str, Any]:
    """One group's figures, out of a report that holds a list for each."""
    return {name: getattr(columns, name)[index] for name in columns.__struct_fields__}
