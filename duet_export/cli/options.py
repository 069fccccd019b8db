"""Options that several commands share."""

import csv
import functools
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import click

from duet_core.table_options import CHOICES, TableOptions

Command = Callable[..., None]
Decorator = Callable[[Any], Any]


def stack(*decorators: Decorator) -> Decorator:
    """Combine decorators into one, in the order in which they would be written."""
    return lambda command: functools.reduce(lambda c, d: d(c), reversed(decorators), command)


def _split_names(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> list[str] | None:
    # Read as CSV, so that a name with a comma in it can be quoted.
    return [name for row in csv.reader(given, skipinitialspace=True) for name in row] or None


def names(flag: str, help: str) -> Decorator:
    """Return an option that takes names, separated by commas."""
    return click.option(flag, multiple=True, metavar="A,B", callback=_split_names, help=help)


def _delimiter(_: click.Context, __: click.Parameter, given: str | None) -> str | None:
    return "\t" if given in ("tab", "\\t") else given


_TABLE = stack(
    click.option("--time-column", metavar="NAME", help="The column of times."),
    click.option("--id-column", metavar="A[,B]", help="The columns that name a panel's entities."),
    names("--columns", "The channels to use."),
    names("--exclude", "Columns to leave out."),
    click.option("--series-column", metavar="NAME", help="A long table's column of channel names."),
    click.option("--value-column", metavar="NAME", help="A long table's column of values."),
    click.option("--fill", is_flag=True, help="Fill gaps with the last earlier value."),
    click.option("--skip-invalid", is_flag=True, help="Skip windows and entities with gaps."),
    click.option("--pad", is_flag=True, help="Pad entities that are shorter than the lookback."),
    click.option(
        "--duplicates", type=click.Choice(CHOICES["duplicates"]), help="What to keep of repeats."
    ),
    click.option("--ignore-time", is_flag=True, help="Take rows as consecutive steps."),
    click.option("--timezone", metavar="ZONE", help="The times' zone, such as Europe/Berlin."),
    click.option(
        "--date-order",
        type=click.Choice(CHOICES["date_order"]),
        help="What is first in 01/02/2024.",
    ),
    click.option("--decimal", type=click.Choice(CHOICES["decimal"]), help="The decimal mark."),
    click.option("--delimiter", metavar="CHAR", callback=_delimiter, help="One character, or tab."),
    click.option("--header-row", type=int, metavar="LINE", help="The line of column names."),
    click.option("--missing", multiple=True, metavar="VALUE", help="Stands for a gap; repeatable."),
    click.option(
        "--time-format", metavar="FORMAT", help="As in strftime; or steps, or spreadsheet."
    ),
    click.option("--hour-ending", is_flag=True, help="Hour 1 runs from 00:00 to 01:00."),
    click.option(
        "--times-across", is_flag=True, help="A row for each series, a column for each time."
    ),
    click.option(
        "--resample", metavar="STEP[:HOW]", help="Snap to STEP; or bin by mean, sum or last."
    ),
    click.option("--sheet", metavar="NAME", help="The sheet of a workbook."),
    click.option("--other-category", is_flag=True, help='Take an unseen category as "other".'),
    click.option("--encoding", metavar="NAME", help="The text encoding.  [default: utf-8]"),
)


def table(command: Command) -> Any:
    """Add the table flags, and hand them to the command as one `table` argument."""

    @functools.wraps(command)
    def gathered(**arguments: Any) -> None:
        options = {field.name: arguments.pop(field.name) for field in fields(TableOptions)}
        command(table=TableOptions(**options), **arguments)

    return _TABLE(gathered)


split = stack(
    click.option("--split", metavar="A,B,C", help="Train, validation and test shares."),
    click.option("--rows", type=int, help="Use only this many time steps from the start."),
)
device = click.option("--device", metavar="cpu|cuda[:N]", help="Where to run.")
threads = click.option("--threads", type=click.IntRange(1), help="CPU threads.  [default: all]")
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
data = click.option("--data", metavar="TABLE", help="A table of real rows.")
plot = click.option("--plot", metavar="FILE", help="Also draw a picture (png, svg or pdf).")
from_time = click.option("--from", "from_time", metavar="TIME", help="Score from this time on.")
schedule = stack(
    click.option("--every", type=int, default=1, metavar="N", help="Forecast at every Nth row."),
    click.option("--steps", metavar="A:B", help="Score only these steps, counted from 1."),
)
target = names("--target", "The channels to report.")
level = click.option(
    "--level", type=float, multiple=True, help="An interval in percent; repeatable."
)


def output(help: str, **more: Any) -> Decorator:
    """Return the -o option."""
    return click.option("-o", "--output", metavar="PATH", help=help, **more)
