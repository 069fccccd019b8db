"""Timing runners fairly, and recording the machine that they ran on."""

import importlib.metadata
import os
import platform
import re
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from duet_core.data.windows import Windows
from duet_core.errors import BackendError
from duet_core.version import __version__
from duet_export.backends.gpu.cuda import driver_version, gpu_name
from duet_export.backends.runner import LoadedModel

Timer = Callable[[], float]  # does the work once, and returns the seconds that it took
_PACKAGES = re.compile(  # whose versions bear on speed
    r"numpy|torch|openvino|cuda-bindings|onnxruntime(-gpu)?|tensorrt(-rtx)?"
    r"|nvidia-(cuda-runtime|cublas|cudnn)(-cu\d+)?"
)
_VECTOR_FLAGS = {"avx2", "avx512f", "avx512_vnni", "amx_int8", "asimd", "asimddp", "sve"}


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


def median_ms(calls: Sequence[Callable[[], object]], seconds: float) -> list[float]:
    """Return the median milliseconds of each call, from about `seconds` of samples of each."""
    samples = measure(dict(enumerate(map(wall_clock, calls))), seconds)
    return [percentiles(one)[0] for one in samples.values()]


def at_usual_batches(
    models: Sequence[LoadedModel], windows: Windows, seconds: float
) -> dict[int, list[float]]:
    """Return each model's median milliseconds at batch 1 and, unless they are wide, at batch 64."""
    timed = {}
    for batch in (1, 64) if windows.values.shape[1] < 100 else (1,):
        own = (windows.exactly(batch).with_lookback(one.metadata.model.lookback) for one in models)
        calls = [partial(one.run, at.inputs()) for one, at in zip(models, own, strict=True)]
        timed[batch] = median_ms(calls, seconds)
    return timed


class Machine(TypedDict):
    """The hardware and the package versions of a benchmark."""

    cpu: str
    cpu_family: str | None
    vector: list[str]
    cores: int | None
    threads: int
    gpu: str | None
    driver: str | None
    driver_cuda: str | None  # the newest CUDA that the driver runs
    system: str
    versions: dict[str, str]


def machine(threads: int, gpu_index: int = 0) -> Machine:
    cpu = _cpu_info()
    gpu: str | None
    driver_cuda: str | None
    try:
        gpu, driver_cuda = gpu_name(gpu_index), driver_version()
    except BackendError:
        gpu = driver_cuda = None
    versions = {"python": platform.python_version(), "duet-export": __version__}
    for installed in importlib.metadata.distributions():
        if _PACKAGES.fullmatch(package := str(installed.name).lower().replace("_", "-")):
            versions.setdefault(package, installed.version)
    # Linux on ARM gives only the maker's and the core's numbers.
    arm = "CPU part" in cpu and f"ARM {cpu.get('CPU implementer')} {cpu['CPU part']}"
    features = cpu.get("flags", cpu.get("Features", "")).split()
    return Machine(
        cpu=cpu.get("model name") or arm or platform.processor(),
        cpu_family=cpu.get("cpu family"),
        vector=sorted(_VECTOR_FLAGS.intersection(features)),
        cores=os.cpu_count(),
        threads=threads,
        gpu=gpu,
        driver=_driver_release() if gpu else None,
        driver_cuda=driver_cuda,
        system=f"{platform.system()} {platform.machine()}",
        versions=versions,
    )


def _driver_release() -> str | None:
    """Such as 580.65.06."""
    path = Path("/proc/driver/nvidia/version")
    found = re.search(r"\b\d{3}\.\d+(\.\d+)?", path.read_text()) if path.exists() else None
    return found[0] if found else None


def _cpu_info() -> dict[str, str]:
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    pairs = (line.partition(":") for line in lines)
    return {key.strip(): value.strip() for key, _, value in pairs}
