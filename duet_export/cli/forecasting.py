"""The forecast, predict, evaluate, compare and calibrate commands."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from duet_core.errors import BackendError
from duet_core.extras import require_extras
from duet_core.files import PICTURES, check_plot, check_writable, writing_table
from duet_core.logs import each_note_once
from duet_core.table_options import TableOptions
from duet_export.cli import options, printing
from duet_export.cli.reports.calibrate import calibration_lines
from duet_export.cli.reports.compare import comparison_lines
from duet_export.cli.reports.evaluate import evaluation_lines

if TYPE_CHECKING:
    import pandas as pd

    from duet_export.runtime.frames import TableForecast
    from duet_export.runtime.request import ForecastRequest

# A model that is worse than its limit has this exit code. 1 is an error, and 2 a wrong argument.
WORSE = 3


@dataclass(frozen=True, kw_only=True)
class _Outputs:
    """Where a forecast is written. Without a `path`, it goes to stdout."""

    path: str | None
    form: str
    explanation: str | None  # This is a table or a picture, by its suffix.
    plot: str | None
    force: bool

    def check(self, *inputs: object) -> None:
        """Fail before any work if an output cannot be written, or is an input or another output."""
        if self.path:
            check_writable(self.path, *inputs)
        if self.explanation and _is_picture(self.explanation):
            check_plot(self.explanation, *inputs, self.path, force=self.force)
        elif self.explanation:
            check_writable(self.explanation, *inputs, self.path)
        if self.plot:
            check_plot(self.plot, *inputs, self.path, self.explanation, force=self.force)

    def write(self, result: "TableForecast") -> None:
        """Write the forecast, and any explanation and picture of it."""
        from duet_core.tables import encode
        from duet_export.runtime.forecaster import plots
        from duet_export.runtime.outputs import check_is_forecast

        frame = result.frame()
        if self.path and not self.force:
            check_is_forecast(self.path, self.form, frame)
        if self.explanation:
            self._write_explanation(self.explanation, result)
        if self.plot:
            plots().plot_forecast(result, self.plot)
        if self.path:
            self._write_table(self.path, self.form, frame)
            printing.note(f"wrote {self.path}")
        else:
            printing.write_stdout(encode(frame, self.form))

    def _write_explanation(self, path: str, result: "TableForecast") -> None:
        from duet_core.tables import choose_format
        from duet_export.runtime.forecaster import plots
        from duet_export.runtime.outputs import check_is_forecast

        if _is_picture(path):
            plots().plot_parts(result.explained(), path)
            return
        form = choose_format(path, None)
        if not self.force:
            check_is_forecast(path, form)
        self._write_table(path, form, result.explained())

    def _write_table(self, path: str, form: str, frame: "pd.DataFrame") -> None:
        from duet_core.tables import encode

        with writing_table(path, force=self.force) as file:
            file.write(encode(frame, form))


def _is_picture(path: str) -> bool:
    return path.lower().endswith(PICTURES)


def _forecast_flags(command: Callable[..., None]) -> Any:
    """Add the flags that `forecast` and `predict` share, and gather them in two arguments.

    The command gets `request`, which says what to forecast, and `outputs`, which says where to.
    """

    @functools.wraps(command)
    def gathered(
        *,
        future: str | None,
        horizon: int | None,
        level: tuple[float, ...],
        quantiles: str | None,
        sums: bool,
        target: list[str] | None,
        output: str | None,
        form: str | None,
        explain: str | None,
        plot: str | None,
        force: bool,
        **others: Any,
    ) -> None:
        from duet_core.tables import choose_format
        from duet_export.runtime.request import ForecastRequest

        request = ForecastRequest(
            future=future,
            horizon=horizon,
            level=level,
            quantiles=quantiles,
            sums=sums,
            target=target,
        )
        path = None if output == "-" else output
        outputs = _Outputs(
            path=path, form=choose_format(path, form), explanation=explain, plot=plot, force=force
        )
        command(request=request, outputs=outputs, **others)

    add_flags = options.stack(
        options.output("The forecast to write.  [default: stdout]"),
        click.option("--format", "form", type=click.Choice(["csv", "tsv", "parquet", "json"])),
        click.option("--future", metavar="TABLE", help="The known columns for the times ahead."),
        click.option("--quantiles", metavar="LIST", help="Quantiles to give, such as 0.2,0.8."),
        click.option("--sums", is_flag=True, help="Also give the quantiles of running totals."),
        click.option("--explain", metavar="FILE", help="Also write its parts, or their picture."),
        options.level,
        options.target,
        options.plot,
        options.table,
    )
    return add_flags(gathered)


@options.command()
@click.argument("data")
@click.option("--horizon", type=int, required=True, help="Steps to forecast.")
@click.option(
    "--minutes",
    type=click.FloatRange(0),
    default=0,
    help="Train for up to so long. Above 0, it needs the train extra.  [default: 0]",
)
@click.option(
    "--save",
    metavar="PATH",
    help="Also keep the model, as a verified ONNX file. It needs the train extra.",
)
@click.option("--season", type=int, help="Rows in a season; 1 is none.  [default: from the table]")
@click.option(
    "--non-negative/--no-non-negative",
    default=None,
    help="Clip at zero.  [default: where the history rests on zero]",
)
@options.known
@_forecast_flags
def forecast(
    data: str,
    minutes: float,
    save: str | None,
    table: TableOptions,
    request: "ForecastRequest",
    outputs: _Outputs,
    **settings: Any,
) -> None:
    """Forecast past the end of a table (a path, or - for stdin), with the pretrained model."""
    from duet_core.preparation.request import fit_request
    from duet_core.tables import rereadable
    from duet_export.runtime.forecaster import table_forecast
    from duet_export.workflows.forecast import untrained_forecaster

    assert request.horizon is not None
    outputs.check(data, request.future, save)
    if save:
        check_writable(save, data, request.future, kind="ONNX file", force=outputs.force)
    if minutes == 0 and not save:
        model_request = fit_request(request.horizon, minutes=0, table=table, **settings)
        forecaster, read_table = untrained_forecaster(data, model_request)
        outputs.write(table_forecast(forecaster, read_table, request))
        return

    fit = _import_fit("--minutes above 0 trains" if minutes else "--save verifies the file")
    source = rereadable(data)
    # The table is read twice: to fit the model, and then as that model reads it.
    with each_note_once():
        forecaster = fit(source(), request.horizon, minutes=minutes, table=table, **settings)
        result = table_forecast(forecaster, source(), request, table)
    outputs.write(result)
    if save:
        forecaster.save(save, force=outputs.force)
        printing.note(f"wrote {save}")


def _import_fit(purpose: str) -> Any:
    """Return `fit`, or say which flag needs PyTorch if that is not installed."""
    try:
        with require_extras():
            from duet_export.workflows.fit import fit
    except BackendError as error:
        raise BackendError(f"{purpose} with PyTorch, so {error}") from error
    return fit


@options.command()
@click.argument("model")
@click.argument("data")
@click.option("--horizon", type=int, help="Steps to forecast; past the model's own, it rolls on.")
@options.device
@options.threads
@options.trust
@_forecast_flags
def predict(
    model: Any,
    data: str,
    device: str | None,
    threads: int | None,
    trust: bool,
    table: TableOptions,
    request: "ForecastRequest",
    outputs: _Outputs,
) -> None:
    """Forecast past the end of a table (a path, or - for stdin), with a model's file."""
    from duet_export.runtime.forecaster import Forecaster, table_forecast

    outputs.check(model, data, request.future)
    with Forecaster.load(model, device=device, threads=threads, trust=trust) as forecaster:
        outputs.write(table_forecast(forecaster, data, request, table))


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
def evaluate(as_json: bool, level: tuple[float, ...], **keywords: Any) -> None:
    """Score a model on every window of a table's test part, beside naive baselines."""
    from duet_export.workflows.evaluate import evaluate as run

    report = run(level=level or None, **keywords)
    printing.emit(report, as_json, functools.partial(evaluation_lines, by=keywords["by"]))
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
def compare(as_json: bool, level: tuple[float, ...], **keywords: Any) -> None:
    """Score two models on the same rows, by default those that neither has seen."""
    from duet_export.workflows.compare import compare as run

    report = run(level=level or None, **keywords)
    printing.emit(report, as_json, comparison_lines)
    if report["passed"] is False:
        raise SystemExit(WORSE)


@options.command()
@click.argument("model")
@click.argument("data")
@options.output("The recalibrated model to write, of the same kind.", required=True)
@click.option("--from", "from_time", metavar="TIME", help="[default: the rows it has not seen]")
@options.stack(options.threads, options.as_json, options.table)
def calibrate(as_json: bool, **keywords: Any) -> None:
    """Fit a checkpoint's or an ONNX file's intervals or quantiles to recent rows."""
    from duet_export.workflows.calibrate import calibrate as run

    printing.emit(run(**keywords), as_json, calibration_lines)
