"""Sharing the windows of a large batch among the CPU's cores."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache

from duet_core.devices import available_threads


def run_on_workers(work: Callable[[slice], None], batch: int, size: int, workers: int) -> None:
    """Call `work` on each chunk of `size` windows, from this thread and `workers - 1` others."""
    # All workers draw from this one iterator, so each takes the next chunk when it is free.
    starts = iter(range(0, batch, size))

    def take_chunks() -> None:
        for start in starts:
            work(slice(start, start + size))

    futures = []
    # Python starts no thread while it shuts down. This thread then does all of the work.
    with suppress(RuntimeError):
        for _ in range(workers - 1):
            futures.append(_shared_pool().submit(take_chunks))
    take_chunks()
    for future in futures:
        # A worker that is still queued behind other callers has nothing left to do.
        if not future.cancel():
            future.result()


@cache
def _shared_pool() -> ThreadPoolExecutor:
    """Return the pool of every model. Its threads start on first need, and sleep when idle."""
    return ThreadPoolExecutor(max(available_threads() - 1, 1), "duet-export")


if hasattr(os, "register_at_fork"):
    # A forked child has none of its parent's threads, so it needs a new pool.
    os.register_at_fork(after_in_child=_shared_pool.cache_clear)
