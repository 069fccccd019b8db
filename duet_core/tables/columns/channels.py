"""Deciding which of a table's columns are its channels."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd

from duet_core.config import MAX_CHANNELS
from duet_core.data.arrays import Floats, Integers
from duet_core.data.names import locate, match_key
from duet_core.errors import DataError
from duet_core.logs import log
from duet_core.messages import listing, option
from duet_core.tables.context import ReadContext
from duet_core.tables.values.cells import SAMPLE_SIZE, Column, without
from duet_core.tables.values.numbers import holds_words

# Fewer whole numbers than this may follow each other by chance.
_FEWEST_COUNTED_ROWS = 10


def choose_channels(
    present: Sequence[str], context: ReadContext, series_column: str | None = None
) -> tuple[list[int], tuple[str, ...]]:
    """Return the places of the channels among the `present` names, and their names.

    `series_column` names the column that holds those names, if the table is long.
    """
    options = context.options
    schema = context.schema
    if schema and schema.named:
        if options.columns or options.exclude:
            _check_options_keep(schema.channels, context)
        if tuple(present) == schema.channels:
            return list(range(len(present))), schema.channels
        return locate(schema.channels, present, "channel"), schema.channels

    picked = locate(options.columns, present, "channel") if options.columns else range(len(present))
    not_channels = set(map(match_key, (*(options.exclude or ()), *context.known)))
    places = [place for place in picked if match_key(present[place]) not in not_channels]
    names = tuple(present[place] for place in places)
    _check_names(names, series_column)
    if schema:
        if len(names) != len(schema.channels):
            raise DataError(
                f"the model has {len(schema.channels)} unnamed channels and the table has "
                f"{len(names)} ({listing(names)}). Choose them, in order, with {option('columns')}"
            )
        log.warning("the model has no channel names; took %s in that order", listing(names))
    return places, names


def _check_options_keep(channels: Sequence[str], context: ReadContext) -> None:
    """Refuse options that would choose other channels than the model's."""
    options = context.options
    asked = set(map(match_key, options.columns or ())).difference(map(match_key, context.known))
    if asked and asked != set(map(match_key, channels)):
        raise DataError(
            f"the model reads exactly {listing(channels)}, so {option('columns')} cannot choose "
            f"others. To report only some of them, use {option('target')}"
        )
    excluded = set(map(match_key, options.exclude or ()))
    if needed := [name for name in channels if match_key(name) in excluded]:
        raise DataError(
            f"the model reads {listing(needed)}, so {option('exclude')} cannot leave that out. To "
            f"report only some channels, use {option('target')}"
        )


def _check_names(names: tuple[str, ...], series_column: str | None) -> None:
    if not names:
        raise DataError(
            "the table has no column of values to forecast, besides its time and id. To count "
            f"its rows, pass {option('resample', 'D:count')}"
        )
    if len(names) > MAX_CHANNELS:
        problem = f"the table has {len(names):,} channels; the limit is {MAX_CHANNELS:,}"
        if series_column:
            problem += (
                f". If each is an entity of its own, pass {option('id_column', series_column)}"
            )
        raise DataError(problem)
    if "" in names:
        raise DataError(
            "a column of values has no name in the header. Name it there; times in parts need the "
            "names year, month, day and hour. To leave it out, choose the others with "
            f"{option('columns')}"
        )
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise DataError(f"more than one column is named {listing(repeated)}; rename them")


def without_constant_text(
    columns: list[Column], entity: Integers, entity_count: int, context: ReadContext
) -> list[Column]:
    """Leave out the text that never changes within an entity, such as a currency."""
    if len(entity) == entity_count:
        # With one row for each entity, nothing has had the chance to change.
        return columns
    options = context.options
    named = set(map(match_key, (*(options.exclude or ()), *context.known)))
    # The first rows rule out most columns, at a fraction of the cost.
    constant = [
        column
        for column in columns
        if column.key not in named
        and not column.is_numeric
        and _is_constant(column.head(SAMPLE_SIZE), entity[:SAMPLE_SIZE], entity_count)
        and holds_words(column, options)
        and _is_constant(column, entity, entity_count)
    ]
    if constant:
        names = listing(column.name for column in constant)
        log.warning("left out %s, whose text never changes", names)
    return without(columns, constant)


def _is_constant(column: Column, entity: Integers, entity_count: int) -> bool:
    """Tell whether each entity has one text in all its filled cells."""
    is_filled = (column.text != "").to_numpy(bool)
    codes = pd.factorize(column.text)[0][is_filled]
    entity = entity[is_filled]
    last_code = np.zeros(entity_count, codes.dtype)
    last_code[entity] = codes
    return bool((codes == last_code[entity]).all())


def row_counters(values: Floats, entity: Integers) -> list[int]:
    """Return the columns of `[rows, columns]` that only count rows, in all or in each entity."""
    if len(values) < _FEWEST_COUNTED_ROWS:
        return []
    first_rows = values[:_FEWEST_COUNTED_ROWS]
    whole_columns = np.flatnonzero((np.floor(first_rows) == first_rows).all(axis=0))
    return [
        place
        for place in whole_columns.tolist()
        if _counts(values[:, place]) or _counts_in_each_entity(values[:, place], entity)
    ]


def _counts(numbers: Floats) -> bool:
    """Tell whether these are consecutive whole numbers, in any order."""
    lowest = numbers.min()
    if not np.isfinite(lowest) or numbers.max() - lowest + 1 != len(numbers):
        return False
    return bool((np.sort(numbers) == np.floor(lowest) + np.arange(len(numbers))).all())


def _counts_in_each_entity(numbers: Floats, entity: Integers) -> bool:
    # One entity rules out nearly every column, at a fraction of the cost.
    if not _counts(numbers[entity == entity[0]]):
        return False
    sizes = np.bincount(entity)
    if sizes.max() < _FEWEST_COUNTED_ROWS or (np.floor(numbers) != numbers).any():
        return False
    summary = pd.Series(numbers).groupby(entity).agg(["min", "max", "nunique"])
    spans = summary["max"] - summary["min"] + 1
    return bool(((summary["nunique"] == sizes) & (spans == sizes)).all())
