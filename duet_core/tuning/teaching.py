"""An outside teacher in a run of tuning: its cost, the candidates it teaches, and its report."""

import logging
import os
import time
import timeit
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from msgspec.structs import replace as replace_fields

from duet_core.data.forecast import Forecast
from duet_core.data.provenance import Provenance, Teacher
from duet_core.data.windows import Windows
from duet_core.errors import ConfigError, DataError, check_number
from duet_core.files import PathLike
from duet_core.scoring.predictor import Predictor, forecast_batch
from duet_core.training.augmentation import Augmenter
from duet_core.training.checkpoint import Checkpoint
from duet_core.training.defaults import can_be_varied, is_varied, suited_to_varying, training_rows
from duet_core.training.distillation import most_copies, most_windows, sampled_windows
from duet_core.training.setup import Dataset
from duet_core.training.soft_targets import SoftTargets
from duet_core.tuning.chronos import Chronos, load_chronos
from duet_core.tuning.labels import Labeller, checked_forecast, labels_path
from duet_core.tuning.plan import Candidate
from duet_core.tuning.report import ModelRow, Teaching
from duet_core.tuning.search import Search

log = logging.getLogger(__name__)

_WEIGHTS = (0.5, 0.8)  # of the soft targets in a candidate's loss
_MOST_FOR_LABELS, _FOR_REPORT = 0.33, 0.04  # of the time
_SECONDS_OF_SLACK = 5
_MOST_VARIED = 10_000  # windows that a teacher labels on a short table
_SIMULATED = 0.1  # the share of them that are made up whole
_EPOCH_STEPS = 200  # on a long table; with more, a student learns its soft targets by heart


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


@dataclass(frozen=True)
class OutsideTeacher:
    """An outside teacher on one table, with the time that it may take."""

    labeller: Labeller
    record: Teacher
    validation: Windows  # as long as the teacher and the models read
    seconds_a_window: float
    seconds_to_label: float
    seconds_to_report: float

    @classmethod
    def plan(
        cls, teacher: Predictor, dataset: Dataset, longest: Checkpoint, output: PathLike, end: float
    ) -> "OutsideTeacher":
        """Choose the windows to label, and time the teacher, before anything trains."""
        config, record = longest.config, Teacher(type(teacher).__name__, 0.0)
        if isinstance(teacher, Chronos):
            rows = min(teacher.lookback, training_rows(dataset.table, dataset.schema) // 2)
            lookback = max(rows, config.lookback)
            teacher = replace(teacher, lookback=lookback, features=dataset.schema.known)
            record = Teacher(teacher.name, 0.0, revision=teacher.revision)
        windows, validation = _windows_for(teacher, dataset, longest)
        labeller = Labeller(teacher, repr(record), windows, config.quantiles, labels_path(output))
        each = labeller.seconds_a_window()
        available = max(end - time.monotonic(), 0)
        to_label = min(len(windows) * each, _MOST_FOR_LABELS * available)
        to_report = min(len(validation) * each, _FOR_REPORT * available)
        return cls(labeller, record, validation, each, to_label, to_report)

    def label(self, resume: bool) -> tuple[SoftTargets, float]:
        """Have the teacher forecast as many windows as its time allows. Also return the seconds."""
        # A teacher that should finish early gets slack, so that chance costs it no windows.
        is_quick = self.seconds_to_label >= len(self.labeller.windows) * self.seconds_a_window
        seconds = max(self.seconds_to_label, _SECONDS_OF_SLACK * is_quick)
        began = time.monotonic()
        forecast = self.labeller.label(began + seconds, self.seconds_a_window, resume)
        count = len(forecast.point)
        log.info("the teacher has forecast %s training windows", f"{count:,}")
        return SoftTargets(self.labeller.windows[:count], forecast), time.monotonic() - began

    def _students(self, search: Search, soft_targets: SoftTargets) -> list[Candidate]:
        """Return a taught twin of each candidate so far, and at least one for each weight."""
        table, schema, given = search.dataset.table, search.dataset.schema, search.given
        is_free = search.recipe == "default" and search.dataset.earlier is None
        settings = {}
        if is_free and can_be_varied(table, schema, given) and not is_varied(table, schema, given):
            settings = suited_to_varying(table, schema, given) | {"epoch_steps": _EPOCH_STEPS}
        twins = search.candidates * (len(_WEIGHTS) if len(search.candidates) == 1 else 1)
        lookbacks = len({twin.settings["lookback"] for twin in twins})
        students = []
        for number, twin in enumerate(twins):
            weight = _WEIGHTS[number // lookbacks % len(_WEIGHTS)]
            own = {name: twin.settings[name] for name in ("lookback", "seed")}
            student = Candidate(f"taught {weight:.0%}", settings | given | own)
            teachers = replace_fields(self.record, weight=weight), Teacher(student.name, 1 - weight)
            origin, taught = Provenance("tune", teachers), replace(soft_targets, weight=weight)
            students.append(replace(student, soft_targets=taught, origin=origin))
        return students

    def share_of(self, model: Checkpoint) -> float:
        """Return how much of a model came from this teacher."""
        teachers = model.origin.teachers if model.origin else ()
        return sum((one.weight for one in teachers if one.name == self.record.name), 0.0)

    def teach(self, search: Search, soft_targets: SoftTargets, deadline: float) -> None:
        """Train the taught candidates. A resumed model that was taught counts as one of them."""
        for trial in search.board.trials:
            if share := self.share_of(trial.checkpoint):
                search.soft_targets[trial.number] = replace(soft_targets, weight=share)
        search.train(self._students(search, soft_targets), deadline)

    def report(
        self, search: Search, result: Checkpoint, soft_targets: SoftTargets, seconds: float
    ) -> Teaching:
        """Put the teacher beside its best student and the best untaught candidate."""
        board, teacher, quantiles = search.board, self.labeller.teacher, self.labeller.quantiles
        count = self.seconds_to_report / self.seconds_a_window
        windows = self.validation.drawn(max(min(round(count), len(board.scorer.windows)), 8))
        parts = [checked_forecast(teacher, batch, quantiles) for batch in windows.batches()]
        judge = replace(board, scorer=replace(board.scorer, windows=windows))

        def row(name: str, predictor: Predictor, forecast: Forecast | None = None) -> ModelRow:
            scores = judge.row(name, forecast or predictor)
            one_window = partial(forecast_batch, predictor, windows[:1], quantiles)
            milliseconds = 1000 * min(timeit.repeat(one_window, repeat=3, number=1))
            return replace_fields(scores, lookback=predictor.lookback, latency_ms=milliseconds)

        rows = [row("teacher", teacher, Forecast.combine(parts, np.concatenate))]
        for name, is_taught in (("student", True), ("untaught", False)):
            if trials := search.trials(is_taught):
                best = min(trials, key=lambda one: one.loss)
                rows.append(row(name, best.checkpoint.as_learned().predictor(board.device)))
        return Teaching(
            name=self.record.name,
            revision=self.record.revision,
            weight=self.share_of(result),
            labelled_windows=len(soft_targets.windows),
            seconds=round(seconds, 1),
            validation_windows=len(windows),
            models=rows,
        )


def _windows_for(
    teacher: Predictor, dataset: Dataset, model: Checkpoint
) -> tuple[Windows, Windows]:
    """Return the training windows to label, in random order, and the validation windows."""
    config, is_short = model.config, bool(model.training.augment)
    lookback = max(teacher.lookback, config.lookback)
    try:
        training, validation = dataset.windows(lookback, config.horizon, early=is_short)
    except DataError as error:
        raise DataError(f"the teacher reads {teacher.lookback:,} rows: {error}") from error
    training = replace(training, places=None)
    if is_short:  # the teacher has time for more windows than the table has
        augmenter = Augmenter(training, _SIMULATED, crops=False, seed=0)
        count = min(most_windows(config), _MOST_VARIED)
        return sampled_windows(training, augmenter, count), validation
    count = most_windows(config)
    if training.padding is not None:  # such windows are copied one by one for training
        count = min(count, most_copies(training))
    return training[np.random.default_rng(0).permutation(len(training))[:count]], validation
