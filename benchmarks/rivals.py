"""Other forecasters on ETTh1, from a frame to a frame, with their test error.

Needs: pip install neuralforecast lightgbm. Every model forecasts 96 steps from 96, and has its
settings chosen on the validation part.
"""

import logging
import pickle
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import boosting
from duet_core import train
from duet_core.data.schema import Split
from duet_core.tables import read_table, windows_in
from duet_export import Forecaster, evaluate, export_onnx
from duet_export.workflows.latency import measure, wall_clock

STEPS, ROWS, PART = 96, 14_400, 2880
_SPLIT = Split((0.6, 0.2, 0.2), ROWS)
_QUIET = {"enable_progress_bar": False, "logger": False, "enable_model_summary": False}
_NEURAL = {
    "iTransformer": [
        {"n_series": 7, "hidden_size": width, "d_ff": width, "learning_rate": rate}
        | {"scaler_type": "identity", "windows_batch_size": 32}
        for width, rate in ((128, 1e-3), (256, 3e-4))
    ],
    "NHITS": [
        {"scaler_type": scaler, "learning_rate": 1e-3, "windows_batch_size": 256}
        for scaler in ("identity", "robust")
    ],
}


def as_long(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.melt("date", var_name="unique_id", value_name="y").rename(columns={"date": "ds"})


def neural(name: str, scaled: pd.DataFrame) -> tuple[Any, float]:
    """The fitted forecaster and its test MSE. Its early stopping watches the validation part."""
    from neuralforecast import NeuralForecast, models

    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)

    def mse(fitted: Any, rows: int) -> float:
        scored = fitted.cross_validation(
            as_long(scaled[:rows]), n_windows=None, test_size=PART, use_fitted=True
        )
        return float(np.square(scored[name] - scored["y"]).mean())

    tried = []
    for settings in _NEURAL[name]:
        stopping = {"max_steps": 2000, "val_check_steps": 100, "early_stop_patience_steps": 3}
        model = getattr(models, name)(h=STEPS, input_size=STEPS, **stopping, **settings, **_QUIET)
        tried.append(NeuralForecast([model], freq="h"))
        tried[-1].fit(as_long(scaled[: ROWS - PART]), val_size=PART)
    best = min(tried, key=partial(mse, rows=ROWS - PART))
    return best, mse(best, ROWS)


def boosted(path: Path, std: np.ndarray) -> tuple[boosting.Boosted, float]:
    table = read_table(path)
    training, validation, test = (
        windows_in(table, STEPS, STEPS, _SPLIT, part) for part in ("train", "validation", "test")
    )
    model = boosting.tuned(training, validation, std, power=2)
    return model, float(np.square(model.errors(test) / std).mean())


def duet(path: Path, folder: Path) -> tuple[Forecaster, float]:
    checkpoint = train(path, lookback=STEPS, horizon=STEPS, rows=ROWS, split=_SPLIT.shares)
    export_onnx(checkpoint, folder / "duet.onnx")
    forecaster = Forecaster.load(folder / "duet.onnx")
    return forecaster, evaluate(forecaster, path)["mse"]


def _boosted_frame(model: boosting.Boosted, frame: pd.DataFrame) -> pd.DataFrame:
    history = frame.drop(columns="date")
    times = pd.date_range(frame.date.iloc[-1], periods=STEPS + 1, freq="h")[1:]
    return pd.DataFrame(model.predict(history.to_numpy()[None])[0], times, history.columns)


def trained(path: Path, folder: Path) -> tuple[dict[str, Callable[[], Any]], dict[str, float]]:
    """Each model's call and its test MSE. A model that is in `folder` is not trained again."""
    folder.mkdir(parents=True, exist_ok=True)
    frame = pd.read_csv(path, parse_dates=["date"])
    learned = frame.iloc[: ROWS - 2 * PART, 1:]
    mean, std = learned.mean(), learned.std(ddof=0)
    scaled = pd.concat([frame.date, (frame.iloc[:, 1:] - mean) / std], axis=1)
    makers = {"DUET, defaults": partial(duet, path, folder)}
    makers |= {name: partial(neural, name, scaled) for name in _NEURAL}
    makers["LightGBM"] = partial(boosted, path, std.to_numpy())
    models, errors = {}, {}
    for name, make in makers.items():
        if not (kept := folder / f"{name}.pickle").exists():
            kept.write_bytes(pickle.dumps(make()))
        models[name], errors[name] = pickle.loads(kept.read_bytes())
    # Each gets the frame in the layout and units that it wants.
    calls = {"DUET, defaults": partial(models["DUET, defaults"].predict_df, frame[-STEPS:])}
    calls |= {name: partial(models[name].predict, as_long(scaled[-STEPS:])) for name in _NEURAL}
    calls["LightGBM"] = partial(_boosted_frame, models["LightGBM"], frame[-STEPS:])
    return calls, errors


def race(path: Path, folder: Path, seconds: float) -> list[dict[str, Any]]:
    calls, errors = trained(path, folder)
    with warnings.catch_warnings(action="ignore"):  # or neuralforecast prints one at every call
        samples = measure({name: wall_clock(call) for name, call in calls.items()}, seconds, 20)
    return [
        {"model": name, "ms": 1e3 * float(np.median(times)), "test mse": errors[name]}
        for name, times in samples.items()
    ]
