"""The public `compress`: it distils a small model, writes it, and times it beside its teacher."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypedDict, Unpack

import torch
from msgspec.structs import replace as replace_fields

from duet_core.config import checked_settings
from duet_core.data.schema import Origin, Teacher
from duet_core.errors import ConfigError
from duet_core.files import PathLike, claiming, permissions
from duet_core.keywords import check_number, public
from duet_core.messages import option
from duet_core.model.devices import torch_device
from duet_core.preparation.request import RowKeywords, row_options, switch
from duet_core.tables import Source
from duet_core.training.checkpoint import Checkpoint
from duet_core.training.compression import Compressor, Scored, check_same_task, read_for_students
from duet_core.training.progress import Progress
from duet_export.backends.pytorch import reference_model
from duet_export.backends.registry import open_model
from duet_export.formats.file import ModelFile, ModelSource
from duet_export.graph.weights import multiplications
from duet_export.graph.writer import ungated_graph
from duet_export.workflows import latency

# Each form is timed for so long at each batch size, which is enough for a rough ratio.
_TIMING_SECONDS = 0.1


class Speed(TypedDict):
    """The student in ONNX Runtime on the CPU, beside the best teacher in two forms."""

    batch: int
    ms: float
    over_eager: float  # It is so many times as fast as the teacher in PyTorch.
    over_exported: float  # It is so many times as fast as the teacher's ONNX file.


class Compression(TypedDict):
    """The report of `compress`."""

    output: str
    windows: int
    max_mse_increase: float
    teachers: list[Scored]
    tried: list[Scored]
    student: Scored
    bytes: int  # This is the size of its ONNX file.
    teacher_bytes: int
    speed: list[Speed]


@public
def compress(
    models: ModelSource | Sequence[ModelSource],
    output: PathLike,
    *,
    data: Source,
    max_mse_increase: float = 1.0,
    device: str = "cpu",
    seed: int = 0,
    progress: bool = False,
    force: bool = False,
    **keywords: Unpack[RowKeywords],
) -> Compression:
    """Write the smallest student that is within `max_mse_increase` percent of the best teacher.

    The student has the teachers' channels and horizon, and their longest lookback. `split`, `rows`,
    `target` and the table's options are as for `train`.

    Args:
        models: One checkpoint or several, whose mean forecast the student learns.
        output: The checkpoint to write.
        data: The table to teach and to judge on. Its test part is never read.
        max_mse_increase: By how many percent the student's validation MSE may be higher.
        force: Replace an `output` that is no checkpoint.

    Raises:
        ParityError: No student is good enough. Whatever was at `output` is untouched.
        ConfigError: The teachers do different tasks, or no student would be faster.
        ModelFileError: A teacher is not a checkpoint.
        DataError: The table does not suit the teachers.
    """
    check_number(option("max_mse_increase"), max_mse_increase, "a percentage")
    seed = checked_settings({"seed": seed})["seed"]
    options = row_options(keywords)
    torch_place = torch_device(device)
    sources: list[Any] = list(models) if isinstance(models, list | tuple) else [models]
    claim = claiming(output, data, *sources, kind="checkpoint", force=bool(switch("force", force)))
    with claim, Progress(bool(switch("progress", progress))) as bar:
        records, teachers = _open_teachers(sources)
        compressor = Compressor(teachers, read_for_students(data, options, teachers), torch_place)
        student, tried = compressor.smallest_student(max_mse_increase, seed, multiplications, bar)
        origin = _origin(records, teachers, compressor.teaching)
        student = replace(student, origin=origin, permissions=permissions(data, *sources))
        student.save(output)

    student_file = ungated_graph(student)
    teacher_file = ungated_graph(compressor.best)
    rated = zip(records, teachers, compressor.teacher_errors, strict=True)
    return Compression(
        output=str(output),
        windows=len(compressor.windows),
        max_mse_increase=max_mse_increase,
        teachers=[compressor.scored(record.name, model, mse) for record, model, mse in rated],
        tried=tried,
        student=tried[-1],
        bytes=len(student_file),
        teacher_bytes=len(teacher_file),
        speed=_speeds(student, student_file, compressor.best, teacher_file),
    )


def _open_teachers(sources: Sequence[ModelSource]) -> tuple[list[Teacher], list[Checkpoint]]:
    """Return how a student will name each teacher, and the teachers themselves."""
    if not sources:
        raise ConfigError("compress needs at least one model")
    records = []
    teachers = []
    for number, source in enumerate(sources, 1):
        file = ModelFile.read(source)
        teachers.append(file.checkpoint())
        if file.path:
            digest = hashlib.sha256(file.content).hexdigest()
            records.append(Teacher(Path(file.path).name, weight=0, sha256=digest))
        else:
            records.append(Teacher(f"model {number}", weight=0))
    check_same_task([record.name for record in records], teachers)
    return records, teachers


def _origin(
    records: list[Teacher], teachers: list[Checkpoint], teaching: list[Checkpoint]
) -> Origin:
    """Give the teachers that taught equal weights, and leave the others none."""
    credited = []
    for record, teacher in zip(records, teachers, strict=True):
        has_taught = any(teacher is model for model in teaching)
        credited.append(replace_fields(record, weight=1 / len(teaching) if has_taught else 0.0))
    return Origin("compress", tuple(credited))


def _speeds(
    student: Checkpoint, student_file: bytes, teacher: Checkpoint, teacher_file: bytes
) -> list[Speed]:
    assert student.validation is not None
    threads = torch.get_num_threads()
    with (
        open_model(student_file, None, threads) as exported_student,
        open_model(teacher_file, None, threads) as exported_teacher,
    ):
        timed = [exported_student, exported_teacher, reference_model(teacher, "cpu")]
        times = latency.at_usual_batches(timed, student.validation, _TIMING_SECONDS)
    return [
        Speed(batch=batch, ms=ms, over_eager=eager_ms / ms, over_exported=exported_ms / ms)
        for batch, (ms, exported_ms, eager_ms) in times.items()
    ]
