"""The loggers of the two packages."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from duet_core.messages import for_the_reader


def _reworded(record: logging.LogRecord) -> bool:
    record.msg, record.args = for_the_reader(record.getMessage()), ()
    return True


log, export_log = LOGS = logging.getLogger("duet_core"), logging.getLogger("duet_export")
for _one in LOGS:
    _one.addHandler(logging.NullHandler())
    _one.addFilter(_reworded)


@contextmanager
def logging_to(handler: Any) -> Iterator[None]:
    """Give both packages' logs to a handler for the length of a `with` block."""
    with ExitStack() as stack:
        for one in LOGS:
            one.addHandler(handler)
            stack.callback(one.removeHandler, handler)
        yield
