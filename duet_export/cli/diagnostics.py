"""The inspect and bench commands."""

import json
from typing import Any

import click

from duet_core.devices import available_threads
from duet_core.errors import ConfigError
from duet_core.files import check_plot, check_writable, write_whole
from duet_export.cli import options
from duet_export.cli.printing import bench_lines, emit, inspection_lines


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
@options.stack(options.force, options.as_json, options.table)
def inspect(model: str, data: Any, plot: Any, force: bool, as_json: bool, table: Any) -> None:
    """Print what a file holds and, with --data, what the model decides and relies on."""
    from duet_export.formats.file import ModelFile
    from duet_export.workflows.inspect import inspect as run

    if plot and data is None:
        raise ConfigError("--plot shows what the model decides on real rows, so it needs --data")
    if plot:
        check_plot(plot, model, data, force=force)
        from duet_export.runtime import plots
    report = run(ModelFile.read(model), data, table)
    if plot:
        plots.plot_inspection(report, plot)
    emit(report, as_json, inspection_lines)


@options.command()
@click.argument("models", nargs=-1, required=True)
@click.option("--batch", type=click.IntRange(1, 65_536), multiple=True, default=(1, 64))
@click.option("--device", "devices", multiple=True, metavar="cpu|cuda[:N]", help="Repeatable.")
@click.option("--seconds", type=click.FloatRange(0, 3600), default=1.0, help="For each row.")
@click.option("--all", "every_form", is_flag=True, help="Build and time every form of it.")
@options.output("Also write the results as JSON.")
@options.stack(options.threads, options.data, options.plot, options.trust)
@options.stack(options.as_json, options.table)
def bench(models: tuple[str, ...], output: str | None, plot: str | None, **arguments: Any) -> None:
    """Compare latency across files, devices and batch sizes (--batch repeats; default 1, 64).

    Name the checkpoint too, to get speed-ups over eager PyTorch. With --all, name it alone: every
    form that this machine can run is built through its gate, and the fastest is named.
    """
    from duet_export.workflows.bench import Bench

    every_form, as_json, force = map(arguments.pop, ("every_form", "as_json", "force"))
    if output:
        check_writable(output, *models, arguments["data"], kind="benchmark", force=force)
    if plot:
        check_plot(plot, *models, output, force=force)
        from duet_export.runtime import plots
    threads = arguments.pop("threads") or available_threads()
    wanted = Bench(batches=sorted(set(arguments.pop("batch"))), threads=threads, **arguments)
    report = wanted.every_form(models) if every_form else wanted.files(models)
    if output:
        write_whole(output, json.dumps(report, indent=1).encode())
    if plot:
        plots.plot_latency(report["rows"], plot)
    emit(report, as_json, bench_lines)
