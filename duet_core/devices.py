"""Device names, and how many threads this process may really use."""

import math
import os
import re
from pathlib import Path

from duet_core.errors import ConfigError

WORTH_A_THREAD = 8_000_000  # multiplications


def gpu_index(device: str) -> int | None:
    match = re.fullmatch(r"cpu|cuda(?::(\d+))?", str(device))
    if match is None:
        raise ConfigError(f"unknown device {device!r}; expected cpu, cuda or cuda:N")
    return None if device == "cpu" else int(match[1] or 0)


def available_threads(root: Path = Path("/")) -> int:
    """The CPUs in the affinity mask, capped by any cgroup quota above the process."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # Rounded down: threads that outrun a quota are throttled, which shows in tail latency.
    return max(min([cpus or 1, *map(math.floor, _quotas(root))]), 1)


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:  # not Linux, or no such controller
        return []


def _quotas(root: Path) -> list[float]:
    groups = [line.split(":", 2)[-1].lstrip("/") for line in _words(root / "proc/self/cgroup")]
    folders = {Path()} | {p for group in groups for p in (Path(group), *Path(group).parents)}
    mount, quotas = root / "sys/fs/cgroup", []
    for folder in folders:
        v1 = mount / "cpu" / folder
        words = _words(mount / folder / "cpu.max")
        words = words or _words(v1 / "cpu.cfs_quota_us") + _words(v1 / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():  # "max" and -1 mean no limit
            quotas.append(int(words[0]) / int(words[1]))
    return quotas
