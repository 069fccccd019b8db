"""A table's forecast, as a frame of the library and the types that the table came in."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from duet_core.data.arrays import Float32, Floats, Integers
from duet_core.data.forecast import Forecast
from duet_core.data.names import match_key
from duet_core.errors import DataError, listing
from duet_core.scoring.scorer import Asked
from duet_core.tables import Table, times_as_given

Columns = list[tuple[str, Any]]


@dataclass(frozen=True)
class TableForecast:
    """One forecast for each of `entities`; arrays are `[entities, steps, channels]`."""

    table: Table
    entities: Integers
    channels: list[int]  # those to report
    history: Float32
    forecast: Forecast
    asked: Asked  # the intervals and quantiles to report

    @property
    def steps(self) -> int:
        """The number of steps that were forecast."""
        return int(self.forecast.point.shape[1])

    def times(self, steps: Integers) -> "pd.Index[Any]":
        """The times that lie `steps` after each entity's last row, entity by entity."""
        axis, last = self.table.axis, self.table.last_ticks[self.entities]
        if axis.unit == "row":  # without times, steps count from the forecast's start
            last = np.zeros_like(last)
        return axis.times((last[:, None] + steps.astype(np.int64) * axis.step).ravel())

    @property
    def ids(self) -> "pd.Index[Any] | None":
        """The names of the entities that were forecast, or None outside a panel."""
        return None if self.table.ids is None else self.table.ids[self.entities]

    def _columns(self) -> dict[str, Any]:
        table, horizon = self.table, self.steps
        times = times_as_given(table, self.times(np.arange(1, horizon + 1)))
        return named_once(
            [
                *entity_columns(table, self.entities.repeat(horizon)),
                (time_name(table), times),
                *value_columns(table, self.channels, self.forecast.point),
                *bound_columns(table, self.channels, self.forecast, self.asked),
            ]
        )

    def frame(self) -> pd.DataFrame:
        """Return the forecast as a pandas frame."""
        return as_frame(self._columns())

    def polars(self, source: Any) -> Any:
        """Return the forecast as a Polars frame, with the id types of `source`."""
        import polars

        frame = polars.DataFrame({name: _for_polars(one) for name, one in self._columns().items()})
        # Categories and enumerations come through Arrow as text.
        keys = self.table.entities.keys if self.table.entities else ()
        ids = {match_key(name): name for name in keys}
        types: Any = {
            ids[match_key(n)]: kind
            for n, kind in source.collect_schema().items()
            if match_key(n) in ids
        }
        return frame.cast(types) if types else frame


def _for_polars(values: Any) -> Any:
    if isinstance(values, np.ndarray) and values.dtype != object:
        return values
    if isinstance(values, pd.DatetimeIndex) and values.tz is None:
        return values.values
    array = pa.array(values)
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


def as_frame(columns: dict[str, Any]) -> pd.DataFrame:
    """Build a pandas frame that keeps each column's type."""
    for name, values in columns.items():
        if values.dtype == np.dtype("datetime64[D]"):  # which pandas would make into seconds
            columns[name] = values.astype(object)
        elif values.dtype == object:  # which pandas would make into its own text type
            columns[name] = pd.Series(values, dtype=object)
    return pd.DataFrame(columns, copy=False)


def time_name(table: Table) -> str:
    """Return the name of the forecast's time column."""
    if table.axis.unit != "row" and table.time_column is not None:
        return table.time_column
    return "step" if "step" not in table.channels else "forecast step"


def entity_columns(table: Table, entities: Integers) -> Columns:
    """Return the id columns, with a row for each of these entities."""
    keys = {} if table.entities is None else table.entities.keys
    return [(name, values.take(entities)) for name, values in keys.items()]


def value_columns(table: Table, channels: list[int], values: Floats, suffix: str = "") -> Columns:
    """Return a column for each reported channel."""
    return [(table.channels[index] + suffix, values[..., index].ravel()) for index in channels]


def bound_columns(
    table: Table, channels: list[int], forecast: Forecast, asked: Asked
) -> Iterator[tuple[str, Any]]:
    """Yield the columns of each channel's bounds, its quantiles, and those of its totals."""
    for channel in channels:
        for level in asked.levels:
            lower, upper = forecast.interval(level)
            yield from value_columns(table, [channel], lower, f"-lo-{level:g}")
            yield from value_columns(table, [channel], upper, f"-hi-{level:g}")
        for suffix, kind in (("-q", forecast.quantiles), ("-sum-q", forecast.sums)):
            for share in asked.quantiles if kind else ():
                yield from value_columns(table, [channel], kind[share], f"{suffix}-{100 * share:g}")


def named_once(columns: Columns) -> dict[str, Any]:
    """Return the columns by name, and refuse two of one name."""
    if len(named := dict(columns)) < len(columns):
        counts = Counter(name for name, _ in columns)
        clash = listing(name for name, count in counts.items() if count > 1)
        raise DataError(f"two columns of the forecast would be named {clash}; use --target")
    return named
