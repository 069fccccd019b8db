"""An outside teacher in a run of tuning: its cost, the candidates it teaches, and its report."""

import logging
import os
import time
import timeit
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypedDict

import numpy as np
import torch
from msgspec.structs import replace as replace_fields

from duet_core.data.forecast import Forecast
from duet_core.data.schema import Origin, Teacher
from duet_core.errors import ConfigError, DataError, check_number
from duet_core.files import PathLike
from duet_core.scoring.predictor import Predictor, forecast_batch
from duet_core.training import setup
from duet_core.training.batches import SoftTargets
from duet_core.training.checkpoint import Checkpoint
from duet_core.training.distillation import Labeller, checked_forecast, to_label
from duet_core.training.leaderboard import Judge, ModelRow
from duet_core.training.run import Candidate, Run
from duet_core.tuning.chronos import Chronos, load_chronos

log = logging.getLogger(__name__)

_WEIGHTS = (0.5, 0.8)  # of the soft targets in a candidate's loss
_MOST_FOR_LABELS, _FOR_REPORT = 0.33, 0.04  # of the time
_SECONDS_OF_SLACK = 5


class Teaching(TypedDict):
    """What an outside teacher gave."""

    name: str
    revision: str | None
    weight: float  # its share of the result; 0 if validation kept only untaught candidates
    labelled_windows: int
    seconds: float  # that labelling took
    validation_windows: int  # on which `models` were scored
    models: list[ModelRow]  # the teacher, its best student, and the best untaught candidate


def labels_path(output: PathLike) -> Path:
    """Return where the teacher's forecasts are kept until a run ends."""
    return Path(output).with_suffix(".teacher.npz")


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
        path = labels_path(run.output) if run.output else None
        self.labeller = Labeller(teacher, windows, config.quantiles, path, repr(self._record))
        each, available = self.labeller.seconds_a_window, max(end - time.monotonic(), 0)
        self.seconds_to_label = min(len(windows) * each, _MOST_FOR_LABELS * available)
        self.seconds_to_report = min(len(self._validation) * each, _FOR_REPORT * available)

    def teach(self, deadline: float) -> None:
        """Label windows and train the taught candidates. The labelling moves their deadline."""
        run, labeller, began = self._run, self.labeller, time.monotonic()
        # A teacher that should finish early gets slack, so that chance costs it no windows.
        is_quick = self.seconds_to_label >= len(labeller.windows) * labeller.seconds_a_window
        seconds = max(self.seconds_to_label, _SECONDS_OF_SLACK * is_quick)
        soft_targets = labeller.label(began + seconds, run.options.resume)
        self.seconds_labelled, self._labelled = time.monotonic() - began, len(soft_targets.windows)
        log.info("the teacher has forecast %s training windows", f"{self._labelled:,}")
        for index, trial in enumerate(run.trials):  # a resumed model may have been taught
            if share := self._share_of(trial.checkpoint):
                run.trials[index] = replace(trial, soft_targets=replace(soft_targets, weight=share))
        run.train(list(self._students(soft_targets)), deadline + self.seconds_labelled)

    def _students(self, soft_targets: SoftTargets) -> Iterator[Candidate]:
        """Yield a taught twin of each candidate so far, and at least one for each weight."""
        run = self._run
        twins = run.candidates * (len(_WEIGHTS) if len(run.candidates) == 1 else 1)
        lookbacks = len({twin.settings["lookback"] for twin in twins})
        for number, twin in enumerate(twins):
            weight = _WEIGHTS[number // lookbacks % len(_WEIGHTS)]
            taught = replace(soft_targets, weight=weight)
            student = Candidate(f"taught {weight:.0%}", twin.settings, taught)
            teacher = replace_fields(self._record, weight=weight)
            teachers = teacher, Teacher(student.name, 1 - weight)
            yield replace(student, origin=Origin("tune", teachers))

    def _share_of(self, model: Checkpoint) -> float:
        teachers = model.origin.teachers if model.origin else ()
        return sum((one.weight for one in teachers if one.name == self._record.name), 0.0)

    def report(self, result: Checkpoint) -> Teaching:
        """Put the teacher beside its best student and the best untaught candidate."""
        run, teacher, quantiles = self._run, self.labeller.teacher, self.labeller.quantiles
        count = round(self.seconds_to_report / self.labeller.seconds_a_window)
        windows = self._validation.drawn(max(min(count, len(run.judge.scorer.windows)), 8))
        parts = [checked_forecast(teacher, batch, quantiles) for batch in windows.batches()]
        judge = Judge.of(result, windows, run.device)

        def row(name: str, predictor: Predictor, forecast: Forecast | None = None) -> ModelRow:
            one_window = partial(forecast_batch, predictor, windows[:1], quantiles)
            latency = 1000 * min(timeit.repeat(one_window, repeat=3, number=1))
            return judge.row(
                name, forecast or predictor, lookback=predictor.lookback, latency_ms=latency
            )

        rows = [row("teacher", teacher, Forecast.combine(parts, np.concatenate))]
        for name, is_taught in (("student", True), ("untaught", False)):
            if trials := [one for one in run.trials if bool(one.soft_targets) == is_taught]:
                best = min(trials, key=lambda one: one.loss)
                rows.append(row(name, best.checkpoint.as_learned().predictor(run.device)))
        return Teaching(
            name=self._record.name,
            revision=self._record.revision,
            weight=self._share_of(result),
            labelled_windows=self._labelled,
            seconds=round(self.seconds_labelled, 1),
            validation_windows=len(windows),
            models=rows,
        )
