"""Tables in, forecast frames out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from duet_core.data.arrays import Float32, Integers
from duet_core.data.names import locate
from duet_core.data.options import TableOptions, checked
from duet_core.data.reader import read_table
from duet_core.data.schema import Schema
from duet_core.data.sources import Source, is_polars
from duet_core.data.table import Table
from duet_core.errors import DataError, listing

if TYPE_CHECKING:
    from duet_export.runtime.forecaster import Forecaster

Names = str | Sequence[str] | None


def reported_channels(table: Table, schema: Schema, target: Names) -> list[int]:
    wanted = target or schema.targets
    return locate(wanted, table.channels, "channel") if wanted else list(range(len(table.channels)))


@dataclass(frozen=True)
class TableForecast:
    """One forecast for each entity; arrays are `[entities, steps, channels]`."""

    table: Table
    last_rows: Integers
    channels: list[int]  # those to report
    history: Float32
    forecast: Float32
    bounds: dict[float, tuple[Float32, Float32]]

    def times(self, steps: Integers) -> "pd.Index[Any]":
        """The times that lie `steps` after each entity's last row, entity by entity."""
        axis = self.table.axis
        last = self.table.ticks[self.last_rows] * (axis.unit != "row")
        return axis.times((last[:, None] + steps * axis.step).ravel())

    @property
    def ids(self) -> "pd.Index[Any] | None":
        ids = self.table.ids
        return None if ids is None else ids[self.table.entity_of_row[self.last_rows]]

    def frame(self) -> pd.DataFrame:
        table, horizon = self.table, self.forecast.shape[1]
        columns: list[tuple[str | None, Any]] = []
        if self.ids is not None:
            columns.append((table.id_column, self.ids.repeat(horizon)))
        counted = "step" if "step" not in table.channels else "forecast step"
        time_name = counted if table.axis.unit == "row" else table.time_column
        columns.append((time_name, self.times(np.arange(1, horizon + 1))))
        columns += [(table.channels[c], self.forecast[..., c].ravel()) for c in self.channels]
        for channel in self.channels:
            for level, bounds in self.bounds.items():
                for side, bound in zip(("lo", "hi"), bounds, strict=True):
                    name = f"{table.channels[channel]}-{side}-{level:g}"
                    columns.append((name, bound[..., channel].ravel()))
        names = pd.Index([name for name, _ in columns])
        if names.has_duplicates:
            clash = listing(names[names.duplicated()])
            raise DataError(f"two columns of the forecast would be named {clash}; use --target")
        return pd.DataFrame(dict(columns))


def forecast_table(
    forecaster: "Forecaster",
    source: Source,
    options: TableOptions,
    horizon: int | None,
    levels: Sequence[float],
    target: Names,
) -> TableForecast:
    if len(levels):
        forecaster._intervals(levels, horizon)
    schema = forecaster._metadata.table
    table = read_table(source, options, schema)
    channels = reported_channels(table, schema, target)
    windows = table.latest(forecaster.lookback)
    history = windows.history()
    forecast = forecaster.predict(history, horizon)
    bounds = {level: forecaster._bounds(history, forecast, level) for level in sorted(levels)}
    last_rows = windows.starts + forecaster.lookback - 1
    return TableForecast(table, last_rows, channels, history, forecast, bounds)


def predict_frame(
    forecaster: "Forecaster",
    source: Source,
    horizon: int | None,
    level: float | Sequence[float] | None,
    target: Names,
    id_column: str | None,
    time_column: str | None,
    options: TableOptions | None,
) -> Any:
    options = checked(options)
    options = replace(
        options,
        id_column=id_column or options.id_column,
        time_column=time_column or options.time_column,
    )
    levels = [] if level is None else np.ravel(level).tolist()
    frame = forecast_table(forecaster, source, options, horizon, levels, target).frame()
    if not is_polars(source):
        return frame
    import polars

    return polars.from_pandas(frame)
