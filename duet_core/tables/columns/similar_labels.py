"""Labels that may be one name in two spellings, such as North and NORTH, or 007 and 7.

A label with a remark, such as North (estimate), counts if it has just the rows that North lacks.

Two such labels are different series if they run side by side, each with its own rows at the same
times. Otherwise only the user knows, and the `similar_ids` option says.
"""

import re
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

# A remark follows white space, a comma or a colon, or stands in brackets.
_BETWEEN_WORDS = re.compile(r"[\s,;:(\[]+")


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
    """Return each label's target, which has more or fewer words, and lacks just this one's rows.

    Such names are mostly different things, as Tea and Green Tea are. So the rows must fit exactly:
    the labels share no time, and together they have each time of the table.
    """
    targets = np.arange(len(labels))
    pairs = _pairs_of_wordings(labels) if _times_can_tell(layout, context) else []
    if not pairs:
        return targets
    assert layout.time is not None
    time = _number_rows(layout.time.all, len(column.lines))
    # The other parts of an id split a label's rows into several series.
    part = _number_rows(without(layout.labels, [column]), len(column.lines))
    candidates = _with_fitting_counts(pairs, labels.row_counts(), time.max() + 1, part.max() + 1)
    if candidates.empty:
        return targets
    rows = pd.DataFrame({"label": labels.codes(), "part": part, "time": time})
    rows = rows[rows["label"].isin(candidates.to_numpy().ravel())].drop_duplicates()
    usual_rows = rows.rename(columns={"label": "usual"})

    strays = rows.merge(candidates)
    strays = strays.merge(usual_rows.assign(is_shared=1), how="left")
    strays = strays[strays.groupby(["label", "usual"])["is_shared"].transform("count") == 0]
    series = ["usual", "part"]
    strays = strays.join(usual_rows.groupby(series).size().rename("usual_times"), on=series)
    stray_times = strays.groupby(series)["time"].transform("nunique")
    completes = strays["usual_times"] + stray_times == time.max() + 1
    strays = strays[completes & (stray_times < strays["usual_times"])]
    targets[strays["label"]] = strays["usual"]
    return targets


def _pairs_of_wordings(labels: Labels) -> list[tuple[int, int]]:
    """Return the rarer and the commoner of two labels, if one starts or ends with the other."""
    counts = labels.row_counts()
    if counts.min() == counts.max():
        return []
    if not pc.any(pc.match_substring_regex(labels.text, _BETWEEN_WORDS.pattern)).as_py():
        return []
    code_of_text = {text: code for code, text in enumerate(labels.text.to_pylist())}
    pairs = set()
    for text, longer in code_of_text.items():
        for space in _BETWEEN_WORDS.finditer(text):
            for words in (text[: space.start()], text[space.end() :]):
                shorter = code_of_text.get(words, longer)
                if counts[longer] < counts[shorter]:
                    pairs.add((longer, shorter))
                elif counts[shorter] < counts[longer]:
                    pairs.add((shorter, longer))
    return sorted(pairs)


def _with_fitting_counts(
    pairs: list[tuple[int, int]], counts: Integers, times: int, parts: int
) -> pd.DataFrame:
    """Keep the pairs whose numbers of rows allow a fit, which spares comparing most of the rows."""
    label, usual = np.transpose(pairs)
    has_room = counts[label] + counts[usual] <= times * parts
    rows_of_others = np.bincount(usual, counts[label] * has_room)[usual]
    has_enough = counts[usual] + rows_of_others >= times
    return pd.DataFrame({"label": label, "usual": usual})[has_room & has_enough]


def _number_rows(columns: Sequence[Column], rows: int) -> Integers:
    """Number the rows from 0, so that those with the same cells in these columns share a number."""
    numbers = np.zeros(rows, np.int64)
    for column in columns:
        codes, _ = pd.factorize(column.values, use_na_sentinel=False)
        numbers = pd.factorize(numbers * rows + codes)[0]
    return numbers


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
