"""The real windows that travel in a checkpoint, so that every export can be tested on them."""

from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
import torch

from duet_core.config import ModelConfig
from duet_core.data.windows import Windows

# These bounds keep the rows in a checkpoint under 16 MB, and a gate on them quick.
_MOST_WINDOWS = 4096
_MOST_ENTITIES = 256
_MOST_VALUES = 2**22

# A checkpoint has each field of the windows under its key here, unless the field is None.
_FIELD_OF_KEY = {
    "validation_rows": "values",
    "validation_starts": "starts",
    "validation_known": "known",
    "validation_observed": "observed",
    "validation_entity": "entity",
}
_PLACES_KEY = "validation_places"


def keep_for_parity(windows: Windows) -> Windows | None:
    """Return a bounded number of the newest windows, over a copy of only their rows."""
    if not len(windows):
        return None
    most_rows = _MOST_VALUES // windows.columns
    windows = replace(windows, padding=None)
    if windows.entity is None:
        return _newest(windows, most_rows).compact()
    return _across_entities(windows, most_rows).interleaved().compact()


def _newest(windows: Windows, most_rows: int) -> Windows:
    length = windows.lookback + windows.horizon
    newest = windows[-_MOST_WINDOWS:]
    # Going back from the newest window, each adds the rows that the next one does not cover.
    rows_added = np.diff(newest.starts, append=newest.starts[-1] + length).clip(max=length)
    rows_so_far = rows_added[::-1].cumsum()
    count = max(int(np.count_nonzero(rows_so_far <= most_rows)), 1)
    return newest[-count:]


def _across_entities(windows: Windows, most_rows: int) -> Windows:
    """Return the newest windows of each entity or, if there are too many, of some of every size."""
    length = windows.lookback + windows.horizon
    entity = windows.entities()
    newest_of_each = np.flatnonzero(np.diff(entity, append=-1))
    batches = windows[newest_of_each].batches()
    sizes = np.concatenate([np.nansum(np.abs(batch.past()), axis=(1, 2)) for batch in batches])

    # Each chosen entity gets rows for twice a window's length at least.
    most_entities = min(len(newest_of_each), _MOST_ENTITIES)
    entity_count = int(np.clip(most_rows // (2 * length), 1, most_entities))
    ranks = np.linspace(0, len(newest_of_each) - 1, entity_count).round().astype(int)
    chosen = np.sort(newest_of_each[sizes.argsort()[ranks]])

    windows_that_fit = most_rows // entity_count - length + 1
    windows_each = max(min(_MOST_WINDOWS // entity_count, windows_that_fit), 1)
    numbers = chosen[:, None] - np.arange(windows_each)[::-1]
    is_of_same_entity = (numbers >= 0) & (entity[numbers.clip(0)] == entity[chosen, None])
    return windows[numbers[is_of_same_entity]]


def packed(windows: Windows) -> dict[str, Any]:
    """Return the windows as the entries of a checkpoint's file."""
    in_float32 = replace(windows, values=windows.values.astype(np.float32))
    content: dict[str, Any] = {}
    for key, field in _FIELD_OF_KEY.items():
        if (array := getattr(in_float32, field)) is not None:
            content[key] = torch.tensor(array)
    if windows.places is not None:
        places = windows.places[np.arange(len(windows.values))]
        content[_PLACES_KEY] = msgspec.json.encode(places.tolist()).decode()
    return content


def unpacked(content: dict[str, Any], config: ModelConfig) -> Windows | None:
    """Return the windows in a checkpoint's file, if it has any."""
    arrays = {field: content[key].numpy() for key, field in _FIELD_OF_KEY.items() if key in content}
    if not arrays:
        return None
    if places := content.get(_PLACES_KEY):
        arrays["places"] = np.array(msgspec.json.decode(places, type=list[str]), object)
    return Windows(lookback=config.lookback, horizon=config.horizon, **arrays)
