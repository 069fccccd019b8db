"""Time `cross_validate(folds=3, minutes=0)` on a made-up panel of daily series.

    python -m benchmarks.cross_validation [--series 200] [--against FOLDER]

FOLDER is another checkout. Each is timed in a fresh process, after its imports. The first call is
what a script pays, and the later one what a notebook does.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import click
import numpy as np
import pandas as pd
from tabulate import tabulate

THIS_CHECKOUT = Path(__file__).parent.parent
_DAYS = 500
_HORIZON = 14


def make_panel(series: int) -> pd.DataFrame:
    """Return series with a weekly pattern and noise, from 10 to 1,000 in size."""
    generator = np.random.default_rng(0)
    week = 1 + 0.3 * np.sin(2 * np.pi * np.arange(_DAYS) / 7)
    sizes = np.geomspace(10, 1000, series)[:, None]
    values = sizes * week * generator.normal(1, 0.1, (series, _DAYS))
    days = pd.date_range("2022-01-01", periods=_DAYS)
    return pd.DataFrame(
        {
            "unique_id": np.arange(series).repeat(_DAYS),
            "ds": np.tile(days, series),
            "y": values.ravel(),
        }
    )


def measure(series: int) -> dict[str, float]:
    """Time whichever `duet_export` is on the path."""
    from duet_export import cross_validate

    panel = make_panel(series)
    seconds = {}
    for call in ("first call", "later call"):
        began = time.perf_counter()
        folds = cross_validate(panel, _HORIZON, folds=3, level=80, minutes=0, progress=False)
        seconds[call] = time.perf_counter() - began
        assert len(folds) == series * 3 * _HORIZON
    return seconds


def measure_checkout(folder: Path, series: int) -> dict[str, float]:
    """Run `measure` in a process that imports the package from `folder`."""
    # -P keeps this script's own folder off the path.
    command = [sys.executable, "-P", __file__, "--series", str(series), "--json"]
    environment = os.environ | {"PYTHONPATH": str(folder)}
    done = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE)
    return json.loads(done.stdout)


@click.command(help=__doc__)
@click.option("--series", default=200)
@click.option("--against", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="Print this process's seconds.")
def main(series: int, against: Path | None, as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps(measure(series)))
        return
    ours = measure_checkout(THIS_CHECKOUT, series)
    rows = [{"call": call, "seconds": seconds} for call, seconds in ours.items()]
    if against is not None:
        theirs = measure_checkout(against, series)
        for row in rows:
            row["other checkout"] = theirs[row["call"]]
            row["times as fast"] = theirs[row["call"]] / row["seconds"]
    click.echo(tabulate(rows, "keys", "github", floatfmt=".3g"))


if __name__ == "__main__":
    main()
