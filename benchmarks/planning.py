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
from benchmarks.accuracy import exported
from duet_core import train
from duet_core.scoring.scorer import pinball
from duet_export import Forecaster, evaluate

# A check yields the name and the value of each of its figures.
Figures = Iterator[tuple[str, Any]]

# Stock is ordered for so many days, and should last through this share of such spans.
_STOCK_DAYS = 14
_SERVICE_LEVEL = 0.95
# A young item has only so many days of history.
_AGES = (2, 10, 56)
# These are enough for a long table, and train in under a minute.
_VICTORIA_ROWS = 6000


def sizes(_: Path) -> Figures:
    """Measure the coverage of six made-up entities, from 1 to 1,000 in size, with like noise."""
    generator = np.random.default_rng(0)
    days = pd.date_range("2020-01-01", periods=1500)
    week = 1 + 0.3 * np.sin(2 * np.pi * np.arange(len(days)) / 7)
    entities = []
    for number, size in enumerate(np.geomspace(1, 1000, 6)):
        values = size * week * generator.normal(1, 0.1, len(days))
        entities.append(pd.DataFrame({"id": number, "day": days, "y": values}))
    frame = pd.concat(entities)
    model = exported(train(frame, horizon=14, id_column="id"))
    of_entities = evaluate(model, frame, level=80)["intervals"]["80"]["entities"]
    yield "coverage at 80%", [round(band["coverage"], 1) for band in of_entities.values()]


def levels(folder: Path) -> Figures:
    """Score a calendar model on demand 2 and 10 times as large as it learned."""
    frame = pd.read_csv(folder / "victoria.csv", usecols=["time", "demand"])[:_VICTORIA_ROWS]
    model = exported(train(frame, horizon=24, calendar=True, timezone="Australia/Melbourne"))

    def mae_in_like_units(factor: int) -> float:
        return evaluate(model, frame.assign(demand=factor * frame.demand))["raw_mae"] / factor

    usual_mae = mae_in_like_units(1)
    yield "MAE", usual_mae
    for factor in (2, 10):
        yield (
            f"MAE at {factor} times the demand, over the usual MAE",
            mae_in_like_units(factor) / usual_mae,
        )


def _stock_windows(
    sales: pd.Series, lookback: int, test_days: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each history whose next days of stock lie in the last `test_days`, and their sales."""
    # A history that begins before the first sale is absent there.
    rows = np.concatenate([np.full(lookback, np.nan), sales])
    windows = sliding_window_view(rows[-test_days - lookback :], lookback + _STOCK_DAYS)
    return windows[:, :lookback, None], windows[:, lookback:].sum(axis=1)


def _stock_needed(model: Forecaster, histories: np.ndarray) -> np.ndarray:
    running_totals = model.predict_quantiles(histories, [_SERVICE_LEVEL], sums=True)
    # The axes are the windows, the one quantile, the days and the one channel.
    return running_totals[:, 0, -1, 0]


def _stock_scores(name: str, stocked: np.ndarray, totals: np.ndarray) -> Figures:
    yield f"{name}: coverage", 100 * np.mean(totals <= stocked)
    yield f"{name}: pinball loss", pinball(stocked - totals, _SERVICE_LEVEL).mean()
    yield f"{name}: safety stock", np.mean(stocked - totals)


def stock(folder: Path) -> Figures:
    """Score stock levels of M5: for an item, for a young item, and for all items together."""
    frame = pd.read_csv(folder / "m5_sample.csv", usecols=["unique_id", "ds", "y"])
    test_days = frame.ds.nunique() // 5  # The default split tests on the last fifth.

    model = exported(train(frame, horizon=_STOCK_DAYS, id_column="unique_id"))
    items = [
        _stock_windows(rows.y, model.lookback, test_days) for _, rows in frame.groupby("unique_id")
    ]
    histories = np.concatenate([of_item for of_item, _ in items])
    totals = np.concatenate([of_item for _, of_item in items])
    yield "bias in percent", 100 * (model.predict(histories).sum() / totals.sum() - 1)
    yield from _stock_scores("an item", _stock_needed(model, histories), totals)
    days_added = model.predict_quantiles(histories, [_SERVICE_LEVEL]).sum(axis=(1, 2, 3))
    yield from _stock_scores("its days' quantiles added", days_added, totals)
    for days in _AGES:
        stocked = _stock_needed(model, histories[:, -days:])
        yield from _stock_scores(f"from {days} days", stocked, totals)

    items_added = sum(_stock_needed(model, of_item) for of_item, _ in items)
    yield from _stock_of_all_items(frame, test_days, items_added)


def _stock_of_all_items(frame: pd.DataFrame, test_days: int, items_added: np.ndarray) -> Figures:
    """Score a model of the items' total, beside the sum of the items' own stock levels."""
    all_sales = frame.groupby("ds").y.sum()
    model = exported(train(all_sales.reset_index(), horizon=_STOCK_DAYS))
    histories, totals = _stock_windows(all_sales, model.lookback, test_days)
    yield from _stock_scores("all items, as one series", _stock_needed(model, histories), totals)
    yield from _stock_scores("all items, their levels added", items_added, totals)


def hours(folder: Path) -> Figures:
    """Measure the 80% band's coverage of bike hires at each hour, from a calendar model."""
    frame = pd.read_csv(folder / "bikes.csv", usecols=["date_time", "users"])
    for head in ("seasonal", "linear"):
        model = exported(train(frame, horizon=24, calendar=True, head=head))
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "forecasts.parquet")
            evaluate(model, frame, level=80, forecasts=path)
            made = pd.read_parquet(path)
        is_held = made["users-actual"].between(made["users-lo-80"], made["users-hi-80"])
        by_hour = 100 * is_held.groupby(made.date_time.dt.hour).mean()
        yield f"{head}: least and most", by_hour.agg(["min", "max"]).round(1).tolist()


def holidays(folder: Path) -> Figures:
    """Measure the MAE of bike hires on the test part's holidays."""
    frame = pd.read_csv(folder / "bikes.csv", parse_dates=["date_time"])
    weather = ["weather", "temp", "hum"]
    holiday_dates = frame.date_time[frame.holiday == 1].dt.strftime("%F").unique()
    variants = {
        "no holidays": {"known": weather},
        "--holidays US-DC": {"known": weather, "holidays": "US-DC"},
        "the table's own columns": {"known": [*weather, "holiday", "workingday"]},
    }
    for name, keywords in variants.items():
        model = exported(train(frame, horizon=24, calendar=True, columns=["users"], **keywords))
        days = evaluate(model, frame, by="day")["periods"]["day"]
        yield name, np.mean([days[date]["raw_mae"] for date in holiday_dates if date in days])


CHECKS = {check.__name__: check for check in (sizes, levels, stock, hours, holidays)}


@click.command(help=__doc__)
@results.data_folder
@click.option("--check", "checks", type=click.Choice(CHECKS), multiple=True, default=list(CHECKS))
@results.results_option
def main(folder: Path, checks: list[str], results_folder: Path) -> None:
    for check in checks:
        figures = CHECKS[check](folder)
        rows = [{"check": check, "figure": name, "value": value} for name, value in figures]
        results.show(rows)
        results.save(
            "planning",
            rows,
            torch.get_num_threads(),
            ("check", "figure"),
            any_machine=True,
            folder=results_folder,
        )


if __name__ == "__main__":
    main()
