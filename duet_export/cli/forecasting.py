"""The forecast, predict, evaluate, compare and calibrate commands."""

from functools import partial
from typing import TYPE_CHECKING, Any

import click

from duet_core.files import PICTURES, check_plot, check_writable, write_whole
from duet_export.cli import options, printing

if TYPE_CHECKING:
    from duet_export import Forecaster

WORSE = 3  # an exit code of its own: 1 is an error, and 2 a mistake in the arguments


_FORECAST = options.stack(
    options.output("The forecast to write.  [default: stdout]"),
    click.option("--format", "form", type=click.Choice(["csv", "tsv", "parquet", "json"])),
    click.option("--future", metavar="TABLE", help="The known columns for the times to forecast."),
    click.option("--quantiles", metavar="LIST", help="Quantiles to give, such as 0.2,0.8."),
    click.option("--sums", is_flag=True, help="Also give the quantiles of running totals."),
    click.option("--explain", metavar="FILE", help="Also write its parts, or a picture of them."),
    *(options.level, options.target, options.plot, options.table),
)


@options.command()
@click.argument("data")
@click.option("--horizon", type=int, required=True, help="Steps to forecast.")
@click.option("--minutes", type=click.FloatRange(0), help="Tune for so long; 0 trains nothing.")
@click.option("--save", metavar="PATH", help="Also keep the model, as a verified ONNX file.")
@options.stack(options.known, _FORECAST)
def forecast(data: str, save: str | None, **arguments: Any) -> None:
    """Fit a model to a table (a path, or - for stdin), and forecast past its end."""
    from duet_core.tables import rereadable
    from duet_export.workflows.fit import fit

    source, force = rereadable(data), arguments["force"]
    _check_outputs(arguments, data, save)
    if save:
        check_writable(save, data, arguments["future"], kind="ONNX file", force=force)
    own = {name: arguments.pop(name) for name in ("minutes", "known", "calendar", "holidays")}
    model = fit(source(), arguments["horizon"], table=arguments["table"], **own)
    _write_forecast(model, source(), **arguments)
    if save:
        model.save(save, force=force)
        printing.note(f"wrote {save}")


@options.command()
@click.argument("model")
@click.argument("data")
@click.option("--horizon", type=int, help="Steps to forecast; past the model's own, it rolls on.")
@options.stack(_FORECAST, options.device, options.threads, options.trust)
def predict(model: str, data: str, **arguments: Any) -> None:
    """Forecast past the end of a table (a path, or - for stdin)."""
    from duet_export import Forecaster

    _check_outputs(arguments, model, data)
    where = {name: arguments.pop(name) for name in ("device", "threads", "trust")}
    with Forecaster.load(model, **where) as forecaster:
        _write_forecast(forecaster, data, **arguments)


def _is_picture(path: str) -> bool:
    return path.lower().endswith(PICTURES)


def _check_outputs(arguments: dict[str, Any], *inputs: str | None) -> None:
    """Fail before any work if an output cannot be written, or is an input or another output."""
    from duet_core.tables import choose_format

    arguments["output"] = None if arguments["output"] == "-" else arguments["output"]
    arguments["form"] = choose_format(arguments["output"], arguments["form"])
    paths = [arguments[name] for name in ("output", "explain", "plot")]
    for index, path in enumerate(paths):
        others = *inputs, arguments["future"], *paths[:index]
        if path and (index == 2 or _is_picture(path)):
            check_plot(path, *others, force=arguments["force"])
        elif path:
            check_writable(path, *others)


def _write_forecast(
    model: "Forecaster",
    data: Any,
    output: str | None,
    form: str,
    plot: str | None,
    explain: str | None,
    force: bool,
    **asked: Any,
) -> None:
    from duet_core.tables import choose_format, encode
    from duet_export.runtime import frames
    from duet_export.runtime.forecaster import plots, table_forecast

    result = table_forecast(model, data, **asked)
    frame, parts = result.frame(), result.explained() if explain else None
    if output and not force:
        usual_rows = len(frame) * max(model.horizon / result.steps, 1)
        frames.check_is_forecast(output, form, list(frame), usual_rows)
    if explain and parts is not None and not _is_picture(explain):
        if not force:
            frames.check_is_forecast(explain, choose_format(explain, None))
        write_whole(explain, encode(parts, choose_format(explain, None)))
    elif explain:
        plots().plot_parts(parts, explain)
    if plot:
        plots().plot_forecast(result, plot)
    if output:
        write_whole(output, encode(frame, form))
        printing.note(f"wrote {output}")
    else:
        printing.write_stdout(encode(frame, form))


@options.command()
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
@click.option("--min-coverage", type=float, help=f"Exit with {WORSE} under so many percent.")
@click.option("--stock", type=float, metavar="Q", help="Score this quantile of totals, as in 0.95.")
@options.schedule
@options.stack(options.split, options.level, options.target, options.plot)
@options.stack(options.device, options.threads, options.trust, options.force)
@options.stack(options.as_json, options.table)
def evaluate(as_json: bool, level: tuple[float, ...], **arguments: Any) -> None:
    """Score a model on every window of a table's test part, beside naive baselines."""
    from duet_export.workflows.evaluate import evaluate as run

    report = run(level=level or None, **arguments)
    printing.emit(report, as_json, partial(printing.evaluation_lines, by=arguments["by"]))
    if report["passed"] is False:
        raise SystemExit(WORSE)


@options.command()
@click.argument("old")
@click.argument("new")
@click.argument("data")
@options.from_time
@click.option("--max-increase", type=float, help=f"Exit with {WORSE} past so many percent worse.")
@click.option("--metric", type=click.Choice(["mse", "mae", "pinball"]), default="mse")
@options.schedule
@options.stack(options.level, options.target, options.device, options.threads, options.as_json)
@options.stack(options.trust, options.table)
def compare(as_json: bool, level: tuple[float, ...], **arguments: Any) -> None:
    """Score two models on the same rows, by default those that neither has seen."""
    from duet_export.workflows.compare import compare as run

    report = run(level=level or None, **arguments)
    printing.emit(report, as_json, printing.comparison_lines)
    if report["passed"] is False:
        raise SystemExit(WORSE)


@options.command()
@click.argument("model")
@click.argument("data")
@options.output("The recalibrated model to write, of the same kind.", required=True)
@click.option("--from", "from_time", metavar="TIME", help="[default: the rows it has not seen]")
@options.stack(options.threads, options.as_json, options.table)
def calibrate(as_json: bool, **arguments: Any) -> None:
    """Fit a checkpoint's or an ONNX file's intervals or quantiles to recent rows."""
    from duet_export.workflows.calibrate import calibrate as run

    printing.emit(run(**arguments), as_json, printing.calibration_lines)
