"""Train, export and score the ONNX file under the DUET paper's protocol.

    python -m benchmarks.accuracy FOLDER --data ETTh1 --table tuned [--horizon 96] [--seed 0]...

FOLDER holds the tables as NAME.csv or NAME.csv.gz. "tuned" and "lookback-96" are the paper's two
tables of settings, which are trained as the authors do. "defaults" sets nothing but the horizon.
"""

import json
import tempfile
import time
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd
import torch

from benchmarks import results
from duet_core import Checkpoint, train
from duet_core.model.duet import Overrides
from duet_core.model.mask import sample_mask
from duet_core.tables import read_table, windows_in
from duet_export import Forecaster, evaluate, export_onnx

PUBLISHED = json.loads(Path(__file__).with_name("recipes.json").read_text())
DATA = list(dict.fromkeys(recipe["data"] for recipe in PUBLISHED["recipes"]))
DEFAULTS = "defaults"

# The papers cut the ETT tables to 20 months of 30 days, of which 12 are for training.
_ETT_ROWS = {"ETTh1": 14_400, "ETTh2": 14_400, "ETTm1": 57_600, "ETTm2": 57_600}
_ETT_SPLIT = (0.6, 0.2, 0.2)
_USUAL_SPLIT = (0.7, 0.1, 0.2)
# The weather station wrote this for no reading, and the papers learn and score it as a value.
_WEATHER_CODE = -9999


def published_recipe(table: str, data: str, horizon: int | None) -> dict[str, Any]:
    """Return the paper's settings and scores. Without a horizon, it is the shortest."""
    for recipe in PUBLISHED["recipes"]:
        is_wanted = recipe["table"] == table and recipe["data"] == data
        if is_wanted and horizon in (None, recipe["settings"]["horizon"]):
            return recipe
    raise click.ClickException(f"the {table} table has no {data} at that horizon")


def paper_settings(recipe: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords of `train` that repeat one of the paper's runs."""
    return {"recipe": "authors", "config": PUBLISHED["common"] | recipe["settings"]}


def load(folder: Path, data: str) -> pd.DataFrame:
    """Read a table with its rows as they stand."""
    paths = [path for path in (folder / f"{data}.csv", folder / f"{data}.csv.gz") if path.exists()]
    if not paths:
        raise click.ClickException(f"{folder} has no {data}.csv or {data}.csv.gz")
    frame = pd.read_csv(paths[0], parse_dates=["date"], encoding_errors="replace")
    if data == "weather":
        # It has a repeated time and absent rows, and the papers take its rows as even steps.
        frame["date"] = pd.date_range(frame["date"][0], periods=len(frame), freq="10min")
    return frame


def protocol(data: str) -> dict[str, Any]:
    """Return the keywords that split and read a table as the papers do."""
    if data in _ETT_ROWS:
        return {"rows": _ETT_ROWS[data], "split": _ETT_SPLIT}
    if data == "weather":
        return {"split": _USUAL_SPLIT, "real": _WEATHER_CODE}
    return {"split": _USUAL_SPLIT}


def exported(checkpoint: Checkpoint | Path, threads: int | None = None) -> Forecaster:
    """Export a checkpoint through the parity gate, and load the ONNX file."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        export_onnx(checkpoint, path)
        return Forecaster.load(path, threads=threads)


@torch.inference_mode()
def sampled_mse(checkpoint: Checkpoint, frame: pd.DataFrame) -> float:
    """Return the test MSE with the mask drawn by Gumbel sampling, as the authors evaluate."""
    config = checkpoint.config
    scaler = checkpoint.scaler
    model = checkpoint.module()
    table = read_table(frame, None, checkpoint.schema)
    windows = windows_in(table, config.lookback, config.horizon, checkpoint.schema.split, "test")
    torch.manual_seed(0)
    total = 0.0
    for batch in windows.batches():
        history = torch.from_numpy(scaler.scale(batch.history()))
        mask = sample_mask(model.mask(history.mT).float())
        forecast = model(history, given=Overrides(mask=mask)).forecast.numpy()
        total += len(batch) * np.square(forecast - scaler.scale(batch.future())).mean()
    return float(total / len(windows))


def run(frame: pd.DataFrame, keywords: dict[str, Any], threads: int) -> results.Row:
    """Train with these keywords, and score the exported file on every test window."""
    began = time.perf_counter()
    checkpoint = train(frame, **keywords)
    seconds = time.perf_counter() - began

    report = evaluate(exported(checkpoint, threads), frame)
    scores = {"mse": report["mse"], "mae": report["mae"]}
    if keywords.get("recipe") == "authors":
        scores["sampled mse"] = sampled_mse(checkpoint, frame)
    scores["seasonal naive mse"] = report["baselines"].get("seasonal_naive", {}).get("mse")
    for level, interval in report["intervals"].items():
        scores[f"coverage {level}"] = interval["coverage"]
    scores["windows"] = report["windows"]
    scores["epochs"] = len(checkpoint.epochs)
    scores["seconds"] = round(seconds)
    return scores


@click.command(help=__doc__)
@results.data_folder
@click.option("--data", type=click.Choice(DATA), required=True)
@click.option("--table", type=click.Choice(["tuned", "lookback-96", DEFAULTS]), required=True)
@click.option("--horizon", type=int, help="[default: the shortest]")
@click.option("--seed", "seeds", type=int, multiple=True, default=[0])
@click.option("--epochs", type=int, help="Stop after so many, if the settings have not by then.")
@click.option("--threads", default=1)
@results.device_option
@results.results_option
def main(
    folder: Path,
    data: str,
    table: str,
    horizon: int | None,
    seeds: list[int],
    epochs: int | None,
    threads: int,
    device: str,
    results_folder: Path,
) -> None:
    torch.set_num_threads(threads)
    # Our defaults are set beside the paper's best.
    recipe = published_recipe("tuned" if table == DEFAULTS else table, data, horizon)
    horizon = recipe["settings"]["horizon"]
    settings = {"horizon": horizon} if table == DEFAULTS else paper_settings(recipe)
    if epochs is not None:
        settings["epochs"] = epochs
    frame = load(folder, data)
    for seed in seeds:
        keywords = settings | protocol(data) | {"seed": seed, "device": device}
        key = {
            "table": table,
            "data": data,
            "horizon": horizon,
            "recipe": settings.get("recipe", "default"),
            "seed": seed,
        }
        row = key | {"published mse": recipe["mse"]} | run(frame, keywords, threads)
        row["device"] = device
        results.show([row])
        results.save(
            "accuracy", [row], threads, tuple(key), any_machine=True, folder=results_folder
        )


if __name__ == "__main__":
    main()
