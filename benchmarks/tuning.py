"""What `tune` and `compress` give, as exported files under the DUET paper's protocol.

python -m benchmarks.tuning tune FOLDER [--data NAME]... [--seed 0]... [--minutes 10]
python -m benchmarks.tuning compress FOLDER
"""

import tempfile
import time
from pathlib import Path

import click

from benchmarks import results
from benchmarks.accuracy import DATA, exported, load, paper_settings, protocol, published_recipe
from duet_core import train, tune
from duet_core.devices import available_threads
from duet_export import compress, evaluate

_USUAL_DATA = ("ETTh1", "ETTh2", "national_illness", "exchange_rate")


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command("tune")
@results.data_folder
@click.option("--data", "names", type=click.Choice(DATA), multiple=True, default=_USUAL_DATA)
@click.option("--seed", "seeds", type=int, multiple=True, default=[0])
@click.option("--minutes", default=10.0)
@results.device_option
@results.results_option
def tuned(
    folder: Path,
    names: list[str],
    seeds: list[int],
    minutes: float,
    device: str,
    results_folder: Path,
) -> None:
    """Tune on each table, at the shortest horizon that the paper has for it."""
    for name in names:
        frame = load(folder, name)
        horizon = published_recipe("tuned", name, None)["settings"]["horizon"]
        for seed in seeds:
            with tempfile.TemporaryDirectory() as scratch:
                checkpoint = Path(scratch, "model.pt")
                report = tune(
                    frame,
                    checkpoint,
                    horizon=horizon,
                    minutes=minutes,
                    seed=seed,
                    refit=False,
                    device=device,
                    **protocol(name),
                )
                scores = evaluate(exported(checkpoint), frame)
            key = {"data": name, "seed": seed, "minutes": minutes}
            row = key | {
                "seconds": report["seconds"],
                "kept": report["model"]["name"],
                "candidates": len(report["candidates"]),
                "mse": scores["mse"],
                "mae": scores["mae"],
                "last value mse": scores["baselines"]["last_value"]["mse"],
                "coverage 80": scores["intervals"]["80"]["coverage"],
            }
            results.show([row])
            results.save("tune", [row], available_threads(), tuple(key), folder=results_folder)


@main.command("compress")
@results.data_folder
def compressed(folder: Path) -> None:
    """Compress a model of ETTh1 that has the paper's settings at lookback 96."""
    frame = load(folder, "ETTh1")
    settings = paper_settings(published_recipe("lookback-96", "ETTh1", 96))
    with tempfile.TemporaryDirectory() as scratch:
        teacher = Path(scratch, "teacher.pt")
        student = Path(scratch, "student.pt")
        train(frame, teacher, **protocol("ETTh1"), **settings)
        began = time.perf_counter()
        report = compress(teacher, student, data=frame)
        seconds = time.perf_counter() - began
        figures = {
            "student": report["student"]["name"],
            "seconds": round(seconds),
            "validation mse increase": report["student"]["mse_increase"],
            "teacher mse": evaluate(exported(teacher), frame)["mse"],
            "mse": evaluate(exported(student), frame)["mse"],
            "bytes": report["bytes"],
            "teacher_bytes": report["teacher_bytes"],
        }
    rows = [speed | figures for speed in report["speed"]]
    results.show(rows)
    results.save("compress", rows, available_threads(), ("batch",))


if __name__ == "__main__":
    main()
