"""Tables in, forecast frames out."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from duet_core.data.arrays import Booleans, Float32, Integers
from duet_core.data.intervals import own_spread
from duet_core.data.names import locate
from duet_core.data.schema import Schema
from duet_core.data.tensors import HISTORY
from duet_core.errors import DataError, listing
from duet_core.tables.gaps import in_entities
from duet_core.tables.options import TableOptions, checked
from duet_core.tables.reader import read_table
from duet_core.tables.sources import Source, is_polars
from duet_core.tables.table import Table
from duet_core.tables.windowing import latest_windows
from duet_export.backends.runner import LoadedModel
from duet_export.runtime import arrays, bounds

log = logging.getLogger(__name__)

_MOST_NAMED = 20

Names = str | Sequence[str] | None


def reported_channels(table: Table, schema: Schema, target: Names) -> list[int]:
    wanted = target or schema.targets
    return locate(wanted, table.channels, "channel") if wanted else list(range(len(table.channels)))


@dataclass(frozen=True)
class Request:
    """What to forecast from a table."""

    horizon: int | None
    levels: list[float]
    target: Names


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
        last = self.table.ticks[self.last_rows]
        if axis.unit == "row":  # without times, steps count from the forecast's start
            last = np.zeros_like(last)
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
            for level, pair in self.bounds.items():
                for side, bound in zip(("lo", "hi"), pair, strict=True):
                    name = f"{table.channels[channel]}-{side}-{level:g}"
                    columns.append((name, bound[..., channel].ravel()))
        names = pd.Index([name for name, _ in columns])
        if names.has_duplicates:
            clash = listing(names[names.duplicated()])
            raise DataError(f"two columns of the forecast would be named {clash}; use --target")
        return pd.DataFrame(dict(columns))


def forecast_table(
    model: LoadedModel, source: Source, options: TableOptions, request: Request
) -> TableForecast:
    metadata = model.metadata
    table = read_table(source, options, metadata.table)
    channels = reported_channels(table, metadata.table, request.target)
    if request.levels:
        bounds.check_levels(metadata, request.levels, request.horizon, channels)
    windows = latest_windows(table, metadata.model.lookback)
    inputs = windows.inputs()
    forecast = arrays.predict(model, inputs, request.horizon)
    history, observed = inputs[HISTORY], windows.history_observed()
    bands = {
        level: bounds.around(metadata, forecast.copy(), history, level, observed)
        for level in sorted(request.levels)
    }
    last_rows = windows.starts + windows.lookback - 1
    result = TableForecast(table, last_rows, channels, history, forecast, bands)
    _note_ended_entities(result)
    if bands and observed is not None:
        _note_filled_bands(result, observed, metadata.model.horizon)
    return result


def _note_ended_entities(result: TableForecast) -> None:
    table = result.table
    if result.ids is None:
        return
    last_steps = table.step_of_row[result.last_rows]
    ended = np.flatnonzero(last_steps + result.forecast.shape[1] <= table.steps - 1)
    if len(ended):
        shown = ended[:_MOST_NAMED]
        pairs = zip(
            result.ids[shown], table.axis.texts(table.ticks[result.last_rows[shown]]), strict=True
        )
        log.warning(
            "the table runs to %s, so these entities' forecasts lie wholly in its past: %s%s",
            table.axis.describe(table.ticks.max()),
            ", ".join(f"{str(name)!r} (last row {time})" for name, time in pairs),
            f" and {len(ended) - len(shown):,} more" if len(ended) > len(shown) else "",
        )


def _note_filled_bands(result: TableForecast, observed: Booleans, horizon: int) -> None:
    table, channels = result.table, result.channels
    names = np.array(table.channels)[channels]
    empty = np.isnan(own_spread(result.history, observed, horizon))[:, 0, channels]
    widened = ~observed[..., channels].all(1) & ~empty
    for cells, outcome in ((widened, "widened"), (empty, "left empty")):
        if cells.any():
            entities = table.entity_of_row[result.last_rows[cells.any(1)]]
            log.warning(
                "the intervals of %s%s are %s, as recent rows are filled in",
                *(listing(names[cells.any(0)]), in_entities(table, entities), outcome),
            )


def table_options(
    given: TableOptions | None, id_column: str | None, time_column: str | None
) -> TableOptions:
    options = checked(given)
    return replace(
        options,
        id_column=id_column or options.id_column,
        time_column=time_column or options.time_column,
    )


def as_levels(level: float | Sequence[float] | None) -> list[float]:
    return [] if level is None else np.ravel(level).tolist()


def like(source: Source, frame: pd.DataFrame) -> Any:
    """`frame` in the library that `source` came from."""
    if not is_polars(source):
        return frame
    import polars

    return polars.from_pandas(frame)
