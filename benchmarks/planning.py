"""What a planner needs: fair bands at every size, stock levels, new items and holidays.

python -m benchmarks.planning FOLDER [--check NAME]...
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd
import torch
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks import results
from duet_core import TableOptions, train
from duet_core.scoring.scorer import pinball
from duet_export import Forecaster, evaluate, export_onnx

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
    model = train(frame, horizon=14, id_column="id")
    held = evaluate(exported(model), frame, level=[80])["intervals"]["80"]["entities"]
    yield "coverage at 80%", [round(one["coverage"], 1) for one in held.values()]


def levels(folder: Path) -> Figures:
    """Victoria's first 6,000 rows with the calendar, scored at other levels than in training."""
    frame = pd.read_csv(folder / "victoria.csv", usecols=["time", "demand"])[:6000]
    table = TableOptions(timezone="Australia/Melbourne")
    model = exported(train(frame, horizon=24, calendar=True, table=table))
    errors = {
        times: evaluate(model, frame.assign(demand=times * frame.demand))["raw_mae"] / times
        for times in (1, 2, 10)
    }
    yield "MAE", errors[1]
    yield from ((f"MAE at {n} times, over that", errors[n] / errors[1]) for n in (2, 10))


def _test_windows(rows: pd.Series, lookback: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the histories whose next 14 days lie in the last `count` rows, and those totals."""
    windows = sliding_window_view(rows.to_numpy(float)[-count - lookback :], lookback + 14)
    return windows[:, :lookback, None], windows[:, lookback:].sum(1)


def stock(folder: Path) -> Figures:
    """The 95% quantile of M5's 14-day totals: for an item, a young item, and all items together."""
    frame = pd.read_csv(folder / "m5_sample.csv", usecols=["unique_id", "ds", "y"])
    count = frame.ds.nunique() // 5

    def level(model: Forecaster, history: np.ndarray) -> np.ndarray:
        return model.predict_quantiles(history, [0.95], sums=True)[:, 0, -1, 0]

    def scored(name: str, stocked: np.ndarray, totals: np.ndarray) -> Figures:
        yield f"{name}: coverage", 100 * np.mean(totals <= stocked)
        yield f"{name}: pinball loss", pinball(stocked - totals, 0.95).mean()
        yield f"{name}: safety stock", np.mean(stocked - totals)

    model = exported(train(frame, horizon=14, id_column="unique_id"))
    items = [_test_windows(one.y, model.lookback, count) for _, one in frame.groupby("unique_id")]
    history, totals = map(np.concatenate, zip(*items, strict=True))
    yield "bias in percent", 100 * (model.predict(history).sum() / totals.sum() - 1)
    yield from scored("an item", level(model, history), totals)
    by_day = model.predict_quantiles(history, [0.95]).sum((1, 2, 3))
    yield from scored("its days' quantiles added", by_day, totals)
    for days in (2, 10, 56):
        yield from scored(f"from {days} days", level(model, history[:, -days:]), totals)

    added = sum(level(model, own) for own, _ in items)
    whole = frame.groupby("ds").y.sum()
    of_whole = exported(train(whole.reset_index(), horizon=14))
    history, totals = _test_windows(whole, of_whole.lookback, count)
    yield from scored("all items, as one series", level(of_whole, history), totals)
    yield from scored("all items, their levels added", added, totals)


def hours(folder: Path) -> Figures:
    """The 80% interval's coverage of bike hires at each hour, from a calendar model."""
    frame = pd.read_csv(folder / "bikes.csv", usecols=["date_time", "users"])
    for head in ("seasonal", "linear"):
        model = exported(train(frame, horizon=24, calendar=True, head=head))
        with tempfile.TemporaryDirectory() as scratch:
            evaluate(model, frame, level=[80], forecasts=Path(scratch, "all.parquet"))
            made = pd.read_parquet(Path(scratch, "all.parquet"))
        held = made["users-actual"].between(made["users-lo-80"], made["users-hi-80"])
        by_hour = 100 * held.groupby(made.date_time.dt.hour).mean()
        yield f"{head}: least and most", by_hour.agg(["min", "max"]).round(1).tolist()


def holidays(folder: Path) -> Figures:
    """Bike hires' MAE on the test part's holidays."""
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
        model = train(frame, horizon=24, calendar=True, columns=["users"], **given)
        days = evaluate(exported(model), frame, by="day")["periods"]["day"]
        yield name, np.mean([one["raw_mae"] for day, one in days.items() if day in on_holiday])


CHECKS = {one.__name__: one for one in (sizes, levels, stock, hours, holidays)}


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
