"""From a frame to a verified forecaster in one call."""

import importlib
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import pandas as pd

from duet_core.config import flags
from duet_core.errors import ConfigError, DataError
from duet_core.keywords import public
from duet_core.logs import export_log, showing_warnings
from duet_core.model.devices import torch_device
from duet_core.preparation.request import FitKeywords, Request, fit_request
from duet_core.preparation.untrained import untrained_model
from duet_core.scoring.backtest import BacktestOptions
from duet_core.scoring.predictor import forecast_windows
from duet_core.table_options import USUAL_IDS, TableOptions, checked
from duet_core.tables import Source, Table, is_polars, read_table, rereadable
from duet_core.training.checkpoint import Checkpoint
from duet_core.training.kept_windows import keep_for_parity
from duet_core.training.train import train_as_requested
from duet_core.tuning.run import search
from duet_export.formats.file import ModelFile
from duet_export.runtime.forecaster import Forecaster, loaded_model
from duet_export.workflows.evaluate import backtest_frame, backtests
from duet_export.workflows.pipeline import GraphOptions, checkpoint_source, gated_graph


@public
def fit(
    frame: Source, horizon: int, *, minutes: float | None = None, **keywords: Unpack[FitKeywords]
) -> Forecaster:
    """Return a forecaster that has learned from all rows, and has passed the parity gate.

    It forecasts `[horizon, channels]` from `[lookback, channels]`. No file is written. The other
    keywords are those of `duet_core.train` and, with `minutes`, those of `duet_core.tune`.

    Args:
        frame: A pandas or Polars frame, a Series or a path. A column named `unique_id` or
            `item_id` makes it a panel.
        horizon: The steps to forecast.
        minutes: With 0, nothing is trained. With more, several models are tried for so long.
            Without it, one model is trained to its end.

    Raises:
        ConfigError: A keyword is unknown or invalid, or would have no effect on this model.
        DataError: The table cannot be read as it is.
        ParityError: The exported graph does not give the trained model's forecasts.
    """
    return fit_as_requested(frame, fit_request(horizon, minutes=minutes, **keywords))


def fit_as_requested(frame: Source | Table, request: Request) -> Forecaster:
    """Do what `fit` does, for a call that has been parsed. A table comes from `read_for_fit`."""
    with showing_warnings():
        model = _checkpoint(frame, request)
    options = GraphOptions("onnxruntime", "fp32")
    graph = gated_graph(checkpoint_source(model, options), options)
    return Forecaster(ModelFile("onnx", graph.content, fitted=model.to_bytes()), None, None)


def _checkpoint(frame: Source | Table, request: Request) -> Checkpoint:
    if request.trains_nothing and request.init is None:
        return _untrained(frame, request)
    if request.search is None:
        return train_as_requested(frame, None, request)
    searched = search(frame, None, request)
    return searched.refitted or searched.chosen


def _untrained(frame: Source | Table, request: Request) -> Checkpoint:
    """Return the model that `duet_export.forecast` runs, with real windows for its gate."""
    torch_device(request.device)  # Nothing runs there, but a device that is absent is a mistake.
    model, dataset = untrained_model(frame, request)
    return replace(
        Checkpoint.from_arrays(model),
        validation=keep_for_parity(dataset.all_windows(model.config)),
        permissions=dataset.permissions,
    )


def _with_table(keywords: dict[str, Any]) -> dict[str, Any]:
    """Gather the table options under `table`."""
    plain = {name: keywords[name] for name in keywords.keys() & flags(TableOptions)}
    table = checked(keywords.get("table"), **plain)
    if not (table.id_column or table.series_column):
        table = replace(table, id_column=USUAL_IDS)
    return {name: one for name, one in keywords.items() if name not in plain} | {"table": table}


def cross_validate(
    frame: Source, horizon: int, *, folds: int = 3, level: Any = (), **keywords: Any
) -> Any:
    """Fit at each of `folds` cutoffs, a horizon apart, and give the forecasts and outcomes.

    The frame has the columns of `evaluate --forecasts`. The other keywords are those of `fit`.
    """
    if not all(isinstance(one, int | np.integer) and one > 0 for one in (folds, horizon)):
        raise ConfigError(f"folds and horizon are whole and above 0; got {folds!r}, {horizon!r}")
    keywords, source, parts = _with_table(keywords), rereadable(frame), []
    table = keywords["table"]
    known = np.atleast_1d(keywords.get("known") or []).tolist()
    steps = keywords.pop("rows", None) or read_table(source(), table, known=known).steps
    if steps <= folds * horizon + 3:
        raise DataError(f"{folds} folds of {horizon} steps leave too few of {steps} rows to fit on")
    for rows in range(steps - folds * horizon, steps, horizon):
        model = loaded_model(fit(source(), horizon, rows=rows, **keywords))
        options = BacktestOptions(part="test", split=(0, 0, 1), rows=rows + horizon)
        (test,) = backtests([model], source(), table, options, level)
        own, shown = test.selection, model.metadata.model.shown_quantiles
        asked = replace(test.asked, quantiles=shown)
        windows = own.windows[np.flatnonzero(own.table.step_of_row[own.origins] == rows)]
        if len(absent := np.setdiff1d(own.table.entity_of_row, windows.entities())):
            export_log.warning("a fold has too few rows%s", own.table.in_entities(absent))
        made = forecast_windows(test.predictor, windows, asked.all_quantiles)
        parts.append(backtest_frame(own, asked, windows, made))
    result = pd.concat(parts, ignore_index=True)
    return importlib.import_module("polars").from_pandas(result) if is_polars(frame) else result
