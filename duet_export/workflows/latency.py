"""Timing runners fairly, on a machine whose speed drifts."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from duet_core.data.windows import Windows
from duet_export.backends.runner import LoadedModel

# A timer does its work once, and returns the seconds that it took.
Timer = Callable[[], float]

# The process counts as idle once it uses under a tenth of a core during a short sleep.
_IDLE_SLEEP_SECONDS = 0.01
_IDLE_CPU_SECONDS = 0.001

# Each turn begins with this share of untimed runs, which wake threads and refill caches.
_WARM_UP_SHARE = 0.2

# Reports give the latency of one window, and of a batch that a busy service would gather.
_USUAL_BATCHES = (1, 64)
# From this many channels on, one window is a large batch in itself, and 64 would take too long.
_WIDE_CHANNELS = 100


class Percentiles(NamedTuple):
    """The median of some timings and their slow tail, in milliseconds."""

    p50: float
    p95: float
    p99: float


def wall_clock(work: Callable[..., object], *arguments: object) -> Timer:
    """Return a timer for work that returns only when it is done, as every runner does."""

    def timer() -> float:
        start = time.perf_counter()
        work(*arguments)
        return time.perf_counter() - start

    return timer


def wait_until_idle(limit: float = 1.0) -> None:
    """Wait up to `limit` seconds for spinning thread pools, which would slow whoever runs next."""
    deadline = time.perf_counter() + limit
    while time.perf_counter() < deadline:
        cpu_before = time.process_time()
        time.sleep(_IDLE_SLEEP_SECONDS)
        if time.process_time() - cpu_before < _IDLE_CPU_SECONDS:
            return


def measure(timers: Mapping[Any, Timer], seconds: float, rounds: int = 5) -> dict[Any, list[float]]:
    """Take about `seconds` of samples from each timer, in turns, so that drift hits all alike."""
    keys = list(timers)
    for key in keys:
        # A first run compiles, captures and allocates, so it does not count.
        timers[key]()
    seconds_per_turn = seconds / rounds
    samples: dict[Any, list[float]] = {key: [] for key in keys}
    for round_number in range(rounds):
        # The order rotates, so that no timer always goes first.
        first = round_number % len(keys)
        for key in keys[first:] + keys[:first]:
            wait_until_idle()
            _repeat(timers[key], _WARM_UP_SHARE * seconds_per_turn)
            samples[key] += _repeat(timers[key], seconds_per_turn)
    return samples


def _repeat(timer: Timer, seconds: float) -> list[float]:
    """Run a timer at least once, and until so many seconds have passed."""
    deadline = time.perf_counter() + seconds
    samples = [timer()]
    while time.perf_counter() < deadline:
        samples.append(timer())
    return samples


def percentiles(samples: Sequence[float]) -> Percentiles:
    """Summarise timings that are given in seconds."""
    milliseconds = 1000 * np.percentile(samples, [50, 95, 99])
    return Percentiles._make(milliseconds.tolist())


def median_ms(calls: Sequence[Callable[[], object]], seconds: float) -> list[float]:
    """Return the median milliseconds of each call, from about `seconds` of samples of each."""
    timers = {index: wall_clock(call) for index, call in enumerate(calls)}
    return [percentiles(samples).p50 for samples in measure(timers, seconds).values()]


def usual_batches(channels: int) -> tuple[int, ...]:
    """Return the batch sizes at which a model of so many channels is timed."""
    return (1,) if channels >= _WIDE_CHANNELS else _USUAL_BATCHES


def at_usual_batches(
    models: Sequence[LoadedModel], windows: Windows, seconds: float
) -> dict[int, list[float]]:
    """Return each model's median milliseconds, by batch size."""
    medians = {}
    for batch in usual_batches(channels=windows.values.shape[1]):
        calls = []
        for model in models:
            inputs = windows.exactly(batch).with_lookback(model.metadata.model.lookback).inputs()
            calls.append(partial(model.run, inputs))
        medians[batch] = median_ms(calls, seconds)
    return medians
