"""Error against latency on the league's short tables, as docs/league.png.

python -m benchmarks.league_picture FOLDER   # after benchmarks.league, which gives the errors

Latency is that of one origin's quantiles from arrays, with every model loaded or fitted already.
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

FORMS = {f"{OURS}, ONNX": (export_onnx, "m.onnx"), f"{OURS}, C library": (build_library, "m.so")}


def our_calls(task: Task, checkpoint: Path) -> dict[str, Any]:
    """Export a checkpoint in each form, and return a call that forecasts the task's last origin."""
    folder, (number, row), calls = checkpoint.parent, task.origins[-1], {}
    for name, (write, file) in FORMS.items():
        write(checkpoint, folder / file)
        model = Forecaster.load(folder / file, trust=True)
        first = max(row - model.lookback, 0)
        rows = task.series[number][first : row + task.horizon]
        known = model.encode_known(rows, times=rows.time) if model.known else None
        history = task.values[number][first:row].astype(np.float32)
        calls[name] = partial(model.predict_quantiles, history, known=known)
    return calls


def draw(path: Path) -> None:
    from matplotlib.figure import Figure

    losses = pd.DataFrame(results.load("league")).pivot_table("pinball", "task", "contender")
    losses = losses.loc[list(GROUPS["short"])]
    errors = np.exp(np.log(losses.div(losses[YARDSTICK], axis=0)).mean())
    times = pd.DataFrame(results.load("league-latency")).pivot_table("ms", "task", "contender")
    figure = Figure((7, 3.8), layout="constrained")
    axes = figure.subplots()
    for name, milliseconds in np.exp(np.log(times).mean()).items():
        error = errors[OURS if name in FORMS else name]
        axes.plot(milliseconds, error, "o", color="#1f6fb5" if name in FORMS else "#555555")
        shift = (0, -16) if name.endswith("ONNX") else (0, 8)
        axes.annotate(name, (milliseconds, error), shift, textcoords="offset points", ha="center")
    axes.set(
        xscale="log", xlabel="milliseconds for one forecast", ylabel="pinball loss over Chronos-2's"
    )
    axes.set_title("Five short tables. Lower and further left is better.", loc="left")
    axes.margins(0.2, 0.14)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(folder: Path) -> None:
    for name in GROUPS["short"]:
        task = league_tasks.load(name, folder)
        with tempfile.TemporaryDirectory() as temporary:
            # Latency follows from a model's sizes alone, so this one is not trained.
            calls = our_calls(task, train_ours(task, Path(temporary), 0))
        calls |= {rival: partial(make(task), task.origins[-1:]) for rival, make in RIVALS.items()}
        times = zip(calls, median_ms(list(calls.values()), 0.3), strict=True)
        rows = [{"task": name, "contender": one, "ms": ms} for one, ms in times]
        results.show(rows)
        results.save("league-latency", rows, available_threads(), ("task", "contender"))
    draw(Path(__file__).parent.parent / "docs" / "league.png")


if __name__ == "__main__":
    main()
