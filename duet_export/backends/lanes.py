"""Sharing a large batch among the CPU's cores."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache

from duet_core.devices import available_threads

# Multiplications that repay waking another core, about 0.2 ms of them.
WORTH_A_THREAD = 8_000_000


def run_in_lanes(work: Callable[[slice], None], batch: int, size: int, lanes: int) -> None:
    """Call `work` on each chunk of `size` windows, from this thread and `lanes - 1` others."""
    starts = iter(range(0, batch, size))  # shared: each lane takes the next chunk

    def drain() -> None:
        for start in starts:
            work(slice(start, start + size))

    helpers = []
    with suppress(RuntimeError):  # no new threads while Python shuts down
        for _ in range(lanes - 1):
            helpers.append(_helpers().submit(drain))
    drain()
    for helper in helpers:
        if not helper.cancel():  # still queued behind other callers, with nothing left to do
            helper.result()


@cache
def _helpers() -> ThreadPoolExecutor:
    """Shared by every model. Its threads start on first need, and sleep when idle."""
    return ThreadPoolExecutor(max(available_threads() - 1, 1), "duet-export")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_helpers.cache_clear)
