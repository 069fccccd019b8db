"""The class of every command, and the flags that several commands share."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import click

from duet_core.config import RECIPES, SETTINGS, Flag, ModelConfig, TrainConfig, choices, flags
from duet_core.table_options import Names, TableOptions, Values
from duet_export.cli import importing
from duet_export.cli.parsing import split_names, table_options

Decorator = Callable[[Any], Any]

# The help lists a command's own flags first, and then the shared ones by their subject.
_FIRST_TITLE = "Options"
_IMPORTING_TITLE = "A checkpoint from the DUET authors' code"
_SETTINGS_BY_TITLE = {
    "Reading the table": flags(TableOptions),
    "The network": flags(ModelConfig),
    "Training": flags(TrainConfig),
}
_TITLES = (_FIRST_TITLE, _IMPORTING_TITLE, *_SETTINGS_BY_TITLE)

# Users change these settings most often, so the help lists them first too.
_COMMON_SETTINGS = {
    "horizon",
    "lookback",
    "head",
    "quantiles",
    "sums",
    "epochs",
    "seed",
    "threshold",
}

# Click parses a setting of any other type as text, and its config then checks it.
_PARSER_OF_TYPE = {int: int, int | None: int, float: float}


class Command(click.Command):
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
        groups: dict[str, list[tuple[str, str]]] = {title: [] for title in _TITLES}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                groups[self._title_of(parameter)].append(record)
        for title, records in groups.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)

    def _title_of(self, option: click.Option) -> str:
        if option in self.import_options:
            return _IMPORTING_TITLE
        if option.name not in _COMMON_SETTINGS:
            for title, settings in _SETTINGS_BY_TITLE.items():
                if option.name in settings:
                    return title
        return _FIRST_TITLE


command = functools.partial(click.command, cls=Command)


def stack(*decorators: Decorator) -> Decorator:
    """Combine decorators into one, in the order in which they would be written."""

    def decorate(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def names(flag: str, help: str) -> Decorator:
    """Return a flag that takes names, as `A,B` or by being repeated."""
    return click.option(flag, multiple=True, metavar="A,B", callback=split_names, help=help)


def output(help: str, forcible: bool = True, **keywords: Any) -> Decorator:
    """Return the -o flag and, if its file is `forcible`, --force. Click takes the `keywords`."""
    path = click.option("-o", "--output", metavar="PATH", help=help, **keywords)
    return stack(path, force) if forcible else path


def _declared_option(name: str, kind: Any, flag: Flag) -> Decorator:
    """Return the flag of a setting or a table option. One that is not given yields None."""
    words = name.replace("_", "-")
    if kind in (bool, bool | None):
        # A recipe or a model's memory may have turned a switch on, so each can be turned off.
        return click.option(f"--{words}/--no-{words}", default=None, help=flag.help)
    if kind == Names:
        return names(f"--{words}", flag.help)
    parser = click.Choice(choices(kind)) if choices(kind) else _PARSER_OF_TYPE.get(kind, str)
    return click.option(
        f"--{words}", type=parser, multiple=kind == Values, metavar=flag.metavar, help=flag.help
    )


def _declared_options(declarations: Mapping[str, tuple[Any, Flag]]) -> Decorator:
    options = [_declared_option(name, kind, flag) for name, (kind, flag) in declarations.items()]
    return stack(*options)


def table(function: Callable[..., None]) -> Any:
    """Add the table flags, and hand them to the command as one `table` argument."""

    @functools.wraps(function)
    def gathered(**arguments: Any) -> None:
        table_flags = {name: arguments.pop(name) for name in flags(TableOptions)}
        function(table=table_options(table_flags), **arguments)

    return _declared_options(flags(TableOptions))(gathered)


as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
data = click.option("--data", metavar="TABLE", help="A table of real rows.")
device = click.option("--device", metavar="cpu|cuda[:N]", help="Where to run.")
force = click.option("--force", is_flag=True, help="Replace a file of another kind.")
from_time = click.option("--from", "from_time", metavar="TIME", help="Score from this time on.")
level = click.option("--level", type=float, multiple=True, help="An interval in percent; repeats.")
plot = click.option("--plot", metavar="FILE", help="Also draw a picture (png, svg or pdf).")
target = names("--target", "The channels to report.")
threads = click.option("--threads", type=click.IntRange(1), help="CPU threads.  [default: all]")
trust = click.option("--trust", is_flag=True, help="Run a compiled library, which is code.")

split = stack(
    click.option("--split", metavar="A,B,C", help="Train, validation and test shares."),
    click.option("--rows", type=int, help="Use only this many time steps from the start."),
)

schedule = stack(
    click.option("--every", type=int, default=1, metavar="N", help="Forecast at every Nth row."),
    click.option("--steps", metavar="A:B", help="Score only these steps, counted from 1."),
)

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
    _declared_options(SETTINGS),
    click.option("--config", metavar="FILE", help="JSON settings, in our names or the authors'."),
    click.option("--recipe", type=click.Choice(list(RECIPES)), help="[default: default]"),
    known,
    names("--target", "The channels that early stopping watches and forecasts report."),
    click.option("--refit/--no-refit", default=None, help="Then learn from the newest rows too."),
    click.option("--init", metavar="CKPT", help="Fine-tune this checkpoint."),
    split,
    device,
    threads,
    as_json,
)
