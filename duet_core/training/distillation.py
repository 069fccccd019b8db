"""Distillation: having any predictor label windows, from which a DUET student learns."""

import math
import time
import timeit
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from duet_core.config import ModelConfig, as_settings, resolve
from duet_core.data.arrays import Forecast
from duet_core.data.windows import Windows
from duet_core.errors import DataError
from duet_core.scoring.predictor import Predictor, forecast_batch
from duet_core.training.batches import SoftTargets
from duet_core.training.checkpoint import Checkpoint
from duet_core.training.setup import seeded_weights

_MOST_WINDOWS, _MOST_VALUES = 50_000, 2**26
_SETTINGS = {"dropout": 0.0, "head_dropout": 0.0, "learning_rate": 0.002, "batch_size": 64}
_SETTINGS |= {"epochs": 8, "warmup_epochs": 0.0, "average_epochs": 0.0, "balance_weight": 0.0}
_KEPT = ("loss", "scale", "window_loss")
_COPIED = ("router.", "mask.", "known.", "units.", "seasonal.", "of_channel")
_SECONDS_A_CALL, _SERIES_TIMED = 2, 8


def to_label(windows: Windows, config: ModelConfig) -> Windows:
    """Return as many windows as fit in memory, in random order."""
    values = config.horizon * config.channels * config.arrays
    count = np.clip(_MOST_VALUES // values, 1, _MOST_WINDOWS)
    return windows[np.random.default_rng(0).permutation(len(windows))[:count]]


def init_student(teacher: Checkpoint, settings: dict[str, Any]) -> Checkpoint:
    """Return an untrained student with these settings and whatever weights of the teacher fit."""
    kept = {name: getattr(teacher.training, name) for name in _KEPT}
    config, training = resolve(
        as_settings(teacher.config) | kept | _SETTINGS | settings | {"schedule": "cosine"}
    )
    weights = seeded_weights(config, training.seed)
    fitting = {
        name: weight
        for name, weight in teacher.weights.items()
        if name in weights and weight.shape == weights[name].shape
    }
    if not len(fitting) == len(weights) == len(teacher.weights):
        fitting = {name: one for name, one in fitting.items() if name.startswith(_COPIED)}
    return teacher.afresh(
        config=config, training=training, weights=weights | fitting, calibration=None
    )


def checked_forecast(teacher: Predictor, batch: Windows, quantiles: tuple[float, ...]) -> Forecast:
    """Return a teacher's point forecast and, if it gives them all, its quantiles."""
    made = forecast_batch(teacher, batch, quantiles)
    if not isinstance(made, Forecast):
        raise DataError(f"the teacher must return a duet_core.Forecast, not {type(made).__name__}")
    shares = quantiles if set(quantiles) <= set(made.quantiles) else ()
    kinds = ({q: one[q] for q in shares if one} for one in (made.quantiles, made.sums))
    made = Forecast(made.point, *kinds).apply(lambda one: np.asarray(one, np.float32))
    shape = (len(batch), batch.horizon, batch.values.shape[1])
    for array in (made.point, *made.quantiles.values(), *made.sums.values()):
        if array.shape != shape or not np.isfinite(array).all():
            given = "a value that is not finite" if array.shape == shape else list(array.shape)
            raise DataError(
                "the teacher must give finite arrays of [batch, horizon, channels] = "
                f"{list(shape)}, and it gave {given}"
            )
    return made


@dataclass(frozen=True)
class Labeller:
    """Has a teacher forecast `windows` in their order."""

    teacher: Predictor
    windows: Windows
    quantiles: tuple[float, ...]

    @cached_property
    def seconds_a_window(self) -> float:
        """The teacher's speed. Timing it also checks what it returns."""
        checked_forecast(self.teacher, self.windows[:1], self.quantiles)  # a first call is slow
        trial = self.windows[: max(_SERIES_TIMED // self.windows.values.shape[1], 2)]
        call = partial(checked_forecast, self.teacher, trial, self.quantiles)
        seconds = timeit.timeit(call, number=1)
        return max(seconds / len(trial), 1e-9)

    def label(self, deadline: float = math.inf) -> SoftTargets:
        """Label the first windows, as many as there is time for."""
        parts, done = [], 0
        size = self.windows.batch_size
        if deadline < math.inf:  # otherwise no result may depend on the clock
            size = int(np.clip(_SECONDS_A_CALL / self.seconds_a_window, 1, size))
        while done < len(self.windows) and (not done or time.monotonic() < deadline):
            batch = self.windows[done : done + size]
            parts.append(checked_forecast(self.teacher, batch, self.quantiles).stacked())
            done += len(batch)
        return SoftTargets(self.windows[:done], np.concatenate(parts))
