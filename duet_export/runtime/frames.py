"""Forecasting past the end of a table, with a forecast for each of its entities."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from duet_core import tables
from duet_core.data import padding
from duet_core.data.arrays import (
    HISTORY,
    KNOWN,
    Booleans,
    Floats,
    Forecast,
    Integers,
    interval_quantiles,
    named,
)
from duet_core.data.limits import InputCheck
from duet_core.data.names import locate
from duet_core.errors import ConfigError, DataError
from duet_core.logs import export_log
from duet_core.messages import listing, option
from duet_core.scoring.ranges import RangeCheck
from duet_core.scoring.scorer import QuantileRequest
from duet_core.tables import Table
from duet_export.backends.runner import LoadedModel
from duet_export.formats.file import ModelFile
from duet_export.formats.metadata import Metadata
from duet_export.runtime import arrays, bounds, columns, explain
from duet_export.runtime.inputs import Inputs, count_steps, padded
from duet_export.runtime.request import ForecastRequest


@dataclass(frozen=True, kw_only=True)
class TableForecast:
    """The forecast of a table. Its arrays have a window for each of `entities`."""

    model: LoadedModel
    file: ModelFile
    table: Table
    entities: Integers  # The numbers of the table's entities that were forecast.
    channels: list[int]  # The places of the channels to report.
    inputs: Inputs
    forecast: Forecast
    asked: QuantileRequest  # The intervals and quantiles to report.

    @property
    def steps(self) -> int:
        """The number of steps that were forecast."""
        return int(self.forecast.point.shape[1])

    @property
    def ids(self) -> "pd.Index[Any] | None":
        """The names of the entities that were forecast, or None outside a panel."""
        return None if self.table.ids is None else self.table.ids[self.entities]

    def windows_of(self, ids: object) -> list[int]:
        """Return the windows of one entity or of several. A tuple in a list is one entity's ids."""
        if self.ids is None:
            raise ConfigError(
                f"{option('ids')} needs a panel: name its column with {option('id_column')}"
            )
        is_several = isinstance(ids, Iterable) and not isinstance(ids, str)
        wanted: Iterable[Any] = ids if is_several else [ids]  # type: ignore[assignment]
        # An entity with several id columns has their values, joined like this, as its name.
        names = [
            " / ".join(map(str, key)) if isinstance(key, tuple) else str(key) for key in wanted
        ]
        if not names:
            raise ConfigError(f"{option('ids')} names no entity")
        return locate(names, [str(name) for name in self.ids], "entity")

    def times(self, steps: Integers) -> "pd.Index[Any]":
        """Return the times that lie `steps` after each entity's last row, entity by entity."""
        axis = self.table.axis
        origins = self.table.last_ticks[self.entities]
        if axis.unit == "row":
            # Without times, steps count from the forecast's start.
            origins = np.zeros_like(origins)
        ticks = origins[:, None] + steps.astype(np.int64) * axis.step
        return axis.times(ticks.ravel())

    def _key_columns(self) -> columns.Columns:
        """Return the ids and the time of each row of the forecast."""
        ids = columns.entity_columns(self.table, self.entities.repeat(self.steps))
        times = tables.times_as_given(self.table, self.times(np.arange(1, self.steps + 1)))
        return [*ids, (columns.time_name(self.table), times)]

    def _columns(self) -> dict[str, Any]:
        values = columns.value_columns(self.table, self.channels, self.forecast.point)
        bands = columns.bound_columns(self.table, self.channels, self.forecast, self.asked)
        return columns.named_once([*self._key_columns(), *values, *bands])

    def frame(self) -> pd.DataFrame:
        """Return a row for each entity and step, with a column for each channel and band."""
        return columns.as_frame(self._columns())

    def explained(self, with_bands: bool = False) -> pd.DataFrame:
        """Return a row for each channel, entity and step, with the forecast and its parts."""
        season, _ = self.table.axis.seasons
        parts = explain.parts(self.model, self.file, self.inputs, self.steps, season)
        if with_bands:
            parts.update(columns.bands_by_suffix(self.forecast, self.asked))
        keys = self._key_columns()
        frames = []
        for channel in self.channels:
            names = np.full(len(self.entities) * self.steps, self.table.channels[channel], object)
            values = [(name, part[..., channel].ravel()) for name, part in parts.items()]
            by_name = columns.named_once([*keys, ("channel", names), *values])
            frames.append(columns.as_frame(by_name))
        return pd.concat(frames, ignore_index=True)

    def like(self, source: Any, frame: pd.DataFrame | None = None) -> Any:
        """Return the forecast, or another `frame` of it, in the library that `source` is of."""
        if tables.is_polars(source):
            return columns.as_polars(
                self._columns() if frame is None else frame, self.table, source
            )
        return self.frame() if frame is None else frame


def forecast_table(
    model: LoadedModel, file: ModelFile, check: InputCheck, table: Table, request: ForecastRequest
) -> TableForecast:
    """Forecast past the end of each entity of a table that was read for this model."""
    metadata = model.metadata
    steps = count_steps(metadata, request.horizon)
    channels = table.reported(request.target)
    asked = _bands_to_report(metadata, request, channels)

    entities, inputs = _latest_inputs(metadata, check, table, steps, request.future)
    history = inputs.arrays[HISTORY]
    check.check_history(history)
    ranges = RangeCheck(table, check.task)
    ranges.add(entities, history, inputs.arrays.get(KNOWN), inputs.observed)
    ranges.warn()

    quantile_levels = [*asked.quantiles, *interval_quantiles(asked.levels)]
    forecast = arrays.forecast(model, inputs, steps, quantile_levels)
    if forecast.sums and not (request.sums or metadata.model.shows_quantiles):
        forecast = replace(forecast, sums={})
    result = TableForecast(
        model=model,
        file=file,
        table=table,
        entities=entities,
        channels=channels,
        inputs=inputs,
        forecast=forecast,
        asked=asked,
    )
    _note_ended_entities(result)
    if quantile_levels:
        _note_filled_bands(result)
    return result


def _bands_to_report(
    metadata: Metadata, request: ForecastRequest, channels: list[int]
) -> QuantileRequest:
    """Check the request's levels and quantiles. Without quantiles, it gets those of the model."""
    config = metadata.model
    horizon = request.horizon
    levels = sorted(set(bounds.as_levels(request.level)))
    if levels:
        bounds.check_levels(metadata, levels, horizon, channels)
    if request.quantiles is not None or request.sums:
        quantiles = bounds.chosen_quantiles(metadata, request.quantiles, horizon, request.sums)
        return QuantileRequest(levels, sorted(quantiles))
    if config.shown_quantiles and count_steps(metadata, horizon) > config.horizon:
        export_log.warning(
            "quantiles end at the trained horizon of %d steps, so none are given", config.horizon
        )
        return QuantileRequest(levels, [])
    return QuantileRequest(levels, list(config.shown_quantiles))


def _latest_inputs(
    metadata: Metadata, check: InputCheck, table: Table, steps: int, future: tables.Source | None
) -> tuple[Integers, Inputs]:
    """Return the entities that can be forecast, and the window that ends each of them."""
    config = metadata.model
    windows = tables.latest_windows(table, config.lookback, horizon=steps, season=check.task.season)
    known, is_usable = tables.known_ahead(table, windows.entities(), config.lookback, steps, future)
    if known is not None:
        is_usable &= _within_range(check, table, windows.entities(), known, is_usable)
        if not is_usable.all():
            windows = windows[np.flatnonzero(is_usable)]
            known = known[is_usable]
    real_rows = None if windows.padding is None else windows.real_rows()
    inputs = Inputs(named(windows.past(), known), windows.history_observed(), real_rows)
    return windows.entities(), padded(config, inputs)


def _within_range(
    check: InputCheck, table: Table, entities: Integers, known: Floats, is_usable: Booleans
) -> Booleans:
    """Mark the entities whose known numbers the model can follow.

    Any other usable entity is an error, unless the options say to skip it.
    """
    beyond = check.beyond_range(known) & is_usable[:, None, None]
    is_refused = beyond.any(axis=(1, 2))
    if is_refused.any():
        where = table.in_entities(entities[is_refused])
        reason = f"no forecast{where}: {check.describe_beyond(known, beyond)}"
        if not (is_usable & ~is_refused).any():
            raise DataError(reason)
        if not table.options.skip_invalid:
            raise DataError(f"{reason}. {tables.advice_on_skipping(table)}")
        export_log.warning("%s", reason)
    return np.asarray(~is_refused)


def _note_ended_entities(result: TableForecast) -> None:
    """Name the entities that ended so early that their whole forecast lies in the table's past."""
    table = result.table
    if table.entities is None or table.axis.unit == "row":
        return
    origins = table.last_ticks[result.entities]
    table_end = table.last_ticks.max()
    has_ended = origins + result.steps * table.axis.step <= table_end
    if has_ended.any():
        export_log.warning(
            "the table runs to %s, and the rows%s end by %s, so that forecast lies in its past",
            table.axis.describe(table_end),
            table.in_entities(result.entities[has_ended]),
            table.axis.describe(origins[has_ended].max()),
        )


def _note_filled_bands(result: TableForecast) -> None:
    """Name the series whose bands filled cells have widened, or left empty."""
    observed = result.inputs.observed
    real_rows = result.inputs.real_rows
    if observed is None:
        return
    config = result.model.metadata.model
    if real_rows is not None:
        observed = observed | padding.is_padding(config.lookback, real_rows)
    channels = result.channels
    spread = padding.history_std(result.inputs.arrays[HISTORY], observed, config.horizon)
    is_empty = np.isnan(spread)[:, 0, channels]
    is_widened = ~observed[..., channels].all(axis=1) & ~is_empty
    names = np.array(result.table.channels)[channels]
    for series, outcome in ((is_widened, "widened"), (is_empty, "left empty")):
        if series.any():
            export_log.warning(
                "the intervals of %s%s are %s, as recent rows are filled in",
                listing(names[series.any(axis=0)]),
                result.table.in_entities(result.entities[series.any(axis=1)]),
                outcome,
            )
