"""The models that `compress` learns from, and the table as they read it."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd
from msgspec.structs import replace as replace_fields

from duet_core.data.provenance import Teacher
from duet_core.data.schema import Schema
from duet_core.errors import ConfigError
from duet_core.files import PathLike
from duet_core.scoring.leakage import note_seen_validation, with_seen_times
from duet_core.tables.files.sources import Source
from duet_core.training.blend import Blend
from duet_core.training.checkpoint import Checkpoint
from duet_core.training.setup import DataOptions, Dataset
from duet_export.formats.checkpoints import as_checkpoint
from duet_export.formats.file import ModelFile

Model = Checkpoint | PathLike


def open_teachers(models: Sequence[Model]) -> tuple[list[Teacher], list[Checkpoint]]:
    if not models:
        raise ConfigError("compress needs at least one model")
    sources, checkpoints = [], []
    for number, model in enumerate(models, 1):
        if isinstance(model, Checkpoint):
            sources.append(Teacher(f"model {number}", 0))
            checkpoints.append(model)
            continue
        file = ModelFile.read(model)
        if file.kind != "checkpoint":
            raise ConfigError(f"{file.name} is exported already; compress takes checkpoints")
        sources.append(Teacher(Path(model).name, 0, hashlib.sha256(file.content).hexdigest()))
        checkpoints.append(as_checkpoint(file))
    first = _task(checkpoints[0])
    for source, checkpoint in zip(sources, checkpoints, strict=True):
        for name, value in _task(checkpoint).items():
            if value != first[name]:
                raise ConfigError(f"{source.name} and {sources[0].name} differ in their {name}")
    return sources, checkpoints


def _task(checkpoint: Checkpoint) -> dict[str, object]:
    schema = checkpoint.schema
    return {
        "channels, or in their order": schema.channels,
        "horizon": checkpoint.config.horizon,
        "known values": [(one.name, one.kind, one.categories) for one in schema.known],
        "calendar's time zone": schema.timezone,
    }


def read_dataset(data: Source, options: DataOptions, blend: Blend) -> Dataset:
    """At the first teacher's split. A student has seen whatever a teacher has."""
    dataset = Dataset.read(data, options, blend.longest, blend.models[0].schema.split)
    table, schema = dataset.table, dataset.schema
    seen = with_seen_times(schema, table, None)
    for teacher in (model.schema for model in blend.models):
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
        training_end=later(first.training_end, second.training_end),
        validation_end=later(first.validation_end, second.validation_end),
    )
