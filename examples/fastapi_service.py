"""A forecasting service around one Forecaster.

pip install fastapi uvicorn
DUET_MODEL=ckpt.onnx uvicorn examples.fastapi_service:app
"""

import os

from fastapi import FastAPI, HTTPException
from pydantic import BaseModel

from duet_export import DataError, DuetError, Forecaster

forecaster = Forecaster.load(os.environ["DUET_MODEL"])  # one, shared by every request thread
app = FastAPI()


class Request(BaseModel):
    history: dict[str, list[float]]  # by channel name, oldest first
    # For a model with known values: the history's rows, and then the steps to forecast.
    known: dict[str, list[float] | list[str]] = {}
    times: list[str] | None = None  # ISO 8601, for a calendar


@app.post("/forecast")
def forecast(request: Request) -> dict[str, list[float]]:
    columns = [request.history.get(name, []) for name in forecaster.channels]
    if len({len(column) for column in columns}) > 1:
        raise HTTPException(422, f"history needs equally long {list(forecaster.channels)}")
    try:
        known = None
        if forecaster.known:
            known = forecaster.encode_known(request.known, times=request.times)
        steps = forecaster.predict(list(zip(*columns, strict=True)), known=known)
    except DataError as error:
        raise HTTPException(422, str(error)) from error
    return dict(zip(forecaster.channels, steps.T.tolist(), strict=True))


@app.get("/health")
def health() -> dict[str, float]:
    try:
        return forecaster.self_test()
    except DuetError as error:
        raise HTTPException(503, str(error)) from error
