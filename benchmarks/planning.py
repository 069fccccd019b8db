"""What a planner needs: fair bands at every size, stock levels, new items and holidays.

python -m benchmarks.planning FOLDER [--check NAME]...
"""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd
import torch

from benchmarks import results
from benchmarks.shapes import make_checkpoint
from duet_core import TableOptions, train
from duet_core.data.bands import normal_scores
from duet_core.scoring.scorer import pinball
from duet_export import Forecaster, evaluate, export_onnx
from duet_export.workflows.latency import median_ms

Figures = Iterator[tuple[str, Any]]


def exported(checkpoint: Any) -> Forecaster:
    with tempfile.TemporaryDirectory() as folder:
        export_onnx(checkpoint, Path(folder) / "model.onnx")
        return Forecaster.load(Path(folder) / "model.onnx", threads=1)


def sizes(_: Path) -> Figures:
    """Six made-up entities, from 1 to 1,000 in size, with the same relative noise."""
    random, days = np.random.default_rng(0), pd.date_range("2020-01-01", periods=1500)
    week = 1 + 0.3 * np.sin(2 * np.pi * np.arange(len(days)) / 7)
    frame = pd.concat(
        pd.DataFrame({"id": n, "day": days, "y": size * week * random.normal(1, 0.1, len(days))})
        for n, size in enumerate(np.geomspace(1, 1000, 6))
    )
    for name, more in (("point", {}), ("quantiles", {"quantiles": [0.1, 0.9]})):
        model = train(frame, lookback=56, horizon=14, table=TableOptions(id_column="id"), **more)
        held = evaluate(exported(model), frame, level=[80])["intervals"]["80"]["entities"]
        yield f"{name}: coverage at 80%", [round(one["coverage"], 1) for one in held.values()]


def levels(folder: Path) -> Figures:
    """Victoria's first 6,000 rows with the calendar, scored at other levels than in training."""
    frame = pd.read_csv(folder / "victoria.csv", usecols=["time", "demand"])[:6000]
    table = TableOptions(timezone="Australia/Melbourne")
    model = exported(train(frame, lookback=48, horizon=24, calendar=True, table=table))
    errors = {
        times: evaluate(model, frame.assign(demand=times * frame.demand))["raw_mae"] / times
        for times in (1, 2, 10)
    }
    yield "MAE", errors[1]
    yield from ((f"MAE at {n} times, over that", errors[n] / errors[1]) for n in (2, 10))


def stock(folder: Path) -> Figures:
    """The 95% quantile of M5's 14-day totals, and an item with only 10 days of history."""
    frame = pd.read_csv(folder / "m5_sample.csv", usecols=["unique_id", "ds", "y"])
    options = {"quantiles": [0.05, 0.95], "sums": True, "pad": True, "non_negative": True}
    table = TableOptions(id_column="unique_id")
    model = exported(train(frame, lookback=56, horizon=14, loss="mse", table=table, **options))
    test_rows = frame.ds.nunique() // 5
    series = [one.y.to_numpy(float)[-test_rows - 56 :] for _, one in frame.groupby("unique_id")]
    rows = np.concatenate([np.lib.stride_tricks.sliding_window_view(one, 70) for one in series])
    history, outcomes = rows[:, :56, None], rows[:, 56:]
    point, totals = model.predict(history)[..., 0], outcomes.sum(1)
    spread = normal_scores([0.95])[0] * history.std((1, 2), ddof=1) * np.sqrt(14)
    stock_levels = {
        "learned": model.predict_quantiles(history, [0.95], sums=True)[:, 0, -1, 0],
        "daily bounds added": model.predict_quantiles(history, [0.95]).sum((1, 2, 3)),
        "normal formula": point.sum(1) + spread,
    }
    for name, level in stock_levels.items():
        yield f"{name}: coverage", 100 * np.mean(totals <= level)
        yield f"{name}: pinball loss", pinball(level - totals, 0.95).mean()
    days = np.tile(pd.date_range("2020-01-01", periods=10), len(rows))
    young = {
        "unique_id": np.arange(len(rows)).repeat(10),
        "ds": days,
        "y": history[:, -10:].ravel(),
    }
    padded = model.predict_df(pd.DataFrame(young)).sort_values(["unique_id", "ds"]).y.to_numpy()
    errors = (np.abs(one - outcomes.ravel()).sum() for one in (padded, point.ravel()))
    yield "WAPE from 10 days, over that from 56", next(errors) / next(errors)


def latency(_: Path) -> Figures:
    for shape in ("plain", "default"):
        checkpoints = [
            make_checkpoint(shape, **more) for more in ({}, {"quantiles": [0.1, 0.5, 0.9]})
        ]
        inputs = checkpoints[0].validation.exactly(1).inputs()
        point, quantiles = median_ms(
            [partial(exported(one).predict, **inputs) for one in checkpoints], 2
        )
        yield f"{shape}: three quantiles over none", quantiles / point


def holidays(folder: Path) -> Figures:
    """Bike hires' MAE on the test part's holidays, as the mean of three seeds."""
    frame, weather = (
        pd.read_csv(folder / "bikes.csv", parse_dates=["date_time"]),
        ["weather", "temp", "hum"],
    )
    on_holiday = frame.date_time[frame.holiday == 1].dt.strftime("%F").unique()
    for name, given in {
        "calendar alone": {"known": weather},
        "--holidays US-DC": {"known": weather, "holidays": "US-DC"},
        "the table's own columns": {"known": [*weather, "holiday", "workingday"]},
    }.items():
        errors = []
        for seed in range(3):
            options = {"calendar": True, "table": TableOptions(columns=["users"]), "seed": seed}
            model = train(frame, lookback=48, horizon=24, epochs=8, **options, **given)
            days = evaluate(exported(model), frame, by="day")["periods"]["day"]
            errors += [one["raw_mae"] for day, one in days.items() if day in on_holiday]
        yield name, np.mean(errors)


CHECKS = {one.__name__: one for one in (sizes, levels, stock, latency, holidays)}


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--check", "checks", type=click.Choice(CHECKS), multiple=True, default=list(CHECKS))
def main(folder: Path, checks: list[str]) -> None:
    for check in checks:
        rows = [{"check": check, "figure": k, "value": one} for k, one in CHECKS[check](folder)]
        results.show(rows)
        results.save("planning", rows, torch.get_num_threads(), ("check", "figure"), True)


if __name__ == "__main__":
    main()
