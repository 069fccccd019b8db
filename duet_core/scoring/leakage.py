"""Guards against leakage, so that no score on rows that a model has seen passes as a test."""

import numpy as np
from msgspec.structs import replace

from duet_core import log
from duet_core.data.arrays import Booleans
from duet_core.data.schema import Part, Schema, Split
from duet_core.data.windows import Windows
from duet_core.errors import ConfigError, DataError
from duet_core.tables import Table, at_or_before, rows_from


def with_seen_times(schema: Schema, table: Table, earlier: Schema | None) -> Schema:
    """Record where the parts end. `earlier` is the schema of a model that is fine-tuned."""
    is_dated = table.axis.frequency is not None and not (earlier and earlier.validation_end is None)
    if earlier and _learned_the_test_part(earlier, schema.split, table, is_dated):
        schema = replace(schema, refit=True)
    if not is_dated:
        return schema

    def end_of(part: Part, before: str | None) -> str:
        _, stop = schema.split.bounds(table.steps, part)
        last = table.ticks[table.step_of_row < stop].max(keepdims=True)
        if before is not None and at_or_before(table, last, before).all():
            return before
        return str(table.axis.times(last)[0].isoformat())

    return replace(
        schema,
        training_end=end_of("train", earlier.training_end if earlier else None),
        validation_end=end_of("validation", earlier.validation_end if earlier else None),
    )


def _learned_the_test_part(earlier: Schema, split: Split, table: Table, is_dated: bool) -> bool:
    if is_dated and earlier.training_end:
        return earlier.refit and bool(at_or_before(table, table.ticks, earlier.training_end).all())
    # Without dates, this may be the very table that the earlier model learned from.
    _, learned_to = earlier.split.bounds(table.steps, "train")
    test_from, _ = split.bounds(table.steps, "test")
    return earlier.refit or learned_to > test_from


def unlearned(table: Table, windows: Windows, schema: Schema) -> tuple[Windows, bool | None]:
    """Return the windows after a model's training part and False, if there are enough of them.

    Otherwise return all the windows, and True, or None if what the model learned is not known.
    """
    if not (schema.training_end and table.axis.frequency):
        return windows, schema.refit or None
    origins = table.ticks[windows.starts + windows.lookback]
    later = np.flatnonzero(~at_or_before(table, origins, schema.training_end))
    return (windows[later], False) if len(later) >= min(32, len(windows)) else (windows, True)


def rows_to_calibrate_on(table: Table, schema: Schema, from_time: object) -> Booleans:
    """Mark the rows from a time on, or else those that a model has not seen. None is learned."""
    if not (schema.training_end and schema.validation_end and table.axis.frequency):
        if from_time is None:
            raise ConfigError(
                "the model or the table records no dates, so name the new rows with --from"
            )
        log.warning("with no dates, it cannot be checked that the model has not learned these rows")
        return rows_from(table, from_time)
    if from_time is None:
        return ~at_or_before(table, table.ticks, schema.validation_end)
    inside = rows_from(table, from_time)
    if at_or_before(table, table.ticks[inside], schema.training_end).any():
        raise DataError(
            f"the model learned from rows up to {schema.training_end}, and its errors there are "
            "too small to calibrate on. Name a later time with --from, or leave it out"
        )
    return inside


def with_calibration_rows(schema: Schema, table: Table) -> Schema:
    """Record that a model's intervals have seen this table to its end."""
    last = table.last_ticks.max(keepdims=True)
    if not (schema.validation_end and table.axis.frequency):
        return schema
    if at_or_before(table, last, schema.validation_end).all():
        return schema
    return replace(schema, validation_end=str(table.axis.times(last)[0].isoformat()))


def note_seen_validation(table: Table, split: Split, earlier: Schema, whose: str) -> None:
    """Warn if an earlier model was trained on rows that now serve for validation."""
    validation, end = table.ticks[table.rows_in(split, "validation")], earlier.training_end
    if end and table.axis.frequency and at_or_before(table, validation, end).any():
        log.warning(
            "%s was trained on rows of the validation part, up to %s, which flatters its scores "
            "and narrows the intervals there; --split moves that part",
            *(whose, end),
        )
