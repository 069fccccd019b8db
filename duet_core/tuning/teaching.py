"""An outside teacher in a run of tuning: its cost, the candidates it teaches, and its report."""

import os
import time
import timeit
from dataclasses import replace
from functools import partial
from typing import Any, TypedDict, cast

import torch
from msgspec.structs import replace as replace_fields

from duet_core.data.schema import Origin, Teacher
from duet_core.data.windows import Windows
from duet_core.errors import ConfigError, DataError
from duet_core.files import PathLike
from duet_core.keywords import check_number
from duet_core.logs import log
from duet_core.scoring.predictor import Predictor, forecast_batch
from duet_core.training import setup
from duet_core.training.checkpoint import Checkpoint
from duet_core.training.distillation import Labeller, to_label
from duet_core.training.run import Candidate, Run
from duet_core.tuning.chronos import Chronos, load_chronos

_WEIGHTS = (0.5, 0.8)  # of the soft targets in a candidate's loss
_MOST_FOR_LABELS, _FOR_REPORT = 0.33, 0.04  # of the time
_SECONDS_OF_SLACK = 5


class ModelRow(TypedDict):
    """One model's line in the report of `tune`. Its scores are in scaled units."""

    name: str
    mse: float | None  # None without a window to score
    mae: float | None
    pinball: float | None  # None without quantiles
    lookback: int
    epochs: int | None
    seconds: float | None  # of training
    latency_ms: float | None  # of one window in PyTorch; measured only beside a teacher


def model_row(
    run: Run, name: str, model: Checkpoint | Predictor, windows: Windows | None = None, **more: Any
) -> ModelRow:
    """Score a model, by default on the validation part."""
    row: dict[str, Any] = dict.fromkeys(ModelRow.__annotations__) | {"name": name} | more
    if windows := windows or run.validation:
        errors = run.errors(model, windows)
        row.update(mse=errors.loss("mse"), mae=errors.loss("mae"), pinball=errors.mean_pinball())
    if not isinstance(model, Checkpoint):
        return cast(ModelRow, row | {"lookback": model.lookback})
    return cast(ModelRow, row | {"lookback": model.config.lookback, "epochs": len(model.epochs)})


class Teaching(TypedDict):
    """What an outside teacher gave."""

    name: str
    revision: str | None
    weight: float  # its share of the result; 0 if validation kept only untaught candidates
    labelled_windows: int
    seconds: float  # that labelling took
    validation_windows: int  # on which `models` were scored
    models: list[ModelRow]  # the teacher, its best student, and the best untaught candidate


def _opened(teacher: Predictor | PathLike, device: torch.device) -> Predictor:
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


class OutsideTeacher:
    """An outside teacher in one run, with the time that it may take."""

    def __init__(self, source: Predictor | PathLike, run: Run, end: float) -> None:
        """Choose the windows to label, and time the teacher, before anything trains."""
        teacher, dataset, model = _opened(source, run.device), run.dataset, run.longest.checkpoint
        self._run, self._record = run, Teacher(type(teacher).__name__, 0.0)
        config = model.config
        if isinstance(teacher, Chronos):
            rows = min(teacher.lookback, setup.training_rows(dataset.table, dataset.schema) // 2)
            teacher = replace(
                teacher, lookback=max(rows, config.lookback), features=dataset.schema.known
            )
            self._record = Teacher(teacher.name, 0.0, revision=teacher.revision)
        try:
            lookback = max(teacher.lookback, config.lookback)
            training, self._validation = dataset.windows(lookback, config.horizon)
        except DataError as error:
            raise DataError(f"the teacher reads {teacher.lookback:,} rows: {error}") from error
        windows = to_label(replace(training, places=None), config)
        self.labeller = Labeller(teacher, windows, config.quantiles)
        each, available = self.labeller.seconds_a_window, max(end - time.monotonic(), 0)
        self.seconds_to_label = min(len(windows) * each, _MOST_FOR_LABELS * available)
        self._seconds_to_report = min(len(self._validation) * each, _FOR_REPORT * available)

    def teach(self, deadline: float) -> None:
        """Label windows and train the taught candidates. The labelling moves their deadline."""
        run, labeller, began = self._run, self.labeller, time.monotonic()
        # A teacher that should finish early gets slack, so that chance costs it no windows.
        is_quick = self.seconds_to_label >= len(labeller.windows) * labeller.seconds_a_window
        seconds = max(self.seconds_to_label, _SECONDS_OF_SLACK * is_quick)
        soft_targets = labeller.label(began + seconds)
        self._seconds, self._labelled = time.monotonic() - began, len(soft_targets.windows)
        log.info("the teacher has forecast %s training windows", f"{self._labelled:,}")
        if run.best.kind == "resumed" and (earlier := run.best.checkpoint.origin):
            taught = replace(soft_targets, weight=earlier.teachers[0].weight)  # for its refit
            run.best = run.trained[0] = replace(run.best, soft_targets=taught)
        self._untaught, students = run.best, []
        twin = run.best.settings or run.given | {"lookback": run.lookbacks[-1]}
        for weight in _WEIGHTS:
            origin = Origin("tune", (replace_fields(self._record, weight=weight),))
            taught = replace(soft_targets, weight=weight)
            students.append(Candidate(f"taught {weight:.0%}", twin, taught, origin))
        run.train(students, deadline + self._seconds)

    def report(self) -> Teaching:
        """Put the teacher beside its best student and the best untaught candidate."""
        run, teacher = self._run, self.labeller.teacher
        count = round(self._seconds_to_report / self.labeller.seconds_a_window)
        windows = self._validation.drawn(max(min(count, len(run.validation)), 8))
        student = min((one.checkpoint for one in run.trained if one.soft_targets), key=run.loss)
        models = {"student": student, "untaught": self._untaught.checkpoint}
        predictors = {name: one.predictor(run.device) for name, one in models.items()}
        rows = []
        for name, one in {"teacher": teacher, **predictors}.items():
            call = partial(forecast_batch, one, windows[:1])
            milliseconds = 1000 * min(timeit.repeat(call, repeat=3, number=1))
            rows.append(model_row(run, name, one, windows, latency_ms=milliseconds))
        origin = run.best.checkpoint.origin
        return Teaching(
            name=self._record.name,
            revision=self._record.revision,
            weight=origin.teachers[0].weight if origin else 0.0,
            labelled_windows=self._labelled,
            seconds=round(self._seconds, 1),
            validation_windows=len(windows),
            models=rows,
        )
