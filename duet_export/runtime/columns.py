"""The columns of a forecast's frame, in the library and the types that its table came in."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from duet_core.data.arrays import Floats, Forecast, Integers
from duet_core.data.names import match_key
from duet_core.errors import DataError
from duet_core.messages import listing, option
from duet_core.scoring.scorer import QuantileRequest
from duet_core.tables import Table

# These are a frame's columns in order, each with its name. Two may still have one name.
Columns = list[tuple[str, Any]]

_DAYS = np.dtype("datetime64[D]")

# Release 3 of pandas added a public way to build a frame from its finished arrays.
_BUILDS_FROM_BLOCKS = int(pd.__version__.partition(".")[0]) >= 3


def time_name(table: Table) -> str:
    """Return the name of a forecast's column of times, or of steps if the table has no times."""
    if table.axis.unit != "row" and table.time_column is not None:
        return table.time_column
    return "step" if "step" not in table.channels else "forecast step"


def entity_columns(table: Table, entities: Integers) -> Columns:
    """Return a panel's id columns, with a row for each of these entities."""
    if table.entities is None:
        return []
    return [(name, values.take(entities)) for name, values in table.entities.keys.items()]


def value_columns(table: Table, channels: list[int], values: Floats, suffix: str = "") -> Columns:
    """Return a column for each of these channels of `[windows, steps, channels]`."""
    return [(table.channels[index] + suffix, values[..., index].ravel()) for index in channels]


def bands_by_suffix(forecast: Forecast, asked: QuantileRequest) -> dict[str, Floats]:
    """Return the bounds, the quantiles and those of totals, by how their columns' names end."""
    bands = {}
    for level in asked.levels:
        lower, upper = forecast.interval(level)
        bands[f"lo-{level:g}"] = lower
        bands[f"hi-{level:g}"] = upper
    for prefix, quantiles in (("q", forecast.quantiles), ("sum-q", forecast.sums)):
        if quantiles:
            for quantile_level in asked.quantiles:
                bands[f"{prefix}-{100 * quantile_level:g}"] = quantiles[quantile_level]
    return bands


def bound_columns(
    table: Table, channels: list[int], forecast: Forecast, asked: QuantileRequest
) -> Iterator[tuple[str, Any]]:
    """Yield the columns of each channel's bounds, its quantiles, and those of its totals."""
    bands = bands_by_suffix(forecast, asked)
    for channel in channels:
        for suffix, values in bands.items():
            yield from value_columns(table, [channel], values, f"-{suffix}")


def named_once(columns: Columns) -> dict[str, Any]:
    """Return the columns by name, and refuse two of one name."""
    by_name = dict(columns)
    if len(by_name) < len(columns):
        counts = Counter(name for name, _ in columns)
        clashing = listing(name for name, count in counts.items() if count > 1)
        raise DataError(
            f"two columns of the forecast would be named {clashing}; use {option('target')}"
        )
    return by_name


def as_frame(columns: Mapping[str, Any]) -> pd.DataFrame:
    """Build a pandas frame that keeps each column's type, from copies of the columns."""
    arrays = [_as_array(values) for values in columns.values()]
    if not _BUILDS_FROM_BLOCKS:
        return pd.DataFrame(dict(zip(columns, arrays, strict=True)))

    # The usual constructor takes longer than a small model's forecast, and this a tenth of that.
    from pandas.api.internals import create_dataframe_from_blocks  # type: ignore[import-not-found]

    blocks = []
    places_of_type = defaultdict(list)
    for place, array in enumerate(arrays):
        if isinstance(array, np.ndarray):
            places_of_type[array.dtype].append(place)
        else:
            blocks.append((array.copy(), np.array([place])))
    for dtype, places in places_of_type.items():
        blocks.append((np.array([arrays[place] for place in places], dtype), np.array(places)))
    rows = pd.RangeIndex.from_range(range(len(arrays[0])))
    # A view keeps the cached labels safe from a user who gives this frame's labels a name.
    labels = _labels(tuple(columns)).view()
    frame: pd.DataFrame = create_dataframe_from_blocks(blocks, rows, labels)
    return frame


def _as_array(values: Any) -> Any:
    """Return a column as pandas would hold it: in its own kind of array, or else in NumPy's."""
    if isinstance(values, pd.DatetimeIndex) or not isinstance(values.dtype, np.dtype):
        return getattr(values, "array", values)
    # pandas has no type for whole days, and would turn them into seconds.
    return np.asarray(values, object if values.dtype == _DAYS else None)


@lru_cache(maxsize=64)
def _labels(names: tuple[str, ...]) -> "pd.Index[str]":
    return pd.Index(names)


def as_polars(columns: Mapping[Any, Any] | pd.DataFrame, table: Table, source: Any) -> Any:
    """Build a Polars frame whose ids have the types that they had in the frame `source`."""
    import polars

    frame = polars.DataFrame({str(name): _for_polars(values) for name, values in columns.items()})
    if table.entities is None:
        return frame
    # Categories and enumerations came through Arrow as text, so they are cast back.
    given_types = {match_key(name): kind for name, kind in source.collect_schema().items()}
    id_types: Any = {
        name: given_types[match_key(name)]
        for name in table.entities.keys
        if match_key(name) in given_types
    }
    return frame.cast(id_types)


def _for_polars(values: Any) -> Any:
    """Return a column as an array that Polars takes: NumPy's where it can, and else Arrow's."""
    if isinstance(values, np.ndarray) and values.dtype != object:
        return values
    if isinstance(values, pd.DatetimeIndex) and values.tz is None:
        return values.values
    array = pa.array(values)
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
