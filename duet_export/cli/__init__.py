"""The duet-export command. Heavy imports wait inside each command, so --help is instant."""

import io
import logging
import os
import re
import signal
import sys
from typing import Any

import click

from duet_core.errors import DuetError
from duet_core.extras import require_extras
from duet_core.logs import LOGS, logging_to
from duet_core.messages import NAMES_FLAGS
from duet_core.version import __version__
from duet_export.cli import diagnostics as looking
from duet_export.cli import exporting, forecasting, training
from duet_export.cli.printing import printable_lines

_NO_MEMORY = re.compile("can't allocate memory|out of memory|bad_alloc")


class _Printable(logging.Formatter):
    """Escapes control characters in notes."""

    def format(self, record: logging.LogRecord) -> str:
        return printable_lines(super().format(record))


def _notes_on_stderr() -> logging.Handler:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Printable())
    for log in LOGS:
        log.setLevel(logging.INFO)
    return handler


class _Commands(click.Group):
    """Turns our errors into one message and an exit code."""

    def invoke(self, ctx: click.Context) -> Any:
        earlier = NAMES_FLAGS.set(True)
        try:
            with logging_to(_notes_on_stderr()), require_extras():
                return super().invoke(ctx)
        except DuetError as error:
            raise click.ClickException(printable_lines(str(error))) from error
        except (MemoryError, RuntimeError) as error:
            # PyTorch raises a RuntimeError, which only its text tells apart.
            if isinstance(error, RuntimeError) and not _NO_MEMORY.search(str(error)):
                raise
            raise click.ClickException("out of memory; use less data or a smaller model") from error
        finally:
            NAMES_FLAGS.reset(earlier)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="duet-export")
def command() -> None:
    """Train the DUET forecaster, export it to ONNX, TensorRT or C, test it, and run it."""


for _module in (forecasting, training, exporting, looking):
    for _one in vars(_module).values():
        if isinstance(_one, click.Command):
            command.add_command(_one)


def main() -> None:
    """Run the command line."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    if sys.argv[1:2] != ["bench"]:  # threads that spin while they wait crawl beside other work
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    if sys.stderr is None:  # closed by the caller, who wants no notes
        sys.stderr = io.StringIO()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that temporary files go too
    command(prog_name="duet-export")
