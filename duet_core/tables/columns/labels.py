"""The distinct labels in a column of ids or of series' names, and which row has which."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from duet_core.data.arrays import Integers
from duet_core.data.names import clean_name
from duet_core.errors import DataError
from duet_core.tables.values.cells import Column, as_arrow_text, first_marked

# Such an id reads back from an integer as it was written, also through JSON's floats.
_WHOLE_NUMBER = r"^(0|-?[1-9]\d{0,14})$"

# Comparing neighbours pays off where at least so many rows in a row have one label, on average.
_SHORTEST_USEFUL_RUN = 2

# So many first rows show whether the labels come in runs.
_ROWS_THAT_SHOW_RUNS = 1000


@dataclass(frozen=True)
class Labels:
    """A column's distinct labels. Rows that follow each other under one label make a run."""

    text: Any  # This is an Arrow array with each label's text.
    values: Any  # This has each label in the type in which it goes back to the user.
    run_codes: Integers  # Each run has the position of its label.
    run_lengths: Integers | None  # This is None if each row is taken as a run.

    def __len__(self) -> int:
        return len(self.text)

    def codes(self) -> Integers:
        """Return the position of each row's label."""
        if self.run_lengths is None:
            return self.run_codes
        return np.repeat(self.run_codes, self.run_lengths)

    def row_counts(self) -> Integers:
        """Return the number of each label's rows."""
        return np.bincount(self.run_codes, self.run_lengths).astype(np.int64)

    def in_sorted_order(self) -> "Labels":
        """Return the labels in order: numbers by their value, and others by their text."""
        if len(self) == 1:
            return self
        are_numbers = self.values.dtype.kind in "iuf"
        indices = self.values.argsort() if are_numbers else pc.sort_indices(self.text)
        order = np.asarray(indices, np.int64)
        return self._keeping(order, new_codes=order.argsort())

    def merged(self, targets: Integers) -> "Labels":
        """Replace each label with the one at its position in `targets`."""
        new_codes, kept = pd.factorize(targets)
        return self._keeping(kept, new_codes)

    def _keeping(self, kept: Integers, new_codes: Integers) -> "Labels":
        run_codes = new_codes[self.run_codes]
        return Labels(self.text.take(kept), self.values[kept], run_codes, self.run_lengths)


def read_labels(column: Column, typed: bool, may_be_empty: bool = False) -> Labels:
    """Find a column's labels, in order of appearance. `typed` labels keep their type.

    Raises `DataError` for an empty cell, unless it `may_be_empty`.
    """
    cells = column.values
    starts = _run_starts(cells)
    run_lengths = None if starts is None else np.diff(starts, append=len(cells))
    run_codes, distinct = _factorize(cells if starts is None else cells[starts])
    # Only the distinct cells become text. Two that differ in their padding then become one.
    encoded = _tidied(as_arrow_text(distinct)).dictionary_encode()
    text = encoded.dictionary
    if len(text) < len(distinct):
        label_of_distinct = np.asarray(encoded.indices, np.int64)
        run_codes = label_of_distinct[run_codes]
        distinct = distinct[np.unique(label_of_distinct, return_index=True)[1]]
    labels = Labels(text, distinct if typed else _from_text(text), run_codes, run_lengths)
    if not may_be_empty and pc.min(pc.binary_length(text)).as_py() == 0:
        row = first_marked(labels.codes() == pc.index(text, "").as_py())
        raise DataError(f"column {column.name!r} is empty on {column.place(row)}")
    return labels


def _run_starts(cells: Any) -> Integers | None:
    """Return the first row of each run, or None if finding the runs would save no work."""
    try:
        if len(cells) > _ROWS_THAT_SHOW_RUNS:
            runs = len(_changes(cells[:_ROWS_THAT_SHOW_RUNS]))
            if runs > _ROWS_THAT_SHOW_RUNS / _SHORTEST_USEFUL_RUN:
                return None
        return np.concatenate([[0], _changes(cells)])
    except (TypeError, ValueError):
        # Objects such as pandas' NA and arrays are neither equal nor unequal.
        return None


def _changes(cells: Any) -> Integers:
    """Return the rows that differ from the row above."""
    differs = cells[1:] != cells[:-1]
    if not isinstance(differs, np.ndarray):
        differs = differs.to_numpy(bool, na_value=True)
    return np.flatnonzero(differs) + 1


def _factorize(cells: Any) -> tuple[Integers, Any]:
    if len(cells) == 1:
        return np.zeros(1, np.int64), cells
    try:
        return pd.factorize(cells, use_na_sentinel=False)
    except (TypeError, NotImplementedError):
        # Cells such as lists cannot be hashed, so they are told apart by their text alone.
        return np.arange(len(cells)), cells


def _tidied(text: Any) -> Any:
    """Give one spelling to the labels that look the same on a screen."""
    if isinstance(text, pa.ChunkedArray):
        text = text.combine_chunks()
    if pc.all(pc.string_is_ascii(text)).as_py():
        return text
    names = [clean_name(name) for name in text.to_pylist()]
    # The first spelling in sorted order wins, which is the one with plain spaces if it is there.
    spellings = {with_plain_spaces(name): name for name in sorted(names, reverse=True)}
    return pa.array([spellings[with_plain_spaces(name)] for name in names])


def with_plain_spaces(name: str) -> str:
    """Replace a name's no-break spaces with ordinary ones."""
    return name.replace("\xa0", " ").replace("\u202f", " ")


def _from_text(text: Any) -> Any:
    if pc.all(pc.match_substring_regex(text, _WHOLE_NUMBER)).as_py():
        return np.asarray(text.cast(pa.int64()))
    return pd.Index(text.to_pylist()).array
