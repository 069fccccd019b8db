"""The predict, evaluate, compare and calibrate commands."""

from functools import partial
from typing import Any

import click

from duet_core.files import check_writable, write_whole
from duet_core.table_options import TableOptions
from duet_export.cli import options
from duet_export.cli.printing import emit, note, write_stdout
from duet_export.cli.scores import calibration_lines, comparison_lines, evaluation_lines

WORSE = 3  # an exit code of its own: 1 is an error, and 2 a mistake in the arguments


@click.command()
@click.argument("model")
@click.argument("data")
@options.output("The forecast to write.  [default: stdout]")
@click.option("--format", "form", type=click.Choice(["csv", "tsv", "parquet", "json"]))
@click.option("--future", metavar="TABLE", help="The known columns for the times to forecast.")
@click.option("--horizon", type=int, help="Steps to forecast; past the model's own, it rolls on.")
@click.option(
    "--quantiles",
    metavar="LIST",
    help="Quantiles to give, such as 0.2,0.8.  [default: those of training]",
)
@click.option("--sums", is_flag=True, help="Also give the quantiles of running totals.")
@options.stack(options.level, options.target, options.plot, options.device, options.threads)
@options.stack(options.trust, options.table)
def predict(
    model: str,
    data: str,
    output: str | None,
    form: str | None,
    future: str | None,
    horizon: int | None,
    quantiles: str | None,
    sums: bool,
    level: tuple[float, ...],
    target: list[str] | None,
    plot: str | None,
    table: TableOptions,
    force: bool,
    **where: Any,
) -> None:
    """Forecast past the end of a table (a path, or - for stdin)."""
    from duet_core.tables import choose_format, encode
    from duet_export.runtime.forecaster import opened
    from duet_export.runtime.frames import Request, check_is_forecast, forecast_table

    output = None if output == "-" else output
    form = choose_format(output, form)
    if output:
        check_writable(output, model, data, future)
    if plot:
        from duet_export.runtime import plots

        plots.check_plot(plot, model, data, future, output)
    with opened(model, **where) as loaded:
        request = Request(horizon, list(level), target, future, quantiles, sums)
        result = forecast_table(loaded, data, table, request)
    frame = result.frame()
    if output and not force:
        longer = max(loaded.metadata.model.horizon / result.steps, 1)
        check_is_forecast(output, form, (round(longer * len(frame)), frame.shape[1]))
    content = encode(frame, form)
    if plot:
        plots.plot_forecast(result, plot)
    if output:
        write_whole(output, content)
        note(f"wrote {output}")
    else:
        write_stdout(content)


@click.command()
@click.argument("model")
@click.argument("data")
@click.option("--part", type=click.Choice(["test", "validation", "train", "all"]), default="test")
@options.from_time
@click.option("--forecasts", metavar="FILE", help="Also write every forecast beside its outcome.")
@click.option("--season", type=int, help="Rows in a season.  [default: from the frequency]")
@click.option(
    "--by",
    type=click.Choice(["channel", "step", "entity", "day", "week", "month"]),
    multiple=True,
    help="Also print this breakdown; repeatable.",
)
@click.option(
    "--min-coverage",
    type=float,
    metavar="PERCENT",
    help=f"Exit with {WORSE} if the --level covers less, overall or in a period.",
)
@options.schedule
@options.stack(options.split, options.level, options.target, options.plot)
@options.stack(options.device, options.threads, options.trust, options.force)
@options.stack(options.as_json, options.table)
def evaluate(as_json: bool, level: tuple[float, ...], **arguments: Any) -> None:
    """Score a model on every window of a table's test part, beside naive baselines."""
    from duet_export.workflows.evaluate import evaluate as run

    report = run(level=level or None, **arguments)
    emit(report, as_json, partial(evaluation_lines, by=arguments["by"]))
    if report["passed"] is False:
        raise SystemExit(WORSE)


@click.command()
@click.argument("old")
@click.argument("new")
@click.argument("data")
@options.from_time
@click.option(
    "--max-increase",
    type=float,
    metavar="PERCENT",
    help=f"Exit with {WORSE} if NEW's --metric is worse by more.",
)
@click.option("--metric", type=click.Choice(["mse", "mae", "pinball"]), default="mse")
@options.schedule
@options.stack(options.level, options.target, options.device, options.threads, options.as_json)
@options.stack(options.trust, options.table)
def compare(as_json: bool, level: tuple[float, ...], **arguments: Any) -> None:
    """Score two models on the same rows, by default those that neither has seen."""
    from duet_export.workflows.compare import compare as run

    report = run(level=level or None, **arguments)
    emit(report, as_json, comparison_lines)
    if report["passed"] is False:
        raise SystemExit(WORSE)


@click.command()
@click.argument("model")
@click.argument("data")
@options.output("The recalibrated model to write, of the same kind.", required=True)
@click.option("--from", "from_time", metavar="TIME", help="[default: the rows it has not seen]")
@options.stack(options.threads, options.as_json, options.table)
def calibrate(as_json: bool, **arguments: Any) -> None:
    """Fit a checkpoint's or an ONNX file's intervals or quantiles to recent rows."""
    from duet_export.workflows.calibrate import calibrate as run

    emit(run(**arguments), as_json, calibration_lines)
