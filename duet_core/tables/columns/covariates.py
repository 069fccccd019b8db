"""Reading covariates, the columns that are known ahead: numbers as they are, text as categories."""

import logging

import numpy as np
import pandas as pd

from duet_core.data.arrays import Floats, Integers
from duet_core.data.features import BLANKS, MAX_CATEGORIES, NO_EVENT, OTHER, Feature
from duet_core.data.names import clean_name, match_key
from duet_core.errors import DataError, listing
from duet_core.table_options import TableOptions
from duet_core.tables.values.cells import Column
from duet_core.tables.values.numbers import holds_words

log = logging.getLogger(__name__)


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
    index_of = {match_key(name): index for index, name in enumerate(feature.categories)}
    unseen = [label for label in labels if label and match_key(label) not in index_of]
    if unseen and not options.other_category:
        row = int(np.argmax(codes == labels.index(unseen[0])))
        raise DataError(
            f"column {column.name!r} has {column.quote(row)}, which the model never saw; it knows "
            f"{listing(feature.categories)}. To treat such values as {OTHER!r}, pass "
            "--other-category"
        )
    if unseen:
        log.warning("took %s in column %r as %r", listing(unseen), column.name, OTHER)
    indices = [index_of.get(match_key(one), index_of[OTHER]) if one else np.nan for one in labels]
    return np.asarray(np.array(indices, np.float64)[codes])


def _labels(column: Column, options: TableOptions, blank: str) -> tuple[Integers, list[str]]:
    """An empty label is a gap."""
    codes, spellings = pd.factorize(column.text)
    special = dict.fromkeys(BLANKS, blank) | dict.fromkeys(options.missing_texts, "")
    return codes, [special.get(one, clean_name(one)) for one in spellings]
