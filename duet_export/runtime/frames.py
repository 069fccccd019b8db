"""Tables in, and forecast frames out in the library and the types that they came in."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from duet_core import tables
from duet_core.data.arrays import Booleans, Float32, Floats, Forecast, Integers, interval_quantiles
from duet_core.data.bands import history_std
from duet_core.data.limits import InputCheck
from duet_core.data.names import match_key
from duet_core.data.windows import is_padding
from duet_core.errors import DataError
from duet_core.files import PathLike, holds_something, of_another_kind
from duet_core.logs import export_log
from duet_core.messages import listing
from duet_core.scoring.ranges import RangeCheck
from duet_core.scoring.scorer import QuantileRequest
from duet_core.table_options import checked
from duet_core.tables import Source, Table
from duet_export.backends.runner import LoadedModel
from duet_export.formats.file import ModelFile
from duet_export.formats.metadata import Metadata
from duet_export.runtime import arrays, bounds, explain
from duet_export.runtime.arrays import ModelPredictor

Columns = list[tuple[str, Any]]


@dataclass(frozen=True)
class TableForecast:
    """One forecast for each of `entities`; arrays are `[entities, steps, channels]`."""

    table: Table
    entities: Integers
    channels: list[int]  # those to report
    history: Float32
    forecast: Forecast
    asked: QuantileRequest  # the intervals and quantiles to report
    parts: Callable[[], dict[str, Any]]  # gives what `explain.parts` does

    @property
    def steps(self) -> int:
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
        times = tables.times_as_given(table, self.times(np.arange(1, horizon + 1)))
        ids = entity_columns(table, self.entities.repeat(horizon))
        values = value_columns(table, self.channels, self.forecast.point)
        bands = bound_columns(table, self.channels, self.forecast, self.asked)
        return named_once([*ids, (time_name(table), times), *values, *bands])

    def frame(self) -> pd.DataFrame:
        return as_frame(self._columns())

    def explained(self) -> pd.DataFrame:
        """Return a row for each channel and step, with the forecast and its parts."""
        columns, parts, rows = list(self._columns().items()), self.parts(), []
        keys = columns[: 1 + len(entity_columns(self.table, self.entities))]  # the ids and the time
        for channel in self.channels:
            own = [(name, one[..., channel].ravel()) for name, one in parts.items()]
            names = np.full(len(own[0][1]), self.table.channels[channel], object)
            rows.append(as_frame(named_once([*keys, ("channel", names), *own])))
        return pd.concat(rows, ignore_index=True)

    def like(self, source: Any, frame: pd.DataFrame | None = None) -> Any:
        """Return the forecast, or another `frame`, in the library and with the ids of `source`."""
        if not tables.is_polars(source):
            return self.frame() if frame is None else frame
        import polars

        columns = self._columns() if frame is None else frame
        result = polars.DataFrame({name: _for_polars(one) for name, one in columns.items()})
        # Categories and enumerations come through Arrow as text.
        keys = self.table.entities.keys if self.table.entities else ()
        ids = {match_key(name): name for name in keys}
        given = {match_key(n): kind for n, kind in source.collect_schema().items()} if ids else {}
        types: Any = {name: given[key] for key, name in ids.items() if key in given}
        return result.cast(types) if types else result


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
    if table.axis.unit != "row" and table.time_column is not None:
        return table.time_column
    return "step" if "step" not in table.channels else "forecast step"


def entity_columns(table: Table, entities: Integers) -> Columns:
    keys = {} if table.entities is None else table.entities.keys
    return [(name, values.take(entities)) for name, values in keys.items()]


def value_columns(table: Table, channels: list[int], values: Floats, suffix: str = "") -> Columns:
    return [(table.channels[index] + suffix, values[..., index].ravel()) for index in channels]


def bound_columns(
    table: Table, channels: list[int], forecast: Forecast, asked: QuantileRequest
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


def forecast_table(
    model: LoadedModel,
    file: ModelFile,
    source: Source,
    *,
    future: Source | None = None,
    horizon: int | None = None,
    level: float | Sequence[float] | None = None,
    quantiles: Sequence[float] | str | None = None,
    sums: bool = False,
    target: str | Sequence[str] | None = None,
    table: Any = None,
    **options: Any,
) -> TableForecast:
    """Read a table, and forecast past the end of each of its entities."""
    metadata, levels = model.metadata, sorted(set(bounds.as_levels(level)))
    quantile_levels = _quantiles(metadata, quantiles, horizon, sums)
    table = tables.read_table(source, checked(table, **options), metadata.table)
    table = tables.pad_short_entities(table, metadata.model.lookback, metadata.model.is_seasonal)
    channels = table.reported(target)
    if levels:
        bounds.check_levels(metadata, levels, horizon, channels)
    windows = tables.latest_windows(table, metadata.model.lookback)
    entities = np.searchsorted(table.offsets, windows.starts, "right") - 1
    steps = arrays.count_steps(metadata, horizon)
    known, whole = tables.known_ahead(table, entities, windows.lookback, steps, future)
    limits = InputCheck(metadata.task)
    if known is not None:
        whole &= _within_range(limits, table, entities, known, whole)
        windows, entities, known = windows[np.flatnonzero(whole)], entities[whole], known[whole]
    limits.check_history(windows.past())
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
        quantiles=[*quantile_levels, *interval_quantiles(levels)],
    )
    if not (sums or metadata.model.shows_quantiles):
        forecast = replace(forecast, sums={})
    asked = QuantileRequest(levels, quantile_levels)
    parts = partial(explain.parts, model, file, history, known, steps, table.axis.seasons[0])
    result = TableForecast(table, entities, channels, history, forecast, asked, parts)
    _note_ended_entities(result)
    if (levels or quantile_levels) and observed is not None:
        not_filled = observed | is_padding(windows.lookback, windows.real_rows())
        _note_filled_bands(result, not_filled, metadata.model.horizon)
    return result


def _within_range(
    limits: InputCheck, table: Table, entities: Integers, known: Floats, whole: Booleans
) -> Booleans:
    """Mark the entities whose known numbers the model can follow. Others need --skip-invalid."""
    beyond = limits.beyond_range(known) & whole[:, None, None]
    if (refused := beyond.any((1, 2))).any():
        where = table.in_entities(entities[refused])
        reason = f"no forecast{where}: {limits.describe_beyond(known, beyond)}"
        if not (whole & ~refused).any():
            raise DataError(reason)
        if not table.options.skip_invalid:
            raise DataError(f"{reason}. To forecast the other entities, pass --skip-invalid")
        export_log.warning("%s", reason)
    return np.asarray(~refused)


def _quantiles(metadata: Metadata, asked: Any, horizon: int | None, sums: bool) -> list[float]:
    config = metadata.model
    if asked is not None or sums:
        return sorted(bounds.chosen_quantiles(metadata, asked, horizon, sums))
    if config.shown_quantiles and arrays.count_steps(metadata, horizon) > config.horizon:
        export_log.warning(
            "quantiles end at the trained horizon of %d steps, so none are given", config.horizon
        )
        return []
    return list(config.shown_quantiles)


def _note_ended_entities(result: TableForecast) -> None:
    table = result.table
    if table.entities is None or table.axis.unit == "row":
        return
    last_ticks, latest = table.last_ticks[result.entities], table.last_ticks.max()
    ended = np.flatnonzero(last_ticks + result.steps * table.axis.step <= latest)
    if len(ended):
        export_log.warning(
            "the table runs to %s, and the rows%s end by %s, so that forecast lies in its past",
            *(table.axis.describe(latest), table.in_entities(result.entities[ended])),
            table.axis.describe(last_ticks[ended].max()),
        )


def _note_filled_bands(result: TableForecast, observed: Booleans, horizon: int) -> None:
    table, channels = result.table, result.channels
    names = np.array(table.channels)[channels]
    empty = np.isnan(history_std(result.history, observed, horizon))[:, 0, channels]
    widened = ~observed[..., channels].all(1) & ~empty
    for cells, outcome in ((widened, "widened"), (empty, "left empty")):
        if cells.any():
            entities = result.entities[cells.any(1)]
            export_log.warning(
                "the intervals of %s%s are %s, as recent rows are filled in",
                *(listing(names[cells.any(0)]), table.in_entities(entities), outcome),
            )


def check_is_forecast(path: PathLike, form: str, names: Any = (), rows: float = 0) -> None:
    """Refuse to replace a table that is no forecast. A usual one has these `names` and `rows`.

    A bare forecast has its table's very columns, but few rows, of float32 values in full.
    """
    if not holds_something(path):
        return
    readers: dict[str, Any] = {"parquet": pd.read_parquet, "json": pd.read_json}
    try:
        old = readers.get(form, partial(pd.read_csv, sep="\t" if form == "tsv" else ","))(path)
    except (ValueError, OSError) as error:
        raise of_another_kind(path, "forecast") from error
    values = old.select_dtypes("floating").to_numpy().ravel()[:1000].astype(str).astype(float)
    is_float32 = np.allclose(values.astype(np.float32).astype(str).astype(float), values, 1e-12, 0)
    is_alike = set(old) <= set(names) and len(old) == rows
    digits = 6 if is_alike else 7  # which hardly any table's float32 values exceed
    is_full = not np.allclose([float(f"{one:.{digits}g}") for one in values], values, 1e-12, 0)
    is_bare = len(old) <= 2 * rows and is_float32 and (is_full or (is_alike and not values.any()))
    suffixed = filter(None, (re.fullmatch(r"(.*)-(lo|hi|q)-[\d.]+", str(one)) for one in old))
    has_bounds = any(found[1] in old for found in suffixed)
    is_backtest = "cutoff" in old and any(f"{one}-actual" in old for one in old)
    is_backtest |= {"channel", "forecast", "level", "season"} <= set(old)  # or an explanation
    if not ((is_bare and len(values)) or has_bounds or is_backtest):
        raise of_another_kind(path, "forecast")
