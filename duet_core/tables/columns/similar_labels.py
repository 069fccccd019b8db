"""Labels that may be one name in two spellings, such as North and NORTH, or 007 and 7.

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
    encoded = loose_keys(labels.text).dictionary_encode()
    if len(encoded.dictionary) == len(labels):
        return labels

    codes = labels.codes()
    rows_of_label = pd.Series(np.bincount(codes))
    # Each label's target is the commonest of the labels that are similar to it.
    targets = rows_of_label.groupby(np.asarray(encoded.indices)).transform("idxmax").to_numpy()
    is_in_doubt = targets != np.arange(len(labels))
    # A list of events has rows at the same time by chance, so they prove nothing.
    if choice is None and layout.time is not None and not context.options.resample:
        moment = [*layout.time.all, *without(layout.labels, [column])]
        is_in_doubt &= ~_runs_beside_target(codes, targets, moment)
    if not is_in_doubt.any():
        return labels

    row = first_marked(is_in_doubt[codes])
    usual = labels.text[targets[codes[row]]].as_py()
    if choice == "join":
        log.info("took %s as %r, and other such spellings likewise", column.quote(row), usual)
        return labels.merged(targets)
    raise DataError(
        f"column {column.name!r} has {column.quote(row)}, and {usual!r} elsewhere. If such "
        f"spellings name the same thing, pass {option('similar_ids', 'join')}; if they do not, "
        f"pass {option('similar_ids', 'apart')}"
    )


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
