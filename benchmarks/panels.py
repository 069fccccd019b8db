"""Panels: coverage by an entity's size, and what known values add.

python -m benchmarks.panels FOLDER   # with pjm_zones.csv, m5_sample.csv and as-found/tourism.csv
"""

import tempfile
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch

from benchmarks import results
from duet_core import TableOptions, train
from duet_core.tables import read_table
from duet_export import evaluate, export_onnx

_ZONES = {"id_column": "unique_id", "timezone": "America/New_York"}
_EVENTS = [f"event_type_{kind}" for kind in ("Cultural", "National", "Religious", "Sporting")]
_SALES = {"id_column": "unique_id", "columns": ["y"], "skip_invalid": True}
RUNS: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "tourism": (
        "as-found/tourism.csv",
        {"id_column": "Region,Purpose", "exclude": ["State"]},
        {"lookback": 16, "horizon": 4},
    ),
    "pjm_zones": ("pjm_zones.csv", _ZONES, {"lookback": 168, "horizon": 24}),
    "pjm_zones, calendar": (
        "pjm_zones.csv",
        _ZONES,
        {"lookback": 168, "horizon": 24, "calendar": True},
    ),
    "m5_sample": ("m5_sample.csv", _SALES, {"lookback": 56, "horizon": 28}),
    "m5_sample, known": (
        "m5_sample.csv",
        _SALES,
        {"lookback": 56, "horizon": 28, "calendar": True, "known": ["sell_price", *_EVENTS]},
    ),
}


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--run", type=click.Choice(list(RUNS)), multiple=True, default=list(RUNS))
def main(folder: Path, run: list[str]) -> None:
    for name in run:
        file, reading, settings = RUNS[name]
        options = TableOptions(**reading)
        with tempfile.TemporaryDirectory() as scratch:
            train(folder / file, Path(scratch) / "model.pt", table=options, **settings)
            export_onnx(Path(scratch) / "model.pt", Path(scratch) / "model.onnx")
            report = evaluate(Path(scratch) / "model.onnx", folder / file, table=options)
        table = read_table(folder / file, options)
        sizes = np.bincount(table.entity_of_row, table.values[:, 0]) / np.diff(table.bounds)
        entities = report["intervals"]["80"]["entities"]
        covered = np.array([entities[one]["coverage"] for one in table.ids[sizes.argsort()]])
        fifths = [round(float(part.mean()), 1) for part in np.array_split(covered, 5)]
        row = {"run": name, "mae": report["raw_mae"], "coverage 80, smallest fifth first": fifths}
        results.show([row])
        results.save("panels", [row], torch.get_num_threads(), ("run",))


if __name__ == "__main__":
    main()
