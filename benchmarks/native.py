"""The C library beside the fp32 ONNX file, on one thread; and both again as WebAssembly.

OMP_NUM_THREADS=1 python -m benchmarks.native [--shape NAME]... [--node-modules FOLDER]

FOLDER holds onnxruntime-web, as examples/node does after npm install.
"""

import ctypes
import json
import os
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from msgspec.structs import replace

from benchmarks import results
from benchmarks.shapes import SEASONAL, flops, make_checkpoint
from benchmarks.speed import PRODUCT_FLOPS, product_timers
from duet_core.model.lags import tables_of
from duet_export import Forecaster, build_library, export_onnx
from duet_export.graph.weights import count_segments, two_stage_work
from duet_export.native.blocks.mask import parities
from duet_export.runtime.forecaster import loaded_model
from duet_export.workflows.latency import measure, wall_clock

SHAPES = (*SEASONAL, "default", "compressed", "known", "plain", "weather", "etth1")
_BULK = 2000


def c_call(path: Path, inputs: dict[str, Any], outputs: np.ndarray) -> Any:
    """The library's own function through ctypes, which adds a few tenths of a microsecond."""
    library = ctypes.CDLL(str(path))
    scratch = ctypes.create_string_buffer(library.duet_scratch_bytes())
    arrays = (inputs["history"], inputs.get("known"), outputs)
    pointers = [None if one is None else ctypes.c_void_p(one.ctypes.data) for one in arrays]
    return partial(library.duet_forecast, ctypes.c_size_t(len(outputs)), *pointers, scratch)


def time_shape(shape: str, folder: Path, seconds: float) -> list[dict[str, Any]]:
    checkpoint, began = make_checkpoint(shape), time.monotonic()
    built = build_library(checkpoint, folder / f"{shape}.so")
    export = {"export s": time.monotonic() - began, "MB": built["bytes"] / 1e6}
    export_onnx(checkpoint, folder / f"{shape}.onnx")
    library, onnx = (
        Forecaster.load(folder / f"{shape}.{kind}", threads=1, trust=True)
        for kind in ("so", "onnx")
    )
    # The graph runs every expert, and the library only the chosen ones.
    chosen = replace(checkpoint.config, experts=checkpoint.config.top_k)
    work = flops(chosen)
    if chosen.has_mask and (segments := count_segments(steps := chosen.lookback)):
        work += 2 * chosen.channels * (steps * chosen.bins - two_stage_work(steps, segments))
    if chosen.has_mask and parities(chosen) == 2:  # its spectrum is folded twice
        work -= chosen.channels * chosen.lookback * chosen.bins
    if chosen.is_seasonal:  # it also skips the zeros in the table of the steps' experts
        table = tables_of(chosen)
        work -= 2 * chosen.channels * len(table.phase_rows) * np.sum(table.of_phases == 0)
    rows = []
    for batch in (1,) if shape in ("weather", "etth1") else (1, _BULK):
        inputs = checkpoint.validation.exactly(batch).inputs()
        expected = onnx.predict(**inputs)
        outputs = np.empty((batch, *loaded_model(library).metadata.signature.stacked_shape), "f4")
        timers = {
            "onnx": wall_clock(partial(onnx.predict, **inputs)),
            "python": wall_clock(partial(library.predict, **inputs)),
            "c": wall_clock(c_call(folder / f"{shape}.so", inputs, outputs)),
        }
        products = product_timers("cpu", 1)
        times = {key: np.median(one) for key, one in measure(timers | products, seconds, 5).items()}
        rate = PRODUCT_FLOPS / min(times[name] for name in products)
        assert np.median(np.abs(outputs[:, 0] - expected) / checkpoint.scaler.std) < 1e-5
        rows.append(
            {"shape": shape, "batch": batch}
            | {f"{name} us": 1e6 * times[name] / batch for name in timers}
            | {f"{name} speed-up": times["onnx"] / times[name] for name in ("c", "python")}
            | {"of limit": batch * work / rate / times["c"]}
            | export
        )
    return rows


def time_wasm(shape: str, folder: Path, node_modules: Path) -> dict[str, Any]:
    build_library(make_checkpoint(shape), folder / f"{shape}.wasm", target="wasm")
    script = Path(__file__).with_name("wasm.mjs").read_text()
    command = ["node", "--input-type=module", "-", str(folder / shape)]
    done = subprocess.run(
        command, input=script, cwd=node_modules, text=True, stdout=subprocess.PIPE, check=True
    )
    size = (folder / f"{shape}.wasm").stat().st_size
    return {"shape": shape, **json.loads(done.stdout), "MB": size / 1e6}


@click.command()
@click.option("--shape", "shapes", type=click.Choice(SHAPES), multiple=True, default=SHAPES)
@click.option("--seconds", default=1.0, help="For each row.")
@click.option("--node-modules", type=click.Path(exists=True, path_type=Path), metavar="FOLDER")
def main(shapes: tuple[str, ...], seconds: float, node_modules: Path | None) -> None:
    if os.environ.get("OMP_NUM_THREADS") != "1":
        raise click.UsageError("set OMP_NUM_THREADS=1, so that NumPy's product has one thread too")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        for shape in shapes:
            rows = time_shape(shape, Path(folder), seconds)
            results.show(rows)
            results.save("native", rows, 1, ("shape", "batch"))
            if node_modules and shape in ("default", "plain", "hourly"):
                results.show(rows := [time_wasm(shape, Path(folder), node_modules)])
                results.save("wasm", rows, 1, ("shape",))


if __name__ == "__main__":
    main()
