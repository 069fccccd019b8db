"""The duet-export command.

Each command imports its workflow only once it runs. So --help needs neither NumPy nor PyTorch, and
no command waits for a package that it does not use.
"""

import gc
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
from duet_export.cli import diagnostics, exporting, forecasting, training
from duet_export.cli.printing import printable_lines

# PyTorch and ONNX Runtime raise a RuntimeError when memory runs out, so only its text tells.
_OUT_OF_MEMORY = re.compile("can't allocate memory|out of memory|bad_alloc")


class _PrintableFormatter(logging.Formatter):
    """Escapes the control characters in notes, which may quote a user's file."""

    def format(self, record: logging.LogRecord) -> str:
        return printable_lines(super().format(record))


def _notes_on_stderr() -> logging.Handler:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_PrintableFormatter())
    for log in LOGS:
        log.setLevel(logging.INFO)
    return handler


class _Commands(click.Group):
    """Shows the notes of each command, and turns our errors into one message and an exit code."""

    def invoke(self, ctx: click.Context) -> Any:
        wording = NAMES_FLAGS.set(True)
        try:
            with logging_to(_notes_on_stderr()), require_extras():
                return super().invoke(ctx)
        except DuetError as error:
            raise click.ClickException(printable_lines(str(error))) from error
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and not _OUT_OF_MEMORY.search(str(error)):
                raise
            raise click.ClickException("out of memory; use less data or a smaller model") from error
        finally:
            NAMES_FLAGS.reset(wording)


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"]},
    commands=[
        training.sample,
        forecasting.forecast,
        training.train,
        training.tune,
        training.compress,
        exporting.onnx,
        exporting.native,
        exporting.tensorrt,
        exporting.verify,
        exporting.triton,
        forecasting.predict,
        forecasting.evaluate,
        forecasting.compare,
        forecasting.calibrate,
        diagnostics.inspect,
        diagnostics.bench,
        diagnostics.doctor,
    ],
)
@click.version_option(__version__, prog_name="duet-export")
def command() -> None:
    """Train the DUET forecaster, export it to ONNX, TensorRT or C, test it, and run it."""


def main() -> None:
    """Run the command line."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    # Threads that spin while they wait crawl beside other work. Only `bench` keeps that default,
    # so that eager PyTorch is timed at its best.
    if sys.argv[1:2] != ["bench"]:
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    if sys.stderr is None:  # The caller closed it, and wants no notes.
        sys.stderr = io.StringIO()
    # A request to stop then acts as Ctrl-C does, so that temporary files are removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        command(prog_name="duet-export")
    finally:
        # Python would search all that pandas and PyTorch have made for garbage as it exits. That
        # takes about a tenth of a short command's time, and every file is closed by now.
        gc.freeze()
