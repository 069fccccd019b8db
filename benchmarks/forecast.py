"""A forecast with no training, and `predict_df`, each beside the least that it could cost.

python -m benchmarks.forecast [--save]

The exit status is 1 if any ratio is over its target. Peak memory is Linux's VmHWM.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd

import duet_export
from duet_core.devices import available_threads

ROOT = Path(__file__).parent.parent

# The panel is a retailer's: daily sales of many items, forecast four weeks ahead.
_SERIES = 10_000
_DAYS = 500
_DAYS_AHEAD = 28

Row = dict[str, Any]


def _row(what: str, ours: float, yardstick: float, unit: str, target: float) -> Row:
    return {
        "what": what,
        "ours": ours,
        "yardstick": yardstick,
        "unit": unit,
        "ratio": ours / yardstick,
        "target": target,
    }


def _in_turns(calls: list[Callable[[], Any]], turns: int, repeats: int = 1) -> list[float]:
    """Return each call's median time in seconds. They take turns, as a machine's speed drifts."""
    seconds = np.empty((turns, len(calls), repeats))
    for turn, index, repeat in np.ndindex(seconds.shape):
        began = time.perf_counter()
        calls[index]()
        seconds[turn, index, repeat] = time.perf_counter() - began
    return np.median(seconds, axis=(0, 2)).tolist()


def whole_process(folder: Path) -> list[Row]:
    """Time the `forecast` command on twelve years of months, from start to exit."""
    month = np.arange(144)
    passengers = (110 + 2.5 * month) * (1 + 0.2 * np.sin(2 * np.pi * month / 12))
    months = pd.date_range("2010-01-01", periods=len(month), freq="MS")
    table = folder / "months.csv"
    pd.DataFrame({"month": months, "passengers": passengers.round()}).to_csv(table, index=False)

    # An installed package has its bytecode, so both sides get theirs from their first turn.
    variables = {**os.environ, "PYTHONPYCACHEPREFIX": str(folder), "PYTHONDONTWRITEBYTECODE": ""}

    def python(*arguments: str | Path) -> Callable[[], Any]:
        command = [sys.executable, *arguments]
        return partial(
            subprocess.run, command, check=True, capture_output=True, cwd=ROOT, env=variables
        )

    forecast = python("-m", "duet_export.cli", "forecast", table, "--horizon=12", "--level=80")
    imports = python("-c", "import pandas, pyarrow, onnxruntime, onnx")
    ours, yardstick = _in_turns([forecast, imports], turns=9)
    return [_row("the forecast process on 144 rows, over its imports", ours, yardstick, "s", 2)]


def sales_panel() -> pd.DataFrame:
    """Return counts with a weekly pattern, for items whose sizes spread over two decades."""
    generator = np.random.default_rng(0)
    size = 10 ** generator.uniform(0, 2, (_SERIES, 1))
    week = 1 + 0.3 * np.sin(2 * np.pi * np.arange(_DAYS) / 7)
    ids = pd.Index([f"item {number}" for number in range(_SERIES)])
    return pd.DataFrame(
        {
            "unique_id": ids.repeat(_DAYS),
            "ds": np.tile(pd.date_range("2023-01-02", periods=_DAYS), _SERIES),
            "y": generator.poisson(size * week).ravel().astype(np.float64),
        }
    )


def _mebibytes(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s+(\d+)", status)[0]) / 1024


def large_panel() -> list[Row]:
    """Time and weigh a forecast of the panel with a band. It needs a process of its own."""
    frame = sales_panel()
    forecast = partial(duet_export.forecast, horizon=_DAYS_AHEAD, level=80)
    forecast(frame[:_DAYS])  # Imports are not counted.

    def quantiles_by_weekday() -> pd.Series:
        return frame.groupby(["unique_id", frame.ds.dt.day_of_week]).y.quantile([0.1, 0.5, 0.9])

    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before = _mebibytes("VmRSS")
    forecast(frame)
    added = _mebibytes("VmHWM") - before
    frame_size = frame.memory_usage(deep=True).sum() / 2**20
    ours, yardstick = _in_turns([partial(forecast, frame), quantiles_by_weekday], turns=3)
    return [
        _row("10,000 series of 500 days, over pandas' quantiles", ours, yardstick, "s", 2),
        _row("their added peak memory, over the frame's", added, frame_size, "MiB", 3),
    ]


def small_frame(folder: Path) -> list[Row]:
    """Time `predict_df` on one window of a linear model with seven channels."""
    # This needs PyTorch, which the other cases must do without.
    from benchmarks.shapes import make_checkpoint

    checkpoint = make_checkpoint("default")
    duet_export.export_onnx(checkpoint, folder / "linear.onnx")
    model = duet_export.Forecaster.load(folder / "linear.onnx")
    history = checkpoint.validation.drawn(1).history()[0]
    frame = pd.DataFrame(history.astype(np.float64), columns=list(model.channels))
    frame.insert(0, "time", pd.date_range("2024-01-01", periods=len(frame), freq="h"))
    calls = [partial(model.predict_df, frame), partial(model.predict, history)]
    ours, yardstick = _in_turns(calls, turns=40, repeats=50)
    return [_row("predict_df on 96 rows, over predict", 1e3 * ours, 1e3 * yardstick, "ms", 6)]


@click.command()
@click.option("--save", is_flag=True, help="Keep the figures in results/forecast.json.")
def main(save: bool) -> None:
    """Time the three cases, and print each ratio beside its target."""
    from benchmarks import results

    with tempfile.TemporaryDirectory() as folder:
        rows = whole_process(Path(folder))
        with ProcessPoolExecutor(1, get_context("spawn")) as fresh_process:
            rows += fresh_process.submit(large_panel).result()
        rows += small_frame(Path(folder))
    results.show(rows)
    if save:
        results.save("forecast", rows, available_threads(), keys=("what",))
    if any(row["ratio"] > row["target"] for row in rows):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
