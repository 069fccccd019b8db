"""The models that `compress` learns from, and the table as they read it."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd
from msgspec.structs import replace as replace_fields

from duet_core.data.schema import Schema
from duet_core.errors import ConfigError
from duet_core.scoring.leakage import note_seen_validation, with_seen_times
from duet_core.tables import Source
from duet_core.training.checkpoint import Checkpoint, longest_lookback
from duet_core.training.setup import DataOptions, Dataset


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
    dataset = Dataset.read(data, options, longest_lookback(teachers), teachers[0].schema.split)
    table, schema = dataset.table, dataset.schema
    seen = with_seen_times(schema, table, None)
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
