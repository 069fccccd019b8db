"""Distilling checkpoints into the smallest DUET that forecasts nearly as well as they do."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypedDict

import pandas as pd
import torch
from msgspec.structs import replace as replace_fields

from duet_core.config import ModelConfig, Settings
from duet_core.data.schema import Schema
from duet_core.data.windows import Windows
from duet_core.errors import ConfigError, ParityError
from duet_core.head_config import HeadConfig
from duet_core.logs import log
from duet_core.messages import option
from duet_core.model.devices import without_tf32
from duet_core.preparation.array_model import ArrayWeights
from duet_core.preparation.choice import NO_ROUTER
from duet_core.preparation.dataset import Dataset
from duet_core.preparation.facts import resting_on_zero
from duet_core.preparation.measured_weights import known_bounds, spread_floors
from duet_core.preparation.request import DataOptions
from duet_core.scoring.leakage import note_seen_validation, with_seen_times
from duet_core.scoring.predictor import Mean
from duet_core.scoring.scorer import Scorer
from duet_core.tables import Source
from duet_core.training.batches import SoftTargets
from duet_core.training.checkpoint import Checkpoint, longest_lookback
from duet_core.training.distillation import Labeller, init_student, to_label
from duet_core.training.first_weights import as_tensors
from duet_core.training.job import Job
from duet_core.training.progress import Progress

# Teachers and students are compared on the same windows, and so many tell 1% apart.
_MOST_WINDOWS_SCORED = 4096

# A student is tried only if it does less than this share of the best teacher's work.
_MOST_WORK = 0.9

# This keeps the ratio to a perfect teacher's error finite.
_LEAST_MSE = 1e-30

# A tiny student's steps are cheap, and a longer cycle at a higher rate brings it closer to its
# teacher. On held-out rows, one expert forecast as well as four.
_TINY: Settings = {"layers": 1, "epochs": 24, "learning_rate": 0.006, **NO_ROUTER}

# These are the linear students, the fastest first. One that has experts takes its teacher's router.
SIZES: tuple[Settings, ...] = (
    {"width": 32, "ff_width": 32, **_TINY},
    {"width": 64, "ff_width": 64, **_TINY},
    {"width": 64, "ff_width": 128, "layers": 1},
    {"width": 128, "ff_width": 256, "layers": 2},
    {"width": 256, "ff_width": 256, "layers": 2},
)


class Scored(TypedDict):
    """A teacher's or a student's line in the report."""

    name: str
    mse: float  # It is measured on the validation part, in scaled units.
    mse_increase: float  # It is in percent of the best teacher's.
    parameters: int


class Compressor:
    """Validates the teachers on a table, and then distils students of growing size."""

    def __init__(
        self, teachers: Sequence[Checkpoint], dataset: Dataset, device: torch.device
    ) -> None:
        self._dataset = dataset
        self._device = device
        longest = longest_lookback(teachers)
        validation = dataset.windows_of(longest.config, needed=True).validation
        self.windows = validation.drawn(_MOST_WINDOWS_SCORED)
        channels = dataset.schema.target_channels
        self._scorer = Scorer(self.windows, longest.scaler.std, channels, ["mse"])

        self.teacher_errors = [self._mse([teacher]) for teacher in teachers]
        self._least_error = min(self.teacher_errors)
        self.best = teachers[self.teacher_errors.index(self._least_error)]
        # Their mean is the better teacher, unless a poor one spoils it.
        self.teaching = list(teachers)
        if len(teachers) > 1 and self._mse(teachers) > self._least_error:
            log.info("their mean validates worse than the best teacher, which teaches alone")
            self.teaching = [self.best]

    def _mse(self, models: Sequence[Checkpoint]) -> float:
        with without_tf32():
            mean = Mean([model.predictor(self._device) for model in models])
            return self._scorer.errors(mean).loss("mse")

    def scored(self, name: str, model: Checkpoint, mse: float) -> Scored:
        """Return the line of a model with this validation MSE."""
        increase = 100 * (mse / max(self._least_error, _LEAST_MSE) - 1)
        return Scored(name=name, mse=mse, mse_increase=increase, parameters=model.config.parameters)

    def smallest_student(
        self, limit: float, seed: int, work: Callable[[ModelConfig], float], progress: Progress
    ) -> tuple[Checkpoint, list[Scored]]:
        """Return the first student within `limit` percent of the best teacher, and all attempts.

        `work` tells what a forecast costs a model.
        """
        # A student starts from one of the models that teach it, and reads as far back.
        first = longest_lookback(self.teaching)
        # The teacher's record of its run would let `resume` take the student for that run.
        first = replace(first, schema=self._dataset.schema, began_with=None)
        training, validation = self._dataset.windows_of(first.config, needed=True)
        most_work = _MOST_WORK * work(self.best.config)
        students = _students(first, seed, self._dataset)
        students = [model for model in students if work(model.config) < most_work]
        if not students:
            raise ConfigError("the best teacher is as small as the smallest student; export that")

        soft_targets = self._labels(training, first.config)
        tried = []
        for untrained in students:
            name = _student_name(untrained.config)
            job = Job(untrained, training, soft_targets=soft_targets, title=name)
            student = job.run(self._device, progress=progress)
            tried.append(self.scored(name, student, self._mse([student])))
            log.info("%s: validation MSE %+.2f%%", name, tried[-1]["mse_increase"])
            if tried[-1]["mse_increase"] <= limit:
                return student.calibrated(validation, self._device, note=True), tried
        closest = min(tried, key=lambda attempt: attempt["mse"])
        raise ParityError(
            f"no student is within {limit:g}% of the best teacher's validation MSE, so nothing was "
            f"written. The closest ({closest['name']}) is at {closest['mse_increase']:+.2f}%; "
            f"{option('max_mse_increase')} accepts more"
        )

    def _labels(self, training: Windows, config: ModelConfig) -> SoftTargets:
        """Have the teachers forecast the training windows, unclipped and uncalibrated."""
        teacher = Mean([model.as_learned().predictor(self._device) for model in self.teaching])
        # Labels stand in for the outcomes, so it does not matter which of those were filled in.
        # No message names these rows, so their places need not be copied either.
        bare_rows = replace(training, observed=None, places=None).compact()
        windows = to_label(bare_rows, config)
        with without_tf32():
            return Labeller(teacher, windows, config.quantiles).label()


def _students(teacher: Checkpoint, seed: int, dataset: Dataset) -> list[Checkpoint]:
    """Return the untrained students of a teacher, the fastest first."""
    linear: Settings = {"head": "linear", "head_config": HeadConfig(), "body": True, "heads": 1}
    measured: ArrayWeights = {}
    if teacher.config.reads_raw_windows:
        # Such a teacher finds its units and its floor in each window. A linear model is told them.
        training = dataset.windows_of(teacher.config).training
        measured = spread_floors(training, teacher.scaler)
        if teacher.config.cardinalities:
            measured |= known_bounds(training, teacher.scaler)
        if teacher.config.window_decides_floor:
            linear["clipped_channels"] = resting_on_zero(dataset.table, dataset.schema.split)
    students = []
    for sizes in SIZES:
        student = init_student(teacher, linear | sizes | {"seed": seed})
        students.append(replace(student, weights=student.weights | as_tensors(measured)))
    if teacher.config.is_seasonal:
        students.append(init_student(teacher, NO_ROUTER | {"body": False, "seed": seed}))
    return students


def _student_name(config: ModelConfig) -> str:
    if not config.body:
        return "the seasonal head alone"
    return f"width {config.width}, layers {config.layers}, experts {config.experts}"


def check_same_task(names: Sequence[str], teachers: Sequence[Checkpoint]) -> None:
    """Refuse teachers whose forecasts cannot be averaged."""
    dated = [teacher for teacher in teachers if teacher.schema.frequency is not None]
    expected = _task((dated or teachers)[0])
    for name, teacher in zip(names, teachers, strict=True):
        for aspect, value in _task(teacher).items():
            if aspect == "frequency" and value is None:
                continue  # An imported model does not know its frequency.
            if value != expected[aspect]:
                raise ConfigError(f"{name} and the other teachers differ in their {aspect}")


def _task(checkpoint: Checkpoint) -> dict[str, object]:
    """Return what teachers must share, under the words that a message names it by."""
    schema = checkpoint.schema
    return {
        "channels, or in their order": schema.channels,
        "horizon": checkpoint.config.horizon,
        "quantiles": (checkpoint.config.quantiles, checkpoint.config.sums),
        "frequency": schema.frequency,
        option("resample"): schema.reading.resample if schema.reading else None,
        "known values": [(known.name, known.kind, known.categories) for known in schema.known],
        "holidays": schema.holidays.region if schema.holidays else None,
        "calendar's time zone": schema.timezone,
    }


def read_for_students(
    data: Source, options: DataOptions, teachers: Sequence[Checkpoint]
) -> Dataset:
    """Read the table at the first teacher's split. A student has seen what any teacher has."""
    if any(teacher.config.reads_raw_windows for teacher in teachers):
        # Such a teacher takes a short history, which a linear student must have padded.
        options = replace(options, table=replace(options.table, pad=True))
    layout = longest_lookback(teachers).schema
    dataset = Dataset.read(data, options, earlier=layout, split=teachers[0].schema.split)
    seen = dataset.schema
    for teacher in teachers:
        note_seen_validation(dataset.table, dataset.schema.split, teacher.schema, "a teacher")
        seen = _seen_by_both(seen, with_seen_times(dataset.schema, dataset.table, teacher.schema))
    return dataset.with_schema(seen)


def _seen_by_both(first: Schema, second: Schema) -> Schema:
    return replace_fields(
        first,
        refit=first.refit or second.refit,
        training_end=_later(first.training_end, second.training_end),
        validation_end=_later(first.validation_end, second.validation_end),
    )


def _later(first: str | None, second: str | None) -> str | None:
    """Return the later of two times, which is not known if either is not."""
    if first is None or second is None:
        return None
    return max(first, second, key=lambda time: pd.Timestamp(time).value)
