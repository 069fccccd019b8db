"""Writing to the terminal. Results go to stdout, and notes to stderr."""

import json
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import click

from duet_core.errors import OutputError
from duet_core.messages import printable

# A report is a typed dictionary, which --json prints as it is.
Report = TypeVar("Report", bound=Mapping[str, Any])


def printable_lines(message: str) -> str:
    """Escape a message's control characters, apart from its line breaks."""
    return "\n".join(printable(message.split("\n")))


def note(message: str) -> None:
    """Tell the user something that is no result."""
    click.echo(printable_lines(message), err=True)


def write_stdout(content: bytes) -> None:
    """Write all of `content` to stdout, or raise OutputError."""
    if sys.stdout is None:
        raise OutputError("cannot write to stdout, which is closed")
    # Python's buffer is bypassed, since it would keep what failed and fail again at exit.
    stream = getattr(sys.stdout.buffer, "raw", sys.stdout.buffer)
    unwritten = memoryview(content)
    try:
        sys.stdout.flush()
        while unwritten:
            written = stream.write(unwritten) or 0  # A pipe that is full for now gives None.
            unwritten = unwritten[written:]
    except BrokenPipeError:
        raise  # The reader has had enough, as `head` does, and click then ends quietly.
    except OSError as error:
        raise OutputError(f"cannot write to stdout: {error.strerror}") from error


def emit(report: Report, as_json: bool, lines: Callable[[Report], Iterable[str]]) -> None:
    """Print a report as JSON, or as the text that `lines` makes of it."""
    shown = [json.dumps(report, ensure_ascii=False)] if as_json else lines(printable(report))
    write_stdout("".join(f"{line}\n" for line in shown).encode(errors="replace"))
