"""The fastest small DUET that forecasts nearly as well as its teachers."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypedDict

import pandas as pd
import torch
from msgspec.structs import replace as replace_fields

from duet_core.data.schema import Origin, Schema, Teacher
from duet_core.errors import ConfigError, ParityError
from duet_core.files import PathLike, claiming, permissions
from duet_core.keywords import check_number
from duet_core.logs import export_log
from duet_core.model.devices import torch_device
from duet_core.scoring.backtest import note_seen_validation, with_seen_times
from duet_core.scoring.predictor import Mean
from duet_core.scoring.scorer import Scorer
from duet_core.tables import Source
from duet_core.training.checkpoint import Checkpoint, longest_lookback
from duet_core.training.dataset import DataOptions, Dataset
from duet_core.training.distillation import Labeller, init_student, to_label
from duet_core.training.setup import NO_ROUTER
from duet_core.training.trainer import Job, training_on
from duet_export.backends.pytorch import reference_model
from duet_export.backends.registry import open_model
from duet_export.formats.file import ModelFile, ModelSource
from duet_export.graph.weights import multiplications
from duet_export.workflows import latency
from duet_export.workflows.onnx_file import ungated_onnx

_MOST_SCORED = 4096  # windows
# Their steps are cheap, and a longer, hotter cycle leaves them closer to the teacher.
_TINY = {"layers": 1, "epochs": 24, "learning_rate": 0.006} | NO_ROUTER
# Fastest first. A student that has experts takes its teacher's router.
_SIZES: tuple[dict[str, Any], ...] = (
    {"width": 32, "ff_width": 32} | _TINY,
    {"width": 64, "ff_width": 64} | _TINY,
    {"width": 64, "ff_width": 128, "layers": 1},
    {"width": 128, "ff_width": 256, "layers": 2},
    {"width": 256, "ff_width": 256, "layers": 2},
)
_TIMING_SECONDS = 0.1


class Scored(TypedDict):
    """A teacher's or a student's line in the report."""

    name: str
    mse: float  # on the validation part, in scaled units
    mse_increase: float  # percent, over the best teacher's
    parameters: int


class Compressor:
    """Validates the teachers on `dataset`, and then distils students of growing size."""

    def __init__(
        self, teachers: Sequence[Checkpoint], dataset: Dataset, device: torch.device
    ) -> None:
        self._dataset, self._device = dataset, device
        longest = longest_lookback(teachers)
        _, validation = dataset.windows(longest.config.lookback, longest.config.horizon)
        channels = dataset.schema.target_channels
        self.scorer = Scorer(validation.drawn(_MOST_SCORED), longest.scaler.std, channels, ["mse"])
        self.errors = [self._mse([teacher]) for teacher in teachers]
        self.best = teachers[self.errors.index(min(self.errors))]
        self.used = list(teachers)
        # Their mean is the better teacher, unless a poor one spoils it.
        if len(teachers) > 1 and self._mse(teachers) > min(self.errors):
            export_log.info("their mean validates worse than the best teacher, which teaches alone")
            self.used = [self.best]

    def _mse(self, models: Sequence[Checkpoint]) -> float:
        with training_on(self._device):
            ensemble = Mean([one.predictor(self._device) for one in models])
            return self.scorer.errors(ensemble).loss("mse")

    def scored(self, name: str, model: Checkpoint, mse: float) -> Scored:
        increase = 100 * (mse / max(min(self.errors), 1e-30) - 1)
        return Scored(name=name, mse=mse, mse_increase=increase, parameters=model.config.parameters)

    def smallest_student(
        self, limit: float, seed: int, progress: bool
    ) -> tuple[Checkpoint, list[Scored]]:
        """Return the first student within `limit` percent of the best teacher, and all attempts.

        Only sizes that do clearly less work than that teacher are tried.
        """
        # A student starts from a model that teaches it, and reads as far back.
        first, dataset = longest_lookback(self.used), self._dataset
        training, validation = dataset.windows(first.config.lookback, first.config.horizon)
        first = replace(first, schema=dataset.schema, began_with=None)
        linear = {"head": "linear", "body": True, "heads": 1, "seed": seed}
        students = [init_student(first, linear | sizes) for sizes in _SIZES]
        if first.config.is_seasonal:
            students.append(init_student(first, {"body": False, "seed": seed} | NO_ROUTER))
        most_work = 0.9 * multiplications(self.best.config)
        students = [one for one in students if multiplications(one.config) < most_work]
        if not students:
            raise ConfigError("the best teacher is as small as the smallest student; export that")
        tried = []
        teacher = Mean([one.as_learned().predictor(self._device) for one in self.used])
        own = to_label(replace(training, observed=None, places=None).compact(), first.config)
        with training_on(self._device):
            soft_targets = Labeller(teacher, own, first.config.quantiles).label()
        for untrained in students:
            job = Job(untrained, training, None, soft_targets)
            student = job.run(self._device, progress=progress)
            config = student.config
            name = f"width {config.width}, layers {config.layers}, experts {config.experts}"
            name = name if config.body else "the seasonal head alone"
            tried.append(self.scored(name, student, self._mse([student])))
            export_log.info("%s: validation MSE %+.2f%%", name, tried[-1]["mse_increase"])
            if tried[-1]["mse_increase"] <= limit:
                return student.calibrated(validation, self._device, note=True), tried
        raise ParityError(_none_passed(tried, limit))


def _none_passed(tried: list[Scored], limit: float) -> str:
    closest = min(tried, key=lambda one: one["mse"])
    return (
        f"no student is within {limit:g}% of the best teacher's validation MSE, so nothing was "
        f"written. The closest ({closest['name']}) is at {closest['mse_increase']:+.2f}%; "
        "--max-mse-increase accepts more"
    )


def check_same_task(names: Sequence[str], teachers: Sequence[Checkpoint]) -> None:
    """Refuse teachers whose forecasts cannot be averaged."""
    first = _task(max(teachers, key=lambda one: one.schema.frequency is not None))
    for name, teacher in zip(names, teachers, strict=True):
        for what, value in _task(teacher).items():
            is_unknown = what == "frequency" and None in (value, first[what])  # as after an import
            if value != first[what] and not is_unknown:
                raise ConfigError(f"{name} and the other teachers differ in their {what}")


def _task(checkpoint: Checkpoint) -> dict[str, object]:
    schema = checkpoint.schema
    return {
        "channels, or in their order": schema.channels,
        "horizon": checkpoint.config.horizon,
        "quantiles": (checkpoint.config.quantiles, checkpoint.config.sums),
        "frequency": schema.frequency,
        "--resample": schema.reading.resample if schema.reading else None,
        "known values": [(one.name, one.kind, one.categories) for one in schema.known],
        "holidays": schema.holidays.region if schema.holidays else None,
        "calendar's time zone": schema.timezone,
    }


def read_dataset(data: Source, options: DataOptions, teachers: Sequence[Checkpoint]) -> Dataset:
    """Read the table at the first teacher's split. A student has seen what any teacher has."""
    dataset = Dataset.read(
        data, options, longest_lookback(teachers).schema, teachers[0].schema.split
    )
    table, schema, seen = dataset.table, dataset.schema, dataset.schema
    for teacher in (model.schema for model in teachers):
        note_seen_validation(table, schema.split, teacher, "a teacher")
        seen = _later(seen, with_seen_times(schema, table, teacher))
    return replace(dataset, schema=seen)


def _later(first: Schema, second: Schema) -> Schema:
    """With the later of each end, which is not known if either is not."""

    def later(*ends: str | None) -> str | None:
        times = [end for end in ends if end]
        return max(times, key=lambda end: pd.Timestamp(end).value) if all(ends) else None

    return replace_fields(
        first,
        refit=first.refit or second.refit,
        training_end=later(first.training_end, second.training_end),
        validation_end=later(first.validation_end, second.validation_end),
    )


class Speed(TypedDict):
    """The student in ONNX Runtime on the CPU, beside the best teacher in two forms."""

    batch: int
    ms: float
    over_eager: float
    over_exported: float


class Compression(TypedDict):
    """The report of `compress`."""

    output: str
    windows: int
    max_mse_increase: float
    teachers: list[Scored]
    tried: list[Scored]
    student: Scored
    bytes: int  # of its ONNX file
    teacher_bytes: int
    speed: list[Speed]


def compress(
    models: Any,
    output: PathLike,
    *,
    data: Source,
    max_mse_increase: float = 1.0,
    device: str = "cpu",
    seed: int = 0,
    progress: bool = False,
    force: bool = False,
    **rows_wanted: Any,
) -> Compression:
    """Write the first student within `max_mse_increase` percent of the best single teacher.

    If none is, ParityError is raised and whatever was at `output` is untouched. `split`, `rows`,
    `target` and `table` are as for `train`.
    """
    where = torch_device(device)
    given = list(models) if isinstance(models, list | tuple) else [models]
    check_number("--max-mse-increase", max_mse_increase, "a percentage")
    options = DataOptions(**rows_wanted)
    with claiming(output, data, *given, kind="checkpoint", force=force):
        sources, teachers = _open_teachers(given)
        compressor = Compressor(teachers, read_dataset(data, options, teachers), where)
        student, tried = compressor.smallest_student(max_mse_increase, seed, progress)
        used = compressor.used
        shares = [any(one is other for other in used) / len(used) for one in teachers]
        pairs = zip(sources, shares, strict=True)
        credited = tuple(Teacher(one.name, share, one.sha256) for one, share in pairs)
        origin, allowed = Origin("compress", credited), permissions(data, *given)
        student = replace(student, origin=origin, permissions=allowed)
        student.save(output)
    files = [ungated_onnx(one) for one in (student, compressor.best)]
    assert student.validation is not None
    threads = torch.get_num_threads()
    with open_model(files[0], None, threads) as own, open_model(files[1], None, threads) as big:
        timed = [own, big, reference_model(compressor.best, "cpu")]
        times = latency.at_usual_batches(timed, student.validation, _TIMING_SECONDS)
    speed = [
        Speed(batch=batch, ms=ms, over_eager=eager / ms, over_exported=exported / ms)
        for batch, (ms, exported, eager) in times.items()
    ]
    rated = zip(sources, teachers, compressor.errors, strict=True)
    return Compression(
        output=str(output),
        windows=len(compressor.scorer.windows),
        max_mse_increase=max_mse_increase,
        teachers=[compressor.scored(source.name, one, error) for source, one, error in rated],
        tried=tried,
        student=tried[-1],
        bytes=len(files[0]),
        teacher_bytes=len(files[1]),
        speed=speed,
    )


def _open_teachers(models: Sequence[ModelSource]) -> tuple[list[Teacher], list[Checkpoint]]:
    if not models:
        raise ConfigError("compress needs at least one model")
    files = [ModelFile.read(model) for model in models]
    sources = [Teacher(f"model {number}", 0) for number in range(1, len(files) + 1)]
    for at, one in enumerate(files):
        if one.path:
            sources[at] = Teacher(Path(one.path).name, 0, hashlib.sha256(one.content).hexdigest())
    checkpoints = [one.checkpoint() for one in files]
    check_same_task([source.name for source in sources], checkpoints)
    return sources, checkpoints
