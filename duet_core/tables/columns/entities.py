"""Numbering a table's entities and series, in an order that shuffling its rows does not change."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from duet_core.data.arrays import Integers
from duet_core.data.names import clean_name
from duet_core.errors import DataError
from duet_core.tables.values.cells import Column

_WHOLE = r"^(0|-?[1-9]\d{0,14})$"  # reads back as it was written, in JSON too
_MAY_NEED_TIDYING = r"[^ -~]"


@dataclass(frozen=True)
class Entities:
    """A panel's entities. `keys` has each id column's values, in the type that they came in."""

    keys: dict[str, Any]
    texts: list[Any]  # the same as Arrow text, for messages and for matching

    @cached_property
    def names(self) -> "pd.Index[Any]":
        """Each entity's name, with the parts of several id columns joined."""
        parts = zip(*(text.to_pylist() for text in self.texts), strict=True)
        return pd.Index([" / ".join(one) for one in parts], dtype=object)

    def __len__(self) -> int:
        return len(self.texts[0])

    def find(self, others: "Entities") -> Integers:
        """Return each entity's number among the `others`, or -1, by the id columns they have."""
        texts = dict(zip(self.keys, self.texts, strict=True))
        ours, theirs = (
            pd.MultiIndex.from_arrays([list(map(_spaced, text.to_pylist())) for text in side])
            for side in ([texts[name] for name in others.keys], others.texts)
        )
        return theirs.get_indexer(ours)

    def take(self, which: Integers) -> "Entities":
        keys = {name: values[which] for name, values in self.keys.items()}
        return Entities(keys, [text.take(which) for text in self.texts])


def number_entities(
    columns: Sequence[Column], names: Sequence[str], typed: bool
) -> tuple[Integers, Entities]:
    """Return each row's entity, and the entities. `typed` ids keep their own types."""
    if len(columns) > 1:  # one part may be empty, as a district is where a country has none
        unnamed = np.all([(column.text == "").to_numpy(bool) for column in columns], 0)
        if unnamed.any():
            raise DataError(
                f"every id column is empty on {columns[0].place(int(unnamed.argmax()))}"
            )
    numbered = [_Labels(column, typed, len(columns) > 1).in_sorted_order() for column in columns]
    entity, of_entity = numbered[0].codes, [np.arange(len(numbered[0].text))]
    for labels in numbered[1:]:
        pairs, entity = np.unique(entity * len(labels.text) + labels.codes, return_inverse=True)
        earlier, own = np.divmod(pairs, len(labels.text))
        of_entity = [*(codes[earlier] for codes in of_entity), own]
    parts = list(zip(names, numbered, of_entity, strict=True))
    keys = {name: labels.values[codes] for name, labels, codes in parts}
    return entity, Entities(keys, [labels.text.take(codes) for _, labels, codes in parts])


def number_series(column: Column) -> tuple[Integers, list[str]]:
    """Return the number of each row's series in a long table, and the series' names."""
    labels = _Labels(column, typed=True)
    codes = labels.codes
    # Series that come in blocks or in strict rotation have an order of their own, as in TFB.
    in_blocks = (np.diff(codes) >= 0).all()
    if not (in_blocks or (codes == np.arange(len(codes)) % len(labels.text)).all()):
        labels = labels.in_sorted_order()
    return labels.codes, labels.text.to_pylist()


class _Labels:
    """A column's distinct labels, in order of appearance. Only each run's first cell is read."""

    def __init__(self, column: Column, typed: bool, may_be_empty: bool = False) -> None:
        starts = _run_starts(column.values)
        heads = column.take(starts, column.lines)
        text = _tidied(heads.arrow_text)
        if not may_be_empty and (empty := pc.index(text, "").as_py()) >= 0:
            raise DataError(f"column {column.name!r} is empty on {column.place(starts[empty])}")
        encoded = text.dictionary_encode()
        self._run_codes = np.asarray(encoded.indices).astype(np.int64)
        self._run_lengths = np.diff(starts, append=len(column.values))
        _, firsts = np.unique(self._run_codes, return_index=True)
        self.text = encoded.dictionary
        self.values = heads.values[firsts] if typed else _from_text(self.text)

    @property
    def codes(self) -> Integers:
        return np.repeat(self._run_codes, self._run_lengths)

    def in_sorted_order(self) -> "_Labels":
        is_number = self.values.dtype.kind in "iuf"
        indices = self.values.argsort() if is_number else pc.sort_indices(self.text)
        order = np.asarray(indices, np.int64)
        self._run_codes = order.argsort()[self._run_codes]
        self.text, self.values = self.text.take(order), self.values[order]
        return self


def _run_starts(values: Any) -> Integers:
    if values.dtype == object:  # which may hold anything, and need not compare
        return np.arange(len(values))
    changes = values[1:] != values[:-1]
    if not isinstance(changes, np.ndarray):
        changes = changes.to_numpy(bool, na_value=True)
    return np.concatenate([[0], np.flatnonzero(changes) + 1])


def _tidied(text: Any) -> Any:
    text = text.combine_chunks() if isinstance(text, pa.ChunkedArray) else text
    if not pc.any(pc.match_substring_regex(text, _MAY_NEED_TIDYING)).as_py():
        return text
    spellings = text.dictionary_encode()
    names = [clean_name(one) for one in spellings.dictionary.to_pylist()]
    # A no-break space makes no other entity, so such a name takes its twin's spelling.
    twins = {_spaced(name): name for name in sorted(names, reverse=True)}
    return pa.array([twins[_spaced(name)] for name in names]).take(spellings.indices)


def _spaced(name: str) -> str:
    return name.replace("\xa0", " ").replace("\u202f", " ")


def _from_text(text: Any) -> Any:
    if pc.all(pc.match_substring_regex(text, _WHOLE)).as_py():
        return np.asarray(text.cast(pa.int64()))
    return pd.Index(text.to_pylist()).array
