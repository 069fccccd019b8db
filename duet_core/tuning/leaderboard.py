"""The candidates that have been trained, and how they and their ensemble validate."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from msgspec.structs import replace

from duet_core.data.arrays import Floats
from duet_core.data.forecast import Forecast
from duet_core.data.windows import Windows
from duet_core.errors import DataError
from duet_core.scoring.baselines import Naive, naive_periods
from duet_core.scoring.ensemble import mean_forecast
from duet_core.scoring.predictor import Predictor, forecast_windows
from duet_core.scoring.scorer import Scorer
from duet_core.tables import Table
from duet_core.training.checkpoint import Checkpoint
from duet_core.training.setup import RunSetup
from duet_core.tuning.jobs import JobResult
from duet_core.tuning.report import ModelRow

log = logging.getLogger(__name__)

NAIVE_WEIGHT = 0.5  # of the blend, where the last value is as good as the models
NAIVE_IS_AS_GOOD = 0.03
_FAILED = 0.25  # past the tolerance: such a candidate is left out, whatever it adds


@dataclass(frozen=True)
class Trial:
    """A trained model, with its forecast of the validation windows and its scores there."""

    number: int
    checkpoint: Checkpoint
    forecast: Forecast
    loss: float
    row: ModelRow


@dataclass(frozen=True)
class Choice:
    """The members of the ensemble, and its forecast of the validation windows."""

    members: list[Trial]
    naive_weight: float
    forecast: Forecast


@dataclass
class Leaderboard:
    """The trials so far. `metric` names the loss that ranks them."""

    scorer: Scorer
    metric: str
    device: torch.device
    sizes: Floats | None = None  # in a panel, under which each entity's errors count alike
    trials: list[Trial] = field(default_factory=list)
    failures: list[tuple[ModelRow, DataError]] = field(default_factory=list)

    @classmethod
    def for_run(cls, start: RunSetup, device: torch.device) -> "Leaderboard":
        """Return an empty board that validates on a run's windows, by its loss."""
        model, windows = start.checkpoint, start.validation
        loss, channels = model.training.loss, model.schema.target_channels
        scorer = Scorer.for_validation(windows, model.scaler.std, channels, loss)
        return cls(
            scorer, loss, device, windows.entity_sizes() if model.training.window_loss else None
        )

    def loss(self, forecast: Predictor | Forecast) -> float:
        """Return the validation loss."""
        scorer = dataclasses.replace(self.scorer, metrics=[self.metric], sizes=self.sizes)
        return scorer.errors(forecast).objective(self.metric)

    def row(self, name: str, forecast: Predictor | Forecast) -> ModelRow:
        """Return the validation scores as a line of the report."""
        errors = self.scorer.errors(forecast)
        return ModelRow(
            name=name, mse=errors.loss("mse"), mae=errors.loss("mae"), pinball=errors.mean_pinball()
        )

    def trial(self, name: str, checkpoint: Checkpoint, seconds: float, number: int = 0) -> Trial:
        """Validate a model, without adding it to the board."""
        forecast = forecast_windows(
            dataclasses.replace(checkpoint, calibration=None).predictor(self.device),
            self.scorer.windows,
        )
        row = replace(
            self.row(name, forecast),
            lookback=checkpoint.config.lookback,
            epochs=len(checkpoint.epochs) or None,
            seconds=round(seconds, 1),
        )
        return Trial(number, checkpoint, forecast, self.loss(forecast), row)

    def add(self, name: str, done: JobResult) -> None:
        """Record a finished job, as a trial or as a failure."""
        if isinstance(done.result, DataError):
            log.warning("%s failed: %s", name, done.result)
            self.failures.append((ModelRow(name=name, seconds=round(done.seconds, 1)), done.result))
            return
        trial = self.trial(name, done.result, done.seconds, done.number)
        log.info("%s: validation loss %.4f, in %.0f s", name, trial.loss, done.seconds)
        # In the plan's order, so that the result does not depend on which finished first.
        self.trials = sorted([*self.trials, trial], key=lambda one: one.number)

    @property
    def best(self) -> Trial:
        """The trial with the lowest loss. If every job failed, the first failure is raised."""
        if not self.trials:
            raise self.failures[0][1]
        return min(self.trials, key=lambda trial: trial.loss)

    @property
    def slack(self) -> float:
        """The share of a validation loss that may be luck."""
        return tolerance(self.scorer.windows)

    def choose(self, trials: list[Trial]) -> Choice:
        """Choose an ensemble of these trials, and the weight of the last value in it."""
        forecasts = [one.forecast for one in trials]
        chosen = [trials[at] for at in select_members(forecasts, self.loss, self.slack)]
        last_value, weight = forecast_windows(Naive(1), self.scorer.windows), 0.0
        best_point = self.loss(Forecast(self.best.forecast.point))
        if self.loss(last_value) <= best_point * (1 + NAIVE_IS_AS_GOOD):
            # Nearly a random walk: most of what was learned is noise, and more from more history.
            shortest = min(one.checkpoint.config.lookback for one in chosen)
            chosen = [one for one in chosen if one.checkpoint.config.lookback == shortest]
            weight = NAIVE_WEIGHT
        forecasts = [one.forecast for one in chosen]
        return Choice(chosen, weight, mean_forecast(forecasts, last_value.point, weight))

    def baselines(self, table: Table, naive_weight: float) -> list[ModelRow]:
        """Return the naive baselines' lines of the report. The first is the last value's."""
        periods = naive_periods(table, self.scorer.windows)
        first, *others = (self.row(name, Naive(period)) for name, period in periods.items())
        return [replace(first, weight=naive_weight), *others]


def tolerance(validation: Windows) -> float:
    """The share of a loss that may be luck. It is large where validation has few horizons."""
    horizons = (len(validation) + validation.horizon - 1) / validation.horizon
    return float(np.clip(0.5 / horizons, 0.02, 0.15))


def select_members(
    forecasts: Sequence[Forecast], loss: Callable[[Forecast], float], slack: float
) -> list[int]:
    """The most candidates, best first, whose mean is within `slack` of the best such mean."""
    own = np.array([loss(one) for one in forecasts])
    limit = own.min() * (1 + slack + _FAILED)
    order = [int(index) for index in own.argsort(kind="stable") if own[index] <= limit]
    total, means = forecasts[0].apply(np.zeros_like), []
    for count, index in enumerate(order, 1):
        total = Forecast.combine([total, forecasts[index]], lambda pair: pair[0] + pair[1])
        means.append(loss(total.apply(partial(np.multiply, 1 / count))))
    return order[: np.flatnonzero(np.array(means) <= min(means) * (1 + slack))[-1] + 1]
