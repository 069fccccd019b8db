"""Forecasts with known values, beside plain DUET and a tuned LightGBM (pip install lightgbm).

python -m benchmarks.known FOLDER [--data NAME]... [--model NAME]... [--seed 0]...
"""

import tempfile
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch

from benchmarks import results
from duet_core import TableOptions, train
from duet_core.data.schema import Split
from duet_core.tables import windows_in
from duet_core.training.dataset import DataOptions, Dataset
from duet_export import evaluate, export_onnx

LOOKBACK, HORIZON = 168, 24
TABLES = {  # the channel, the known columns, and the clock
    "bikes": ("users", "holiday,workingday,weather,temp,atemp,hum,windspeed", None),
    "victoria": ("demand", "temperature,holiday", "Australia/Melbourne"),
    "nord_pool": ("price", "load_forecast,wind_forecast", None),
}


def columns(data: str, with_known: bool) -> dict[str, Any]:
    channel, known, zone = TABLES[data]
    if not with_known:
        return {"table": TableOptions(columns=[channel])}
    return {"known": known.split(","), "calendar": True, "table": TableOptions(timezone=zone)}


def duet(path: Path, with_known: bool, seed: int) -> dict[str, Any]:
    given = columns(path.stem, with_known)
    checkpoint = train(path, lookback=LOOKBACK, horizon=HORIZON, seed=seed, **given)
    with tempfile.TemporaryDirectory() as folder:
        export_onnx(checkpoint, Path(folder) / "model.onnx")
        report = evaluate(Path(folder) / "model.onnx", path, table=given["table"])
    coverage = report["intervals"]["80"]["coverage"]
    return {"mae": report["raw_mae"], "coverage 80": coverage}


def boosted(path: Path) -> dict[str, Any]:
    from benchmarks.boosting import tuned

    dataset = Dataset.read(path, DataOptions(**columns(path.stem, True)), None, Split())
    training, validation = dataset.windows(LOOKBACK, HORIZON)
    model = tuned(training, validation, training.values[training.rows_used()].std(0), power=1)
    test = windows_in(dataset.table, LOOKBACK, HORIZON, Split(), "test")
    chosen = f"{model.leaves} leaves, in the {model.units}'s units"
    mae = float(np.abs(model.errors(test)).mean())
    return {"mae": mae, "chosen": chosen}


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--data", type=click.Choice(list(TABLES)), multiple=True, default=list(TABLES))
@click.option("--model", multiple=True, default=["known", "plain", "lightgbm"])
@click.option("--seed", type=int, multiple=True, default=[0, 1, 2])
def main(folder: Path, data: list[str], model: list[str], seed: list[int]) -> None:
    for name in data:
        path = folder / f"{name}.csv"
        for kind in model:
            for one in [0] if kind == "lightgbm" else seed:
                scores = boosted(path) if kind == "lightgbm" else duet(path, kind == "known", one)
                row = {"data": name, "model": kind, "seed": one} | scores
                results.show([row])
                results.save("known", [row], torch.get_num_threads(), ("data", "model", "seed"))


if __name__ == "__main__":
    main()
