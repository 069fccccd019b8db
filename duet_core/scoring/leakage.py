"""Guards against leakage, so that no score on rows that a model has seen passes as a test."""

import logging

from msgspec.structs import replace

from duet_core.data.schema import Schema
from duet_core.data.splits import Part, Split
from duet_core.tables import Table, at_or_before

log = logging.getLogger(__name__)


def with_seen_times(schema: Schema, table: Table, earlier: Schema | None) -> Schema:
    """Record where the parts end. `earlier` is the schema of a model that is fine-tuned."""
    if table.axis.frequency is None or (earlier and earlier.validation_end is None):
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


def note_seen_validation(table: Table, split: Split, earlier: Schema, whose: str) -> None:
    """Warn if an earlier model was trained on rows that now serve for validation."""
    validation, end = table.ticks[table.rows_in(split, "validation")], earlier.training_end
    if end and table.axis.frequency and at_or_before(table, validation, end).any():
        log.warning(
            "%s was trained on rows of the validation part, up to %s, which flatters its scores "
            "and narrows the intervals there; --split moves that part",
            *(whose, end),
        )
