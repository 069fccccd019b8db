"""Start-up time, call overhead, memory, training steps and growth with a table's length.

python -m benchmarks.resources

Each figure comes from a fresh process. Peak memory is Linux's VmHWM.
"""

import json
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

_FIRST_FORECAST = """
import sys, numpy
from duet_export import Forecaster
model = Forecaster.load(sys.argv[1])
model.predict(numpy.ones((model.lookback, len(model.channels))))
"""


def _memory(field: str) -> float:
    line = next(
        s for s in Path("/proc/self/status").read_text().splitlines() if s.startswith(field)
    )
    return int(line.split()[1]) / 1024


def _reset_peak() -> float:
    Path("/proc/self/clear_refs").write_text("5")
    return _memory("VmRSS")


def _random_history(model: Any, count: int) -> Any:
    shape = (count, model.lookback, len(model.channels))
    return np.random.default_rng(0).random(shape, np.float32)


def inference(path: str, count: int) -> dict[str, float]:
    from duet_export import Forecaster

    model = Forecaster.load(path)
    history = _random_history(model, count)
    for _ in range(3 if count == 1 else 1):
        forecast = model.predict(history)
    peak = _memory("VmHWM")
    return {
        "peak MiB": peak,
        "MiB beside the arrays": peak - (history.nbytes + forecast.nbytes) / 2**20,
    }


def overhead(path: str) -> dict[str, float]:
    from duet_core.devices import available_threads
    from duet_export import Forecaster
    from duet_export.backends.onnx_cpu import cpu_session
    from duet_export.workflows.latency import wall_clock

    model = Forecaster.load(path)
    history = _random_history(model, 1)
    session = cpu_session(Path(path).read_bytes(), available_threads())
    bare = wall_clock(session.run, ["forecast"], {"history": history})
    whole = wall_clock(model.predict, history)
    times = np.median([(bare(), whole()) for _ in range(5000)], 0) * 1e6
    return {"bare us": times[0], "added us": times[1] - times[0]}


def training_step(shape: str, batch: int, reference: bool) -> dict[str, float]:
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
    trainer.optimizer.param_groups[0]["lr"] = 1e-4
    step = wall_clock(trainer.step, *batches.gather(torch.arange(batch)))
    before = _reset_peak()
    times = [step() for _ in range(6 if shape == "electricity" else 100)][1:]
    peak = _memory("VmHWM")
    return {"ms": 1e3 * np.median(times), "peak MiB": peak, "MiB added by steps": peak - before}


def table_growth(model: str, path: str) -> dict[str, float]:
    from duet_core.tables import read_table
    from duet_export import evaluate

    start = time.perf_counter()
    read_table(path)
    middle = time.perf_counter()
    windows = evaluate(model, path, part="all")["windows"]
    return {
        "read s": middle - start,
        "evaluate s": time.perf_counter() - middle,
        "windows": windows,
        "peak MiB": _memory("VmHWM"),
    }


def _fresh(function: Any, *arguments: Any) -> dict[str, float]:
    call = json.dumps([function.__name__, arguments], default=str)
    return json.loads(subprocess.check_output([sys.executable, "-m", __spec__.name, call]))


def _process_seconds(*arguments: Any) -> dict[str, float]:
    times = []
    for _ in range(7):
        start = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
        times.append(time.perf_counter() - start)
    return {"s": float(np.median(times))}


def main(folder: Path) -> None:
    import pandas as pd

    from benchmarks import results
    from benchmarks.shapes import make_checkpoint
    from duet_core.devices import available_threads
    from duet_export import export_onnx

    def record(what: str, figures: dict[str, float]) -> None:
        print(what, figures, flush=True)
        results.save("resources", [{"what": what} | figures], available_threads(), ("what",))

    def export(name: str, shape: str, **changes: int) -> Path:
        checkpoint, start = make_checkpoint(shape, **changes), time.perf_counter()
        export_onnx(checkpoint, folder / f"{name}.onnx")
        record(f"export through the gate, {name}", {"s": time.perf_counter() - start})
        return folder / f"{name}.onnx"

    etth1 = export("etth1", "etth1")
    record("--help", _process_seconds("-m", "duet_export.cli", "--help"))
    record("process to first forecast, etth1", _process_seconds("-c", _FIRST_FORECAST, etth1))
    record("predict over a bare session, etth1", _fresh(overhead, etth1))
    for count in (1000, 100_000):
        record(f"{count:,} windows, etth1", _fresh(inference, etth1, count))
    record("inference, traffic", _fresh(inference, export("traffic", "traffic"), 1))
    wide = export("2,000 channels", "traffic", channels=2000)
    record("inference, 2,000 channels", _fresh(inference, wide, 1))
    for shape, batch in (("electricity", 4), ("etth1", 32)):
        for name, reference in (("literal", True), ("ours", False)):
            record(
                f"training step, {shape}, {name}", _fresh(training_step, shape, batch, reference)
            )
    small = export("width 64", "etth1", width=64, ff_width=128, router_width=64)
    for rows in (17_420, 174_200):
        times = pd.date_range("2000-01-01", periods=rows, freq="h", name="date")
        values = np.random.default_rng(0).normal(50, 10, (rows, 7))
        pd.DataFrame(values, times).add_prefix("channel_").to_csv(folder / "table.csv")
        record(f"{rows:,} rows", _fresh(table_growth, small, folder / "table.csv"))


if __name__ == "__main__":
    if len(sys.argv) > 1:
        _name, _arguments = json.loads(sys.argv[1])
        print(json.dumps(globals()[_name](*_arguments)))
    else:
        with tempfile.TemporaryDirectory() as _folder:
            main(Path(_folder))
