"""The fastest small DUET that forecasts nearly as well as its teachers."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypedDict

import torch

from duet_core.data.schema import Origin, Teacher
from duet_core.data.splits import Shares
from duet_core.errors import ConfigError, check_number
from duet_core.files import PathLike, claiming, permissions
from duet_core.model.devices import torch_device
from duet_core.table_options import TableOptions
from duet_core.tables import Source
from duet_core.training.checkpoint import Checkpoint
from duet_core.training.dataset import DataOptions
from duet_core.tuning.compression import Compressor, Scored, check_same_task, read_dataset
from duet_export.backends.pytorch import reference_model
from duet_export.backends.registry import open_model
from duet_export.formats.file import ModelFile, ModelSource
from duet_export.graph.weights import multiplications
from duet_export.workflows import latency
from duet_export.workflows.onnx_file import ungated_onnx

_TIMING_SECONDS = 0.1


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
    split: Shares | None = None,
    rows: int | None = None,
    target: Sequence[str] | None = None,
    table: TableOptions | None = None,
    device: str = "cpu",
    seed: int = 0,
    progress: bool = False,
    force: bool = False,
) -> Compression:
    """Write the first student within `max_mse_increase` percent of the best single teacher.

    If none is, ParityError is raised and whatever was at `output` is untouched.
    """
    where = torch_device(device)
    given = (
        [models] if isinstance(models, str) or not isinstance(models, Sequence) else list(models)
    )
    check_number("--max-mse-increase", max_mse_increase, "a percentage")
    options = DataOptions(split=split, rows=rows, target=target, table=table)
    with claiming(output, data, *given, kind="checkpoint", force=force):
        sources, teachers = _open_teachers(given)
        compressor = Compressor(teachers, read_dataset(data, options, teachers), where)
        student, tried = compressor.smallest_student(
            multiplications, max_mse_increase, seed, progress
        )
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
    sources = [
        Teacher(Path(one.path).name, 0, hashlib.sha256(one.content).hexdigest())
        if one.path
        else Teacher(f"model {number}", 0)
        for number, one in enumerate(files, 1)
    ]
    checkpoints = [one.checkpoint() for one in files]
    check_same_task([source.name for source in sources], checkpoints)
    return sources, checkpoints
