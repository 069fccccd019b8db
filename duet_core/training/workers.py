"""Training several models by a deadline, each on a core of its own."""

import signal
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, wait
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from statistics import median

import torch
from loky import ProcessPoolExecutor
from tqdm import tqdm

from duet_core.errors import BackendError, DataError
from duet_core.training.checkpoint import Checkpoint
from duet_core.training.fitting import Job


@dataclass(frozen=True)
class JobResult:
    """What a job gave, and how long it took."""

    number: int
    result: Checkpoint | DataError  # a loss that is not finite fails one job alone
    seconds: float


def _attempt(
    number: int, job: Job, deadline: float, device: torch.device, progress: bool = False
) -> JobResult:
    began = time.monotonic()
    try:
        trained = job.sized_for(deadline - began, device).run(device, deadline, progress)
    except DataError as error:
        return JobResult(number, error, time.monotonic() - began)
    return JobResult(number, trained, time.monotonic() - began)


def _become_worker(threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears it too, and ends the workers
    torch.set_num_threads(threads)
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which an ended worker would leak


@contextmanager
def _pool(count: int) -> Iterator[Executor]:
    """Small models hardly speed up with threads, so each worker is a process."""
    threads = max(torch.get_num_threads() // count, 1)
    pool = ProcessPoolExecutor(count, timeout=10, initializer=_become_worker, initargs=(threads,))
    try:
        yield pool
    except BrokenExecutor as error:
        raise BackendError(
            "a worker was killed, perhaps for lack of memory; --threads 1 needs the least. The "
            "output holds the best model so far, if any"
        ) from error
    finally:
        pool.shutdown(kill_workers=True)


def _light(job: Job) -> Job:
    """Drop the windows' places, which would bring the whole table to a worker."""
    validation = job.validation and replace(job.validation, places=None)
    return replace(job, training=replace(job.training, places=None), validation=validation)


def run_jobs(
    jobs: Iterable[Job], needed: int, device: torch.device, deadline: float, progress: bool
) -> Iterator[JobResult]:
    """Yield results as jobs end. The first `needed` share the time, and others run if they fit."""
    waiting, workers = enumerate(jobs), min(available_workers(device), needed)
    running: set[Future[JobResult]] = set()
    took: list[float] = []
    began, started = time.monotonic(), 0

    def deadline_of_next() -> float | None:
        now = time.monotonic()
        if started < needed:
            turns_left = -((started - needed) // workers)
            return now + (deadline - now) / turns_left
        return deadline if deadline - now > 0.7 * median(took or [0]) else None

    total, clock = max(deadline - began, 1), "{desc}: {bar} {n:.0f} of {total:.0f} s"
    hidden = None if progress and needed > 1 else True  # a lone job shows its own epochs
    bar = tqdm(desc="training", total=total, leave=False, disable=hidden, bar_format=clock)
    with _pool(workers) if workers > 1 else nullcontext() as pool, bar:
        while True:
            while len(running) < workers and (own := deadline_of_next()) is not None:
                number, job = next(waiting, (0, None))
                if job is None:
                    break
                if pool is None:
                    future: Future[JobResult] = Future()
                    running.add(future)
                    future.set_result(_attempt(number, job, own, device, progress and needed == 1))
                else:
                    running.add(pool.submit(_attempt, number, _light(job), own, device))
                started += 1
            if not running:
                return
            finished, running = wait(running, 1, FIRST_COMPLETED)
            bar.update(min(time.monotonic() - began, total) - bar.n)
            for future in finished:
                took.append(future.result().seconds)
                bar.clear()
                yield future.result()


def available_workers(device: torch.device) -> int:
    """Return how many jobs can run at once."""
    return 1 if device.type == "cuda" else torch.get_num_threads()
