"""From a frame to a verified forecaster in one call."""

from dataclasses import replace
from typing import Unpack

from duet_core.keywords import public
from duet_core.logs import showing_warnings
from duet_core.model.devices import torch_device
from duet_core.preparation.request import FitKeywords, Request, fit_request
from duet_core.preparation.untrained import untrained_model
from duet_core.tables import Source, Table
from duet_core.training.checkpoint import Checkpoint
from duet_core.training.kept_windows import keep_for_parity
from duet_core.training.train import train_as_requested
from duet_core.tuning.run import search
from duet_export.formats.file import ModelFile
from duet_export.runtime.forecaster import Forecaster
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
