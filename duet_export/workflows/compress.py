"""The fastest small DUET that forecasts nearly as well as its teachers."""

import logging
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from duet_core.config import ModelConfig
from duet_core.data.provenance import Origin, Teacher
from duet_core.data.splits import Shares
from duet_core.errors import ConfigError, ParityError
from duet_core.files import PathLike, check_writable
from duet_core.model.devices import torch_device
from duet_core.reports import Report
from duet_core.scoring.calibration import note_missing_levels
from duet_core.tables.files.sources import Source
from duet_core.tables.options import TableOptions
from duet_core.training.blend import Blend, forecasts
from duet_core.training.checkpoint import Checkpoint, keep_for_parity
from duet_core.training.distillation import NO_ROUTER, prepare_lessons, teach, untaught
from duet_core.training.fitting import training_on, watched_channels, with_intervals
from duet_core.training.judging import Judge
from duet_core.training.setup import DataOptions
from duet_core.tuning.teachers import Model, open_teachers, read_dataset
from duet_export.backends.literal import literal_model
from duet_export.backends.registry import open_model
from duet_export.graph.folding import fold
from duet_export.graph.work import multiplications
from duet_export.graph.writer import for_target, write_onnx
from duet_export.reference.describe import describe
from duet_export.workflows import latency

log = logging.getLogger(__name__)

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
_TIMING_SECONDS = 0.5


class Scored(Report, frozen=True):
    name: str
    mse: float  # on the validation part, in scaled units
    mse_increase: float  # percent, over the best teacher's
    parameters: int


class Speed(Report, frozen=True):
    """The student in ONNX Runtime on the CPU, beside the best teacher in two forms."""

    batch: int
    ms: float
    over_eager: float
    over_exported: float


class Compression(Report, frozen=True):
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
    models: Model | Sequence[Model],
    output: PathLike,
    *,
    data: Source,
    max_mse_increase: float = 1.0,
    split: Shares | None = None,
    rows: int | None = None,
    target: Sequence[str] | None = None,
    table: TableOptions | None = None,
    device: str = "cpu",
    seed: int = 0,
    progress: bool = False,
) -> dict[str, Any]:
    """Write the first student within `max_mse_increase` percent of the best single teacher.

    If none is, ParityError is raised and whatever was at `output` is untouched.
    """
    where = torch_device(device)
    given = [models] if isinstance(models, Checkpoint | str | os.PathLike) else list(models)
    if not math.isfinite(max_mse_increase):
        raise ConfigError(f"--max-mse-increase is a percentage, got {max_mse_increase}")
    check_writable(output, data, *given)
    sources, teachers = open_teachers(given)
    blend = Blend(teachers)
    longest = blend.longest
    dataset = read_dataset(
        data, DataOptions(split=split, rows=rows, target=target, table=table), blend
    )
    _, judged = dataset.windows(longest.config.lookback, longest.config.horizon)
    watched = watched_channels(replace(longest, schema=dataset.schema))
    judge = Judge.of(judged, longest.scaler.std, watched)

    def mse(checkpoint: Checkpoint) -> float:
        return judge.loss(forecasts(checkpoint, judge.windows, where), "mse")

    def scored(name: str, checkpoint: Checkpoint, error: float) -> Scored:
        increase = 100 * (error / max(min(errors), 1e-30) - 1)
        return Scored(name, error, increase, checkpoint.config.parameters)

    with training_on(where):
        errors = [mse(teacher) for teacher in teachers]
        best = teachers[errors.index(min(errors))]
        if len(teachers) > 1:  # their mean is the better teacher, unless a poor one spoils it
            of_the_mean = judge.loss(blend.forecasts(judge.windows, where), "mse")
            if of_the_mean > min(errors):
                log.info("their mean validates worse than the best teacher, which teaches alone")
                blend = Blend([best])
        # A student starts from a model that teaches it, and reads as far back.
        training, validation = dataset.windows(blend.longest.config.lookback, best.config.horizon)
        donor = replace(
            blend.longest, schema=dataset.schema, validation=keep_for_parity(validation)
        )
        students = list(_students(donor, best.config, seed))
        lessons = prepare_lessons(blend, training, donor.scaler, where)
        tried = []
        for name, student in students:
            student = teach(student, lessons, where, progress)
            tried.append(scored(name, student, mse(student)))
            log.info("%s: validation MSE %+.2f%%", name, tried[-1].mse_increase)
            if tried[-1].mse_increase <= max_mse_increase:
                break
        else:
            raise ParityError(_none_passed(tried, max_mse_increase))
        student = with_intervals(student, validation, where)
    assert student.intervals is not None
    note_missing_levels(student.intervals, student.schema.channels, student.config.horizon)

    shares = [blend.model_share * any(one is used for used in blend.models) for one in teachers]
    pairs = zip(sources, shares, strict=True)
    origin = Origin("compress", tuple(Teacher(one.name, share, one.sha256) for one, share in pairs))
    student = replace(student, origin=origin)
    student.save(output)
    files = [_ungated_file(one) for one in (student, best)]
    rated = zip(sources, teachers, errors, strict=True)
    return Compression(
        output=str(output),
        windows=len(judge.windows),
        max_mse_increase=max_mse_increase,
        teachers=[scored(source.name, one, error) for source, one, error in rated],
        tried=tried,
        student=tried[-1],
        bytes=len(files[0]),
        teacher_bytes=len(files[1]),
        speed=list(_speeds(student, best, files)),
    ).as_dict()


def _students(donor: Checkpoint, rival: ModelConfig, seed: int) -> Iterator[tuple[str, Checkpoint]]:
    """Those that do less work than the `rival`."""
    found = False
    for sizes in _SIZES:
        student = untaught(donor, {"heads": 1, "seed": seed} | sizes)
        config = student.config
        if multiplications(config) < 0.9 * multiplications(rival):
            found = True
            yield f"width {config.width}, layers {config.layers}, experts {config.experts}", student
    if not found:
        raise ConfigError(
            "the best teacher is as small as the smallest student; export it as it is"
        )


def _none_passed(tried: list[Scored], limit: float) -> str:
    closest = min(tried, key=lambda one: one.mse)
    return (
        f"no student is within {limit:g}% of the best teacher's validation MSE, so nothing was "
        f"written. The closest ({closest.name}) is at {closest.mse_increase:+.2f}%; "
        "--max-mse-increase accepts more"
    )


def _ungated_file(checkpoint: Checkpoint) -> bytes:
    """To time and to weigh. It is never written."""
    return write_onnx(fold(checkpoint), for_target(describe(checkpoint), "onnxruntime"))


def _speeds(student: Checkpoint, teacher: Checkpoint, files: list[bytes]) -> Iterator[Speed]:
    windows, threads = student.validation, torch.get_num_threads()
    assert windows is not None
    models = [*(open_model(one, threads=threads) for one in files), literal_model(teacher, "cpu")]
    for batch in (1, 64) if student.config.channels < 100 else (1,):
        chosen = windows.exactly(batch)
        timers = {
            index: latency.wall_clock(
                model.forecast, chosen.with_lookback(model.metadata.model.lookback).inputs()
            )
            for index, model in enumerate(models)
        }
        samples = latency.measure(timers, _TIMING_SECONDS).values()
        own, exported, eager = (latency.percentiles(one)[0] for one in samples)
        yield Speed(batch, own, eager / own, exported / own)
