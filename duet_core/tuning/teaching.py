"""An outside teacher in a run of tuning: its cost, the candidates it teaches, and its report."""

import os
import time
import timeit
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from msgspec.structs import replace as replace_fields

from duet_core.data.arrays import Floats, Forecast
from duet_core.data.padding import carry_forward, pad_start
from duet_core.data.schema import Origin, Teacher
from duet_core.data.windows import Windows
from duet_core.errors import ConfigError, DataError
from duet_core.files import PathLike
from duet_core.keywords import check_number
from duet_core.logs import log
from duet_core.messages import option
from duet_core.preparation.dataset import padding_season
from duet_core.scoring.predictor import Predictor, forecast_batch
from duet_core.training.batches import SoftTargets
from duet_core.training.checkpoint import Checkpoint
from duet_core.training.distillation import Labeller, to_label
from duet_core.training.run import Candidate, Run, Trained, few
from duet_core.tuning.chronos import Chronos, load_chronos
from duet_core.tuning.report import ModelRow, Teaching, predictor_row

# One candidate is trained for each of these shares of the teacher in its loss.
_TEACHER_WEIGHTS = (0.5, 0.8)

# The teacher may take these shares of the run's time, to label windows and to be scored.
_TIME_FOR_LABELS = 0.33
_TIME_FOR_REPORT = 0.04
# However slow it is, it is scored on so many windows.
_FEWEST_WINDOWS_SCORED = 8

# A teacher that should finish early may take so long, so that chance costs it no windows.
_SECONDS_OF_SLACK = 5


def _opened(teacher: Predictor | PathLike, device: torch.device) -> Predictor:
    """Load a pretrained model by name, or check that an object is a predictor."""
    if isinstance(teacher, str | os.PathLike):
        return load_chronos(teacher, device)
    if not (hasattr(teacher, "lookback") and callable(getattr(teacher, "forecast", None))):
        raise ConfigError(
            f"{option('teacher')} takes a name such as amazon/chronos-2, a folder, or an object "
            f"with `lookback` and `forecast`; got {type(teacher).__name__}"
        )
    check_number("the teacher's lookback", teacher.lookback, "a whole number", whole=True)
    if teacher.lookback < 1:
        raise ConfigError(f"the teacher's lookback must be at least 1, got {teacher.lookback}")
    return teacher


@dataclass(frozen=True)
class _OnFullHistories:
    """Gives a teacher raw windows filled and padded, since it need not know what a NaN means."""

    teacher: Predictor
    season: int

    @property
    def lookback(self) -> int:
        return self.teacher.lookback

    def forecast(
        self,
        history: Floats,
        horizon: int,
        *,
        known: Floats | None = None,
        quantiles: Sequence[float] = (),
        **_: object,
    ) -> Forecast:
        observed = ~np.isnan(history)
        real_rows = history.shape[1] - observed.any(axis=2).argmax(axis=1)
        return self.teacher.forecast(
            pad_start(_filled(history), real_rows, self.season),
            horizon,
            known=None if known is None else _filled(known),
            observed=observed,
            real_rows=real_rows,
            quantiles=quantiles,
        )


def _filled(windows: Floats) -> Floats:
    """Fill each NaN from the reading before it, or else from the one after it, or else with 0."""
    from_before = carry_forward(windows)
    return np.nan_to_num(carry_forward(from_before[:, ::-1])[:, ::-1])


class OutsideTeacher:
    """An outside teacher in one run, with the time that it may take."""

    def __init__(
        self, source: Predictor | PathLike, run: Run, planned: list[Candidate], end: float
    ) -> None:
        """Choose the windows to label, and time the teacher, before anything trains.

        A student may have the settings of any of the `planned` candidates.
        """
        self._run = run
        config = run.default.config
        students_lookback = max(run.choose(plan.trial).config.lookback for plan in planned)
        teacher = _opened(source, run.device)
        self._record = Teacher(type(teacher).__name__, 0.0)
        if isinstance(teacher, Chronos):
            # It reads any number of rows, but should leave half of the training part as windows.
            rows = min(teacher.lookback, run.facts.typical_training_rows // 2)
            lookback = max(rows, students_lookback)
            teacher = replace(teacher, lookback=lookback, features=run.dataset.schema.known)
            self._record = Teacher(teacher.name, 0.0, revision=teacher.revision)
        try:
            lookback = max(teacher.lookback, students_lookback)
            parts = run.dataset.windows(lookback, config.horizon, season=padding_season(config))
        except DataError as error:
            raise DataError(f"the teacher reads {teacher.lookback:,} rows: {error}") from error
        if config.reads_raw_windows:
            teacher = _OnFullHistories(teacher, config.season)
        self._validation = few(parts.validation)
        windows = to_label(replace(parts.training, places=None), config)
        self._labeller = Labeller(teacher, windows, config.quantiles)

        seconds_a_window = self._labeller.seconds_a_window
        seconds_left = max(end - time.monotonic(), 0)
        self._seconds_for_all = len(windows) * seconds_a_window
        self.seconds_to_label = min(self._seconds_for_all, _TIME_FOR_LABELS * seconds_left)
        self._windows_to_score = round(_TIME_FOR_REPORT * seconds_left / seconds_a_window)

    def teach(self, deadline: float) -> None:
        """Label windows, and train the taught candidates. The labelling moves their deadline."""
        run = self._run
        began = time.monotonic()
        seconds = self.seconds_to_label
        if seconds >= self._seconds_for_all:
            seconds = max(seconds, _SECONDS_OF_SLACK)
        soft_targets = self._labeller.label(began + seconds)
        self._seconds_labelling = time.monotonic() - began
        self._labelled = len(soft_targets.windows)
        log.info("the teacher has forecast %s training windows", f"{self._labelled:,}")

        self._hand_labels_to_resumed(soft_targets)
        self._untaught = self._best_that_reads_the_labels()
        students = []
        for weight in _TEACHER_WEIGHTS:
            student = Candidate(
                kind=f"taught {weight:.0%}",
                trial=self._untaught.candidate.trial,
                soft_targets=replace(soft_targets, weight=weight),
                origin=Origin("tune", (replace_fields(self._record, weight=weight),)),
            )
            students.append(student)
        run.train(students, deadline + self._seconds_labelling)

    def _best_that_reads_the_labels(self) -> Trained:
        """Return the best candidate, unless the labelled windows are not of the kind it reads."""
        run = self._run
        kind = run.default.config.reads_raw_windows
        ranked = [run.best, *run.trained]
        return next(trained for trained in ranked if trained.model.config.reads_raw_windows == kind)

    def _hand_labels_to_resumed(self, soft_targets: SoftTargets) -> None:
        """Give a resumed student its labels again, so that its refit is taught too."""
        first = self._run.trained[0]
        reads_them = first.model.config.reads_raw_windows == self._run.dataset.table.raw_windows
        if first.candidate.kind == "resumed" and first.model.origin is not None and reads_them:
            labels = replace(soft_targets, weight=first.model.origin.teachers[0].weight)
            candidate = replace(first.candidate, soft_targets=labels)
            self._run.trained[0] = replace(first, candidate=candidate)

    def report(self) -> Teaching:
        """Put the teacher beside its best student and the best untaught candidate."""
        run = self._run
        windows = self._validation.drawn(max(self._windows_to_score, _FEWEST_WINDOWS_SCORED))
        students = [trained.model for trained in run.trained if trained.candidate.soft_targets]
        predictors = {
            "teacher": self._labeller.teacher,
            "student": min(students, key=self._validation_loss).predictor(run.device),
            "untaught": self._untaught.model.predictor(run.device),
        }
        origin = run.best.model.origin
        return Teaching(
            name=self._record.name,
            revision=self._record.revision,
            weight=origin.teachers[0].weight if origin else 0.0,
            labelled_windows=self._labelled,
            seconds=round(self._seconds_labelling, 1),
            validation_windows=len(windows),
            models=[self._timed_row(name, model, windows) for name, model in predictors.items()],
        )

    def _validation_loss(self, model: Checkpoint) -> float:
        return self._run.losses(model, self._validation.with_lookback(model.config.lookback)).mean

    def _timed_row(self, name: str, predictor: Predictor, windows: Windows) -> ModelRow:
        row = predictor_row(self._run, name, predictor, windows)
        forecast_one_window = partial(forecast_batch, predictor, windows[:1])
        row["latency_ms"] = 1000 * min(timeit.repeat(forecast_one_window, repeat=3, number=1))
        return row
