"""Other forecasters on ETTh1, from a frame to a frame, with their test error.

python -m benchmarks.speed --rivals FOLDER   # It needs: pip install neuralforecast lightgbm

Every model forecasts 96 steps from 96, and has its settings chosen on the validation part.
"""

import logging
import pickle
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from benchmarks import boosting, results
from benchmarks.timing import median_seconds
from duet_core import train
from duet_core.data.schema import Split
from duet_core.tables import read_table, windows_in
from duet_export import Forecaster, evaluate, export_onnx
from duet_export.workflows.latency import wall_clock

# This is both the lookback and the horizon.
STEPS = 96

# The papers use the first 20 months: 12 to train on, 4 to validate on, and 4 to test on.
ROWS = 14_400
HELD_OUT_ROWS = 2880
_SPLIT = Split((0.6, 0.2, 0.2), ROWS)

_QUIET = {"enable_progress_bar": False, "logger": False, "enable_model_summary": False}
_EARLY_STOPPING = {"max_steps": 2000, "val_check_steps": 100, "early_stop_patience_steps": 3}
_ITRANSFORMER = {"n_series": 7, "scaler_type": "identity", "windows_batch_size": 32}
_NHITS = {"learning_rate": 1e-3, "windows_batch_size": 256}

# Each of neuralforecast's models is tried with each of these settings.
_CANDIDATES = {
    "iTransformer": [
        {**_ITRANSFORMER, "hidden_size": 128, "d_ff": 128, "learning_rate": 1e-3},
        {**_ITRANSFORMER, "hidden_size": 256, "d_ff": 256, "learning_rate": 3e-4},
    ],
    "NHITS": [{**_NHITS, "scaler_type": "identity"}, {**_NHITS, "scaler_type": "robust"}],
}


class Trained(NamedTuple):
    """A trained forecaster of any kind, and its MSE on the test part in scaled units."""

    model: Any
    test_mse: float


def as_long(frame: pd.DataFrame) -> pd.DataFrame:
    """Give a wide frame the layout and the column names that neuralforecast takes."""
    return frame.melt("date", var_name="unique_id", value_name="y").rename(columns={"date": "ds"})


def train_neural(name: str, scaled: pd.DataFrame) -> Trained:
    """Train each candidate with early stopping, and keep the best on the validation part."""
    from neuralforecast import NeuralForecast, models

    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    validation_end = ROWS - HELD_OUT_ROWS

    def mse_of_part(forecaster: Any, end: int) -> float:
        scored = forecaster.cross_validation(
            as_long(scaled[:end]), n_windows=None, test_size=HELD_OUT_ROWS, use_fitted=True
        )
        return float(np.square(scored[name] - scored["y"]).mean())

    tried = []
    for settings in _CANDIDATES[name]:
        kind = getattr(models, name)
        model = kind(h=STEPS, input_size=STEPS, **_EARLY_STOPPING, **settings, **_QUIET)
        forecaster = NeuralForecast([model], freq="h")
        forecaster.fit(as_long(scaled[:validation_end]), val_size=HELD_OUT_ROWS)
        tried.append(forecaster)
    best = min(tried, key=partial(mse_of_part, end=validation_end))
    return Trained(best, mse_of_part(best, ROWS))


def train_boosted(path: Path, std: np.ndarray) -> Trained:
    """Train LightGBM for the squared error."""
    windows_of = partial(windows_in, read_table(path), STEPS, STEPS, _SPLIT)
    model = boosting.tuned(windows_of("train"), windows_of("validation"), std, power=2)
    test_errors = model.errors(windows_of("test")) / std
    return Trained(model, float(np.square(test_errors).mean()))


def train_duet(path: Path, folder: Path) -> Trained:
    """Train our model with its defaults, and load its ONNX file."""
    checkpoint = train(path, lookback=STEPS, horizon=STEPS, rows=ROWS, split=_SPLIT.shares)
    export_onnx(checkpoint, folder / "duet.onnx")
    forecaster = Forecaster.load(folder / "duet.onnx")
    return Trained(forecaster, evaluate(forecaster, path)["mse"])


def _kept(path: Path, train_model: Callable[[], Trained]) -> Trained:
    """Train a model, unless an earlier run has left it at `path`."""
    if not path.exists():
        path.write_bytes(pickle.dumps(train_model()))
    model, test_mse = pickle.loads(path.read_bytes())
    return Trained(model, test_mse)


def _boosted_forecast(model: boosting.Boosted, frame: pd.DataFrame) -> pd.DataFrame:
    history = frame.drop(columns="date")
    times = pd.date_range(frame.date.iloc[-1], periods=STEPS + 1, freq="h")[1:]
    (forecast,) = model.predict(history.to_numpy()[None])
    return pd.DataFrame(forecast, times, history.columns)


def race(path: Path, folder: Path, seconds: float) -> list[results.Row]:
    """Time each model on the last rows of ETTh1.csv. The trained models are kept in `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    frame = pd.read_csv(path, parse_dates=["date"])
    values = frame.drop(columns="date")
    training_part = values[: ROWS - 2 * HELD_OUT_ROWS]
    std = training_part.std(ddof=0)
    scaled = pd.concat([frame.date, (values - training_part.mean()) / std], axis=1)

    trainers = {"DUET, defaults": partial(train_duet, path, folder)}
    for name in _CANDIDATES:
        trainers[name] = partial(train_neural, name, scaled)
    trainers["LightGBM"] = partial(train_boosted, path, std.to_numpy())
    trained = {
        name: _kept(folder / f"{name}.pickle", trainer) for name, trainer in trainers.items()
    }

    # Each gets the frame in the layout and the units that it wants.
    recent = frame[-STEPS:]
    timers = {"DUET, defaults": wall_clock(trained["DUET, defaults"].model.predict_df, recent)}
    for name in _CANDIDATES:
        timers[name] = wall_clock(trained[name].model.predict, as_long(scaled[-STEPS:]))
    timers["LightGBM"] = wall_clock(_boosted_forecast, trained["LightGBM"].model, recent)
    # neuralforecast would print a warning at every call.
    with warnings.catch_warnings(action="ignore"):
        medians = median_seconds(timers, seconds, rounds=20)
    return [
        {"model": name, "ms": 1e3 * median, "test mse": trained[name].test_mse}
        for name, median in medians.items()
    ]
