"""`cross_validate` fits at several cutoffs, and lays the forecasts out as statsforecast does."""

import importlib
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple, Unpack

import numpy as np
import pandas as pd

from duet_core.data.arrays import Floats, Forecast, Integers
from duet_core.data.windows import FEWEST_ROWS, Windows
from duet_core.errors import ConfigError, DataError
from duet_core.extras import require_extras
from duet_core.keywords import public
from duet_core.logs import each_note_once, export_log, showing_warnings
from duet_core.messages import option
from duet_core.preparation.reading import read_for_fit
from duet_core.preparation.request import FitKeywords, Request, fit_request
from duet_core.scoring.backtest import read_for
from duet_core.scoring.predictor import forecast_windows
from duet_core.scoring.scorer import QuantileRequest
from duet_core.tables import Source, Table, is_polars, rereadable, times_as_given, windows_over
from duet_export.runtime import bounds, columns
from duet_export.runtime.arrays import ModelPredictor
from duet_export.runtime.forecaster import Forecaster, loaded_model
from duet_export.workflows.forecast import untrained_forecaster

# The forecasts' column has the model's name, by which utilsforecast reports its scores.
MODEL_NAME = "DUET"


@public
def cross_validate(
    frame: Source,
    horizon: int,
    *,
    folds: int = 3,
    level: bounds.Levels = None,
    minutes: float | None = None,
    **keywords: Unpack[FitKeywords],
) -> Any:
    """Fit at each of several cutoffs, a horizon apart, and give each forecast beside its outcome.

    Cutoffs count back from each entity's own last row, so the last fold ends there. An entity with
    too few rows before a cutoff is left out of that fold, and named in a warning. The other
    keywords are those of `fit`.

    Args:
        frame: A pandas or Polars frame, a Series or a path. A column named `unique_id` or
            `item_id` makes it a panel.
        horizon: The steps to forecast.
        folds: The number of cutoffs.
        level: One or several intervals in percent. 80 adds `DUET-lo-80` and `DUET-hi-80`.
        minutes: As for `fit`. With 0, nothing is trained, and the `cpu` extra is enough.

    Returns:
        A frame of the same library, with a row for each series, cutoff and step. Its columns are
        `unique_id`, `ds`, `cutoff` (the history's last time), `y` (the outcome, or NaN where it is
        absent), `DUET`, the bounds, and any `quantiles` as `DUET-q-10`. `unique_id` names the
        entity, or the channel outside a panel, or both as "ENTITY / CHANNEL".

    Raises:
        ConfigError: A keyword is unknown or invalid.
        DataError: The table cannot be read as it is, or is too short for so many folds.
    """
    for name, count in {"folds": folds, "horizon": horizon}.items():
        if isinstance(count, bool) or not isinstance(count, Integral) or count < 1:
            raise ConfigError(f"{option(name)} takes a whole number above 0, got {count!r}")
    levels = sorted(set(bounds.as_levels(level)))
    request = fit_request(horizon, minutes=minutes, **keywords)
    # `rows` cuts the table before the folds do, so no fit is to apply it again.
    steps = request.data.rows
    request = replace(request, data=replace(request.data, rows=None))
    open_source = rereadable(frame)

    with showing_warnings(), each_note_once():
        table = _read(open_source(), request)
        table.check_rows(steps)
        longest = int(_lengths(table, steps).max())
        if longest - folds * horizon < FEWEST_ROWS:
            raise DataError(
                f"{folds} folds of {horizon} steps leave too few of {longest} rows to fit on"
            )
        parts = []
        for rows_left in range(folds * horizon, 0, -horizon):
            fold = _Fold(steps, rows_left)
            with _fitted(fold.history_of(table), request) as forecaster:
                parts.append(_forecast_fold(forecaster, open_source(), request, fold, levels))

    # Each part is indexed by its series' numbers, and the folds are in order of time.
    result = pd.concat(parts).sort_index(kind="stable").reset_index(drop=True)
    if is_polars(frame):
        return importlib.import_module("polars").from_pandas(result)
    return result


class _Fold(NamedTuple):
    """Where one fold cuts each entity of a table."""

    steps: int | None  # Only so many of the table's first time steps are used, if it is given.
    rows_left: int  # So many of each entity's rows follow the cutoff.

    def rows_before_cutoff(self, table: Table) -> Integers:
        """Count each entity's rows up to the cutoff. It is negative for a shorter entity."""
        return _lengths(table, self.steps) - self.rows_left

    def history_of(self, table: Table) -> Table:
        """Return the table as it was at the cutoff."""
        rows = self.rows_before_cutoff(table)
        has_begun = rows > 0
        if not has_begun.all():
            table = table.take_entities(np.flatnonzero(has_begun))
        history = table.between(np.zeros_like(rows[has_begun]), rows[has_begun])
        return replace(history, ahead=None)


def _lengths(table: Table, steps: int | None) -> Integers:
    """Count each entity's rows within the table's first time steps."""
    if steps is None:
        return table.lengths
    first_steps = table.step_of_row[table.offsets[:-1]]
    return np.asarray(np.clip(steps - first_steps, 0, table.lengths))


def _read(source: Source, request: Request) -> Table:
    if request.init is None:
        return read_for_fit(source, request)
    with require_extras():
        from duet_core.training.checkpoint import Checkpoint

    earlier = Checkpoint.load(request.init)
    return read_for_fit(source, request, (earlier.config, earlier.schema))


def _fitted(history: Table, request: Request) -> Forecaster:
    if request.trains_nothing and request.init is None:
        forecaster, _ = untrained_forecaster(history, request)
        return forecaster
    with require_extras():
        # Only training needs PyTorch.
        from duet_export.workflows.fit import fit_as_requested

    return fit_as_requested(history, request)


def _forecast_fold(
    forecaster: Forecaster, source: Source, request: Request, fold: _Fold, levels: list[float]
) -> pd.DataFrame:
    """Return the rows of one fold, indexed by the number of their series."""
    model = loaded_model(forecaster)
    task = model.metadata.task
    # A model has its own codes for categories and its own padding, so it reads the table itself.
    table = read_for(task, source, request.data.table)
    channels = table.reported(None)
    if levels:
        bounds.check_levels(model.metadata, levels, channels=channels)
    quantile_levels = model.metadata.model.quantiles if "quantiles" in request.settings else ()
    asked = QuantileRequest(levels, quantile_levels)

    origin_of_row = (table.offsets[:-1] + fold.rows_before_cutoff(table))[table.entity_of_row]
    steps_ahead = np.arange(len(table.cells)) - origin_of_row
    is_forecast = (steps_ahead >= 0) & (steps_ahead < task.horizon)
    windows = windows_over(table, task.lookback, task.horizon, is_forecast, "all")
    if len(windows) == 0:
        raise DataError("a fold has no entity with both a history and an outcome")
    left_out = np.setdiff1d(np.arange(len(table.lengths)), windows.entities())
    if len(left_out):
        export_log.warning("a fold has too few rows%s", table.in_entities(left_out))

    forecast = forecast_windows(ModelPredictor(model), windows, asked.all_quantiles)
    return _as_rows(table, windows, channels, _values(windows, forecast, asked))


def _values(windows: Windows, forecast: Forecast, asked: QuantileRequest) -> dict[str, Floats]:
    """Return each column of values as `[windows, horizon, channels]`, in statsforecast's order."""
    values = {"y": windows.outcomes(), MODEL_NAME: forecast.point}
    for level in reversed(asked.levels):
        values[f"{MODEL_NAME}-lo-{level:g}"], _ = forecast.interval(level)
    for level in asked.levels:
        _, values[f"{MODEL_NAME}-hi-{level:g}"] = forecast.interval(level)
    for quantile_level in asked.quantiles:
        values[f"{MODEL_NAME}-q-{100 * quantile_level:g}"] = forecast.quantiles[quantile_level]
    return values


def _as_rows(
    table: Table, windows: Windows, channels: list[int], values: dict[str, Floats]
) -> pd.DataFrame:
    """Return a row for each window, channel and step, indexed by the number of its series."""
    shape = (len(windows), len(channels), windows.horizon)
    window, channel, step = np.indices(shape).reshape(3, -1)
    series = windows.entities()[window] * len(channels) + channel
    cutoff_rows = windows.last_rows[window]

    def times_of(rows: Integers) -> Any:
        return times_as_given(table, table.axis.times(table.ticks[rows]))

    named_columns = {
        "unique_id": _series_ids(table, channels).take(series),
        "ds": times_of(cutoff_rows + 1 + step),
        "cutoff": times_of(cutoff_rows),
    }
    for name, array in values.items():
        named_columns[name] = array[..., channels].swapaxes(1, 2).ravel()
    return columns.as_frame(named_columns).set_axis(series)


def _series_ids(table: Table, channels: list[int]) -> Any:
    """Return the `unique_id` of each channel of each entity."""
    names = [table.channels[channel] for channel in channels]
    if table.ids is None:
        return pd.Index(names)
    if len(names) > 1:
        return pd.Index([f"{entity} / {name}" for entity in table.ids for name in names])
    id_columns = columns.entity_columns(table, np.arange(len(table.ids)))
    if len(id_columns) > 1:
        return table.ids
    # A single column keeps its type, so that the result can be joined to the user's frame.
    _, ids = id_columns[0]
    return ids
