"""What `tune` and `compress` give, as exported files under the DUET paper's protocol.

python -m benchmarks.tuning tune FOLDER [--data NAME]... [--seed 0]... [--minutes 10]
python -m benchmarks.tuning compress FOLDER
"""

import tempfile
import time
from pathlib import Path
from typing import Any

import click

from benchmarks import results
from benchmarks.accuracy import find, protocol
from duet_core import train, tune
from duet_core.config import read_settings
from duet_core.devices import available_threads
from duet_export import compress, evaluate, export_onnx

DATA = ("ETTh1", "ETTh2", "national_illness", "exchange_rate")
_FOLDER = click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))


@click.group()
def main() -> None:
    pass


def exported_scores(checkpoint: Path, data: Path) -> dict[str, Any]:
    export_onnx(checkpoint, checkpoint.with_suffix(".onnx"))
    return evaluate(checkpoint.with_suffix(".onnx"), data)


@main.command("tune")
@_FOLDER
@click.option("--data", type=click.Choice(DATA), multiple=True, default=DATA)
@click.option("--seed", type=int, multiple=True, default=[0])
@click.option("--minutes", default=10.0)
def tuned(folder: Path, data: list[str], seed: list[int], minutes: float) -> None:
    for name in data:
        path, horizon = folder / f"{name}.csv", find("tuned", name, None)["settings"]["horizon"]
        for one in seed:
            with tempfile.TemporaryDirectory() as scratch:
                output = Path(scratch) / "model.pt"
                given = {"horizon": horizon, "minutes": minutes, "seed": one} | protocol(path)
                report = tune(path, output, refit=False, **given)
                scores = exported_scores(output, path)
            row = {"data": name, "seed": one, "minutes": minutes, "seconds": report["seconds"]}
            row |= {"kept": report["model"]["name"], "candidates": len(report["candidates"])}
            row |= {"mse": scores["mse"], "mae": scores["mae"]}
            row["last value mse"] = scores["baselines"]["last_value"]["mse"]
            row["coverage 80"] = scores["intervals"]["80"]["coverage"]
            results.show([row])
            results.save("tune", [row], available_threads(), ("data", "seed", "minutes"))


@main.command("compress")
@_FOLDER
def compressed(folder: Path) -> None:
    """The teacher has the published settings at lookback 96, which are the etth1 shape."""
    path = folder / "ETTh1.csv"
    settings = read_settings(find("lookback-96", "ETTh1", 96)["settings"]) | {"loss": "mae"}
    with tempfile.TemporaryDirectory() as scratch:
        teacher, student = Path(scratch) / "teacher.pt", Path(scratch) / "student.pt"
        train(path, teacher, recipe="authors", patience=5, **protocol(path), **settings)
        start = time.perf_counter()
        report = compress(teacher, student, data=path)
        own = exported_scores(student, path)["mse"]
        seconds = time.perf_counter() - start
        theirs = exported_scores(teacher, path)["mse"]
    shared = {"student": report["student"]["name"], "seconds": round(seconds)}
    shared |= {"validation mse increase": report["student"]["mse_increase"]}
    shared |= {"teacher mse": theirs, "mse": own}
    shared |= {key: report[key] for key in ("bytes", "teacher_bytes")}
    rows = [speed | shared for speed in report["speed"]]
    results.show(rows)
    results.save("compress", rows, available_threads(), ("batch",))


if __name__ == "__main__":
    main()
