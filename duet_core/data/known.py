"""Known values, which are given for the future: a table's own columns and the calendar."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from msgspec import Struct

from duet_core.config import ModelConfig
from duet_core.data.arrays import Booleans, Float32, Floats
from duet_core.data.names import match_key

MAX_CATEGORIES = 100
MAX_FEATURES = 256
OTHER = "other"  # a category of every text column, for values that training never saw
UNUSED = "(unused)"  # holds the place of a category that only a refit learns
NO_EVENT = "(empty)"  # a category of a mostly empty text column, such as the holidays' names
BLANKS = ("", "NA", "N/A", "NaN", "nan", "null", "NULL")  # "None" is a fine name for no holiday


class Feature(Struct, frozen=True):
    """One column of the `known` tensor. It holds `mean + std * x`, and the model reads `x`.

    For a number, `x` is standardised. Otherwise it is a position in `categories`.
    """

    name: str
    kind: Literal["number", "category", "calendar"]
    categories: tuple[str | int, ...] = ()
    mean: float = 0.0
    std: float = 1.0
    static: bool = False  # it never changes within an entity, so its history also gives its future

    def position(self, label: str) -> int | None:
        """Return a text's place among the categories, however it is spelled, or None."""
        places = {match_key(name): index for index, name in enumerate(self.categories)}
        is_blank = label in (*BLANKS, "None", "<NA>")
        return places.get(match_key(label), places.get(match_key(NO_EVENT)) if is_blank else None)


def from_columns(features: Sequence[Feature]) -> list[Feature]:
    """Return the known values that a table must bring. They come before the calendar's."""
    return [feature for feature in features if feature.kind != "calendar"]


def cardinalities(features: Sequence[Feature]) -> tuple[int, ...]:
    """Return how many categories each known value has, which is 0 for a number."""
    return tuple(len(feature.categories) for feature in features)


def invalid(known: Floats, features: Sequence[Feature]) -> Booleans:
    """Mark the raw cells, `[..., features]`, that are not finite, are huge or name no category."""
    levels = np.array(cardinalities(features))
    index = known - np.array([feature.mean for feature in features])
    is_category = (index == np.round(index)) & (index >= 0) & (index < levels)
    return np.asarray(~np.where(levels > 0, is_category, np.abs(known) < 1e30))


def one_hot_layout(levels: Sequence[int]) -> tuple[Float32, Float32]:
    """`known @ selector == positions` one-hot encodes every category at once.

    A last column of zeros is true unless a value is not finite. So each valid step has one true
    entry for each category column, and one more.
    """
    features = np.repeat(np.arange(len(levels)), levels)
    selector = np.zeros((len(levels), len(features) + 1), np.float32)
    selector[features, np.arange(len(features))] = 1
    positions = np.concatenate([*map(np.arange, levels), [0]]).astype(np.float32)
    return selector, positions


def true_when_valid(config: ModelConfig) -> int:
    """How many one-hot entries of a valid window are true."""
    return (config.lookback + config.horizon) * (int(np.count_nonzero(config.cardinalities)) + 1)
