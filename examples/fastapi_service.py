"""A forecasting service around one Forecaster, with intervals, metrics and a safe reload.

pip install fastapi uvicorn prometheus-client
DUET_MODEL=ckpt.onnx uvicorn examples.fastapi_service:app

A history may be short, and may hold null for an absent reading, unless the model has the linear
head. A channel with no reading at all is answered with nulls.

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

# These limits bound the work that one request can ask for.
MOST_STEPS = 1000
MOST_LEVELS = 10

# The buckets double from a tenth of a millisecond to about a second.
SECONDS_BUCKETS = 1e-4 * 2 ** np.arange(14)

REQUESTS = Counter("duet_requests", "Requests for a forecast.", ["outcome"])
RELOADS = Counter("duet_reloads", "Attempts to load the model again.", ["outcome"])
SECONDS = Histogram("duet_forecast_seconds", "Time to forecast.", buckets=SECONDS_BUCKETS)
MODEL = Info("duet_model", "The model that is being served.")

# These are series by name, oldest first. JSON has no NaN, so null stands for it.
Columns = dict[str, list[float | None]]


def tested_model() -> Forecaster:
    model = Forecaster.load(os.environ["DUET_MODEL"])
    model.self_test()
    return model


def describe(model: Forecaster) -> dict[str, str]:
    return {"checksum": model.checksum, "precision": model.precision, "version": model.version}


# Every request's thread shares this one model.
forecaster = tested_model()
MODEL.info(describe(forecaster))
reloading = threading.Lock()
app = FastAPI()


class Request(BaseModel):
    history: Columns
    horizon: int | None = Field(None, ge=1, le=MOST_STEPS)
    levels: list[float] = Field([], max_length=MOST_LEVELS)  # These are percentages.
    # A model with known values needs them for the history's rows, and then the steps to forecast.
    known: dict[str, list[float | None] | list[str]] = {}
    times: list[str] | None = None  # A calendar needs those rows' times, in ISO 8601.


def answer(model: Forecaster, request: Request) -> Columns:
    """Return each channel's forecast and bounds, under the names that `predict_df` gives them."""
    columns = [request.history.get(name, []) for name in model.channels]
    if len({len(column) for column in columns}) > 1:
        raise DataError(f"history needs equally long {list(model.channels)}")
    history = np.array(columns, float).T  # This turns each None into NaN.
    known = model.encode_known(request.known, times=request.times) if model.known else None

    if request.levels:
        made = model.predict_all(history, request.horizon, known=known, level=request.levels)
        by_suffix = {"": made.point}
        for level in request.levels:
            lower, upper = made.interval(level)
            by_suffix[f"-lo-{level:g}"] = lower
            by_suffix[f"-hi-{level:g}"] = upper
    else:
        by_suffix = {"": model.predict(history, request.horizon, known=known)}
    return {
        name + suffix: np.where(np.isnan(array), None, array)[:, channel].tolist()
        for suffix, array in by_suffix.items()
        for channel, name in enumerate(model.channels)
    }


@app.post("/forecast")
def forecast(request: Request, response: Response) -> Columns:
    # The request keeps this model, even if a reload replaces it meanwhile.
    model = forecaster
    began = time.perf_counter()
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
        # The old model is freed when its last request ends.
        forecaster = model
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
