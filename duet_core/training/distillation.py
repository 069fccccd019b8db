"""Distillation: having any predictor label windows, from which a DUET student learns."""

import math
import time
import timeit
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from duet_core.config import ModelConfig, Settings, as_settings, resolve
from duet_core.data.arrays import Forecast
from duet_core.data.windows import Windows
from duet_core.errors import DataError
from duet_core.scoring.predictor import Predictor, forecast_batch
from duet_core.training.batches import SoftTargets
from duet_core.training.checkpoint import Checkpoint, StateDict, random_model

# A small student gains nothing from more labelled windows, and the labels stay under 256 MB.
_MOST_WINDOWS = 50_000
_MOST_VALUES = 2**26

# Labels have no noise to overfit, so a student needs no dropout and no mean of its weights.
_FOR_STUDENTS: Settings = {
    "dropout": 0.0,
    "head_dropout": 0.0,
    "learning_rate": 0.002,
    "schedule": "cosine",
    "batch_size": 64,
    "epochs": 8,
    "warmup_epochs": 0.0,
    "average_epochs": 0.0,
    "balance_weight": 0.0,
}

# These blocks mean the same at any width, so a smaller student takes its teacher's where they fit.
_BLOCKS_OF_ANY_WIDTH = (
    "router.",
    "mask.",
    "known.",
    "units.",
    "raw.",
    "reader.",
    "seasonal.",
    "of_channel",
)

# Under a deadline, one call of a teacher takes about this long, so that it ends near the deadline.
_SECONDS_A_CALL = 2
# A teacher is timed on about so many series.
_SERIES_TIMED = 8


def to_label(windows: Windows, config: ModelConfig) -> Windows:
    """Return as many windows as there is memory for the labels of, in random order."""
    values_in_a_label = config.horizon * config.channels * config.arrays
    count = np.clip(_MOST_VALUES // values_in_a_label, 1, _MOST_WINDOWS)
    return windows[np.random.default_rng(0).permutation(len(windows))[:count]]


def init_student(teacher: Checkpoint, settings: Settings) -> Checkpoint:
    """Return an untrained student with these settings, and whatever weights of the teacher fit."""
    inherited = as_settings(teacher.config) | {
        "loss": teacher.training.loss,
        "scale": teacher.training.scale,
        "window_loss": teacher.training.window_loss,
    }
    config, training = resolve({**inherited, **_FOR_STUDENTS, **settings})
    reasons = dict.fromkeys(inherited, "the teacher's")
    reasons |= dict.fromkeys(_FOR_STUDENTS | settings, "chosen for a student")

    weights: StateDict = random_model(config, training.seed).state_dict()
    fitting = {
        name: weight
        for name, weight in teacher.weights.items()
        if name in weights and weight.shape == weights[name].shape
    }
    is_same_network = len(fitting) == len(weights) == len(teacher.weights)
    for name, weight in fitting.items():
        if is_same_network or name.startswith(_BLOCKS_OF_ANY_WIDTH):
            weights[name] = weight
    return replace(
        teacher.without_history(),
        config=config,
        training=training,
        weights=weights,
        reasons=reasons,
        calibration=None,
    )


def checked_forecast(teacher: Predictor, batch: Windows, quantiles: tuple[float, ...]) -> Forecast:
    """Return a teacher's point forecast and, if it gives them all, its quantiles, in float32."""
    given = forecast_batch(teacher, batch, quantiles)
    if not isinstance(given, Forecast):
        raise DataError(f"the teacher must return a duet_core.Forecast, not {type(given).__name__}")
    quantile_levels = quantiles if set(quantiles) <= set(given.quantiles) else ()
    of_steps = {level: given.quantiles[level] for level in quantile_levels}
    of_totals = {level: given.sums[level] for level in quantile_levels} if given.sums else {}
    forecast = Forecast(given.point, of_steps, of_totals).apply(partial(np.asarray, dtype="f4"))

    shape = (len(batch), batch.horizon, batch.values.shape[1])
    for array in (forecast.point, *forecast.quantiles.values(), *forecast.sums.values()):
        if array.shape != shape or not np.isfinite(array).all():
            found = "a value that is not finite" if array.shape == shape else list(array.shape)
            raise DataError(
                "the teacher must give finite arrays of [batch, horizon, channels] = "
                f"{list(shape)}, and it gave {found}"
            )
    return forecast


@dataclass(frozen=True)
class Labeller:
    """Has a teacher forecast `windows` in their order."""

    teacher: Predictor
    windows: Windows
    quantiles: tuple[float, ...]

    @cached_property
    def seconds_a_window(self) -> float:
        """The teacher's speed. Timing it also checks what it returns."""
        # A first call is slow, so it is not the one that is timed.
        checked_forecast(self.teacher, self.windows[:1], self.quantiles)
        channels = self.windows.values.shape[1]
        trial = self.windows[: max(_SERIES_TIMED // channels, 2)]
        call = partial(checked_forecast, self.teacher, trial, self.quantiles)
        return max(timeit.timeit(call, number=1) / len(trial), 1e-9)

    def label(self, deadline: float = math.inf) -> SoftTargets:
        """Label the first windows: as many as there is time for, and at least one batch."""
        batch_size = self.windows.batch_size
        if deadline < math.inf:  # Without a deadline, no result may depend on the clock.
            batch_size = int(np.clip(_SECONDS_A_CALL / self.seconds_a_window, 1, batch_size))
        labels = []
        for first in range(0, len(self.windows), batch_size):
            batch = self.windows[first : first + batch_size]
            labels.append(checked_forecast(self.teacher, batch, self.quantiles).stacked())
            if time.monotonic() >= deadline:
                break
        targets = np.concatenate(labels)
        return SoftTargets(self.windows[: len(targets)], targets)
