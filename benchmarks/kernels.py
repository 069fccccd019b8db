"""The C kernels beside their rivals. Each ratio is from one run, on one thread, from Python.

OMP_NUM_THREADS=1 python -m benchmarks.kernels [--part NAME]...

The part `chronos` needs `pip install chronos-forecasting`, and `int8` needs `pip install openvino`.
"""

import tempfile
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch

from benchmarks import results
from benchmarks.shapes import make_checkpoint
from benchmarks.timing import OPENVINO, median_seconds, openvino_runner
from duet_export import Forecaster, build_library, export_onnx
from duet_export.workflows.latency import wall_clock

Calls = dict[str, Callable[[], object]]

# A bulk call has this many windows, so that Python's share of its time is nothing.
_BULK = 2000

# This share of a history's cells is absent, in the row that shows what filling them costs.
_ABSENT_SHARE = 0.03


class Shape:
    """A shape's checkpoint, and its exports in `folder`."""

    def __init__(self, name: str, folder: Path) -> None:
        self.checkpoint = make_checkpoint(name)
        self._stem = folder / name

    def histories(self, count: int) -> np.ndarray:
        """Return so many of its windows, `[count, lookback, channels]`."""
        return self.checkpoint.validation.exactly(count).history()

    def onnx_file(self, precision: Any = "fp32") -> Path:
        """Return its ONNX file, which is exported on first use."""
        path = Path(f"{self._stem}.{precision}.onnx")
        if not path.exists():
            export_onnx(self.checkpoint, path, precision=precision)
        return path

    def built_library(self, precision: Any) -> Forecaster:
        """Build its library, and load it."""
        path = Path(f"{self._stem}.{precision}.so")
        build_library(self.checkpoint, path, precision=precision)
        return Forecaster.load(path, threads=1, trust=True)

    @cached_property
    def library(self) -> Forecaster:
        """Its fp32 library."""
        return self.built_library("fp32")

    def library_call(self, count: int = 1) -> Callable[[], object]:
        """Return the call that forecasts so many windows with its fp32 library."""
        histories = self.histories(count)
        return partial(self.library.predict, histories[0] if count == 1 else histories)


def microseconds(calls: Calls, seconds: float) -> dict[str, float]:
    """Time calls in turns, and return their medians."""
    timers = {name: wall_clock(call) for name, call in calls.items()}
    return {name: 1e6 * median for name, median in median_seconds(timers, seconds).items()}


def compared(times: dict[str, float], first: str, second: str) -> results.Row:
    """Return the row that says how many times as long `first` takes as `second`."""
    return {
        "first": first,
        "second": second,
        "first us": times[first],
        "second us": times[second],
        "ratio": times[first] / times[second],
    }


def against_chronos(folder: Path, seconds: float) -> list[results.Row]:
    """Time the default model beside Chronos-2, which reads the very same rows."""
    from chronos import Chronos2Pipeline

    hourly = Shape("hourly", folder)
    (history,) = hourly.histories(1)
    horizon = hourly.checkpoint.config.horizon
    chronos = Chronos2Pipeline.from_pretrained("amazon/chronos-2")
    calls = {
        "Chronos-2": partial(chronos.predict_quantiles, [history.T], horizon),
        "hourly library": hourly.library_call(),
        "hourly ONNX": partial(Forecaster.load(hourly.onnx_file(), threads=1).predict, history),
    }
    times = microseconds(calls, seconds)
    return [compared(times, "Chronos-2", ours) for ours in ("hourly library", "hourly ONNX")]


def between_heads(folder: Path, seconds: float) -> list[results.Row]:
    """Time what the seasonal head costs over the linear one, and what gaps add to that."""
    hourly = Shape("hourly", folder)
    with_gaps = hourly.histories(_BULK).copy()
    with_gaps[np.random.default_rng(0).random(with_gaps.shape) < _ABSENT_SHARE] = np.nan
    calls = {
        "hourly library in bulk": hourly.library_call(_BULK),
        "hourly library in bulk, with gaps": partial(hourly.library.predict, with_gaps),
        "plain library in bulk": Shape("plain", folder).library_call(_BULK),
    }
    for name in ("hourly7", "hourly7-body", "default"):
        calls[f"{name} library"] = Shape(name, folder).library_call()
    times = microseconds(calls, seconds)
    return [
        compared(times, "hourly library in bulk", "plain library in bulk"),
        compared(times, "hourly library in bulk, with gaps", "hourly library in bulk"),
        compared(times, "hourly7 library", "default library"),
        compared(times, "hourly7-body library", "default library"),
    ]


def int8_against_runtimes(folder: Path, seconds: float) -> list[results.Row]:
    """Time the int8 library beside the fastest of ONNX Runtime and OpenVINO, in any precision."""
    rows = []
    for name in ("etth1", "weather"):
        shape = Shape(name, folder)
        library = shape.built_library("int8")
        rivals = {
            f"onnxruntime {precision}": Forecaster.load(
                shape.onnx_file(precision), threads=1
            ).predict
            for precision in ("fp32", "int8")
        }
        for rival, (precision, hint) in OPENVINO.items():
            rivals[rival] = openvino_runner(shape.onnx_file(precision), 1, hint)

        for batch in (1, 64):
            ours = f"{name} int8 library, batch {batch}"
            history = shape.histories(batch)
            calls = {rival: partial(predict, history=history) for rival, predict in rivals.items()}
            calls[ours] = partial(library.predict, history=history)
            times = microseconds(calls, seconds)
            rows.append(compared(times, min(rivals, key=times.get), ours))
    return rows


PARTS = {"chronos": against_chronos, "heads": between_heads, "int8": int8_against_runtimes}


@click.command(help=__doc__)
@click.option("--part", "parts", type=click.Choice(list(PARTS)), multiple=True, default=list(PARTS))
@click.option("--seconds", default=1.0, help="For each call.")
@results.results_option
def main(parts: Sequence[str], seconds: float, results_folder: Path) -> None:
    torch.set_num_threads(1)
    for part in parts:
        with tempfile.TemporaryDirectory() as folder:
            rows = PARTS[part](Path(folder), seconds)
        results.show(rows)
        results.save("kernels", rows, 1, ("first", "second"), folder=results_folder)


if __name__ == "__main__":
    main()
