"""Time the table reader on a large panel in each form that users give it, and on 96 rows.

    python -m benchmarks.reading [--series 10000] [--against FOLDER]

With `--against`, the checkout in FOLDER reads the same tables, just before this one does.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from tabulate import tabulate

DAYS = 500

# A small table is read so many times for one timing, since one reading is too short to time.
SMALL_REPEATS = 500


def make_panel(series: int) -> pd.DataFrame:
    names = [f"item_{number}" for number in range(series)]
    days = pd.date_range("2020-01-01", periods=DAYS)
    sales = np.random.default_rng(0).poisson(9, series * DAYS).astype(float)
    ids = pd.Index(names).repeat(DAYS)
    return pd.DataFrame({"unique_id": ids, "ds": np.tile(days, series), "y": sales})


def best_seconds(read, source, repeats: int = 1) -> float:
    """Return the shorter of two timings of one reading."""
    timings = []
    for _ in range(2):
        start = time.perf_counter()
        for _ in range(repeats):
            read(io.BytesIO(source) if isinstance(source, bytes) else source)
        timings.append((time.perf_counter() - start) / repeats)
    return min(timings)


def measure(series: int) -> dict[str, float]:
    """Time whichever `duet_core` is on the path."""
    from duet_core.data.schema import Schema
    from duet_core.table_options import TableOptions
    from duet_core.tables import read_table

    def read_panel(source):
        return read_table(source, TableOptions(id_column="unique_id"))

    panel = make_panel(series)
    tenth = panel[: len(panel) // 10]
    european = tenth.to_csv(index=False, sep=";", decimal=",", date_format="%d.%m.%Y")
    panels = {
        "frame, by series": panel,
        "frame, by day": panel.sort_values("ds", kind="stable"),
        "a tenth, as CSV": tenth.to_csv(index=False).encode(),
        "a tenth, with decimal commas": european.encode(),
    }
    seconds = {name: best_seconds(read_panel, source) for name, source in panels.items()}
    seconds["a tenth, as a long table"] = best_seconds(read_table, tenth)

    channels = tuple("abcdefg")
    small = pd.DataFrame(np.random.default_rng(0).random((96, len(channels))), columns=channels)
    small.insert(0, "date", pd.date_range("2020-01-01", periods=len(small), freq="h"))
    schema = Schema(channels=channels, frequency="h", time_column="date")
    seconds["96 rows, for a model"] = best_seconds(
        lambda source: read_table(source, None, schema), small, SMALL_REPEATS
    )
    return seconds


def measure_checkout(folder: Path, series: int) -> dict[str, float]:
    command = [sys.executable, "-P", __file__, "--series", str(series), "--json"]
    environment = os.environ | {"PYTHONPATH": str(folder)}
    return json.loads(
        subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--series", type=int, default=10_000)
    parser.add_argument("--against", type=Path, metavar="FOLDER")
    parser.add_argument("--json", action="store_true", help="Print this checkout's seconds.")
    arguments = parser.parse_args()
    if arguments.json:
        print(json.dumps(measure(arguments.series)))
        return
    other = measure_checkout(arguments.against, arguments.series) if arguments.against else {}
    rows = []
    for name, seconds in measure(arguments.series).items():
        row = {"table": name, "ms": 1000 * seconds}
        if other:
            row["other checkout, ms"] = 1000 * other[name]
            row["times as fast"] = other[name] / seconds
        rows.append(row)
    print(tabulate(rows, headers="keys", floatfmt=".2f"))


if __name__ == "__main__":
    main()
