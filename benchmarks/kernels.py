"""The C kernels beside their rivals. Each ratio is from one run, on one thread, from Python.

OMP_NUM_THREADS=1 python -m benchmarks.kernels   # needs: pip install chronos-forecasting openvino
"""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch

from benchmarks import results
from benchmarks.shapes import SEASONAL, make_checkpoint
from benchmarks.speed import OPENVINO, openvino_runner
from duet_export import Forecaster, build_library, export_onnx
from duet_export.workflows.latency import measure, wall_clock

_BULK = 2000


def calls(shape: str, folder: Path) -> dict[str, Any]:
    """Return calls of `predict` on a shape's library and ONNX file, and on one window or many."""
    checkpoint = make_checkpoint(shape)
    build_library(checkpoint, folder / f"{shape}.so")
    export_onnx(checkpoint, folder / f"{shape}.onnx")
    load = partial(Forecaster.load, threads=1, trust=True)
    library, onnx = load(folder / f"{shape}.so"), load(folder / f"{shape}.onnx")
    many = checkpoint.validation.exactly(_BULK).history()
    return {
        f"{shape} library": partial(library.predict, many[0]),
        f"{shape} library in bulk": partial(library.predict, many),
        f"{shape} ONNX": partial(onnx.predict, many[0]),
    }


def int8_rows(shape: str, folder: Path, seconds: float) -> list[dict[str, Any]]:
    """Set the int8 library against the fastest of ONNX Runtime and OpenVINO, in any precision."""
    checkpoint, load = make_checkpoint(shape), partial(Forecaster.load, threads=1, trust=True)
    build_library(checkpoint, folder / "int8.so", precision="int8")
    runners = {"library": load(folder / "int8.so").predict}
    for precision in ("fp32", "int8"):
        export_onnx(checkpoint, path := folder / f"{precision}.onnx", precision=precision)
        runners[f"onnxruntime {precision}"] = load(path).predict
    runners |= {name: openvino_runner(folder / file, 1, hint) for name, file, hint in OPENVINO}
    rows = []
    for batch in (1, 64):
        history = checkpoint.validation.exactly(batch).history()
        timers = {name: wall_clock(partial(one, history=history)) for name, one in runners.items()}
        times = {name: 1e6 * np.median(one) for name, one in measure(timers, seconds).items()}
        own, best = times.pop("library"), min(times, key=times.get)
        row = {"first": best, "second": f"{shape} int8 library, batch {batch}"}
        rows.append(row | {"first us": times[best], "second us": own, "ratio": times[best] / own})
    return rows


@click.command()
@click.option("--seconds", default=1.0, help="For each call.")
def main(seconds: float) -> None:
    from chronos import Chronos2Pipeline

    torch.set_num_threads(1)
    every: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as folder:
        for shape in (*SEASONAL, "plain", "default"):
            every |= calls(shape, Path(folder))
        of_int8 = [
            row for one in ("etth1", "weather") for row in int8_rows(one, Path(folder), seconds)
        ]
    history = every["hourly library"].args[0]  # Chronos-2 reads the very same rows
    chronos = Chronos2Pipeline.from_pretrained("amazon/chronos-2")
    every["Chronos-2"] = partial(chronos.predict_quantiles, [history.T], 24)
    pairs = [
        ("Chronos-2", "hourly library"),
        ("Chronos-2", "hourly ONNX"),
        ("hourly library in bulk", "plain library in bulk"),
        ("hourly7 library", "default library"),
        ("hourly7-body library", "default library"),
    ]
    timers = {name: wall_clock(every[name]) for pair in pairs for name in pair}
    times = {name: 1e6 * np.median(one) for name, one in measure(timers, seconds, 5).items()}
    rows = [
        {"first": first, "second": second, "first us": times[first], "second us": times[second]}
        | {"ratio": times[first] / times[second]}
        for first, second in pairs
    ]
    results.show(rows := rows + of_int8)
    results.save("kernels", rows, 1, ("first", "second"))


if __name__ == "__main__":
    main()
