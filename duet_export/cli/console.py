"""Results go to stdout, and notes to stderr."""

import json
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any

import click

from duet_core.errors import OutputError

Fields = dict[str, Any]  # a report, as --json prints it

# Control characters, and those that end a line or turn the direction of text.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def printable(value: Any) -> Any:
    """`value`, with every text in it unable to steer a terminal."""
    if isinstance(value, str):
        return _UNPRINTABLE.sub(lambda found: repr(found[0])[1:-1], value)
    if isinstance(value, dict):
        return {printable(key): printable(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [printable(inner) for inner in value]
    return value


def printable_lines(message: str) -> str:
    """Escape a message's control characters, apart from its line breaks."""
    return "\n".join(printable(message.split("\n")))


def note(message: str) -> None:
    """Print a note on stderr."""
    click.echo(printable_lines(message), err=True)


def write_stdout(content: bytes) -> None:
    """Write all of `content` to stdout, or raise OutputError."""
    if sys.stdout is None:
        raise OutputError("cannot write to stdout, which is closed")
    # Past Python's buffer, which would keep what failed and fail again at exit.
    stream = getattr(sys.stdout.buffer, "raw", sys.stdout.buffer)
    rest = memoryview(content)
    try:
        sys.stdout.flush()
        while rest:
            rest = rest[stream.write(rest) or 0 :]
    except BrokenPipeError:
        raise  # as in `| head`, which click ends quietly
    except OSError as error:
        raise OutputError(f"cannot write to stdout: {error.strerror}") from error


def emit(report: Fields, as_json: bool, lines: Callable[[Fields], Iterable[str]]) -> None:
    """Print a report as JSON, or as the text that `lines` makes of it."""
    text = (
        json.dumps(report, ensure_ascii=False) if as_json else "\n".join(lines(printable(report)))
    )
    write_stdout(f"{text}\n".encode(errors="replace"))
