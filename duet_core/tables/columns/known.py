"""Reading the known columns, which hold numbers or categories."""

import numpy as np
import pandas as pd

from duet_core.data.arrays import Floats, Integers
from duet_core.data.known import (
    BLANKS,
    MAX_CATEGORIES,
    NO_EVENT,
    OTHER,
    UNUSED,
    Feature,
    from_columns,
)
from duet_core.data.names import clean_name, match_key
from duet_core.errors import DataError
from duet_core.logs import log
from duet_core.messages import listing, option
from duet_core.table_options import TableOptions
from duet_core.tables.context import ReadContext
from duet_core.tables.values.cells import Column, first_marked
from duet_core.tables.values.numbers import holds_words

# This label marks a gap, and is no category.
_GAP = ""


def known_features(columns: list[Column], context: ReadContext) -> tuple[Feature, ...]:
    """Return what each known column holds, as the model has it or else as its cells show."""
    if context.schema is None:
        return tuple(_discover(column, context.options) for column in columns)
    return tuple(from_columns(context.schema.known))


def _discover(column: Column, options: TableOptions) -> Feature:
    """Decide whether a column holds numbers or categories, and list any categories."""
    if not holds_words(column, options, beside_one_number=True):
        return Feature(column.name, "number")
    blank_label = _GAP
    if column.text.isin(BLANKS).mean() > 0.5:
        log.info("%r is mostly empty, so an empty cell there means no event", column.name)
        blank_label = NO_EVENT
    _, labels = _read_labels(column, options, blank_label)
    # Of the spellings of one category, the first in sorted order is kept.
    spellings = {match_key(label): label for label in sorted(labels, reverse=True) if label != _GAP}
    if len(spellings) > MAX_CATEGORIES:
        raise DataError(
            f"the known column {column.name!r} has {len(spellings):,} different texts, and the "
            f"limit is {MAX_CATEGORIES}. Group the rare ones, or leave it out of {option('known')}"
        )
    categories = sorted(spellings.values())
    if OTHER not in spellings:
        categories.append(OTHER)
    return Feature(column.name, "category", tuple(categories))


def category_positions(column: Column, feature: Feature, options: TableOptions) -> Floats:
    """Return each cell's position among the feature's categories, or NaN where it is a gap."""
    blank_label = NO_EVENT if NO_EVENT in feature.categories else _GAP
    codes, labels = _read_labels(column, options, blank_label)
    positions = {label: np.nan if label == _GAP else feature.position(label) for label in labels}
    unseen = [label for label, position in positions.items() if position is None]
    if unseen and not options.other_category:
        row = first_marked(codes == labels.index(unseen[0]))
        seen = [category for category in feature.categories if category != UNUSED]
        raise DataError(
            f"column {column.name!r} has {column.quote(row)}, which the model never saw; it knows "
            f"{listing(seen)}. To treat such values as {OTHER!r}, pass "
            f"{option('other_category', True)}"
        )
    if unseen:
        log.warning("took %s in column %r as %r", listing(unseen), column.name, OTHER)
        positions.update(dict.fromkeys(unseen, feature.position(OTHER)))
    return np.asarray(np.array([positions[label] for label in labels], np.float64)[codes])


def _read_labels(
    column: Column, options: TableOptions, blank_label: str
) -> tuple[Integers, list[str]]:
    """Return the position of each row's spelling, and the label that each spelling stands for."""
    codes, spellings = pd.factorize(column.text)
    special = dict.fromkeys(BLANKS, blank_label) | dict.fromkeys(options.missing_texts, _GAP)
    return codes, [special.get(spelling, clean_name(spelling)) for spelling in spellings]
