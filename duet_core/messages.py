"""The wording that errors and notes share: options, lists of names, and users' text."""

import csv
import io
import re
import shlex
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

# This is true while a command runs. Messages then name flags, and otherwise Python's keywords.
NAMES_FLAGS = ContextVar("NAMES_FLAGS", default=False)

# This keyword has a flag of another name, because `from` is a reserved word in Python.
_FLAG_OF_KEYWORD = {"from_time": "from"}

# A longer list of names would bury the rest of its message.
_MOST_NAMES_LISTED = 8

# These are the control characters, and those that end a line or turn the direction of text.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def option(keyword: str, value: object = None, *, flag: str | None = None) -> str:
    """Spell an option as the reader would type it: a flag in a command, and else a keyword.

    | call                            | in a command        | in Python            |
    |---------------------------------|---------------------|----------------------|
    | `option("horizon")`             | `--horizon`         | `horizon=`           |
    | `option("fill", True)`          | `--fill`            | `fill=True`          |
    | `option("non_negative", False)` | `--no-non-negative` | `non_negative=False` |
    | `option("resample", "D:sum")`   | `--resample D:sum`  | `resample='D:sum'`   |
    | `option("known", ["a", "b"])`   | `--known a,b`       | `known=['a', 'b']`   |

    `flag` is the flag's name without its dashes, where that differs from the keyword.
    """
    if not NAMES_FLAGS.get():
        return f"{keyword}=" if value is None else f"{keyword}={value!r}"
    name = flag or _FLAG_OF_KEYWORD.get(keyword, keyword).replace("_", "-")
    if value is None or value is True:
        return f"--{name}"
    if value is False:
        return f"--no-{name}"
    text = _comma_separated(value) if isinstance(value, list | tuple) else str(value)
    return f"--{name} {shlex.quote(text)}"


def _comma_separated(values: Iterable[object]) -> str:
    """Join values as a flag reads them: as a line of CSV, where one with a comma is quoted."""
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(values)
    return line.getvalue()


def listing(names: Iterable[object], most: int = _MOST_NAMES_LISTED) -> str:
    """Quote names for a message, and cut a long list short."""
    quoted = [repr(str(name)) for name in names]
    shown = ", ".join(quoted[:most])
    if len(quoted) > most:
        return f"{shown} and {len(quoted) - most:,} more"
    return shown


def with_article(noun: str) -> str:
    """Put "a" or "an" before a noun."""
    article = "an" if noun[0].lower() in "aeiou" else "a"
    return f"{article} {noun}"


def printable(value: Any) -> Any:
    """Return `value` with the control characters of every text in it escaped.

    Names come from users' files, and must not be able to steer a terminal.
    """
    if isinstance(value, str):
        return _UNPRINTABLE.sub(lambda found: repr(found[0])[1:-1], value)
    if isinstance(value, dict):
        return {printable(key): printable(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [printable(inner) for inner in value]
    return value
