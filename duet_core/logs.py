"""The loggers of the two packages."""

import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from duet_core.messages import NAMES_FLAGS

log = logging.getLogger("duet_core")
export_log = logging.getLogger("duet_export")
LOGS = (log, export_log)

# A library stays silent until the application that embeds it sets up logging.
log.addHandler(logging.NullHandler())
export_log.addHandler(logging.NullHandler())

# Python's handler of last resort prints warnings on whatever stderr is at the time.
_WARNINGS_ON_STDERR = logging.lastResort or logging.NullHandler()


@contextmanager
def logging_to(handler: logging.Handler) -> Iterator[None]:
    """Give both packages' logs to a handler for the length of a `with` block."""
    with ExitStack() as stack:
        for logger in LOGS:
            # An outer block may have added the same handler, and must keep it until it ends.
            if handler not in logger.handlers:
                logger.addHandler(handler)
                stack.callback(logger.removeHandler, handler)
        yield


@contextmanager
def showing_warnings() -> Iterator[None]:
    """Print warnings on stderr for the length of a `with` block, unless something shows them.

    A notebook has set up no logging, and its user must still learn of a doubt about the table.
    """
    is_shown_already = NAMES_FLAGS.get() or logging.root.handlers
    with logging_to(logging.NullHandler() if is_shown_already else _WARNINGS_ON_STDERR):
        yield


@contextmanager
def each_note_once() -> Iterator[None]:
    """Drop this thread's repeated notes for the length of a `with` block.

    Work that reads one table several times would otherwise say the same of it each time.
    """
    thread = threading.get_ident()
    given: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        if threading.get_ident() != thread:
            return True
        message = record.getMessage()
        was_given = message in given
        given.add(message)
        return not was_given

    with ExitStack() as stack:
        for logger in LOGS:
            logger.addFilter(is_new)
            stack.callback(logger.removeFilter, is_new)
        yield
