"""Train, export and score the ONNX file under the DUET paper's protocol.

python -m benchmarks.accuracy FOLDER --table tuned --data ETTh1 [--horizon 96] [--seed 0]...

FOLDER holds ETTh1.csv, ETTh2.csv, exchange_rate.csv and national_illness.csv. The table
"defaults" sets nothing but lookback and horizon.
"""

import json
import tempfile
import time
from pathlib import Path
from typing import Any

import click
import msgspec
import numpy as np
import torch

from benchmarks import results
from duet_core import Checkpoint, train
from duet_core.config import ModelConfig, TrainConfig, read_settings
from duet_core.model.duet import Overrides
from duet_core.model.mask import sample_mask
from duet_core.tables import read_table, windows_in
from duet_export import Forecaster, evaluate, export_onnx

PUBLISHED = json.loads(Path(__file__).with_name("recipes.json").read_text())
_OUR_ADDITIONS = ("balance_weight", "clip_norm", "warmup_epochs", "average_epochs")


@torch.inference_mode()
def sampled_mse(checkpoint: Checkpoint, path: Path) -> float:
    """The test MSE with the mask drawn by Gumbel sampling, as the authors evaluate."""
    config, scaler, model = checkpoint.config, checkpoint.scaler, checkpoint.module()
    windows = windows_in(
        read_table(path), config.lookback, config.horizon, checkpoint.schema.split, "test"
    )
    torch.manual_seed(0)
    total = 0.0
    for batch in windows.batches():
        history = torch.from_numpy(scaler.scale(batch.history()))
        forecast = model(
            history, given=Overrides(mask=sample_mask(model.mask(history.mT).float()))
        ).forecast
        total += np.square(forecast.numpy() - scaler.scale(batch.future())).mean() * len(batch)
    return float(total / len(windows))


def find(table: str, data: str, horizon: int | None) -> dict[str, Any]:
    """The published recipe; for "defaults", the one that it is compared with."""
    wanted = ("lookback-96", "tuned") if table == "defaults" else (table,)
    for name in wanted:
        for recipe in PUBLISHED["recipes"]:
            length = recipe["settings"]["horizon"]
            if (recipe["table"], recipe["data"]) == (name, data) and horizon in (None, length):
                return recipe
    raise click.ClickException(f"the {table} table has no {data} at that horizon")


def protocol(path: Path) -> dict[str, Any]:
    return {"rows": 14_400, "split": "0.6,0.2,0.2"} if path.stem.startswith("ETT") else {}


def run(path: Path, settings: dict[str, Any], seed: int, threads: int) -> dict[str, Any]:
    start = time.perf_counter()
    checkpoint = train(path, seed=seed, **protocol(path), **settings)
    seconds = time.perf_counter() - start
    with tempfile.TemporaryDirectory() as folder:
        export_onnx(checkpoint, Path(folder) / "model.onnx")
        forecaster = Forecaster.load(Path(folder) / "model.onnx", threads=threads)
    report = evaluate(forecaster, path)
    return {
        "mse": report["mse"],
        "mae": report["mae"],
        "sampled mse": sampled_mse(checkpoint, path),
        "seasonal naive mse": report["baselines"].get("seasonal_naive", {}).get("mse"),
        **{f"coverage {level}": one["coverage"] for level, one in report["intervals"].items()},
        "epochs": len(checkpoint.epochs),
        "seconds": round(seconds),
    }


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--table", type=click.Choice(["tuned", "lookback-96", "defaults"]), required=True)
@click.option("--data", required=True)
@click.option("--horizon", type=int, help="[default: the shortest]")
@click.option("--recipe", type=click.Choice(["authors", "default"]), default="authors")
@click.option("--seed", type=int, multiple=True, default=[0])
@click.option("--threads", default=1)
def main(
    folder: Path,
    table: str,
    data: str,
    horizon: int | None,
    recipe: str,
    seed: tuple[int, ...],
    threads: int,
) -> None:
    torch.set_num_threads(threads)
    published = find(table, data, horizon)
    fields = (*msgspec.structs.fields(ModelConfig), *msgspec.structs.fields(TrainConfig))
    settings = {one.name: one.default for one in fields if not one.required}
    settings |= read_settings(PUBLISHED["common"] | published["settings"])
    del settings["seed"]
    if table == "defaults":
        recipe, settings = (
            "default",
            {key: settings[key] for key in ("lookback", "horizon", "head")},
        )
    elif recipe == "default":  # the published sizes and rates, trained our way
        settings = {key: value for key, value in settings.items() if key not in _OUR_ADDITIONS}
    for one in seed:
        key = {"table": table, "data": data, "horizon": settings["horizon"], "recipe": recipe}
        key["seed"] = one
        scores = run(folder / f"{data}.csv", settings, one, threads)
        row = key | {"published mse": published["mse"]} | scores
        results.show([row])
        results.save("accuracy", [row], threads, tuple(key), any_machine=True)


if __name__ == "__main__":
    main()
