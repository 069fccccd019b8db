"""Options that several commands share."""

import functools
from collections.abc import Callable
from typing import Any

import click

from duet_core.config import RECIPES, SETTINGS, Flag, ModelConfig, TrainConfig, choices, flags
from duet_core.table_options import Names, TableOptions, Values
from duet_export.cli import importing
from duet_export.cli.parsing import split_names, table_options

Command = Callable[..., None]
Decorator = Callable[[Any], Any]
_COMMON = {"horizon", "lookback", "head", "quantiles", "sums", "epochs", "seed", "threshold"}
_SETTINGS_BY_TITLE = {
    "Reading the table": flags(TableOptions),
    "The network": flags(ModelConfig),
    "Training": flags(TrainConfig),
}
_IMPORTING_TITLE = "A checkpoint from the DUET authors' code"
_HELP_TITLES = ("Options", _IMPORTING_TITLE, *_SETTINGS_BY_TITLE)


class Grouped(click.Command):
    """A command whose help groups its flags, and whose models may be the DUET authors' files."""

    def __init__(self, *arguments: Any, takes_checkpoints: bool = True, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.import_options = importing.options_for(self) if takes_checkpoints else []
        self.params += self.import_options

    def invoke(self, ctx: click.Context) -> Any:
        if not self.import_options:
            return super().invoke(ctx)
        with importing.authors_files_imported(ctx, self.import_options):
            return super().invoke(ctx)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups: dict[str, list[tuple[str, str]]] = {title: [] for title in _HELP_TITLES}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                groups[self._help_title(parameter)].append(record)
        for title, records in groups.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)

    def _help_title(self, parameter: click.Option) -> str:
        if parameter in self.import_options:
            return _IMPORTING_TITLE
        if parameter.name not in _COMMON:
            for title, names in _SETTINGS_BY_TITLE.items():
                if parameter.name in names:
                    return title
        return "Options"


command = functools.partial(click.command, cls=Grouped)


def stack(*decorators: Decorator) -> Decorator:
    """Combine decorators into one, in the order in which they would be written."""
    return lambda command: functools.reduce(lambda c, d: d(c), reversed(decorators), command)


def names(flag: str, help: str) -> Decorator:
    return click.option(flag, multiple=True, metavar="A,B", callback=split_names, help=help)


def _delimiter(_: click.Context, __: click.Parameter, given: str | None) -> str | None:
    return "\t" if given in ("tab", "\\t") else given


def _option(name: str, kind: Any, flag: Flag) -> Decorator:
    """Return the option of a setting or a table flag, from its declaration."""
    spelled = "--" + name.replace("_", "-")
    if kind is bool and name in SETTINGS:  # whose default may be on
        return click.option(f"{spelled}/--no-{spelled[2:]}", default=None, help=flag.help)
    if kind is bool:
        return click.option(spelled, is_flag=True, default=None, help=flag.help)
    if kind == Names:
        return names(spelled, flag.help)
    parsed = {int: int, int | None: int, float: float}.get(kind, str)
    return click.option(
        spelled,
        type=click.Choice(choices(kind)) if choices(kind) else parsed,
        multiple=kind == Values,
        callback=_delimiter if name == "delimiter" else None,
        metavar=flag.metavar,
        help=flag.help,
    )


def table(command: Command) -> Any:
    """Add the table flags, and hand them to the command as one `table` argument."""

    @functools.wraps(command)
    def gathered(**arguments: Any) -> None:
        table_flags = {name: arguments.pop(name) for name in flags(TableOptions)}
        command(table=table_options(table_flags), **arguments)

    return stack(*(_option(name, *own) for name, own in flags(TableOptions).items()))(gathered)


split = stack(
    click.option("--split", metavar="A,B,C", help="Train, validation and test shares."),
    click.option("--rows", type=int, help="Use only this many time steps from the start."),
)
device = click.option("--device", metavar="cpu|cuda[:N]", help="Where to run.")
threads = click.option("--threads", type=click.IntRange(1), help="CPU threads.  [default: all]")
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
force = click.option("--force", is_flag=True, help="Replace a file of another kind.")
trust = click.option("--trust", is_flag=True, help="Run a compiled library, which is code.")
data = click.option("--data", metavar="TABLE", help="A table of real rows.")
plot = click.option("--plot", metavar="FILE", help="Also draw a picture (png, svg or pdf).")
from_time = click.option("--from", "from_time", metavar="TIME", help="Score from this time on.")
schedule = stack(
    click.option("--every", type=int, default=1, metavar="N", help="Forecast at every Nth row."),
    click.option("--steps", metavar="A:B", help="Score only these steps, counted from 1."),
)
target = names("--target", "The channels to report.")
level = click.option("--level", type=float, multiple=True, help="An interval in percent; repeats.")


def output(help: str, forcible: bool = True, **more: Any) -> Decorator:
    path = click.option("-o", "--output", metavar="PATH", help=help, **more)
    return stack(path, force) if forcible else path


known = stack(
    names("--known", "Columns that are given for the future, and never forecast."),
    click.option(
        "--calendar/--no-calendar",
        default=None,
        help="Read the hour, weekday and the like.  [default: if the day of the month matters]",
    ),
    click.option("--holidays", metavar="REGION", help="Also read its holidays, as in US or DE-BY."),
)
training = stack(
    output("The checkpoint to write.", default="ckpt.pt", show_default=True),
    *(_option(name, *own) for name, own in SETTINGS.items()),
    click.option("--config", metavar="FILE", help="JSON settings, in our names or the authors'."),
    click.option("--recipe", type=click.Choice(list(RECIPES)), help="[default: default]"),
    known,
    names("--target", "The channels that early stopping watches and forecasts report."),
    click.option("--refit/--no-refit", default=None, help="Then learn from the newest rows too."),
    click.option("--init", metavar="CKPT", help="Fine-tune this checkpoint."),
    *(split, device, threads, as_json),
)
