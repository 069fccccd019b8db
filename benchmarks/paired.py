"""This checkout beside an older one: the same forecasts, timed in turns on one core.

python -m benchmarks.paired --against FOLDER [--model NAME]...

FOLDER is the older checkout. Each side exports and runs its models with its own code. The exit
status is 1 if any case takes longer than its limit allows.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np

from benchmarks import results

# A model that both checkouts have may become this much slower, which allows for the noise.
_SAME_MODEL_LIMIT = 1.1

# The default model may become this much slower in C, since it also prepares its own window.
_DEFAULT_MODEL_LIMIT = 1.5

# The machine's speed drifts within a second, so the sides take many short turns.
_TURNS = 20


class Model(NamedTuple):
    """A model to time, in each of some forms at each of some batch sizes."""

    shape: str
    forms: Sequence[str]
    batches: Sequence[int] = (1, 64)
    is_shared: bool = True  # If so, the older checkout makes the checkpoint, and both open it.


MODELS = {
    "plain": Model("plain", ("ONNX", "C")),
    "default": Model("default", ("checkpoint", "ONNX", "C", "frame")),
    "known": Model("known", ("ONNX", "C")),
    "etth1": Model("etth1", ("ONNX", "C", "C int8")),
    "stored hourly": Model("hourly", ("checkpoint", "ONNX", "C")),
    "hourly": Model("hourly", ("C",), batches=(1, 2000), is_shared=False),
}


class Case(NamedTuple):
    """One row of the results."""

    model: str
    form: str
    batch: int

    def __str__(self) -> str:
        return f"{self.model}, {self.form}, batch {self.batch}"


class Worker:
    """A process that runs paired_worker.py on one checkout's code."""

    def __init__(self, checkout: Path, stack: ExitStack) -> None:
        self.folder = stack.enter_context(tempfile.TemporaryDirectory())
        variables = {**os.environ, "PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
        # With -P the script's folder is not searched, or our triton.py would hide PyTorch's.
        command = [sys.executable, "-P", Path(__file__).with_name("paired_worker.py")]
        process = subprocess.Popen(
            command, env=variables, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self._process = stack.enter_context(process)

    def start(self, function: str, **arguments: Any) -> None:
        """Have the worker begin one of its functions."""
        print(json.dumps([function, arguments]), file=self._process.stdin, flush=True)

    def result(self) -> Any:
        """Wait for that function's result."""
        answer = self._process.stdout.readline()
        if not answer:
            raise click.ClickException("a worker failed; its error is above")
        return json.loads(answer)

    def call(self, function: str, **arguments: Any) -> Any:
        """Run one of the worker's functions, and return its result."""
        self.start(function, **arguments)
        return self.result()


def prepare(name: str, old: Worker, new: Worker) -> list[Case]:
    """Have both sides build every form of a model, and return its cases."""
    model = MODELS[name]
    checkpoints = {old: f"{old.folder}/{name}.pt", new: f"{new.folder}/{name}.pt"}
    old.call("save_checkpoint", shape=model.shape, path=checkpoints[old])
    if model.is_shared:
        checkpoints[new] = checkpoints[old]
    else:
        new.call("save_checkpoint", shape=model.shape, path=checkpoints[new])

    cases = []
    for form in model.forms:
        # A frame holds one window.
        cases += [Case(name, form, batch) for batch in ((1,) if form == "frame" else model.batches)]
    for case in cases:
        for worker, checkpoint in checkpoints.items():
            worker.start(
                "prepare",
                case=str(case),
                checkpoint=checkpoint,
                form=case.form,
                batch=case.batch,
                folder=worker.folder,
            )
        for worker in checkpoints:
            worker.result()
    return cases


def time_case(case: Case, old: Worker, new: Worker, seconds: float) -> dict[str, Any]:
    """Time both sides in turns. The ratio is the median of those of neighbouring turns."""
    medians: dict[Worker, list[float]] = {old: [], new: []}
    for turn in range(_TURNS):
        for worker in (old, new) if turn % 2 else (new, old):
            median = worker.call("time_turn", case=str(case), seconds=seconds / _TURNS)
            medians[worker].append(median)
    return {
        **case._asdict(),
        "old us": 1e6 * float(np.median(medians[old])),
        "new us": 1e6 * float(np.median(medians[new])),
        "ratio": float(np.median(np.divide(medians[new], medians[old]))),
        "limit": _SAME_MODEL_LIMIT if MODELS[case.model].is_shared else _DEFAULT_MODEL_LIMIT,
    }


@click.command(help=__doc__)
@click.option(
    "--against", required=True, type=click.Path(exists=True, resolve_path=True, path_type=Path)
)
@click.option(
    "--model", "names", type=click.Choice(list(MODELS)), multiple=True, default=list(MODELS)
)
@click.option("--seconds", default=0.3, help="For each side of each row.")
@results.results_option
def main(against: Path, names: Sequence[str], seconds: float, results_folder: Path) -> None:
    with ExitStack() as stack:
        old = Worker(against, stack)
        new = Worker(Path(__file__).resolve().parent.parent, stack)
        cases = [case for name in names for case in prepare(name, old, new)]
        old.call("pin_to_one_core")
        new.call("pin_to_one_core")
        rows = [time_case(case, old, new, seconds) for case in cases]
    results.show(rows)
    results.save("paired", rows, 1, Case._fields, folder=results_folder)
    too_slow = [
        str(case) for case, row in zip(cases, rows, strict=True) if row["ratio"] > row["limit"]
    ]
    if too_slow:
        raise click.ClickException("over the limit: " + "; ".join(too_slow))


if __name__ == "__main__":
    main()
