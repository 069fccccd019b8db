"""The inspect, bench and doctor commands."""

import json
from typing import TYPE_CHECKING

import click

from duet_core.devices import available_threads
from duet_core.errors import ConfigError
from duet_core.files import check_plot, check_writable, write_whole
from duet_core.table_options import TableOptions
from duet_export.cli import options
from duet_export.cli.printing import emit
from duet_export.cli.reports.bench import bench_lines
from duet_export.cli.reports.doctor import diagnosis_lines
from duet_export.cli.reports.inspect import inspection_lines

if TYPE_CHECKING:
    from duet_export.formats.file import ModelSource

# This repeats `MAX_BATCH` of formats/metadata.py, whose imports would slow down --help.
_MAX_BATCH = 65_536

# A longer time for one row of `bench` is surely a mistake.
_MAX_SECONDS = 3600


@options.command()
@click.argument("model")
@options.data
@click.option(
    "--plot",
    is_flag=False,
    flag_value="inspect.png",
    metavar="[FILE]",
    help="Draw what the model decides on --data.  [default file: inspect.png]",
)
@options.force
@options.as_json
@options.table
def inspect(
    model: "ModelSource",
    data: str | None,
    plot: str | None,
    force: bool,
    as_json: bool,
    table: TableOptions,
) -> None:
    """Print what a file holds, and why. With --data, also what the model decides and relies on."""
    from duet_export.formats.file import ModelFile
    from duet_export.workflows.inspect import inspect_file

    if plot and data is None:
        raise ConfigError("--plot shows what the model decides on real rows, so it needs --data")
    if plot:
        check_plot(plot, model, data, force=force)
    report = inspect_file(ModelFile.read(model), data, table)
    if plot:
        from duet_export.runtime import plots

        plots.plot_inspection(report, plot)
    emit(report, as_json, inspection_lines)


@options.command()
@click.argument("models", nargs=-1, required=True)
@click.option(
    "--batch",
    "batches",
    type=click.IntRange(1, _MAX_BATCH),
    multiple=True,
    default=(1, 64),
    help="Windows in a call; repeatable.  [default: 1 and 64]",
)
@click.option(
    "--device",
    "devices",
    multiple=True,
    metavar="cpu|cuda[:N]",
    help="Where to time each model; repeatable.  [default: by the kind of file]",
)
@click.option(
    "--seconds",
    type=click.FloatRange(0, _MAX_SECONDS),
    default=1.0,
    help="How long to time each row.  [default: 1]",
)
@click.option(
    "--all", "every_form", is_flag=True, help="Build and time every form of one checkpoint."
)
@options.output("Also write the results as JSON.")  # This adds --force too.
@options.threads
@options.data
@options.plot
@options.trust
@options.as_json
@options.table
def bench(
    models: "tuple[ModelSource, ...]",
    batches: tuple[int, ...],
    devices: tuple[str, ...],
    seconds: float,
    every_form: bool,
    output: str | None,
    force: bool,
    threads: int | None,
    data: str | None,
    plot: str | None,
    trust: bool,
    as_json: bool,
    table: TableOptions,
) -> None:
    """Compare latency across files, devices and batch sizes.

    Name the checkpoint too, to get speed-ups over eager PyTorch. With --all, name it alone: every
    form that this machine can run is built through its gate, and the fastest is named.
    """
    from duet_export.workflows.bench import Bench

    if output:
        check_writable(output, *models, data, kind="benchmark", force=force)
    if plot:
        check_plot(plot, *models, output, force=force)
    benchmark = Bench(
        batches=sorted(set(batches)),
        devices=devices,
        threads=threads or available_threads(),
        seconds=seconds,
        data=data,
        table=table,
        trust=trust,
    )
    report = benchmark.every_form(models) if every_form else benchmark.files(models)
    if output:
        write_whole(output, json.dumps(report, indent=1).encode())
    if plot:
        from duet_export.runtime import plots

        plots.plot_latency(report["rows"], plot)
    emit(report, as_json, bench_lines)


@options.command()
@click.option(
    "--device",
    metavar="cpu|cuda[:N]",
    help="cuda makes a missing GPU an error, and cpu leaves it out.  [default: both]",
)
@options.as_json
def doctor(device: str | None, as_json: bool) -> None:
    """Tell whether this machine can serve: test and time each backend that is installed.

    It needs no data. It names what to install for each backend that is absent, and exits with 1
    if one that is present does not work.
    """
    from duet_export.workflows.doctor import doctor as diagnose

    report = diagnose(device)
    emit(report, as_json, diagnosis_lines)
    if not report["passed"]:
        raise SystemExit(1)
