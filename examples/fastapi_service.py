"""A forecasting service around one Forecaster, with intervals, metrics and a safe reload.

pip install fastapi uvicorn prometheus-client
DUET_MODEL=ckpt.onnx uvicorn examples.fastapi_service:app

To change the model, replace that file and POST to /reload. Each process holds its own model and its
own metrics, so run one process in each container.
"""

import os
import threading
import time

import numpy as np
from fastapi import FastAPI, HTTPException, Response
from prometheus_client import CONTENT_TYPE_LATEST, Counter, Histogram, Info, generate_latest
from pydantic import BaseModel, Field

from duet_export import ConfigError, DataError, DuetError, Forecaster

REQUESTS = Counter("duet_requests", "Requests for a forecast.", ["outcome"])
RELOADS = Counter("duet_reloads", "Attempts to load the model again.", ["outcome"])
SECONDS = Histogram("duet_forecast_seconds", "Time to forecast.", buckets=1e-4 * 2 ** np.arange(14))
MODEL = Info("duet_model", "The model that is being served.")


def tested_model() -> Forecaster:
    model = Forecaster.load(os.environ["DUET_MODEL"])
    model.self_test()
    return model


def describe(model: Forecaster) -> dict[str, str]:
    return {"checksum": model.checksum, "precision": model.precision, "version": model.version}


forecaster = tested_model()  # one, shared by every request thread
MODEL.info(describe(forecaster))
reloading = threading.Lock()
app = FastAPI()


class Request(BaseModel):
    history: dict[str, list[float]]  # by channel name, oldest first
    horizon: int | None = Field(None, ge=1, le=1000)
    levels: list[float] = Field([], max_length=10)  # in percent
    # For a model with known values: the history's rows, and then the steps to forecast.
    known: dict[str, list[float] | list[str]] = {}
    times: list[str] | None = None  # ISO 8601, for a calendar


def answer(model: Forecaster, request: Request) -> dict[str, list[float]]:
    columns = [request.history.get(name, []) for name in model.channels]
    if len({len(column) for column in columns}) > 1:
        raise DataError(f"history needs equally long {list(model.channels)}")
    history, horizon = np.transpose(columns), request.horizon
    known = model.encode_known(request.known, times=request.times) if model.known else None
    arrays = {"": model.predict(history, horizon, known=known)}
    for level in request.levels:
        lower, upper = model.predict_interval(history, level, horizon, known=known)
        arrays |= {f"-lo-{level:g}": lower, f"-hi-{level:g}": upper}
    return {
        name + suffix: array[:, channel].tolist()
        for suffix, array in arrays.items()
        for channel, name in enumerate(model.channels)
    }


@app.post("/forecast")
def forecast(request: Request, response: Response) -> dict[str, list[float | None]]:
    model, began = forecaster, time.perf_counter()  # a reload cannot change this request's model
    try:
        columns = answer(model, request)
    except (DataError, ConfigError) as error:
        REQUESTS.labels("refused").inc()
        raise HTTPException(422, str(error)) from error
    SECONDS.observe(time.perf_counter() - began)
    REQUESTS.labels("answered").inc()
    response.headers["X-Model-Checksum"] = model.checksum
    return columns


@app.post("/reload")
def reload() -> dict[str, str]:
    """Serve the file anew if it passes its self-test, and takes the requests that the old did."""
    global forecaster
    with reloading:
        try:
            model = tested_model()
            for name in ("channels", "known", "frequency", "horizon"):
                if getattr(model, name) != getattr(forecaster, name):
                    raise DataError(f"the new model differs in its {name}")
        except DuetError as error:
            RELOADS.labels("refused").inc()
            raise HTTPException(409, f"{error}. The old model is still served") from error
        forecaster = model  # the old one is freed when its last request ends
        RELOADS.labels("loaded").inc()
        MODEL.info(describe(model))
        return describe(model)


@app.get("/health")
def health() -> dict[str, float]:
    try:
        return forecaster.self_test()
    except DuetError as error:
        raise HTTPException(503, str(error)) from error


@app.get("/metrics")
def metrics() -> Response:
    return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)
