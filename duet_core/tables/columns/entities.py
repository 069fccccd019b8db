"""Numbering a table's entities and series, in an order that shuffling its rows does not change."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from duet_core.data.arrays import Integers
from duet_core.data.names import match_key
from duet_core.data.schema import Schema
from duet_core.errors import DataError
from duet_core.messages import listing, option
from duet_core.tables.columns.labels import read_labels, with_plain_spaces
from duet_core.tables.columns.layout import Layout
from duet_core.tables.columns.similar_labels import loose_keys, settle_similar
from duet_core.tables.context import ReadContext
from duet_core.tables.values.cells import first_marked


@dataclass(frozen=True)
class Entities:
    """A panel's entities, each of which has a value in every id column."""

    keys: dict[str, Any]  # This has each id column's values, in the type that they came in.
    texts: list[Any]  # This has the same as Arrow text, for messages and for matching.

    @cached_property
    def names(self) -> "pd.Index[Any]":
        """Each entity's name, with the parts of several id columns joined."""
        parts_of_entities = zip(*(text.to_pylist() for text in self.texts), strict=True)
        return pd.Index([" / ".join(parts) for parts in parts_of_entities], dtype=object)

    def __len__(self) -> int:
        return len(self.texts[0])

    def find(self, others: "Entities") -> Integers:
        """Return each entity's number among the `others`, or -1, by the id columns they have.

        A name also matches its other spelling, unless either side has both spellings.
        """
        text_of_column = dict(zip(self.keys, self.texts, strict=True))
        ours = [text_of_column[name] for name in others.keys]
        numbers = _as_index(others.texts).get_indexer(_as_index(ours))
        if (numbers >= 0).all():
            return numbers
        our_keys = _as_index([loose_keys(text) for text in ours])
        their_keys = _as_index([loose_keys(text) for text in others.texts])
        if their_keys.is_unique and our_keys.nunique() == _as_index(ours).nunique():
            return their_keys.get_indexer(our_keys)
        return numbers

    def take(self, which: Integers) -> "Entities":
        """Return the entities with these numbers."""
        keys = {name: values[which] for name, values in self.keys.items()}
        return Entities(keys, [text.take(which) for text in self.texts])


def _as_index(texts: Sequence[Any]) -> pd.MultiIndex:
    parts = [[with_plain_spaces(part) for part in text.to_pylist()] for text in texts]
    return pd.MultiIndex.from_arrays(parts)


def number_entities(
    layout: Layout, names: Sequence[str], typed: bool, context: ReadContext
) -> tuple[Integers, Entities]:
    """Return each row's entity, and the entities, whose id columns get these `names`.

    Raises `DataError` for a row without an id, and for ids whose spellings leave doubt.
    """
    # One of several parts may be empty, as a district is where a country has none.
    has_parts = len(layout.ids) > 1
    parts = []
    for column in layout.ids:
        labels = read_labels(column, typed, may_be_empty=has_parts)
        parts.append(settle_similar(labels, column, layout, context).in_sorted_order())
    entity = parts[0].codes()
    if not has_parts:
        return entity, Entities({names[0]: parts[0].values}, [parts[0].text])

    # For each id column so far, this has the label of each entity.
    labels_of_entities = [np.arange(len(parts[0]))]
    for labels in parts[1:]:
        entity, pairs = pd.factorize(entity * len(labels) + labels.codes(), sort=True)
        earlier_entities, new_labels = np.divmod(pairs, len(labels))
        labels_of_entities = [codes[earlier_entities] for codes in labels_of_entities]
        labels_of_entities.append(new_labels)
    keys = {}
    texts = []
    for name, labels, codes in zip(names, parts, labels_of_entities, strict=True):
        keys[name] = labels.values[codes]
        texts.append(labels.text.take(codes))
    is_unnamed = np.all([np.asarray(text) == "" for text in texts], axis=0)
    if is_unnamed.any():
        row = first_marked(is_unnamed[entity])
        raise DataError(f"every id column is empty on {layout.ids[0].place(row)}")
    return entity, Entities(keys, texts)


def number_series(layout: Layout, context: ReadContext) -> tuple[Integers, list[str]]:
    """Return the number of each row's series in a long table, and the series' names."""
    assert layout.series is not None
    labels = read_labels(layout.series, typed=True)
    labels = settle_similar(labels, layout.series, layout, context)
    codes = labels.codes()
    # Series that come in blocks or in strict rotation keep that order, as the benchmarks expect.
    come_in_blocks = (np.diff(labels.run_codes) >= 0).all()
    if come_in_blocks or (codes == np.arange(len(codes)) % len(labels)).all():
        return codes, labels.text.to_pylist()
    labels = labels.in_sorted_order()
    return labels.codes(), labels.text.to_pylist()


def absent_ids(schema: Schema | None, present: Sequence[str]) -> str | None:
    """Say which of the model's id columns a table lacks, unless it has as many others."""
    if schema is None or len(present) >= len(schema.id_columns):
        return None
    present_keys = set(map(match_key, present))
    absent = [name for name in schema.id_columns if match_key(name) not in present_keys]
    return (
        f"The model tells entities apart by {listing(absent)}, which this table lacks. Add that "
        f"column, or name the one that takes its place with {option('id_column')}"
    )
