"""The record of the rows that a model has seen, and the guards against scoring it on them.

A model's schema holds two times. It learned from the rows up to `training_end`. The rows from there
to `validation_end` chose its weights or set its bands, so they flatter it too, though less. A refit
has learned from all the rows of its table. Without dates there are no such times, so what a model
has seen is not known.
"""

from pathlib import Path
from typing import TypedDict

import numpy as np
from msgspec.structs import replace

from duet_core.data.arrays import Booleans, Integers
from duet_core.data.schema import Part, Schema, Split
from duet_core.data.windows import Windows
from duet_core.errors import ConfigError, DataError
from duet_core.files import before_refit
from duet_core.logs import log
from duet_core.messages import option
from duet_core.tables import Table, at_or_before, rows_from

# Fewer windows than this give a score that is mostly chance, which is worse than a flattered one.
_FEWEST_UNLEARNED = 32


class Seen(TypedDict):
    """How many scored windows begin in rows that the model has seen."""

    training_end: str
    validation_end: str
    windows: int
    training_windows: int  # These are the ones among them that begin by the end of training.


def with_seen_times(schema: Schema, table: Table, earlier: Schema | None) -> Schema:
    """Record where the parts end. `earlier` is the schema of a model that is being fine-tuned."""
    is_dated = _has_dates(table)
    if earlier is not None:
        # A model with an unknown past passes that on, whatever dates the new table has.
        is_dated = is_dated and earlier.validation_end is not None
        if _has_learned_the_test_part(earlier, schema.split, table, is_dated):
            schema = replace(schema, refit=True)
    if not is_dated:
        return schema

    def end_of(part: Part, earlier_end: str | None) -> str:
        _, stop = schema.split.bounds(table.steps, part)
        return _later_of(table, _last_tick_before(table, stop), earlier_end)

    return replace(
        schema,
        training_end=end_of("train", earlier.training_end if earlier else None),
        validation_end=end_of("validation", earlier.validation_end if earlier else None),
    )


def with_calibration_rows(schema: Schema, table: Table) -> Schema:
    """Record that a model's bands have seen this table to its end."""
    if not (schema.validation_end and _has_dates(table)):
        return schema
    last_tick = table.last_ticks.max(keepdims=True)
    return replace(schema, validation_end=_later_of(table, last_tick, schema.validation_end))


def _has_dates(table: Table) -> bool:
    return table.axis.frequency is not None


def _last_tick_before(table: Table, step: int) -> Integers:
    """Return the latest time among the rows before a time step, as an array of one tick."""
    first_rows = table.offsets[:-1]
    rows_before = np.minimum(step - table.step_of_row[first_rows], table.lengths)
    last_ticks = table.first_ticks + (rows_before - 1) * table.axis.step
    return np.asarray(last_ticks[rows_before > 0].max(keepdims=True))


def _later_of(table: Table, tick: Integers, recorded: str | None) -> str:
    """Return the later of a tick and a recorded time, in ISO 8601."""
    if recorded is not None and at_or_before(table, tick, recorded).all():
        return recorded
    return str(table.axis.times(tick)[0].isoformat())


def _has_learned_the_test_part(earlier: Schema, split: Split, table: Table, is_dated: bool) -> bool:
    if is_dated and earlier.training_end:
        is_all_learned = at_or_before(table, table.last_ticks, earlier.training_end).all()
        return earlier.refit and bool(is_all_learned)
    # Without dates, this may be the very table that the earlier model learned from.
    _, learned_until = earlier.split.bounds(table.steps, "train")
    test_start, _ = split.bounds(table.steps, "test")
    return earlier.refit or learned_until > test_start


def count_seen(table: Table, windows: Windows, part: Part, schema: Schema) -> Seen | None:
    """Count the windows of a `part` that a model has seen, and warn of any. None means unknown."""
    if schema.refit and part == "all" and not schema.training_end:
        log.warning("a refit has learned all of its table, and without dates these may be its rows")
    if not (schema.training_end and schema.validation_end and _has_dates(table)):
        return None
    origins = table.ticks[windows.last_rows + 1]
    is_learned = at_or_before(table, origins, schema.training_end)
    is_seen = is_learned | at_or_before(table, origins, schema.validation_end)
    if is_seen.any() and part in ("test", "all"):
        log.warning(
            "%s of %s scored windows lie in rows that the model has seen, so the scores flatter it",
            f"{is_seen.sum():,}",
            f"{len(windows):,}",
        )
    return Seen(
        training_end=schema.training_end,
        validation_end=schema.validation_end,
        windows=int(is_seen.sum()),
        training_windows=int(is_learned.sum()),
    )


def check_not_refitted(schema: Schema, part: Part, seen: Seen | None, model_name: str) -> None:
    """Refuse to score a refitted model on rows that it has learned."""
    # Where the times are unknown, any part of a split is taken to be of the model's own table.
    is_learned = part != "all" if seen is None else seen["training_windows"] > 0
    if not (schema.refit and is_learned):
        return
    kept = before_refit(Path(model_name).with_suffix(".pt"))
    earlier_model = kept if kept.exists() else "the .before-refit model"
    newer_rows = f"rows after {schema.training_end}" if seen else "newer rows"
    raise DataError(
        "this model was refitted on these rows, or learned from one that was, so its scores "
        f"would flatter it. Score {earlier_model}, name {newer_rows} with "
        f"{option('from_time')}, or pass {option('part', 'train')}"
    )


def rows_unseen_by_both(table: Table, old: Schema, new: Schema) -> Booleans:
    """Mark the rows that neither model has seen. Where that is unknown, take OLD's test part."""
    is_unseen = np.ones(len(table.cells), bool)
    unknown = []
    for name, schema in {"OLD": old, "NEW": new}.items():
        if schema.validation_end and _has_dates(table):
            is_unseen &= ~at_or_before(table, table.ticks, schema.validation_end)
        elif schema.refit:
            raise DataError(
                "a refitted model has learned from all its rows, and with no dates it is not known "
                "where they end. Compare its .before-refit model, or name newer rows with "
                f"{option('from_time')}"
            )
        else:
            unknown.append(name)
    if unknown:
        log.warning(
            "what %s has seen is not known, so this scores OLD's test part; %s names others",
            " or ".join(unknown),
            option("from_time"),
        )
        is_unseen &= table.rows_in(old.split, "test")
    return is_unseen


def windows_to_score(table: Table, windows: Windows, schema: Schema) -> tuple[Windows, bool | None]:
    """Return the windows after a model's training part, or all of them if those are too few.

    The second value tells whether the model has learned any of the returned windows. It is None
    where that is not known.
    """
    if not (schema.training_end and _has_dates(table)):
        return windows, True if schema.refit else None
    origins = table.ticks[windows.last_rows + 1]
    later = np.flatnonzero(~at_or_before(table, origins, schema.training_end))
    if len(later) < min(_FEWEST_UNLEARNED, len(windows)):
        return windows, True
    return windows[later], False


def rows_to_calibrate_on(table: Table, schema: Schema, from_time: object) -> Booleans:
    """Mark the rows from a time on, or else those that a model has not seen.

    It refuses rows that the model has learned, since its errors there are too small.
    """
    if not (schema.training_end and schema.validation_end and _has_dates(table)):
        if from_time is None:
            raise ConfigError(
                "the model or the table records no dates, so name the new rows with "
                f"{option('from_time')}"
            )
        log.warning("with no dates, it cannot be checked that the model has not learned these rows")
        return rows_from(table, from_time)
    if from_time is None:
        return ~at_or_before(table, table.ticks, schema.validation_end)
    rows = rows_from(table, from_time)
    if at_or_before(table, table.ticks[rows], schema.training_end).any():
        raise DataError(
            f"the model learned from rows up to {schema.training_end}, and its errors there are "
            f"too small to calibrate on. Name a later time with {option('from_time')}, or leave "
            "it out"
        )
    return rows


def note_seen_validation(table: Table, split: Split, earlier: Schema, whose: str) -> None:
    """Warn if an earlier model, which messages call `whose`, has learned the validation rows."""
    if not (earlier.training_end and _has_dates(table)):
        return
    validation = table.ticks[table.rows_in(split, "validation")]
    if at_or_before(table, validation, earlier.training_end).any():
        log.warning(
            "%s was trained on rows of the validation part, up to %s, which flatters its scores "
            "and narrows the intervals there; %s moves that part",
            whose,
            earlier.training_end,
            option("split"),
        )
