"""The seasonal head beside Chronos-2 and the linear head. Each ratio is from one run on one thread.

OMP_NUM_THREADS=1 python -m benchmarks.kernels   # needs: pip install chronos-forecasting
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


@click.command()
@click.option("--seconds", default=1.0, help="For each call.")
def main(seconds: float) -> None:
    from chronos import Chronos2Pipeline

    torch.set_num_threads(1)
    every: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as folder:
        for shape in (*SEASONAL, "plain", "default"):
            every |= calls(shape, Path(folder))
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
    results.show(rows)
    results.save("kernels", rows, 1, ("first", "second"))


if __name__ == "__main__":
    main()
