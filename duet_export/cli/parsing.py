"""Turning the text of flags into the values that the public functions take."""

import csv
from collections.abc import Mapping
from typing import Any

import click

from duet_core.config import flags
from duet_core.table_options import TableOptions


def split_names(
    _context: click.Context, _parameter: click.Parameter, given: tuple[str, ...]
) -> list[str] | None:
    """Gather the names of a flag that takes `A,B` and may be repeated. None means not given."""
    # Each is read as a line of CSV, so that a name with a comma in it can be quoted.
    lines = csv.reader(given, skipinitialspace=True)
    return [name for line in lines for name in line] or None


def table_options(arguments: Mapping[str, Any]) -> TableOptions:
    """Return the table flags among a command's arguments. Those not given keep their defaults."""
    values = {name: arguments.get(name) for name in flags(TableOptions)}
    given: dict[str, Any] = {
        name: value for name, value in values.items() if value not in (None, ())
    }
    return TableOptions(**given)
