"""Teaching a tuned model what an outside teacher knows, as far as validation agrees."""

import logging
import os
import time
from dataclasses import dataclass, replace

import numpy as np
import torch
from msgspec.structs import replace as replace_fields

from duet_core.data.forecast import Forecast
from duet_core.data.provenance import Provenance, Teacher
from duet_core.data.windows import Windows
from duet_core.errors import ConfigError, DataError, check_number
from duet_core.files import PathLike
from duet_core.scoring.predictor import Predictor, forecast_batch, forecast_windows
from duet_core.training.checkpoint import Checkpoint
from duet_core.training.defaults import training_rows
from duet_core.training.distillation import distill, init_student, most_windows
from duet_core.training.setup import Dataset, RunSetup
from duet_core.tuning.chronos import Chronos, load_chronos
from duet_core.tuning.labels import Labeller, checked_forecast, labels_path
from duet_core.tuning.leaderboard import Leaderboard, Trial
from duet_core.tuning.report import ModelRow, Teaching

log = logging.getLogger(__name__)

WEIGHTS = (0.5, 1.0)  # of the teacher in a student's targets; validation may also choose none
_MOST_OF_TIME = 0.6  # that labelling may take
_FOR_STUDENTS, _FOR_REPORT = 0.12, 0.05  # of the time
_STEPS = 1200  # for each student, which starts from a trained model
_BATCH, _LEARNING_RATE = 32, 0.001


def open_teacher(teacher: Predictor | PathLike, device: torch.device) -> Predictor:
    """Load a pretrained model by name, or check that an object is a predictor."""
    if isinstance(teacher, str | os.PathLike):
        return load_chronos(teacher, device)
    if not (hasattr(teacher, "lookback") and callable(getattr(teacher, "forecast", None))):
        raise ConfigError(
            "teacher= takes a name such as amazon/chronos-2, a folder, or an object with "
            f"`lookback` and `forecast`; got {type(teacher).__name__}"
        )
    check_number("the teacher's lookback", teacher.lookback, "a whole number", whole=True)
    if teacher.lookback < 1:
        raise ConfigError(f"the teacher's lookback must be at least 1, got {teacher.lookback}")
    return teacher


def blended(own: Forecast, taught: Forecast, weight: float) -> Forecast:
    """Move a forecast towards the teacher's. What the teacher lacks moves with the point."""
    moved = own.moved(weight * (taught.point - own.point))
    quantiles = {
        q: own.quantiles[q] * (1 - weight) + weight * one for q, one in taught.quantiles.items()
    }
    return replace(moved, quantiles=quantiles or moved.quantiles)


@dataclass
class Course:
    """An outside teacher on one table: its cost, its forecasts, and what they are worth."""

    labeller: Labeller
    record: Teacher  # with the weight that validation chose
    validation: Windows  # as long as the teacher and the models read
    seconds_a_window: float
    labels: Forecast | None = None

    @classmethod
    def plan(
        cls, teacher: Predictor, dataset: Dataset, longest: RunSetup, output: PathLike
    ) -> "Course":
        """Choose the training windows to label, and time the teacher, before anything trains."""
        config, record = longest.checkpoint.config, Teacher(type(teacher).__name__, 0.0)
        if isinstance(teacher, Chronos):
            rows = min(teacher.lookback, training_rows(dataset.table, dataset.schema) // 2)
            teacher = replace(
                teacher, lookback=max(rows, config.lookback), features=dataset.schema.known
            )
            record = Teacher(teacher.name, 0.0, revision=teacher.revision)
        try:
            training, validation = dataset.windows(
                max(teacher.lookback, config.lookback), config.horizon
            )
        except DataError as error:
            raise DataError(f"the teacher reads {teacher.lookback:,} rows: {error}") from error
        order = np.random.default_rng(0).permutation(len(training))[: most_windows(config)]
        labeller = Labeller(
            teacher, repr(record), training[order], config.quantiles, labels_path(output)
        )
        checked_forecast(teacher, labeller.windows[:1], config.quantiles)  # a first call is slow
        trial, began = labeller.windows[: max(8 // config.channels, 2)], time.monotonic()
        checked_forecast(teacher, trial, config.quantiles)
        return cls(labeller, record, validation, max((time.monotonic() - began) / len(trial), 1e-9))

    def seconds_needed(self, available: float) -> float:
        """Return how much of the time teaching should get."""
        labelling = min(
            len(self.labeller.windows) * self.seconds_a_window, _MOST_OF_TIME * available
        )
        return labelling + _FOR_STUDENTS * available

    def teach(
        self, untaught: Trial, board: Leaderboard, available: float, deadline: float, resume: bool
    ) -> tuple[Trial, Teaching]:
        """Label windows, train a student for each weight, and keep whichever validates best."""
        began, for_students = time.monotonic(), _FOR_STUDENTS * available
        self.labels = self.labeller.label(deadline - for_students, self.seconds_a_window, resume)
        seconds, count = time.monotonic() - began, len(self.labels.point)
        log.info("the teacher has forecast %s training windows", f"{count:,}")
        trials = {0.0: untaught}
        for weight in WEIGHTS:
            began = time.monotonic()
            until = began + (for_students - _FOR_REPORT * available) / len(WEIGHTS)
            student = self.student(untaught.checkpoint, weight, board.device, until)
            trials[weight] = board.trial(
                f"student of {self.record.name}", student, time.monotonic() - began
            )
            log.info("teacher's weight %g: validation loss %.4f", weight, trials[weight].loss)
        weight = min(trials, key=lambda one: trials[one].loss)
        self.record = replace_fields(self.record, weight=weight)
        best_taught = min((trials[one] for one in WEIGHTS), key=lambda one: one.loss)
        models = {"student": best_taught.checkpoint, "untaught": untaught.checkpoint}
        windows, rows = self._side_by_side(models, board, _FOR_REPORT * available)
        report = Teaching(
            name=self.record.name,
            revision=self.record.revision,
            weight=weight,
            labelled_windows=count,
            seconds=round(seconds, 1),
            validation_windows=windows,
            models=rows,
        )
        return trials[weight], report

    def student(
        self, model: Checkpoint, weight: float, device: torch.device, deadline: float
    ) -> Checkpoint:
        """Train a model on, towards a blend of its own forecasts and the teacher's."""
        assert self.labels is not None
        windows = self.labeller.windows[: len(self.labels.point)].with_lookback(
            model.config.lookback
        )
        own = forecast_windows(model.as_learned().predictor(device), windows)
        settings = {"batch_size": _BATCH, "learning_rate": _LEARNING_RATE}
        settings |= {"epochs": 1, "epoch_steps": min(_STEPS, 2 * len(windows))}
        targets = blended(own, self.labels, weight)
        (student,) = distill(
            targets, [init_student(model, settings)], windows.laid_out(), device, deadline=deadline
        )
        earlier = model.origin.teachers if model.origin else (Teacher("untaught", 1.0),)
        others = (replace_fields(one, weight=one.weight * (1 - weight)) for one in earlier)
        origin = Provenance("tune", (replace_fields(self.record, weight=weight), *others))
        return replace(student, origin=origin)

    def _side_by_side(
        self, models: dict[str, Checkpoint], board: Leaderboard, seconds: float
    ) -> tuple[int, list[ModelRow]]:
        """Score the teacher and these models on as many validation windows as time allows."""
        count = int(np.clip(seconds / self.seconds_a_window, 8, len(board.scorer.windows) + 8))
        windows, labeller = self.validation.drawn(count), self.labeller
        predictors = {name: one.predictor(board.device) for name, one in models.items()}
        parts = [
            checked_forecast(labeller.teacher, one, labeller.quantiles) for one in windows.batches()
        ]
        forecasts = {"teacher": Forecast.combine(parts, np.concatenate)}
        board = replace(board, scorer=replace(board.scorer, windows=windows))
        rows = []
        for name, predictor in {"teacher": labeller.teacher, **predictors}.items():
            row = board.row(name, forecasts.get(name, predictor))
            began = time.perf_counter()
            forecast_batch(predictor, windows[:1], labeller.quantiles)
            milliseconds = 1000 * (time.perf_counter() - began)
            rows.append(replace_fields(row, lookback=predictor.lookback, latency_ms=milliseconds))
        return len(windows), rows
