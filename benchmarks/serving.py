"""The linear `default` shape on the paths that a service takes.

python -m benchmarks.serving FOLDER   # FOLDER holds ETTh1.csv.

Each row compares two things, which its text names in the order "first over second".
"""

import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import click
import numpy as np
import pandas as pd
import polars

from benchmarks import results
from benchmarks.shapes import make_checkpoint
from benchmarks.timing import median_seconds
from duet_core import train
from duet_core.devices import available_threads
from duet_export import Forecaster, export_onnx
from duet_export.workflows.latency import wait_until_idle, wall_clock

# This is both the lookback and the horizon.
_STEPS = 96
_ENTITIES = 2000

# A quiet service gets this many requests a second, so its threads are idle most of the time.
_REQUESTS_PER_SECOND = 20

_COUNT_ADDED_THREADS = """
import os, sys, numpy
from duet_export import Forecaster
# The libraries start threads of their own with the first model, and those do not count.
Forecaster.load(sys.argv[1], threads=1)
before = len(os.listdir("/proc/self/task"))
models = [Forecaster.load(sys.argv[1]) for _ in range(100)]
for model in models:
    model.predict(numpy.ones((512, model.lookback, len(model.channels))))
print(len(os.listdir("/proc/self/task")) - before)
"""


def comparison(what: str, first: float, second: float, unit: str = "ms") -> results.Row:
    """Return one row of the results."""
    return {"what": what, "first": first, "second": second, "unit": unit, "ratio": first / second}


def race(what: str, first: Callable[[], object], second: Callable[[], object]) -> results.Row:
    """Time two calls in many short turns, and compare their medians."""
    timers = {"first": wall_clock(first), "second": wall_clock(second)}
    medians = median_seconds(timers, seconds=1.5, rounds=40)
    return comparison(what, 1e3 * medians["first"], 1e3 * medians["second"])


def added_threads(path: Path) -> results.Row:
    """Count the threads that many loaded models add to a fresh process."""
    checkout = Path(__file__).parent.parent
    command = [sys.executable, "-c", _COUNT_ADDED_THREADS, path]
    added = float(subprocess.check_output(command, cwd=checkout))
    what = "threads added by 100 models, over the cores"
    return comparison(what, added, available_threads(), "threads")


def frames_over_arrays(model: Forecaster, table: pd.DataFrame) -> Iterator[results.Row]:
    """Compare `predict_df` with `predict` on the same windows, for one entity and for many."""

    def values_of(frame: pd.DataFrame) -> np.ndarray:
        return np.ascontiguousarray(frame[list(model.channels)], np.float32)

    recent = table[-_STEPS:].copy()
    entities = [table[row : row + _STEPS].assign(id=f"unit {row}") for row in range(_ENTITIES)]
    panel = pd.concat(entities, ignore_index=True)
    windows = np.stack([values_of(entity) for entity in entities])
    for library, convert in (("pandas", pd.DataFrame), ("Polars", polars.from_pandas)):
        yield race(
            f"{library}, {_STEPS} rows, over predict",
            partial(model.predict_df, convert(recent)),
            partial(model.predict, values_of(recent)),
        )
        yield race(
            f"{library}, a panel, over predict",
            partial(model.predict_df, convert(panel), id_column="id"),
            partial(model.predict, windows),
        )


def checksum_over_load(path: Path) -> results.Row:
    """Show how little of a load the checksum takes."""
    checksum = partial(zlib.crc32, path.read_bytes())
    return race("the checksum over the whole load", checksum, partial(Forecaster.load, path))


def known_over_plain(folder: Path) -> results.Row:
    """Show what nine known values cost."""

    def one_forecast(shape: str) -> Callable[[], object]:
        checkpoint = make_checkpoint(shape)
        export_onnx(checkpoint, folder / f"{shape}.onnx")
        model = Forecaster.load(folder / f"{shape}.onnx")
        return partial(model.predict, **checkpoint.validation.drawn(1).inputs())

    what = "known values over plain DUET, batch 1"
    return race(what, one_forecast("known"), one_forecast("plain"))


def idle_service(path: Path, history: np.ndarray) -> results.Row:
    """Show how much CPU time a quiet service loses to threads that spin while they wait."""

    def cpu_ms_per_request(model: Forecaster) -> float:
        model.predict(history)
        wait_until_idle()
        began = time.process_time()
        for _ in range(_REQUESTS_PER_SECOND):
            model.predict(history)
            time.sleep(1 / _REQUESTS_PER_SECOND)
        return 1e3 * (time.process_time() - began) / _REQUESTS_PER_SECOND

    default = Forecaster.load(path)
    single = Forecaster.load(path, threads=1)
    turns = [(cpu_ms_per_request(default), cpu_ms_per_request(single)) for _ in range(3)]
    default_ms, single_ms = np.median(turns, axis=0).tolist()
    rate = f"{_REQUESTS_PER_SECOND} requests a second"
    what = f"CPU time at {rate}, default threads over one, {path.stem}"
    return comparison(what, default_ms, single_ms)


def comparisons(data: Path, folder: Path) -> Iterator[results.Row]:
    """Train a small model on the table `data`, and yield each row. Files go into `folder`."""
    table = pd.read_csv(data, parse_dates=["date"])
    path = folder / "default.onnx"
    # Speed does not depend on the weights' values, so a little training will do.
    checkpoint = train(data, head="linear", lookback=_STEPS, horizon=_STEPS, epochs=1, rows=4000)
    export_onnx(checkpoint, path)
    yield added_threads(path)
    yield from frames_over_arrays(Forecaster.load(path), table)
    yield checksum_over_load(path)
    yield known_over_plain(folder)

    history = checkpoint.validation[:1].history()
    yield idle_service(path, history)
    export_onnx(make_checkpoint("etth1"), folder / "etth1.onnx")
    yield idle_service(folder / "etth1.onnx", history)


@click.command(help=__doc__)
@results.data_folder
@results.results_option
def main(folder: Path, results_folder: Path) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        for row in comparisons(folder / "ETTh1.csv", Path(temporary)):
            print(row, flush=True)
            results.save("serving", [row], available_threads(), ("what",), folder=results_folder)


if __name__ == "__main__":
    main()
