"""Labels that are another label with a remark, such as North (estimate) beside North.

Such names are mostly different things, as Tea and Green Tea are. So the rows must fit exactly: the
two labels share no time, and together they have each time of the table.
"""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from duet_core.data.arrays import Integers
from duet_core.tables.columns.labels import Labels
from duet_core.tables.values.cells import Column

# A remark follows white space, a comma or a colon, or stands in brackets.
_BETWEEN_WORDS = re.compile(r"[\s,;:(\[]+")


def usual_wordings(
    labels: Labels, time_columns: Sequence[Column], other_id_columns: Sequence[Column]
) -> Integers:
    """Return each label's target: the usual label whose gaps it fills, or else itself."""
    targets = np.arange(len(labels))
    pairs = _pairs_of_wordings(labels)
    if not pairs:
        return targets
    codes = labels.codes()
    time = _number_rows(time_columns, len(codes))
    # The other parts of an id split a label's rows into several series.
    part = _number_rows(other_id_columns, len(codes))
    times = time.max() + 1
    candidates = _with_fitting_counts(pairs, labels.row_counts(), times, part.max() + 1)
    if candidates.empty:
        return targets

    rows = pd.DataFrame({"label": codes, "part": part, "time": time})
    rows = rows[rows["label"].isin(candidates.to_numpy().ravel())].drop_duplicates()
    usual_rows = rows.rename(columns={"label": "usual"})
    # A stray is a row of a rarer label, paired with the usual label that it may belong to.
    strays = _sharing_no_time(rows.merge(candidates), usual_rows)
    strays = _completing_a_series(strays, usual_rows, times)
    targets[strays["label"]] = strays["usual"]
    return targets


def _sharing_no_time(strays: pd.DataFrame, usual_rows: pd.DataFrame) -> pd.DataFrame:
    """Drop each pair of labels that both have a row at some time, in the same part."""
    marked = strays.merge(usual_rows.assign(is_shared=1), how="left")
    shared_times = marked.groupby(["label", "usual"])["is_shared"].transform("count")
    return marked[shared_times == 0]


def _completing_a_series(
    strays: pd.DataFrame, usual_rows: pd.DataFrame, times: int
) -> pd.DataFrame:
    """Keep the strays that give a usual series all of the `times`, and are its smaller share."""
    series = ["usual", "part"]
    strays = strays.join(usual_rows.groupby(series).size().rename("usual_times"), on=series)
    stray_times = strays.groupby(series)["time"].transform("nunique")
    completes = strays["usual_times"] + stray_times == times
    return strays[completes & (stray_times < strays["usual_times"])]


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
