"""Which of a table's columns are its channels, and what its known columns hold."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd

from duet_core.config import MAX_CHANNELS
from duet_core.data.arrays import Floats, Integers
from duet_core.data.known import BLANKS, MAX_CATEGORIES, NO_EVENT, OTHER, UNUSED, Feature
from duet_core.data.names import clean_name, locate, match_key
from duet_core.errors import DataError
from duet_core.logs import log
from duet_core.messages import listing
from duet_core.table_options import TableOptions
from duet_core.tables.context import ReadContext
from duet_core.tables.values.cells import Column
from duet_core.tables.values.numbers import holds_words

_FEWEST_COUNTED = 10  # rows; a shorter run of whole numbers may be chance


def choose_channels(
    present: Sequence[str], context: ReadContext, series_column: str | None = None
) -> tuple[list[int], tuple[str, ...]]:
    """Return the places of the channels among the `present` names, and their names."""
    options, schema = context.options, context.schema
    excluded = {match_key(name) for name in options.exclude or ()}
    if schema and schema.named:
        known = {match_key(name) for name in context.known}
        asked = {match_key(name) for name in options.columns or ()} - known
        if asked and asked != {*map(match_key, schema.channels)}:
            raise DataError(
                f"the model reads exactly {listing(schema.channels)}, so --columns cannot choose "
                "others. To report only some of them, use --target"
            )
        if needed := [name for name in schema.channels if excluded and match_key(name) in excluded]:
            raise DataError(
                f"the model reads {listing(needed)}, so --exclude cannot leave that out. To report "
                "only some channels, use --target"
            )
        return locate(schema.channels, present, "channel"), schema.channels

    picked = locate(options.columns, present, "channel") if options.columns else range(len(present))
    others = excluded | {match_key(name) for name in context.known}
    places = [index for index in picked if match_key(present[index]) not in others]
    names = tuple(present[index] for index in places)
    _check_names(names, series_column)
    if schema:
        if len(names) != len(schema.channels):
            raise DataError(
                f"the model has {len(schema.channels)} unnamed channels and the table has "
                f"{len(names)} ({listing(names)}). Choose them, in order, with --columns"
            )
        log.warning("the model has no channel names; took %s in that order", listing(names))
    return places, names


def _check_names(names: tuple[str, ...], series_column: str | None) -> None:
    if not names:
        raise DataError("the table has no column of values to forecast, besides its time and id")
    if len(names) > MAX_CHANNELS:
        advice = f". If each is an entity of its own, pass --id-column {series_column}"
        raise DataError(
            f"the table has {len(names):,} channels; the limit is {MAX_CHANNELS:,}"
            + (advice if series_column else "")
        )
    if "" in names:
        raise DataError(
            "a column of values has no name in the header. Name it there; times in parts need the "
            "names year, month, day and hour. To leave it out, choose the others with --columns"
        )
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise DataError(f"more than one column is named {listing(repeated)}; rename them")


def without_constant_text(
    columns: list[Column], entity: Integers, context: ReadContext
) -> list[Column]:
    """Leave out text that never changes within an entity, such as a currency."""
    options = context.options
    given = (*(options.columns or ()), *(options.exclude or ()), *context.known)
    named = set(map(match_key, given))

    def is_constant(column: Column) -> bool:
        if column.key in named or column.is_numeric or len(set(column.sample)) > entity.max() + 1:
            return False
        varies = column.text.where(column.text != "").groupby(entity).nunique().max() > 1
        one_row_each = len(entity) == entity.max() + 1
        return not varies and not one_row_each and holds_words(column, options)

    constant = [is_constant(column) for column in columns]
    if any(constant):
        names = [column.name for column, gone in zip(columns, constant, strict=True) if gone]
        log.warning("left out %s, whose text never changes", listing(names))
    return [column for column, gone in zip(columns, constant, strict=True) if not gone]


def row_counters(values: Floats, entity: Integers) -> list[int]:
    """Return the columns that only count rows, in the whole table or in each entity."""
    if len(values) < _FEWEST_COUNTED:
        return []
    sizes, found = np.bincount(entity), []
    for index in np.flatnonzero((values[:_FEWEST_COUNTED] % 1 == 0).all(0)).tolist():
        column = values[:, index]
        if (column % 1 != 0).any():
            continue
        by_entity = pd.Series(column).groupby(entity).agg(["min", "max", "nunique"])
        spans = by_entity["max"] - by_entity["min"] + 1
        each_counts = (by_entity["nunique"] == sizes) & (spans == sizes)
        all_count = np.ptp(column) + 1 == len(column) == len(np.unique(column))
        if all_count or (each_counts.all() and sizes.max() >= _FEWEST_COUNTED):
            found.append(index)
    return found


def discover(column: Column, options: TableOptions) -> Feature:
    """Decide whether a column holds numbers or categories, and list any categories."""
    if not holds_words(column, options, beside_one_number=True):
        return Feature(column.name, "number")
    if column.text.isin(BLANKS).mean() > 0.5:
        log.info("%r is mostly empty, so an empty cell there means no event", column.name)
        blank = NO_EVENT
    else:
        blank = ""
    _, labels = _labels(column, options, blank)
    spellings = {match_key(label): label for label in sorted(filter(None, labels), reverse=True)}
    if len(spellings) > MAX_CATEGORIES:
        raise DataError(
            f"the known column {column.name!r} has {len(spellings):,} different texts, and the "
            f"limit is {MAX_CATEGORIES}. Group the rare ones, or leave it out of --known"
        )
    other = () if OTHER in spellings else (OTHER,)
    return Feature(column.name, "category", (*sorted(spellings.values()), *other))


def category_indices(column: Column, feature: Feature, options: TableOptions) -> Floats:
    """Return each cell's position among the categories, or NaN where it is empty."""
    codes, labels = _labels(column, options, NO_EVENT if NO_EVENT in feature.categories else "")
    positions = {label: feature.position(label) if label else np.nan for label in labels}
    unseen = [label for label, at in positions.items() if at is None]
    if unseen and not options.other_category:
        row = int(np.argmax(codes == labels.index(unseen[0])))
        raise DataError(
            f"column {column.name!r} has {column.quote(row)}, which the model never saw; it knows "
            f"{listing(one for one in feature.categories if one != UNUSED)}. To treat such values "
            f"as {OTHER!r}, pass --other-category"
        )
    if unseen:
        log.warning("took %s in column %r as %r", listing(unseen), column.name, OTHER)
        positions |= dict.fromkeys(unseen, feature.position(OTHER))
    return np.asarray(np.array([positions[label] for label in labels], np.float64)[codes])


def _labels(column: Column, options: TableOptions, blank: str) -> tuple[Integers, list[str]]:
    """An empty label is a gap."""
    codes, spellings = pd.factorize(column.text)
    special = dict.fromkeys(BLANKS, blank) | dict.fromkeys(options.missing_texts, "")
    return codes, [special.get(one, clean_name(one)) for one in spellings]
