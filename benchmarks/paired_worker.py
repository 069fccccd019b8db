"""One side of `benchmarks.paired`. It runs in either checkout, so it uses only what both have.

It reads a request from each line of stdin, and writes the answer to stdout. Both are JSON.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.shapes import make_checkpoint
from duet_core import Checkpoint
from duet_export import Forecaster, build_library, export_onnx

# A turn begins with this share of untimed calls, which refill the caches.
_WARM_UP_SHARE = 0.2

_calls: dict[str, Callable[[], object]] = {}


def save_checkpoint(shape: str, path: str) -> None:
    """Make a shape's model with this checkout's code."""
    make_checkpoint(shape).save(path)


@cache
def _exported(checkpoint: str, form: str, folder: str) -> Path:
    """Return a checkpoint's file in one form, which is built on first use."""
    if form == "checkpoint":
        return Path(checkpoint)
    stem = Path(folder, f"{Path(checkpoint).stem} {form}")
    if form in ("ONNX", "frame"):
        path = stem.with_suffix(".onnx")
        export_onnx(checkpoint, path)
    else:
        path = stem.with_suffix(".so")
        build_library(checkpoint, path, precision="int8" if form == "C int8" else "fp32")
    return path


def prepare(case: str, checkpoint: str, form: str, batch: int, folder: str) -> None:
    """Build and load a form, and keep the call that forecasts one batch with it."""
    model = Forecaster.load(_exported(checkpoint, form, folder), threads=1, trust=True)
    # The last windows are whole, even where a table's first ones are short.
    windows = Checkpoint.load(checkpoint).validation
    inputs = windows[len(windows) // 2 :].exactly(batch).inputs()
    if form == "frame":
        frame = pd.DataFrame(inputs["history"][0], columns=list(model.channels))
        _calls[case] = partial(model.predict_df, frame)
    else:
        _calls[case] = partial(model.predict, **inputs)
    _calls[case]()


def pin_to_one_core() -> None:
    """Both workers take the same core, since two cores of a shared machine may differ in speed."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})


def time_turn(case: str, seconds: float) -> float:
    """Repeat a case's call for so many seconds, and return its median seconds."""
    _samples(_calls[case], _WARM_UP_SHARE * seconds)
    return float(np.median(_samples(_calls[case], seconds)))


def _samples(call: Callable[[], object], seconds: float) -> list[float]:
    samples: list[float] = []
    deadline = time.perf_counter() + seconds
    while not samples or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    return samples


def main() -> None:
    """Answer requests until stdin ends."""
    functions: list[Any] = [save_checkpoint, prepare, pin_to_one_core, time_turn]
    by_name = {function.__name__: function for function in functions}
    for line in sys.stdin:
        name, arguments = json.loads(line)
        print(json.dumps(by_name[name](**arguments)), flush=True)


if __name__ == "__main__":
    main()
