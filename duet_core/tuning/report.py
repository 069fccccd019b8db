"""The report of `tune`."""

from dataclasses import replace
from typing import TypedDict

from duet_core.data.windows import Windows
from duet_core.scoring.predictor import Predictor
from duet_core.scoring.scorer import QuantileRequest, Scorer
from duet_core.training.checkpoint import Checkpoint
from duet_core.training.run import Run


class ModelRow(TypedDict):
    """One model's line in the report. Its scores are in scaled units, before calibration."""

    name: str
    mse: float | None  # It is None without a window to score, as is the next.
    mae: float | None
    pinball: float | None  # It is None without quantiles.
    lookback: int
    epochs: int | None
    seconds: float | None  # These are the seconds of training.
    latency_ms: float | None  # It is that of one window, and is measured only beside a teacher.


class Teaching(TypedDict):
    """What an outside teacher gave."""

    name: str
    revision: str | None
    weight: float  # This is its share of the result's loss, or 0 if an untaught candidate won.
    labelled_windows: int
    seconds: float  # Labelling took so long.
    validation_windows: int  # The models were scored on so many.
    models: list[ModelRow]  # These are the teacher, its best student, and the best untaught model.


class Tuning(TypedDict):
    """The report of `tune`."""

    output: str
    before_refit: str | None
    model: ModelRow
    held_out: ModelRow | None  # These are its scores on the test part, before a refit learned that.
    candidates: list[ModelRow]
    baselines: list[ModelRow]  # The first repeats the last value.
    validation_windows: int
    seconds: float
    teacher: Teaching | None


def predictor_row(run: Run, name: str, predictor: Predictor, windows: Windows) -> ModelRow:
    """Score anything that forecasts, in the units and on the targets of the run's best model."""
    row = ModelRow(
        name=name,
        mse=None,
        mae=None,
        pinball=None,
        lookback=predictor.lookback,
        epochs=None,
        seconds=None,
        latency_ms=None,
    )
    if not len(windows):
        return row
    best = run.best.model
    scorer = Scorer(windows, best.scaler.std, best.schema.target_channels, ("mse", "mae"))
    errors = scorer.errors(predictor, QuantileRequest(quantiles=best.config.quantiles))
    row["mse"] = errors.loss("mse")
    row["mae"] = errors.loss("mae")
    row["pinball"] = errors.mean_pinball()
    return row


def model_row(
    run: Run, name: str, model: Checkpoint, windows: Windows, seconds: float | None = None
) -> ModelRow:
    """Score one of the run's models."""
    predictor = replace(model, calibration=None).predictor(run.device)
    row = predictor_row(run, name, predictor, windows)
    row["epochs"] = len(model.epochs)
    row["seconds"] = seconds
    return row
