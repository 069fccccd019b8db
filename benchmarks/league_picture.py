"""Draw error against latency on the league's short tables, as docs/league.png.

    python -m benchmarks.league_picture FOLDER

Run benchmarks.league first, which gives the errors. Latency is that of one origin's quantiles from
arrays, with every model loaded or fitted already.
"""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd

from benchmarks import league_tasks, results
from benchmarks.league import OURS, YARDSTICK, train_ours
from benchmarks.league_rivals import RIVALS
from benchmarks.league_tasks import GROUPS, Task
from duet_core.devices import available_threads
from duet_export import Forecaster, build_library, export_onnx
from duet_export.workflows.latency import median_ms

ONNX_FILE = f"{OURS}, ONNX"
C_LIBRARY = f"{OURS}, C library"
PICTURE = Path(__file__).parent.parent / "docs" / "league.png"
# Each contender is timed for so long, which gives a steady median.
_TIMING_SECONDS = 0.3


def our_calls(task: Task, checkpoint: Path) -> dict[str, Any]:
    """Export a checkpoint in each form, and return calls that forecast the task's last origin."""
    files = {ONNX_FILE: checkpoint.with_suffix(".onnx"), C_LIBRARY: checkpoint.with_suffix(".so")}
    export_onnx(checkpoint, files[ONNX_FILE])
    build_library(checkpoint, files[C_LIBRARY])

    series, row = task.origins[-1]
    calls = {}
    for name, path in files.items():
        model = Forecaster.load(path, trust=True)
        first_row = max(row - model.lookback, 0)
        rows = task.series[series][first_row : row + task.horizon]
        known = model.encode_known(rows, times=rows.time) if model.known else None
        history = task.values[series][first_row:row].astype(np.float32)
        calls[name] = partial(model.predict_quantiles, history, known=known)
    return calls


def _geometric_mean(table: pd.DataFrame) -> pd.Series:
    return np.exp(np.log(table).mean())


def draw(path: Path) -> None:
    """Draw the stored results."""
    from matplotlib.figure import Figure

    losses = pd.DataFrame(results.load("league")).pivot_table("pinball", "task", "contender")
    losses = losses.loc[list(GROUPS["short"])]
    errors = _geometric_mean(losses.div(losses[YARDSTICK], axis=0))
    times = pd.DataFrame(results.load("league-latency")).pivot_table("ms", "task", "contender")

    figure = Figure((7, 3.8), layout="constrained")
    axes = figure.subplots()
    for name, milliseconds in _geometric_mean(times).items():
        is_ours = name in (ONNX_FILE, C_LIBRARY)
        error = errors[OURS if is_ours else name]
        axes.plot(milliseconds, error, "o", color="#1f6fb5" if is_ours else "#555555")
        # Our two forms lie side by side, so one label goes below its point.
        shift = (0, -16) if name == ONNX_FILE else (0, 8)
        axes.annotate(name, (milliseconds, error), shift, textcoords="offset points", ha="center")
    axes.set(
        xscale="log", xlabel="milliseconds for one forecast", ylabel="pinball loss over Chronos-2's"
    )
    axes.set_title("Five short tables. Lower and further left is better.", loc="left")
    axes.margins(0.2, 0.14)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


@click.command(help=__doc__)
@results.data_folder
def main(folder: Path) -> None:
    for name in GROUPS["short"]:
        task = league_tasks.load(name, folder)
        with tempfile.TemporaryDirectory() as scratch:
            # Latency follows from a model's sizes alone, so this one is not trained.
            calls = our_calls(task, train_ours(task, Path(scratch), minutes=0))
        for rival, entrant_for in RIVALS.items():
            calls[rival] = partial(entrant_for(task), task.origins[-1:])
        times = median_ms(list(calls.values()), _TIMING_SECONDS)
        rows = [
            {"task": name, "contender": contender, "ms": milliseconds}
            for contender, milliseconds in zip(calls, times, strict=True)
        ]
        results.show(rows)
        results.save("league-latency", rows, available_threads(), ("task", "contender"))
    draw(PICTURE)


if __name__ == "__main__":
    main()
