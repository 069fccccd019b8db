"""The linear `default` shape on the paths that a service takes.

python -m benchmarks.serving FOLDER   # FOLDER holds ETTh1.csv
"""

import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd
import polars

from benchmarks import results
from benchmarks.shapes import make_checkpoint
from duet_core import train
from duet_core.devices import available_threads
from duet_export import Forecaster, export_onnx
from duet_export.workflows.latency import measure, wait_until_idle, wall_clock

_ENTITIES = 2000
_THREADS = """
import os, sys, numpy
from duet_export import Forecaster
Forecaster.load(sys.argv[1], threads=1)  # the libraries' own threads start with the first
before = len(os.listdir("/proc/self/task"))
models = [Forecaster.load(sys.argv[1]) for _ in range(100)]
for model in models:
    model.predict(numpy.ones((512, 96, 7)))
print(len(os.listdir("/proc/self/task")) - before)
"""


def record(what: str, own: float, other: float, unit: str = "ms") -> None:
    row = {"what": what, "first": own, "second": other, "unit": unit, "ratio": own / other}
    print(row, flush=True)
    results.save("serving", [row], available_threads(), ("what",))


def race(what: str, *calls: Callable[[], Any], seconds: float = 1.5) -> None:
    samples = measure(dict(enumerate(map(wall_clock, calls))), seconds, 40)
    record(what, *(1e3 * float(np.median(one)) for one in samples.values()))


def printed_in(checkout: Path, code: str, *arguments: Path) -> float:
    return float(subprocess.check_output([sys.executable, "-c", code, *arguments], cwd=checkout))


def frames(model: Forecaster, table: pd.DataFrame) -> None:
    frame = table[-96:].copy()
    history = frame.iloc[:, 1:].to_numpy(np.float32)
    parts = [table[row : row + 96].assign(id=f"unit {row}") for row in range(_ENTITIES)]
    panel = pd.concat(parts, ignore_index=True)
    windows = np.stack([part.iloc[:, 1:-1].to_numpy(np.float32) for part in parts]).copy(order="C")
    for name, convert in (("pandas", pd.DataFrame), ("Polars", polars.from_pandas)):
        one, many = convert(frame), convert(panel)
        race(
            f"{name}, 96 rows, over predict",
            partial(model.predict_df, one),
            partial(model.predict, history),
        )
        race(
            f"{name}, a panel, over predict",
            partial(model.predict_df, many, id_column="id"),
            partial(model.predict, windows),
        )


def known_values(scratch: Path) -> None:
    calls = []
    for shape in ("known", "plain"):
        checkpoint, path = make_checkpoint(shape), scratch / f"{shape}.onnx"
        export_onnx(checkpoint, path)
        inputs = checkpoint.validation.drawn(1).inputs()
        calls.append(partial(Forecaster.load(path).predict, **inputs))
    race("known values over plain DUET, batch 1", *calls)


def idle_service(path: Path, history: Any) -> None:
    def cpu_ms(model: Forecaster) -> float:
        model.predict(history)
        wait_until_idle()
        start = time.process_time()
        for _ in range(20):
            model.predict(history)
            time.sleep(0.05)
        return 1e3 * (time.process_time() - start) / 20

    models = [Forecaster.load(path, threads=threads) for threads in (None, 1)]
    medians = np.median([[cpu_ms(model) for model in models] for _ in range(3)], 0)
    record(
        f"CPU time at 20 requests a second, default threads over one, {path.stem}",
        *medians.tolist(),
    )


@click.command()
@click.argument("folder", type=click.Path(exists=True, resolve_path=True, path_type=Path))
def main(folder: Path) -> None:
    here, data = Path(__file__).parent.parent, folder / "ETTh1.csv"
    table = pd.read_csv(data, parse_dates=["date"])
    rows = table.iloc[:, 1:].to_numpy(np.float32)
    windows = np.stack([rows[row : row + 96] for row in range(_ENTITIES)]).copy(order="C")
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        checkpoint, new = scratch / "default.pt", scratch / "default.onnx"
        train(data, checkpoint, head="linear", lookback=96, horizon=96, epochs=1, rows=4000)
        export_onnx(checkpoint, new)

        added = printed_in(here, _THREADS, new)
        record("threads added by 100 models, over the cores", added, available_threads(), "threads")
        frames(Forecaster.load(new), table)
        race(
            "the checksum over the whole load",
            partial(zlib.crc32, new.read_bytes()),
            partial(Forecaster.load, new),
        )
        known_values(scratch)
        export_onnx(make_checkpoint("etth1"), scratch / "etth1.onnx")
        for path in (new, scratch / "etth1.onnx"):
            idle_service(path, windows[:1])


if __name__ == "__main__":
    main()
