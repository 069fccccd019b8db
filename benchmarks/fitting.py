"""How long `fit` takes, on one long table and on a large panel.

    python -m benchmarks.fitting long victoria.csv --against FOLDER
    pip install mlforecast lightgbm
    python -m benchmarks.fitting panel [--series 10000]

`long` pairs this checkout with the one in FOLDER. `panel` pairs it with mlforecast and LightGBM.
Each measurement has a process of its own, and leaves out the imports and the making of the frame.
Both also score their forecasts, so that no time is gained at the cost of accuracy.
"""

import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd

Row = dict[str, Any]

ROOT = Path(__file__).parent.parent

HOURS_AHEAD = 24
# The long table's last fifth is scored, as in the league, from about 200 origins.
SHARE_LEARNED = 0.8
ORIGINS = 200
KNOWN_OF_LONG = ["temperature", "holiday"]
QUANTILES = (0.1, 0.5, 0.9)

DAYS = 500
DAYS_AHEAD = 28
KNOWN_OF_PANEL = ["price", "promotion"]


@contextmanager
def timed(row: Row) -> Iterator[None]:
    """Record a block's seconds on the clock and of the processor, and the process's peak memory."""
    clock = time.perf_counter()
    processor = time.process_time()
    yield
    row["seconds"] = time.perf_counter() - clock
    row["cpu seconds"] = time.process_time() - processor
    row["peak MiB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def fit_long(path: str, known: bool, untrained: bool, hold_out: bool) -> Row:
    """Fit the long table, with its other columns as known values or as more channels."""
    from duet_export import fit

    frame = pd.read_csv(path, parse_dates=["time"])
    if hold_out:
        frame = frame[: int(SHARE_LEARNED * len(frame))]
    learned = int(SHARE_LEARNED * len(frame))
    keywords: dict[str, Any] = {"known": KNOWN_OF_LONG} if known else {}
    row: Row = {}
    with timed(row):
        model = fit(
            frame[:learned],
            HOURS_AHEAD,
            minutes=0 if untrained else None,
            progress=False,
            **keywords,
        )

    origins = np.random.default_rng(0).integers(learned, len(frame) - HOURS_AHEAD, ORIGINS)
    pasts = []
    futures = []
    for number, origin in enumerate(origins):
        pasts.append(frame[origin - model.lookback : origin].assign(id=number))
        futures.append(frame[origin : origin + HOURS_AHEAD].assign(id=number))
    future = pd.concat(futures)
    forecast = model.predict_df(
        pd.concat(pasts),
        future=future.drop(columns="demand") if known else None,
        quantiles=QUANTILES,
        id_column="id",
    )
    outcomes = future.demand.to_numpy()
    pinball = []
    for level in QUANTILES:
        error = outcomes - forecast[f"demand-q-{100 * level:g}"].to_numpy()
        pinball.append(np.maximum(level * error, (level - 1) * error).mean())
    row["mae"] = float(np.abs(outcomes - forecast.demand.to_numpy()).mean())
    row["pinball"] = float(np.mean(pinball))
    return row


def sales(series: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Make up the past and the future of sales that follow the weekday, a price and offers."""
    generator = np.random.default_rng(0)
    days = pd.date_range("2023-01-02", periods=DAYS + DAYS_AHEAD)
    shape = (series, len(days))
    level = generator.lognormal(3, 1, (series, 1))
    drift = np.exp(generator.normal(0, 0.01, shape).cumsum(axis=1))
    weekday = (1 + 0.2 * generator.normal(size=(series, 7)).clip(-2, 2))[:, days.dayofweek]
    promotion = (generator.random(shape) < 0.1).astype(float)
    discount = 1 - 0.2 * promotion * generator.random(shape)
    price = (generator.uniform(2, 20, (series, 1)) * discount).round(2)
    sold = generator.poisson(level * drift * weekday * (1 + 0.4 * promotion) * discount**-1.5)

    def frame(span: slice) -> pd.DataFrame:
        columns = {
            "unique_id": np.arange(series).repeat(len(days[span])),
            "ds": np.tile(days[span], series),
            "y": sold[:, span].astype(float).ravel(),
            "price": price[:, span].ravel(),
            "promotion": promotion[:, span].ravel(),
        }
        return pd.DataFrame(columns, copy=False)

    return frame(slice(DAYS)), frame(slice(DAYS, None))


def fit_panel(contender: str, series: int) -> Row:
    """Fit the panel and forecast it, with our defaults or with a usual setup of mlforecast."""
    past, future = sales(series)
    plans = future.drop(columns="y")
    row: Row = {}
    if contender == "duet-export":
        from duet_export import fit

        with timed(row):
            model = fit(past, DAYS_AHEAD, known=KNOWN_OF_PANEL, progress=False)
            forecast = model.predict_df(past, future=plans).y
    else:
        from lightgbm import LGBMRegressor
        from mlforecast import MLForecast
        from mlforecast.lag_transforms import RollingMean
        from mlforecast.target_transforms import LocalStandardScaler

        with timed(row):
            rival = MLForecast(
                models={"lightgbm": LGBMRegressor(verbosity=-1)},
                freq="D",
                lags=[1, 7, 14, 21, 28],
                lag_transforms={1: [RollingMean(7), RollingMean(28)]},
                date_features=["dayofweek"],
                target_transforms=[LocalStandardScaler()],
            )
            rival.fit(past, static_features=[])
            forecast = rival.predict(DAYS_AHEAD, X_df=plans).lightgbm
    errors = np.abs(forecast.to_numpy() - future.y.to_numpy())
    row["wape"] = float(100 * errors.sum() / future.y.sum())
    return row


def in_own_process(checkout: Path, function: str, **arguments: object) -> Row:
    """Call one of this file's functions with the packages of a checkout."""
    code = (
        "import json, runpy, sys; file, name, arguments = sys.argv[1:]; "
        "print(json.dumps(runpy.run_path(file)[name](**json.loads(arguments))))"
    )
    command = [sys.executable, "-c", code, __file__, function, json.dumps(arguments)]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    printed = subprocess.check_output(command, cwd=checkout, env=environment, text=True)
    row: Row = json.loads(printed.splitlines()[-1])
    return row


def report(name: str, rows: list[Row], keys: tuple[str, ...], save: bool) -> None:
    from benchmarks import results
    from duet_core.devices import available_threads

    results.show(rows)
    if save:
        results.save(name, rows, available_threads(), keys)


@click.group()
def main() -> None:
    """Time `fit`."""


@main.command()
@click.argument("path", type=click.Path(exists=True, resolve_path=True))
@click.option("--against", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.option("--columns", type=click.Choice(["known", "channels"]), multiple=True)
@click.option("--hold-out", is_flag=True, help="Develop on the rows before the last fifth.")
@click.option("--save", is_flag=True, help="Keep the figures in benchmarks/results.")
def long(path: str, against: Path | None, columns: list[str], hold_out: bool, save: bool) -> None:
    """Time `fit(minutes=0)` and the default `fit` on victoria.csv."""
    checkouts = {"other": against, "this": ROOT} if against else {"this": ROOT}
    rows = []
    for role in columns or ("known", "channels"):
        for call, untrained in (("fit(minutes=0)", True), ("fit", False)):
            for name, checkout in checkouts.items():
                arguments = {"known": role == "known", "untrained": untrained, "hold_out": hold_out}
                figures = in_own_process(checkout, "fit_long", path=path, **arguments)
                rows.append({"columns": role, "call": call, "checkout": name} | figures)
    report("fitting-long", rows, ("columns", "call", "checkout"), save)


@main.command()
@click.option("--series", type=int, default=10_000, show_default=True)
@click.option("--save", is_flag=True, help="Keep the figures in benchmarks/results.")
def panel(series: int, save: bool) -> None:
    """Time the default `fit` and `predict_df` on daily sales with a price and promotions."""
    rows = []
    for contender in ("mlforecast", "duet-export"):
        figures = in_own_process(ROOT, "fit_panel", contender=contender, series=series)
        rows.append({"series": series, "contender": contender} | figures)
    report("fitting-panel", rows, ("series", "contender"), save)


if __name__ == "__main__":
    main()
