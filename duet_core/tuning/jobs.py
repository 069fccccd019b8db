"""Training several models by a deadline, each on a core of its own."""

import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, replace
from statistics import median

import numpy as np
import torch
from loky import ProcessPoolExecutor
from tqdm import tqdm

from duet_core.errors import BackendError, DataError
from duet_core.files import PathLike
from duet_core.training.batches import Batches, scaled
from duet_core.training.checkpoint import Checkpoint
from duet_core.training.fitting import fit, training_on
from duet_core.training.refitting import refit
from duet_core.training.setup import RunSetup
from duet_core.training.trainer import Trainer

_MOST_VALIDATED = 2048
_FEWEST_EPOCHS = 6  # that a job should have the time for, if need be on fewer windows


def step_seconds(start: RunSetup, device: torch.device) -> float:
    """How long a training step takes here."""
    checkpoint, size = start.checkpoint, start.checkpoint.training.batch_size
    batches = Batches(scaled(start.training.exactly(size), checkpoint.scaler), device)
    batch = batches.gather(batches.split(np.arange(len(batches.windows)), size)[0])
    seconds: list[float] = []
    with training_on(device):
        trainer = Trainer(checkpoint.module().to(device), checkpoint.training, batches)
        while len(seconds) < 5 and sum(seconds[1:]) < 0.5:
            began = time.perf_counter()
            float(trainer.step(*batch))
            seconds.append(time.perf_counter() - began)
    return min(seconds)


@dataclass(frozen=True)
class Job:
    """One model to train, in this process or in a worker."""

    start: RunSetup
    device: torch.device
    output: PathLike | None = None  # to keep each better epoch in
    refit_epochs: int = 0  # if any, it runs so many with no validation
    progress: bool = False

    def run(self, deadline: float) -> Checkpoint:
        """Train by the deadline, on fewer windows if there is too little time for all."""
        start = self._sized_for(deadline - time.monotonic())
        with training_on(self.device):
            if self.refit_epochs:
                weights = refit(start, self.refit_epochs, self.device, self.progress, deadline)
                return replace(start.checkpoint, weights=weights)
            best = fit(start, self.device, self.output, self.progress, deadline)
        return replace(best, resume=None)

    def _sized_for(self, seconds: float) -> RunSetup:
        start, size = self.start, self.start.checkpoint.training.batch_size
        if start.checkpoint.training.epoch_steps:  # its schedule fits itself to the deadline
            return replace(start, validation=start.validation.drawn(_MOST_VALIDATED))
        passes = 1 if start.soft_targets is None else 2  # of the model, in each step
        steps = max(seconds / _FEWEST_EPOCHS / (passes * step_seconds(start, self.device)), 1)
        most = int(steps * size)
        validation = start.validation.drawn(max(most // 2, size))
        return replace(start, training=start.training.drawn(most), validation=validation)


@dataclass(frozen=True)
class JobResult:
    """What a job gave, and how long it took."""

    number: int
    result: Checkpoint | DataError  # a loss that is not finite fails one job alone
    seconds: float


def _attempt(number: int, job: Job, deadline: float) -> JobResult:
    began = time.monotonic()
    try:
        return JobResult(number, job.run(deadline), time.monotonic() - began)
    except DataError as error:
        return JobResult(number, error, time.monotonic() - began)


def _become_worker(threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears it too, and ends the workers
    torch.set_num_threads(threads)
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which an ended worker would leak


Submit = Callable[[int, Job, float], "Future[JobResult]"]


@contextmanager
def _workers(count: int) -> Iterator[Submit]:
    """Small models hardly speed up with threads, so each worker is a process."""

    def here(number: int, job: Job, deadline: float) -> "Future[JobResult]":
        future: Future[JobResult] = Future()
        future.set_result(_attempt(number, job, deadline))
        return future

    if count == 1:
        yield here
        return
    threads = max(torch.get_num_threads() // count, 1)
    pool = ProcessPoolExecutor(count, timeout=10, initializer=_become_worker, initargs=(threads,))

    def elsewhere(number: int, job: Job, deadline: float) -> "Future[JobResult]":
        # The places would bring the whole table along.
        training = replace(job.start.training, places=None)
        validation = replace(job.start.validation, places=None)
        light = replace(job, start=replace(job.start, training=training, validation=validation))
        future: Future[JobResult] = pool.submit(_attempt, number, light, deadline)
        return future

    try:
        yield elsewhere
    except BrokenExecutor as error:
        raise BackendError(
            "a worker was killed, perhaps for lack of memory; --threads 1 needs the least. The "
            "output holds the best model so far, if any"
        ) from error
    finally:
        pool.shutdown(kill_workers=True)


def run_jobs(
    jobs: Iterable[Job], workers: int, needed: int, deadline: float, progress: bool
) -> Iterator[JobResult]:
    """Yield results as jobs end. The first `needed` share the time, and others run if they fit."""
    waiting = enumerate(jobs)
    running: set[Future[JobResult]] = set()
    took: list[float] = []
    began, started = time.monotonic(), 0

    def deadline_of_next() -> float | None:
        now = time.monotonic()
        if started < needed:
            turns_left = -((started - needed) // workers)
            return now + (deadline - now) / turns_left
        return deadline if deadline - now > 0.7 * median(took or [0]) else None

    total = max(deadline - began, 1)
    clock = "{desc}: {bar} {n:.0f} of {total:.0f} s"
    hidden = None if progress else True
    bar = tqdm(desc="training", total=total, leave=False, disable=hidden, bar_format=clock)
    with _workers(workers) as submit, bar:
        while True:
            while len(running) < workers and (own := deadline_of_next()) is not None:
                if (numbered := next(waiting, None)) is None:
                    break
                running.add(submit(*numbered, own))
                started += 1
            if not running:
                return
            finished, running = wait(running, 1, FIRST_COMPLETED)
            bar.update(min(time.monotonic() - began, total) - bar.n)
            for future in finished:
                took.append(future.result().seconds)
                bar.clear()
                yield future.result()
