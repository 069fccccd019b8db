"""Tables in, forecast frames out."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from duet_core.data.arrays import Booleans
from duet_core.data.intervals import own_spread
from duet_core.data.names import locate
from duet_core.data.schema import Schema
from duet_core.data.tensors import HISTORY, KNOWN
from duet_core.errors import listing
from duet_core.tables.files.sources import Source
from duet_core.tables.future import known_ahead
from duet_core.tables.grid.gaps import in_entities
from duet_core.tables.grid.table import Table
from duet_core.tables.options import TableOptions, checked
from duet_core.tables.reader import read_table
from duet_core.tables.windowing import latest_windows
from duet_export.backends.runner import LoadedModel
from duet_export.runtime import arrays, bounds
from duet_export.runtime.results import TableForecast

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
    future: Source | None = None


def forecast_table(
    model: LoadedModel, source: Source, options: TableOptions, request: Request
) -> TableForecast:
    metadata = model.metadata
    table = read_table(source, options, metadata.table)
    channels = reported_channels(table, metadata.table, request.target)
    if request.levels:
        bounds.check_levels(metadata, request.levels, request.horizon, channels)
    windows = latest_windows(table, metadata.model.lookback)
    entities = np.searchsorted(table.bounds, windows.starts, "right") - 1
    inputs, steps = windows.inputs(), arrays.count_steps(metadata, request.horizon)
    known = known_ahead(table, entities, windows.lookback, steps, request.future)
    if known is not None:
        inputs[KNOWN] = known
    forecast = arrays.predict(model, inputs, request.horizon)
    history, observed = inputs[HISTORY], windows.history_observed()
    bands = {
        level: bounds.around(metadata, forecast.copy(), history, level, observed)
        for level in sorted(request.levels)
    }
    result = TableForecast(table, entities, channels, history, forecast, bands)
    _note_ended_entities(result)
    if bands and observed is not None:
        _note_filled_bands(result, observed, metadata.model.horizon)
    return result


def _note_ended_entities(result: TableForecast) -> None:
    table = result.table
    if table.entities is None or table.axis.unit == "row":
        return
    last_ticks, latest = table.last_ticks[result.entities], table.last_ticks.max()
    ended = np.flatnonzero(last_ticks + result.forecast.shape[1] * table.axis.step <= latest)
    if len(ended):
        shown = ended[:_MOST_NAMED]
        names = table.entities.names[result.entities[shown]]
        pairs = zip(names, table.axis.texts(last_ticks[shown]), strict=True)
        log.warning(
            "the table runs to %s, so these entities' forecasts lie wholly in its past: %s%s",
            table.axis.describe(latest),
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
            entities = result.entities[cells.any(1)]
            log.warning(
                "the intervals of %s%s are %s, as recent rows are filled in",
                *(listing(names[cells.any(0)]), in_entities(table, entities), outcome),
            )


def table_options(
    given: TableOptions | None, id_column: str | None, time_column: str | None
) -> TableOptions:
    options = checked(given)
    if id_column is None and time_column is None:
        return options
    return replace(
        options,
        id_column=id_column or options.id_column,
        time_column=time_column or options.time_column,
    )
