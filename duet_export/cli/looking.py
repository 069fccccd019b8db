"""The inspect and bench commands."""

import json
from typing import Any

import click

from duet_core.data.options import TableOptions
from duet_core.errors import ConfigError
from duet_export.cli import options
from duet_export.cli.printing import bench_lines, emit, inspection_lines


@click.command()
@click.argument("model")
@options.data
@click.option(
    "--plot",
    is_flag=False,
    flag_value="inspect.png",
    metavar="[FILE]",
    help="Draw what the model decides on --data.  [default file: inspect.png]",
)
@options.stack(options.as_json, options.table)
def inspect(
    model: str, data: str | None, plot: str | None, as_json: bool, table: TableOptions
) -> None:
    """Print what a file holds and, with --data, how the model routes and masks."""
    from duet_export.inspection import decisions, summarise
    from duet_export.runtime.loading import ModelFile

    if plot:
        if data is None:
            raise ConfigError(
                "--plot shows what the model decides on real rows, so it needs --data"
            )
        from duet_export import plots

        plots.check_plot(plot, model, data)
    file = ModelFile.read(model)
    report = summarise(file)
    if data is not None:
        report["decisions"] = decisions(file, data, table)
    if plot:
        plots.plot_decisions(report["decisions"], plot)
    emit(report, as_json, inspection_lines(report))


@click.command()
@click.argument("models", nargs=-1, required=True)
@click.option("--batch", type=click.IntRange(1, 65_536), multiple=True, default=(1, 64))
@click.option("--device", multiple=True, metavar="cpu|cuda[:N]", help="Repeatable.")
@click.option("--seconds", type=click.FloatRange(0, 3600), default=1.0, help="For each row.")
@options.output("Also write the results as JSON.")
@options.stack(options.threads, options.data, options.plot, options.as_json, options.table)
def bench(
    models: tuple[str, ...],
    batch: tuple[int, ...],
    device: tuple[str, ...],
    output: str | None,
    plot: str | None,
    as_json: bool,
    **arguments: Any,
) -> None:
    """Compare latency across files, devices and batch sizes (--batch repeats; default 1, 64).

    Name the checkpoint too, to get speed-ups over eager PyTorch.
    """
    from duet_core.files import check_writable, write_whole
    from duet_export.bench import bench as run

    if output:
        check_writable(output, *models, arguments["data"])
    if plot:
        from duet_export import plots

        plots.check_plot(plot, *models, output)
    report = run(models, sorted(set(batch)), device, **arguments)
    if output:
        write_whole(output, json.dumps(report, indent=1).encode())
    if plot:
        plots.plot_latency(report["rows"], plot)
    emit(report, as_json, bench_lines(report))
