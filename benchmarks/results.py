"""Keeping and printing results."""

import json
from pathlib import Path
from typing import Any

from tabulate import tabulate

from duet_core.files import write_whole
from duet_export.workflows.bench.machine import machine

FOLDER = Path(__file__).parent / "results"


def _rounded(value: Any) -> Any:
    return float(f"{value:.5g}") if isinstance(value, float) else value


def save(name: str, rows: list[dict[str, Any]], threads: int, keys: tuple[str, ...]) -> None:
    """Merge `rows` into results/NAME.json, replacing those with the same `keys`."""
    path, here = FOLDER / f"{name}.json", machine(threads).as_dict()
    stored = json.loads(path.read_text()) if path.exists() else {}
    earlier = stored["rows"] if stored.get("machine") == here else []  # one machine a file
    merged = {tuple(row[key] for key in keys): row for row in [*earlier, *rows]}
    lines = [json.dumps({k: _rounded(v) for k, v in row.items()}) for row in merged.values()]
    FOLDER.mkdir(exist_ok=True)
    body = ",\n ".join(lines)
    write_whole(path, f'{{"machine": {json.dumps(here)},\n"rows": [\n {body}\n]}}\n'.encode())


def show(rows: list[dict[str, Any]]) -> None:
    print(tabulate(rows, "keys", "github", floatfmt=".4g"), flush=True)
