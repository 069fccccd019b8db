"""Tables in, forecast frames out."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from duet_core.data.arrays import Booleans
from duet_core.data.forecast import interval_quantiles
from duet_core.data.intervals import own_spread
from duet_core.data.padding import is_padding
from duet_core.errors import listing
from duet_core.scoring.ranges import RangeCheck
from duet_core.scoring.scorer import Asked
from duet_core.table_options import TableOptions
from duet_core.tables import Source, known_ahead, latest_windows, pad_short_entities, read_table
from duet_export.backends.runner import LoadedModel
from duet_export.formats.metadata import Metadata
from duet_export.runtime import arrays, bounds
from duet_export.runtime.predictor import ModelPredictor
from duet_export.runtime.results import TableForecast

log = logging.getLogger(__name__)

_MOST_NAMED = 20


@dataclass(frozen=True)
class Request:
    """What to forecast from a table."""

    horizon: int | None
    levels: list[float]
    target: str | Sequence[str] | None
    future: Source | None = None
    quantiles: Sequence[float] | str | None = None  # None gives any that the model learned


def forecast_table(
    model: LoadedModel, source: Source, options: TableOptions, request: Request
) -> TableForecast:
    """Read a table, and forecast past the end of each of its entities."""
    metadata = model.metadata
    shares = _quantiles(metadata, request)
    table = pad_short_entities(read_table(source, options, metadata.table), metadata.model.lookback)
    channels = table.reported(request.target)
    if request.levels:
        bounds.check_levels(metadata, request.levels, request.horizon, channels)
    windows = latest_windows(table, metadata.model.lookback)
    entities = np.searchsorted(table.offsets, windows.starts, "right") - 1
    steps, levels = arrays.count_steps(metadata, request.horizon), sorted(set(request.levels))
    known, whole = known_ahead(table, entities, windows.lookback, steps, request.future)
    if known is not None and not whole.all():
        windows, entities, known = windows[np.flatnonzero(whole)], entities[whole], known[whole]
    history, observed = windows.history(), windows.history_observed()
    check = RangeCheck(table, metadata.task)
    check.add(entities, history, known, observed)
    check.warn()
    forecast = ModelPredictor(model).forecast(
        history,
        steps,
        known=known,
        observed=observed,
        real_rows=None if windows.padding is None else windows.real_rows(),
        quantiles=[*shares, *interval_quantiles(levels)],
    )
    result = TableForecast(table, entities, channels, history, forecast, Asked(levels, shares))
    _note_ended_entities(result)
    if (levels or shares) and observed is not None:
        not_filled = observed | is_padding(windows.lookback, windows.real_rows())
        _note_filled_bands(result, not_filled, metadata.model.horizon)
    return result


def _quantiles(metadata: Metadata, request: Request) -> list[float]:
    """Return the quantiles to report."""
    config = metadata.model
    if request.quantiles is not None:
        return sorted(bounds.chosen_quantiles(metadata, request.quantiles, request.horizon))
    if config.quantiles and arrays.count_steps(metadata, request.horizon) > config.horizon:
        log.warning(
            "quantiles end at the trained horizon of %d steps, so none are given", config.horizon
        )
        return []
    return list(config.quantiles)


def _note_ended_entities(result: TableForecast) -> None:
    table = result.table
    if table.entities is None or table.axis.unit == "row":
        return
    last_ticks, latest = table.last_ticks[result.entities], table.last_ticks.max()
    ended = np.flatnonzero(last_ticks + result.steps * table.axis.step <= latest)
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
                *(listing(names[cells.any(0)]), table.in_entities(entities), outcome),
            )
