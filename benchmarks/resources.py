"""Start-up time, call overhead, memory, training steps and growth with a table's length.

python -m benchmarks.resources [--part NAME]...

Each figure comes from a fresh process, which runs one function of this file. So the imports lie
within the functions, and a process pays only for what it measures. Peak memory is Linux's VmHWM.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

Figures = dict[str, float]
Measurement = tuple[str, Figures]  # The text says what was measured.

_FIRST_FORECAST = """
import sys, numpy
from duet_export import Forecaster
model = Forecaster.load(sys.argv[1])
model.predict(numpy.ones((model.lookback, len(model.channels))))
"""

# This argument marks a process that runs one function, and prints its figures.
_CHILD = "child"

# ETTh1.csv has this many rows, and a table of ten times as many shows how the work grows.
_TABLE_ROWS = (17_420, 174_200)


def _memory_mib(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    (line,) = (line for line in lines if line.startswith(field))
    kib = int(line.split()[1])
    return kib / 1024


def _reset_peak_memory() -> None:
    # Linux takes this number as the order to set the peak to the present size.
    Path("/proc/self/clear_refs").write_text("5")


def _random_history(model: Any, count: int) -> np.ndarray:
    shape = (count, model.lookback, len(model.channels))
    return np.random.default_rng(0).random(shape, np.float32)


def inference_memory(path: str, count: int) -> Figures:
    """Measure the peak memory of forecasting so many windows."""
    from duet_export import Forecaster

    model = Forecaster.load(path)
    history = _random_history(model, count)
    # ONNX Runtime plans its memory during a first run, so one window is forecast a few times.
    for _ in range(3 if count == 1 else 1):
        forecast = model.predict(history)
    peak = _memory_mib("VmHWM")
    arrays = (history.nbytes + forecast.nbytes) / 2**20
    return {"peak MiB": peak, "MiB beside the arrays": peak - arrays}


def call_overhead(path: str) -> Figures:
    """Measure what `predict` adds to a bare session, on one window."""
    from duet_core.devices import available_threads
    from duet_export import Forecaster
    from duet_export.backends.onnx_session import cpu_session
    from duet_export.workflows.latency import wall_clock

    model = Forecaster.load(path)
    history = _random_history(model, 1)
    session = cpu_session(Path(path).read_bytes(), available_threads())
    time_bare = wall_clock(session.run, ["forecast"], {"history": history})
    time_predict = wall_clock(model.predict, history)
    pairs = [(time_bare(), time_predict()) for _ in range(5000)]
    bare, predict = 1e6 * np.median(pairs, axis=0)
    return {"bare us": bare, "added us": predict - bare}


def training_step(shape: str, batch: int, steps: int, reference: bool) -> Figures:
    """Measure the time and the memory of training steps, in our form or in the reference's."""
    import torch

    from benchmarks.shapes import make_checkpoint
    from duet_core.training.batches import Batches
    from duet_core.training.trainer import Trainer
    from duet_export.workflows.latency import wall_clock

    checkpoint = make_checkpoint(shape)
    windows = checkpoint.validation.drawn(batch)
    scaled = replace(windows, values=checkpoint.scaler.scale(windows.values).astype(np.float32))
    batches = Batches(scaled, torch.device("cpu"))
    trainer = Trainer(checkpoint.module(reference), checkpoint.training, batches)
    # At the authors' first rate, many steps on one batch could overflow.
    trainer.optimizer.param_groups[0]["lr"] = 1e-4
    time_step = wall_clock(trainer.step, batches.gather(torch.arange(batch)))

    _reset_peak_memory()
    before = _memory_mib("VmRSS")
    # The first step sets up the optimiser, so its memory counts and its time does not.
    time_step()
    seconds = [time_step() for _ in range(steps)]
    peak = _memory_mib("VmHWM")
    return {"ms": 1e3 * np.median(seconds), "peak MiB": peak, "MiB added by steps": peak - before}


def table_growth(model: str, path: str) -> Figures:
    """Measure reading a table, and scoring a model on all of its windows."""
    from duet_core.tables import read_table
    from duet_export import evaluate

    began = time.perf_counter()
    read_table(path)
    was_read = time.perf_counter()
    windows = evaluate(model, path, part="all")["windows"]
    return {
        "read s": was_read - began,
        "evaluate s": time.perf_counter() - was_read,
        "windows": windows,
        "peak MiB": _memory_mib("VmHWM"),
    }


def _in_fresh_process(function: Callable[..., Figures], *arguments: Any) -> Figures:
    call = json.dumps([function.__name__, arguments], default=str)
    return json.loads(subprocess.check_output([sys.executable, "-m", __spec__.name, _CHILD, call]))


def _process_seconds(*arguments: Any) -> Figures:
    """Time a whole Python process with these arguments. The median leaves out a cold first run."""
    seconds = []
    for _ in range(7):
        began = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
        seconds.append(time.perf_counter() - began)
    return {"s": float(np.median(seconds))}


def _export(path: Path, shape: str, **changes: int) -> Measurement:
    """Export a shape to `path`, and return how long that took."""
    from benchmarks.shapes import make_checkpoint
    from duet_export import export_onnx

    checkpoint = make_checkpoint(shape, **changes)
    began = time.perf_counter()
    export_onnx(checkpoint, path)
    return f"export through the gate, {path.stem}", {"s": time.perf_counter() - began}


def of_serving(folder: Path) -> Iterator[Measurement]:
    """Measure the start and the calls of a process that serves `etth1`."""
    path = folder / "etth1.onnx"
    yield _export(path, "etth1")
    yield "--help", _process_seconds("-m", "duet_export.cli", "--help")
    yield "process to first forecast, etth1", _process_seconds("-c", _FIRST_FORECAST, path)
    yield "predict over a bare session, etth1", _in_fresh_process(call_overhead, path)
    for count in (1000, 100_000):
        yield f"{count:,} windows, etth1", _in_fresh_process(inference_memory, path, count)


def of_wide_models(folder: Path) -> Iterator[Measurement]:
    """Measure exporting and running the paper's widest shape, and a wider one."""
    for name, changes in (("traffic", {}), ("2,000 channels", {"channels": 2000})):
        path = folder / f"{name}.onnx"
        yield _export(path, "traffic", **changes)
        yield f"inference, {name}", _in_fresh_process(inference_memory, path, 1)


def of_training(_: Path) -> Iterator[Measurement]:
    """Measure training steps beside the reference's. A step of `electricity` takes seconds."""
    for shape, batch, steps in (("electricity", 4, 5), ("etth1", 32, 100)):
        for name, reference in (("literal", True), ("ours", False)):
            figures = _in_fresh_process(training_step, shape, batch, steps, reference)
            yield f"training step, {shape}, {name}", figures


def of_long_tables(folder: Path) -> Iterator[Measurement]:
    """Measure how reading and scoring grow with a table's length."""
    import pandas as pd

    model = folder / "width 64.onnx"
    yield _export(model, "etth1", width=64, ff_width=128, router_width=64)
    for rows in _TABLE_ROWS:
        times = pd.date_range("2000-01-01", periods=rows, freq="h", name="date")
        values = np.random.default_rng(0).normal(50, 10, (rows, 7))
        pd.DataFrame(values, times).add_prefix("channel_").to_csv(folder / "table.csv")
        yield f"{rows:,} rows", _in_fresh_process(table_growth, model, folder / "table.csv")


PARTS = {
    "serving": of_serving,
    "wide": of_wide_models,
    "training": of_training,
    "tables": of_long_tables,
}


def main() -> None:
    """Parse the command line, and measure."""
    import click

    from benchmarks import results
    from duet_core.devices import available_threads

    @click.command(help=__doc__)
    @click.option("--part", "parts", type=click.Choice(list(PARTS)), multiple=True)
    @results.results_option
    def command(parts: Sequence[str], results_folder: Path) -> None:
        with tempfile.TemporaryDirectory() as folder:
            for part in parts or PARTS:
                for what, figures in PARTS[part](Path(folder)):
                    print(what, figures, flush=True)
                    rows = [{"what": what, **figures}]
                    threads = available_threads()
                    results.save("resources", rows, threads, ("what",), folder=results_folder)

    command()


def run_as_child(call: str) -> None:
    """Run the function that `_in_fresh_process` named, and print its figures."""
    name, arguments = json.loads(call)
    print(json.dumps(globals()[name](*arguments)))


if __name__ == "__main__":
    if sys.argv[1:2] == [_CHILD]:
        run_as_child(sys.argv[2])
    else:
        main()
