"""Timing runners fairly: warmed up, interleaved, and one at a time."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

Timer = Callable[[], float]  # does the work once, and returns the seconds that it took


def wall_clock(work: Callable[..., object], *arguments: object) -> Timer:
    """For work that returns only when it is done, as every runner does."""

    def timer() -> float:
        start = time.perf_counter()
        work(*arguments)
        return time.perf_counter() - start

    return timer


def wait_until_idle(limit: float = 1.0) -> None:
    """Thread pools spin for a while after their work, and would slow whoever runs next."""
    deadline = time.perf_counter() + limit
    while time.perf_counter() < deadline:
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.001:
            return


def measure(timers: Mapping[Any, Timer], seconds: float, rounds: int = 5) -> dict[Any, list[float]]:
    """About `seconds` of samples from each timer, taken in turns so that drift hits all alike."""
    keys = list(timers)
    for key in keys:
        timers[key]()  # compiles, captures and allocates
    samples: dict[Any, list[float]] = {key: [] for key in keys}
    for turn in range(rounds):
        first = turn % len(keys)
        for key in keys[first:] + keys[:first]:
            wait_until_idle()
            _repeat(timers[key], 0.2 * seconds / rounds)  # wakes threads and caches
            samples[key] += _repeat(timers[key], seconds / rounds)
    return samples


def _repeat(timer: Timer, seconds: float) -> list[float]:
    deadline = time.perf_counter() + seconds
    samples = [timer()]
    while time.perf_counter() < deadline:
        samples.append(timer())
    return samples


def percentiles(samples: Sequence[float]) -> list[float]:
    """The 50th, 95th and 99th, in milliseconds."""
    return [1000 * float(np.percentile(samples, rank)) for rank in (50, 95, 99)]


def median_ms(
    calls: Sequence[Callable[[], object]], seconds: float, rounds: int = 5
) -> list[float]:
    """Return the median milliseconds of each call, from about `seconds` of samples of each."""
    samples = measure(dict(enumerate(map(wall_clock, calls))), seconds, rounds)
    return [percentiles(one)[0] for one in samples.values()]
