"""Keeping and printing results."""

import json
from pathlib import Path
from typing import Any

from tabulate import tabulate

from duet_core.files import write_whole
from duet_export.workflows.latency import machine

FOLDER = Path(__file__).parent / "results"


def _rounded(value: Any) -> Any:
    return float(f"{value:.5g}") if isinstance(value, float) else value


def load(name: str) -> list[dict[str, Any]]:
    path = FOLDER / f"{name}.json"
    return json.loads(path.read_text())["rows"] if path.exists() else []


def save(
    name: str,
    rows: list[dict[str, Any]],
    threads: int,
    keys: tuple[str, ...],
    any_machine: bool = False,
) -> None:
    """Merge `rows` into results/NAME.json, replacing those with the same `keys`.

    Rows from another machine are dropped, unless they hold on `any_machine`, as scores do.
    """
    path, here = FOLDER / f"{name}.json", machine(threads)
    stored = json.loads(path.read_text()) if path.exists() else {}
    earlier = load(name) if any_machine or stored.get("machine") == here else []
    merged = {tuple(row[key] for key in keys): row for row in [*earlier, *rows]}
    lines = [json.dumps({k: _rounded(v) for k, v in row.items()}) for row in merged.values()]
    FOLDER.mkdir(exist_ok=True)
    body = ",\n ".join(lines)
    write_whole(path, f'{{"machine": {json.dumps(here)},\n"rows": [\n {body}\n]}}\n'.encode())


def show(rows: list[dict[str, Any]]) -> None:
    print(tabulate(rows, "keys", "github", floatfmt=".4g"), flush=True)
