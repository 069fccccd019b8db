"""Keeping and printing the benchmarks' results. Each benchmark has one JSON file of rows.

    python -m benchmarks.results FOLDER...

This command takes the rows that runs with `--results FOLDER` have left into benchmarks/results.
"""

import json
import tempfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
from filelock import FileLock
from tabulate import tabulate

from duet_core.files import write_whole
from duet_export.workflows.machine import machine

FOLDER = Path(__file__).parent / "results"
Row = dict[str, Any]

# No figure here repeats to more digits than this from one run to the next.
_DIGITS = 5

# Several benchmarks share these arguments.
data_folder = click.argument(
    "folder", type=click.Path(exists=True, file_okay=False, path_type=Path)
)
results_option = click.option(
    "--results",
    "results_folder",
    type=click.Path(file_okay=False, path_type=Path),
    default=FOLDER,
    help="Where results are kept. Runs at the same time may share it.",
)
device_option = click.option("--device", default="cpu", help="Where to train, such as cuda.")
again_option = click.option("--again", is_flag=True, help="Also run what has a result already.")


def load(name: str, folder: Path = FOLDER) -> list[Row]:
    """Return a benchmark's rows, of which there are none before its first run."""
    return _stored(name, folder).get("rows", [])


def has_row(name: str, key: Row, folder: Path = FOLDER) -> bool:
    """Tell whether a benchmark has a row with all the values of `key`."""
    return any(key.items() <= row.items() for row in load(name, folder))


def save(
    name: str,
    rows: list[Row],
    threads: int,
    keys: tuple[str, ...],
    any_machine: bool = False,
    folder: Path = FOLDER,
) -> None:
    """Merge `rows` into NAME.json, where they replace the rows that have the same `keys`.

    Rows from another machine are dropped, unless they hold on `any_machine`, as scores do.
    """
    here = machine(threads)
    with locked(folder / f"{name}.json"):
        stored = _stored(name, folder)
        keeps_earlier = any_machine or stored.get("machine") == here
        earlier = stored.get("rows", []) if keeps_earlier else []
        _write(folder / f"{name}.json", here, keys, [*earlier, *rows])


def locked(path: Path) -> FileLock:
    """Return a lock under which a file can be read and rewritten, while other runs wait."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # The lock's own file stays behind, so it is kept out of the results.
    name = f"duet-export-results-{zlib.crc32(bytes(path.resolve())):08x}.lock"
    return FileLock(Path(tempfile.gettempdir(), name))


def show(rows: list[Row]) -> None:
    """Print rows as a Markdown table."""
    print(tabulate(rows, "keys", "github", floatfmt=".4g"), flush=True)


def _stored(name: str, folder: Path) -> dict[str, Any]:
    path = folder / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def _write(path: Path, described_machine: object, keys: Sequence[str], rows: list[Row]) -> None:
    """Write the last of the rows that share their keys. A line for each keeps changes readable."""
    latest = {tuple(row.get(key) for key in keys): row for row in rows}
    lines = [
        json.dumps({name: _rounded(value) for name, value in row.items()})
        for row in latest.values()
    ]
    head = f'{{"machine": {json.dumps(described_machine)},\n"keys": {json.dumps(keys)},\n'
    write_whole(path, (head + '"rows": [\n ' + ",\n ".join(lines) + "\n]}\n").encode())


def _rounded(value: Any) -> Any:
    return float(f"{value:.{_DIGITS}g}") if isinstance(value, float) else value


@click.command(help=__doc__)
@click.argument("folders", nargs=-1, type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(folders: Sequence[Path]) -> None:
    for folder in folders:
        for path in sorted(folder.glob("*.json")):
            new = _stored(path.stem, folder)
            rows = [*load(path.stem), *new["rows"]]
            _write(FOLDER / path.name, new["machine"], new["keys"], rows)
            click.echo(f"took {len(new['rows'])} rows from {path}")


if __name__ == "__main__":
    main()
