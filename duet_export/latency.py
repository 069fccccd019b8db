"""Timing runners fairly: warmed up, interleaved, and one at a time."""

import importlib.metadata
import os
import platform
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from duet_core import __version__
from duet_core.errors import BackendError
from duet_export.runtime.cuda import gpu_name

_PACKAGES = (
    "numpy",
    "torch",
    "onnxruntime",
    "onnxruntime-gpu",
    "tensorrt",
    "tensorrt-rtx",
    "openvino",
)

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
        for key in keys[turn % len(keys) :] + keys[: turn % len(keys)]:
            wait_until_idle()
            for share, kept in ((0.2, []), (1, samples[key])):  # first wake threads and caches
                deadline = time.perf_counter() + share * seconds / rounds
                kept.append(timers[key]())
                while time.perf_counter() < deadline:
                    kept.append(timers[key]())
    return samples


def percentiles(samples: Sequence[float], prefix: str = "") -> dict[str, float]:
    values = np.percentile(samples, [50, 95, 99]) * 1000
    return {f"{prefix}p{n}_ms": float(v) for n, v in zip((50, 95, 99), values, strict=True)}


def machine(threads: int) -> dict[str, Any]:
    """The hardware and versions behind a measurement."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    cpu = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    try:
        gpu = gpu_name(0)
    except BackendError:
        gpu = None
    installed = {
        d.name.lower().replace("_", "-"): d.version for d in importlib.metadata.distributions()
    }
    return {
        "cpu": cpu.get("model name", platform.processor()),
        "cpu_family": cpu.get("cpu family"),
        "vector": sorted(
            {"avx2", "avx512f", "avx512_vnni", "amx_int8"} & {*cpu.get("flags", "").split()}
        ),
        "cores": os.cpu_count(),
        "threads": threads,
        "gpu": gpu,
        "system": f"{platform.system()} {platform.machine()}",
        "versions": {"python": platform.python_version(), "duet-export": __version__}
        | {name: installed[name] for name in _PACKAGES if name in installed},
    }
