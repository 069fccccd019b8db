"""Known values, which are given for the future: a table's own columns and the calendar."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from msgspec import Struct

from duet_core.config import ModelConfig
from duet_core.data.arrays import Booleans, Float32, Floats
from duet_core.data.names import match_key

# A text column with more values than this is an id or free text, and no category.
MAX_CATEGORIES = 100

# This bounds the size of the `known` tensor, and of the layers that read it.
MAX_FEATURES = 256

# Every text column has this category, for values that training never saw.
OTHER = "other"

# This holds the place of a category that only a refit learns.
UNUSED = "(unused)"

# A mostly empty text column, such as the holidays' names, has this category for its empty cells.
NO_EVENT = "(empty)"

# These texts mean an empty cell. "None" is not among them, as it is a fine name for no holiday.
BLANKS = ("", "NA", "N/A", "NaN", "nan", "null", "NULL")

# Python's and pandas' own empty values print as these.
_PRINTED_BLANKS = ("None", "<NA>")

# A larger number would overflow float32 in the first product.
_LARGEST_NUMBER = 1e30


class Feature(Struct, frozen=True):
    """One column of the `known` tensor. It holds `mean + std * x`, and the model reads `x`.

    For a number, `x` is standardised. Otherwise it is a position in `categories`.
    """

    name: str
    kind: Literal["number", "category", "calendar"]
    categories: tuple[str | int, ...] = ()
    mean: float = 0.0
    std: float = 1.0
    static: bool = False  # It never changes within an entity, so its history gives its future.

    def position(self, label: str) -> int | None:
        """Return a text's place among the categories, however it is spelled, or None."""
        places = {match_key(name): index for index, name in enumerate(self.categories)}
        if match_key(label) in places:
            return places[match_key(label)]
        if is_blank(label):
            return places.get(match_key(NO_EVENT))
        return None


def is_blank(label: str) -> bool:
    """Tell whether a text is how an empty cell is written or printed."""
    return label in BLANKS or label in _PRINTED_BLANKS


def from_columns(features: Sequence[Feature]) -> list[Feature]:
    """Return the known values that a table must bring. They come before the calendar's."""
    return [feature for feature in features if feature.kind != "calendar"]


def cardinalities(features: Sequence[Feature]) -> tuple[int, ...]:
    """Return how many categories each known value has, which is 0 for a number."""
    return tuple(len(feature.categories) for feature in features)


def invalid(known: Floats, features: Sequence[Feature]) -> Booleans:
    """Mark the raw cells, `[..., features]`, that are not finite, are huge or name no category."""
    counts = np.array(cardinalities(features))
    position = known - np.array([feature.mean for feature in features])
    is_category = (position == np.round(position)) & (position >= 0) & (position < counts)
    is_number = np.abs(known) < _LARGEST_NUMBER
    return np.asarray(~np.where(counts > 0, is_category, is_number))


def one_hot_layout(counts: Sequence[int]) -> tuple[Float32, Float32]:
    """Return `selector` and `positions`, for known values with these numbers of categories.

    `known @ selector == positions` then one-hot encodes every category at once. A last column of
    zeros is true unless a value is not finite. So each valid step has one true entry for each
    category column, and one more.
    """
    feature_of_entry = np.repeat(np.arange(len(counts)), counts)
    entries = len(feature_of_entry)
    selector = np.zeros((len(counts), entries + 1), np.float32)
    selector[feature_of_entry, np.arange(entries)] = 1
    positions = [position for count in counts for position in range(count)]
    return selector, np.array([*positions, 0], np.float32)


def true_when_valid(config: ModelConfig) -> int:
    """Count the entries of `one_hot_layout` that are true in a whole valid window."""
    category_columns = int(np.count_nonzero(config.cardinalities))
    return (config.lookback + config.horizon) * (category_columns + 1)
