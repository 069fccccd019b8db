"""Labels that may be one name in two spellings, such as North and NORTH, or 007 and 7.

A label with a remark, such as North (estimate), counts if it has just the rows that North lacks.

Two such labels are different series if they run side by side, each with its own rows at the same
times. Otherwise only the user knows, and the `similar_ids` option says.
"""

import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from duet_core.data.arrays import Booleans, Integers
from duet_core.errors import DataError
from duet_core.logs import log
from duet_core.messages import option
from duet_core.tables.columns.labels import Labels
from duet_core.tables.columns.layout import Layout
from duet_core.tables.columns.remarks import usual_wordings
from duet_core.tables.context import ReadContext
from duet_core.tables.values.cells import Column, first_marked, without

# Each pattern is something that typing, pasting or a spreadsheet changes, with its replacement.
_INCIDENTAL_DIFFERENCES = (
    # These are a terminal's colours, HTML and Markdown.
    (r"\x1b\[[\d;]*m|</?[a-z]+>|&nbsp;|[*`]", ""),
    # These are accents, once they are split from their letters.
    (r"[\x{300}-\x{36f}]", ""),
    # Spacing matters only between digits, and a hyphen matters unless it is between letters.
    (r"[\s_]+", " "),
    (r"(\D) | (\D)", r"\1\2"),
    (r"(\pL)-(\pL)", r"\1\2"),
    # A spreadsheet drops a number's leading zeros unless an apostrophe guards them, and a column
    # of floats adds ".0".
    (r"^'?0*(\d+)(?:\.0+)?$", r"\1"),
)


def loose_keys(text: Any) -> Any:
    """Reduce Arrow labels to a form that the spellings of one name have in common."""
    if not pc.all(pc.string_is_ascii(text)).as_py():
        labels = text.to_pylist()
        text = pa.array([unicodedata.normalize("NFKD", label.casefold()) for label in labels])
    keys = pc.utf8_lower(text)
    for pattern, replacement in _INCIDENTAL_DIFFERENCES:
        keys = pc.replace_substring_regex(keys, pattern, replacement)
    return keys


def settle_similar(labels: Labels, column: Column, layout: Layout, context: ReadContext) -> Labels:
    """Join a column's similar labels or keep them apart. Raises `DataError` where in doubt."""
    choice = context.options.similar_ids
    if len(labels) == 1 or column.is_numeric or choice == "apart":
        return labels
    for find_targets in (_usual_spellings, _usual_wordings):
        targets = find_targets(labels, column, layout, context)
        is_in_doubt = targets != np.arange(len(labels))
        if not is_in_doubt.any():
            continue
        codes = labels.codes()
        row = first_marked(is_in_doubt[codes])
        usual = labels.text[targets[codes[row]]].as_py()
        if choice is None:
            raise DataError(
                f"column {column.name!r} has {column.quote(row)}, and {usual!r} elsewhere. If such "
                f"spellings name the same thing, pass {option('similar_ids', 'join')}; if they do "
                f"not, pass {option('similar_ids', 'apart')}"
            )
        log.info("took %s as %r, and other such spellings likewise", column.quote(row), usual)
        labels = labels.merged(targets)
    return labels


def _times_can_tell(layout: Layout, context: ReadContext) -> bool:
    """Tell whether shared times prove anything. In a list of events, they come by chance."""
    return layout.time is not None and not context.options.resample


def _usual_spellings(
    labels: Labels, column: Column, layout: Layout, context: ReadContext
) -> Integers:
    """Return each label's target, which is the commonest of its spellings."""
    themselves = np.arange(len(labels))
    encoded = loose_keys(labels.text).dictionary_encode()
    if len(encoded.dictionary) == len(labels):
        return themselves
    rows_of_label = pd.Series(labels.row_counts())
    targets = rows_of_label.groupby(np.asarray(encoded.indices)).transform("idxmax").to_numpy()
    if context.options.similar_ids == "join" or not _times_can_tell(layout, context):
        return targets
    assert layout.time is not None
    moment = [*layout.time.all, *without(layout.labels, [column])]
    return np.where(_runs_beside_target(labels.codes(), targets, moment), themselves, targets)


def _usual_wordings(
    labels: Labels, column: Column, layout: Layout, context: ReadContext
) -> Integers:
    """Return each label's target, which is the same name with or without a remark."""
    if not _times_can_tell(layout, context):
        return np.arange(len(labels))
    assert layout.time is not None
    return usual_wordings(labels, layout.time.all, without(layout.labels, [column]))


def _runs_beside_target(codes: Integers, targets: Integers, moment: Sequence[Column]) -> Booleans:
    """Mark the labels that share most of their rows' times with a similar label.

    `moment` has the columns whose cells, taken together, no series should have twice.
    """
    has_similar = np.bincount(targets)[targets] > 1
    rows = np.flatnonzero(has_similar[codes])
    cells = pd.DataFrame({place: column.values[rows] for place, column in enumerate(moment)})
    cells = cells.assign(target=targets[codes[rows]], label=codes[rows]).drop_duplicates()
    is_shared = cells.drop(columns="label").duplicated(keep=False)
    times = np.bincount(cells["label"], minlength=len(targets))
    shared_times = np.bincount(cells["label"][is_shared], minlength=len(targets))
    # One shared time may be a single row that was typed again.
    return np.asarray((shared_times > 1) & (shared_times > times / 2))
