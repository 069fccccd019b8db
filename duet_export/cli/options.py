"""Options that several commands share."""

import csv
import functools
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import click

from duet_core.config import RECIPES, SETTINGS, Flag, ModelConfig, TrainConfig, choices, flags
from duet_core.table_options import Names, TableOptions, Values

Command = Callable[..., None]
Decorator = Callable[[Any], Any]
_COMMON = {"horizon", "lookback", "head", "quantiles", "sums", "epochs", "seed", "threshold"}


class Grouped(click.Command):
    """A command whose help has the common flags first, and then the others by their subject."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups: dict[str, Any] = {"Options": (), "Reading the table": flags(TableOptions)}
        groups |= {"The network": flags(ModelConfig), "Training": flags(TrainConfig)}
        home = {name: title for title, own in groups.items() for name in own if name not in _COMMON}
        params = [one for one in self.get_params(ctx) if isinstance(one, click.Option)]
        for title in groups:
            own = [one for one in params if home.get(one.name or "", "Options") == title]
            if records := [record for one in own if (record := one.get_help_record(ctx))]:
                with formatter.section(title):
                    formatter.write_dl(records)


command = functools.partial(click.command, cls=Grouped)


def stack(*decorators: Decorator) -> Decorator:
    """Combine decorators into one, in the order in which they would be written."""
    return lambda command: functools.reduce(lambda c, d: d(c), reversed(decorators), command)


def _split_names(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> list[str] | None:
    # Read as CSV, so that a name with a comma in it can be quoted.
    return [name for row in csv.reader(given, skipinitialspace=True) for name in row] or None


def names(flag: str, help: str) -> Decorator:
    return click.option(flag, multiple=True, metavar="A,B", callback=_split_names, help=help)


def _delimiter(_: click.Context, __: click.Parameter, given: str | None) -> str | None:
    return "\t" if given in ("tab", "\\t") else given


def _option(name: str, kind: Any, flag: Flag) -> Decorator:
    """Return the option of a setting or a table flag, from its declaration."""
    spelled = "--" + name.replace("_", "-")
    if kind is bool and name in SETTINGS:  # whose default may be on
        return click.option(f"{spelled}/--no-{spelled[2:]}", default=None, help=flag.help)
    if kind is bool:
        return click.option(spelled, is_flag=True, help=flag.help)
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
        options = {field.name: arguments.pop(field.name) for field in fields(TableOptions)}
        command(table=TableOptions(**options), **arguments)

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
    click.option("--calendar", is_flag=True, help="Also read the hour, weekday and the like."),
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
