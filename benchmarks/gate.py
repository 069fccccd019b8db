"""Whether the fp32 gate takes real tables. No case may end in a ParityError.

python -m benchmarks.gate FOLDER                  # FOLDER has data/ and fev/
python -m benchmarks.gate FOLDER --minutes 10     # stops then, and the next run goes on
python -m benchmarks.gate FOLDER --table ETTm2 --horizon 720 --again

Every table is tried wide and as a panel, at each horizon, untrained and after one epoch, as ONNX
and as C. Each case is saved when it ends, and a saved case is not run again. The longest horizons
come first, since rounding grows with the horizon.
"""

import logging
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import click
import pandas as pd

from benchmarks import results
from duet_core import Checkpoint, train
from duet_export import ConfigError, DataError, ParityError, build_library, export_onnx

HORIZONS = (720, 96, 24, 1)
LAYOUTS = ("wide", "panel")
EPOCHS = (0, 1)
FORMS = ("onnx", "c")
_KEYS = ("table", "layout", "horizon", "epochs", "form")

# A table is long enough for a horizon if its longest series holds it this many times.
_HORIZONS_IN_A_TABLE = 3

# One epoch need only move the weights, so it reads no more than this many of the newest cells.
_MOST_CELLS_TRAINED_ON = 200_000

# These columns are known ahead, by the tables' own descriptions.
_AIR = ["AH", "RH", "T"]
_M5_EVENTS = [f"event_type_{kind}" for kind in ("Cultural", "National", "Religious", "Sporting")]
_KNOWN = {
    "bikes": ["holiday", "workingday", "weather", "temp", "atemp", "hum", "windspeed"],
    "victoria": ["temperature", "holiday"],
    "nord_pool": ["load_forecast", "wind_forecast"],
    "m5_sample": ["sell_price", *_M5_EVENTS],
    "epf_np": ["Grid load forecast", "Wind power forecast"],
    "epf_pjm": ["System load forecast", "Zonal COMED load foecast"],
    "uci_air_quality_1D": _AIR,
    "uci_air_quality_1H": _AIR,
}

# The reader asks about these tables' absent rows, repeated times and sentinels.
_ANSWERS: dict[str, dict[str, Any]] = {
    "weather": {"fill": True, "duplicates": "first", "missing": -9999},
    "temps": {"fill": True},
    "monthly-milk-incomplete": {"fill": True},
    "ILINet": {"fill": True},
    "pjm_zones": {"fill": True},
}
_TIME_COLUMNS = {"date", "date_time", "ds", "time", "timestamp", "month", "quarter", "week"}


@dataclass(frozen=True)
class Table:
    """A table in long form: a row for each entity and time, and a column for each channel."""

    frame: pd.DataFrame  # Its first columns are `id` and `time`.
    known: list[str]
    keywords: dict[str, Any] = field(default_factory=dict)

    @property
    def channels(self) -> list[str]:
        return [name for name in self.frame.columns[2:] if name not in self.known]

    @property
    def steps(self) -> int:
        """The number of rows of the longest entity."""
        return int(self.frame["id"].value_counts().max())

    def laid_out(self, layout: str) -> "Table | None":
        """Return the table in a layout, or None if it has only the other one."""
        is_panel = self.frame["id"].nunique() > 1
        if len(self.channels) > 1:
            return self if layout == "wide" else self._channels_as_entities()
        if not is_panel:
            return self if layout == "wide" else None
        return self._entities_as_channels() if layout == "wide" else self

    def _channels_as_entities(self) -> "Table":
        long = self.frame.melt(["id", "time", *self.known], var_name="channel", value_name="y")
        long["id"] = long["id"].astype(str) + " " + long.pop("channel")
        return replace(self, frame=long)

    def _entities_as_channels(self) -> "Table":
        # Each entity has its own known values, which one wide row cannot hold.
        wide = self.frame.pivot(index="time", columns="id", values=self.channels[0])
        wide = wide.add_prefix("y ").reset_index()
        wide.insert(0, "id", "all")
        return replace(self, frame=wide, known=[])

    def newest(self, steps: int) -> "Table":
        return replace(self, frame=self.frame.groupby("id").tail(steps))


class Case(NamedTuple):
    """One model. Each of its forms gets a row of the results."""

    table: str
    layout: str
    horizon: int
    epochs: int


def table_paths(folder: Path) -> dict[str, Path]:
    """Find the tables, and name each by its folder and its file."""
    paths = [*sorted(folder.glob("fev/*.parquet")), *sorted(folder.glob("data/**/*.csv*"))]
    return {f"{path.parent.name}/{path.name.partition('.')[0]}": path for path in paths}


@lru_cache(maxsize=1)
def read(path: Path) -> Table:
    name = path.name.partition(".")[0]
    keywords = dict(_ANSWERS.get(name, {}))
    if path.suffix == ".parquet":  # It has a row for each entity, with a list in each cell.
        nested = pd.read_parquet(path)
        frame = nested.explode(list(nested.columns[1:]), ignore_index=True).infer_objects()
    else:
        frame = pd.read_csv(path)
    if name == "tourism":
        frame["id"] = frame.pop("Region") + " " + frame.pop("Purpose")
        del frame["State"]
    frame = frame.rename(columns={"unique_id": "id"})
    frame = frame.rename(columns=lambda name: "time" if name.lower() in _TIME_COLUMNS else name)
    if "time" not in frame:
        frame["time"] = range(len(frame))
        keywords["time_format"] = "steps"
    if "id" not in frame:
        frame["id"] = "all"
    others = frame.columns.drop(["id", "time"])
    return Table(frame[["id", "time", *others]], _KNOWN.get(name, []), keywords)


def model_of(table: Table, case: Case) -> Checkpoint:
    """Make a model as `fit` does, without its gate."""
    if case.epochs:
        series = table.frame["id"].nunique() * len(table.channels)
        table = table.newest(max(_MOST_CELLS_TRAINED_ON // series, 8 * case.horizon))
    return train(
        table.frame,
        horizon=case.horizon,
        epochs=case.epochs,
        split=(0.8, 0.2, 0),
        known=table.known,
        id_column="id",
        time_column="time",
        **table.keywords,
    )


def outcome_of(export: Callable[[], Any]) -> dict[str, Any]:
    """Run an export, and say how it ended."""
    try:
        report = export()
    except ParityError as error:
        return {"outcome": "REFUSED", "message": str(error)}
    except ConfigError as error:  # The C library has limits of size.
        return {"outcome": "not exported", "message": str(error)}
    parity = report["parity"]
    return {
        "outcome": "passed in float64" if report.get("in_float64") else "passed",
        "real windows": parity["real_windows"],
        "tolerance used": parity["tolerance_used"],
        "near-ties": len(parity["boundary_windows"]),
        "rounded": len(parity["rounded_windows"]),
    }


def run_case(path: Path, case: Case, forms: list[str]) -> Iterator[dict[str, Any]]:
    """Yield a row of results for each form, or none if the case does not apply to the table."""
    table = read(path).laid_out(case.layout)
    if table is None or table.steps < _HORIZONS_IN_A_TABLE * case.horizon:
        return
    try:
        model = model_of(table, case)
    except (ConfigError, DataError) as error:
        for form in forms:
            yield case._asdict() | {"form": form, "outcome": "no model", "message": str(error)}
        return
    if case.epochs and not model.kept_epoch:
        # Training showed no clear gain, so it gave the untrained model, which has its own case.
        for form in forms:
            yield case._asdict() | {"form": form, "outcome": "as untrained"}
        return
    with tempfile.TemporaryDirectory() as scratch:
        exports = {
            "onnx": lambda: export_onnx(model, Path(scratch, "model.onnx")),
            # The source is compiled for this machine, and gated, as a library would be.
            "c": lambda: build_library(model, source=Path(scratch, "c")),
        }
        for form in forms:
            yield case._asdict() | {"form": form} | outcome_of(exports[form])


def summarise(rows: list[dict[str, Any]]) -> None:
    """Print the counts and each failure, and exit with an error if the gate refused a case."""
    frame = pd.DataFrame(rows, columns=[*_KEYS, "outcome", "tolerance used", "message"])
    by_outcome = frame.groupby(["form", "outcome"])["tolerance used"].agg(["size", "max"])
    results.show(by_outcome.reset_index().to_dict("records"))
    for row in rows:
        if "message" in row:
            click.echo(" ".join(str(row[key]) for key in (*_KEYS, "outcome", "message")))
    if (frame["outcome"] == "REFUSED").any():
        raise click.ClickException("the gate refused a real table")


@click.command()
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.option("--table", "parts", multiple=True, help="Only tables whose names hold this.")
@click.option("--horizon", "horizons", type=int, multiple=True, default=HORIZONS)
@click.option("--layout", "layouts", type=click.Choice(LAYOUTS), multiple=True, default=LAYOUTS)
@click.option("--epochs", type=int, multiple=True, default=EPOCHS)
@click.option("--form", "forms", type=click.Choice(FORMS), multiple=True, default=FORMS)
@click.option("--minutes", type=float, help="Start no case after so long.")
@click.option("--again", is_flag=True, help="Also run the cases that are saved.")
def main(
    folder: Path,
    parts: tuple[str, ...],
    horizons: tuple[int, ...],
    layouts: tuple[str, ...],
    epochs: tuple[int, ...],
    forms: tuple[str, ...],
    minutes: float | None,
    again: bool,
) -> None:
    logging.disable(logging.WARNING)
    paths = table_paths(folder)
    names = [name for name in paths if not parts or any(part in name for part in parts)]
    saved = set() if again else {tuple(row[key] for key in _KEYS) for row in results.load("gate")}
    began = time.monotonic()
    for horizon, name, layout, epoch_count in product(horizons, names, layouts, epochs):
        if minutes is not None and time.monotonic() - began > 60 * minutes:
            break
        case = Case(name, layout, horizon, epoch_count)
        wanted = [form for form in forms if (*case, form) not in saved]
        for row in run_case(paths[name], case, wanted) if wanted else ():
            results.save("gate", [row], 1, _KEYS, any_machine=True)
            click.echo(" ".join(map(str, row.values())), err=True)
    summarise(results.load("gate"))


if __name__ == "__main__":
    main()
