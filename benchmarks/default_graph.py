"""The speed of the default ONNX file in stock ONNX Runtime, beside an older checkout's.

python -m benchmarks.default_graph --against FOLDER
python -m benchmarks.default_graph --profile 64   # the slowest nodes of today's file, at that batch

Each checkout exports the same made-up tables with `fit(minutes=0)`. The two files are then timed in
turns, on one thread. A ratio above 1 means that today's file is the faster.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
import onnxruntime
import pandas as pd

from benchmarks import results

BATCHES = (1, 64)
_TURNS = 10
_SECONDS_PER_TURN = 0.05
_PROFILED_RUNS = 10
_NODES_SHOWN = 25

_EXPORT = """
import sys, pandas, duet_export
frame = pandas.read_parquet(sys.argv[1])
duet_export.fit(frame, int(sys.argv[2]), minutes=0, progress=False).save(sys.argv[3])
"""


class Shape(NamedTuple):
    """A table, and how far ahead it is forecast."""

    frequency: str
    season: int
    rows: int
    channels: int
    horizon: int


SHAPES = {
    "hourly": Shape("h", season=24, rows=2000, channels=1, horizon=24),
    "hourly7": Shape("h", season=24, rows=2000, channels=7, horizon=96),
    "daily": Shape("D", season=7, rows=300, channels=1, horizon=28),
}


def table(shape: Shape) -> pd.DataFrame:
    """Make up noisy waves around a level of 10."""
    generator = np.random.default_rng(0)
    angles = 2 * np.pi * np.arange(shape.rows)[:, None] / shape.season
    waves = np.sin(angles + generator.uniform(0, 2 * np.pi, shape.channels))
    frame = pd.DataFrame(10 + waves + generator.normal(0, 0.3, waves.shape)).add_prefix("y")
    frame.insert(0, "time", pd.date_range("2024-01-01", periods=shape.rows, freq=shape.frequency))
    return frame


def exported(shape: Shape, checkout: Path, folder: Path) -> bytes:
    """Export the table with a checkout's own code, in a process of its own."""
    table(shape).to_parquet(folder / "table.parquet")
    model = folder / "model.onnx"
    arguments = [folder / "table.parquet", str(shape.horizon), model]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    subprocess.run(
        [sys.executable, "-c", _EXPORT, *arguments], cwd=checkout, env=environment, check=True
    )
    content = model.read_bytes()
    model.unlink()
    return content


def session_of(content: bytes, profile_in: Path | None = None) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if profile_in is not None:
        options.enable_profiling = True
        options.profile_file_prefix = str(profile_in / "profile")
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def windows(session: Any, shape: Shape, batch: int) -> dict[str, np.ndarray]:
    """Return the table's newest windows, at the lookback that this file has."""
    lookback = session.get_inputs()[0].shape[1]
    rows = table(shape).iloc[:, 1:].to_numpy(np.float32)
    every = np.lib.stride_tricks.sliding_window_view(rows, lookback, axis=0).transpose(0, 2, 1)
    return {"history": np.ascontiguousarray(every[-1 - np.arange(batch) % len(every)])}


def microseconds(sessions: list[Any], shape: Shape, batch: int) -> list[float]:
    """Time the sessions in turns, and return the median of each one's calls."""
    inputs = [windows(session, shape, batch) for session in sessions]
    seconds: list[list[float]] = [[] for _ in sessions]
    for _ in range(_TURNS):
        for session, batch_of_windows, timings in zip(sessions, inputs, seconds, strict=True):
            end = time.perf_counter() + _SECONDS_PER_TURN
            while (start := time.perf_counter()) < end:
                session.run(None, batch_of_windows)
                timings.append(time.perf_counter() - start)
    return [1e6 * float(np.median(timings)) for timings in seconds]


def slowest_nodes(content: bytes, shape: Shape, batch: int, folder: Path) -> list[dict[str, Any]]:
    """Profile a file. The profiler itself adds a few microseconds to every node."""
    session = session_of(content, profile_in=folder)
    inputs = windows(session, shape, batch)
    for _ in range(_PROFILED_RUNS):
        session.run(None, inputs)
    durations = defaultdict(list)
    for event in json.loads(Path(session.end_profiling()).read_text()):
        if event["name"].endswith("_kernel_time"):
            durations[event["name"].removesuffix("_kernel_time")].append(event["dur"])
    rows = [{"node": name, "us": min(each_run)} for name, each_run in durations.items()]
    rows.sort(key=lambda row: -row["us"])
    return [
        {"node": f"all {len(rows)}", "us": sum(row["us"] for row in rows)},
        *rows[:_NODES_SHOWN],
    ]


@click.command()
@click.option("--against", type=click.Path(exists=True, path_type=Path), help="An older checkout.")
@click.option("--shape", "names", type=click.Choice(list(SHAPES)), multiple=True, default=[*SHAPES])
@click.option("--profile", type=int, metavar="BATCH", help="List the slowest nodes instead.")
def main(against: Path | None, names: tuple[str, ...], profile: int | None) -> None:
    checkouts = [Path(__file__).parent.parent, *([against.resolve()] if against else [])]
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            files = [exported(SHAPES[name], checkout, Path(scratch)) for checkout in checkouts]
            if profile:
                results.show(slowest_nodes(files[0], SHAPES[name], profile, Path(scratch)))
                continue
            sessions = [session_of(content) for content in files]
            for batch in BATCHES:
                today, *older = microseconds(sessions, SHAPES[name], batch)
                row = {"shape": name, "batch": batch, "us": today}
                if older:
                    row |= {"older us": older[0], "ratio": older[0] / today}
                rows.append(row)
    if rows:
        results.show(rows)
    if rows and against:
        results.save("default-graph", rows, 1, ("shape", "batch"))


if __name__ == "__main__":
    main()
