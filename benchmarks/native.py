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
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import click
import numpy as np
import torch
from msgspec.structs import replace

from benchmarks import results
from benchmarks.shapes import SEASONAL, flops, make_checkpoint
from benchmarks.timing import medians_and_limit
from duet_core import Checkpoint
from duet_core.config import ModelConfig
from duet_core.model.lags import tables_of
from duet_export import Forecaster, build_library, export_onnx
from duet_export.graph.weights import count_segments, two_stage_work
from duet_export.native.blocks.mask import parities
from duet_export.native.declarations import run_starts
from duet_export.runtime.forecaster import loaded_model
from duet_export.workflows.latency import wall_clock

SHAPES = (*SEASONAL, "default", "compressed", "known", "plain", "weather", "etth1")
_WASM_SHAPES = ("default", "plain", "hourly")

# A bulk call has this many windows. The paper's shapes would take seconds over it, so they skip it.
_BULK = 2000
_NO_BULK = ("weather", "etth1")

# The two forms must agree this well, in scaled units, or the timing would mean nothing. It is held
# to the median, since a near-tie may flip in a few of so many windows.
_AGREEMENT = 1e-5


def library_flops(config: ModelConfig) -> int:
    """Count the library's matrix work for one window, which is less than the graph's."""
    # The graph runs every expert, and the library only the chosen ones.
    graph_flops = flops(replace(config, experts=config.top_k))
    saved = 0  # This counts multiplications for one channel.
    if config.has_mask:
        one_stage = config.lookback * config.bins
        segments = count_segments(config.lookback)
        in_graph = two_stage_work(config.lookback, segments) if segments else one_stage
        saved += in_graph - one_stage // parities(config)
    if config.is_seasonal:
        tables = tables_of(config)
        steps, experts = tables.of_window.shape
        saved += (steps - len(run_starts(tables.of_window))) * experts
        saved += len(tables.phase_rows) * int(np.sum(tables.of_phases == 0))
    return graph_flops - 2 * config.channels * saved


def bare_call(path: Path, inputs: dict[str, np.ndarray], outputs: np.ndarray) -> Callable[[], int]:
    """Return the library's function through ctypes, which adds a few tenths of a microsecond."""

    def address(array: np.ndarray | None) -> ctypes.c_void_p:
        return ctypes.c_void_p(None if array is None else array.ctypes.data)

    library = ctypes.CDLL(str(path))
    batch = ctypes.c_size_t(len(outputs))
    history = address(inputs["history"])
    known = address(inputs.get("known"))
    scratch = ctypes.create_string_buffer(library.duet_scratch_bytes())
    return partial(library.duet_forecast, batch, history, known, address(outputs), scratch)


def time_batch(checkpoint: Checkpoint, stem: Path, batch: int, seconds: float) -> results.Row:
    """Time the files `stem`.so and `stem`.onnx on one batch."""
    library = Forecaster.load(f"{stem}.so", threads=1, trust=True)
    onnx = Forecaster.load(f"{stem}.onnx", threads=1)
    inputs = checkpoint.validation.exactly(batch).inputs()
    shape = loaded_model(library).metadata.signature.stacked_shape
    outputs = np.empty((batch, *shape), np.float32)
    timers = {
        "onnx": wall_clock(partial(onnx.predict, **inputs)),
        "python": wall_clock(partial(library.predict, **inputs)),
        "c": wall_clock(bare_call(Path(f"{stem}.so"), inputs, outputs)),
    }
    medians, limit = medians_and_limit(timers, "cpu", 1, seconds)
    difference = np.abs(outputs[:, 0] - onnx.predict(**inputs)) / checkpoint.scaler.std
    assert np.median(difference) < _AGREEMENT

    row = {f"{name} us": 1e6 * median / batch for name, median in medians.items()}
    row["c speed-up"] = medians["onnx"] / medians["c"]
    row["python speed-up"] = medians["onnx"] / medians["python"]
    row["of limit"] = batch * library_flops(checkpoint.config) / limit / medians["c"]
    return row


def time_shape(shape: str, checkpoint: Checkpoint, stem: Path, seconds: float) -> list[results.Row]:
    """Export a checkpoint in both forms, and time them."""
    began = time.monotonic()
    built = build_library(checkpoint, f"{stem}.so")
    of_export = {"export s": time.monotonic() - began, "MB": built["bytes"] / 1e6}
    export_onnx(checkpoint, f"{stem}.onnx")
    rows = []
    for batch in (1,) if shape in _NO_BULK else (1, _BULK):
        timings = time_batch(checkpoint, stem, batch, seconds)
        rows.append({"shape": shape, "batch": batch, **timings, **of_export})
    return rows


def time_wasm(shape: str, checkpoint: Checkpoint, stem: Path, node_modules: Path) -> results.Row:
    """Time `stem`.wasm in Node, beside the `stem`.onnx that is there already."""
    built = build_library(checkpoint, f"{stem}.wasm", target="wasm")
    # The script comes on stdin, so that Node looks for its imports in the working folder.
    script = Path(__file__).with_name("wasm.mjs").read_text()
    command = ["node", "--input-type=module", "-", str(stem)]
    printed = subprocess.check_output(command, input=script, cwd=node_modules, text=True)
    return {"shape": shape, **json.loads(printed), "MB": built["bytes"] / 1e6}


@click.command(help=__doc__)
@click.option("--shape", "shapes", type=click.Choice(SHAPES), multiple=True, default=SHAPES)
@click.option("--seconds", default=1.0, help="For each row.")
@click.option("--node-modules", type=click.Path(exists=True, path_type=Path), metavar="FOLDER")
@results.results_option
def main(
    shapes: Sequence[str], seconds: float, node_modules: Path | None, results_folder: Path
) -> None:
    if os.environ.get("OMP_NUM_THREADS") != "1":
        raise click.UsageError("set OMP_NUM_THREADS=1, so that NumPy's product has one thread too")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        for shape in shapes:
            checkpoint = make_checkpoint(shape)
            stem = Path(folder, shape)
            rows = time_shape(shape, checkpoint, stem, seconds)
            results.show(rows)
            results.save("native", rows, 1, ("shape", "batch"), folder=results_folder)
            if node_modules and shape in _WASM_SHAPES:
                rows = [time_wasm(shape, checkpoint, stem, node_modules)]
                results.show(rows)
                results.save("wasm", rows, 1, ("shape",), folder=results_folder)


if __name__ == "__main__":
    main()
