"""Results go to stdout, and notes to stderr."""

import json
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import click

from duet_core.errors import OutputError, printable

Report = TypeVar("Report", bound=Mapping[str, Any])  # a typed dict, which --json prints as it is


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


def emit(report: Report, as_json: bool, lines: Callable[[Report], Iterable[str]]) -> None:
    """Print a report as JSON, or as the text that `lines` makes of it."""
    text = (
        json.dumps(report, ensure_ascii=False) if as_json else "\n".join(lines(printable(report)))
    )
    write_stdout(f"{text}\n".encode(errors="replace"))
