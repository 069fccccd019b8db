"""Device names, and how many threads this process may really use."""

import math
import os
import re
from pathlib import Path

from duet_core.errors import ConfigError

# Work of fewer multiplications than this is over before another thread would have woken.
WORTH_A_THREAD = 8_000_000


def gpu_index(device: str) -> int | None:
    """Return the number of the GPU that a device names, or None for "cpu"."""
    if str(device) == "cpu":
        return None
    match = re.fullmatch(r"cuda(?::(\d+))?", str(device))
    if match is None:
        raise ConfigError(f"unknown device {device!r}; expected cpu, cuda or cuda:N")
    return int(match[1] or 0)


def available_threads(root: Path = Path("/")) -> int:
    """Count the CPUs that this process may run on, within any container's quota.

    `root` is where `/proc` and `/sys` lie.
    """
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = cpus or 1
    for group in _control_groups(root):
        quota = _cpu_quota(root / "sys/fs/cgroup", group)
        if quota is not None:
            # Threads that outrun a quota are throttled, which shows in tail latency.
            threads = min(threads, math.floor(quota))
    return max(threads, 1)


def _control_groups(root: Path) -> set[Path]:
    """Return the Linux control groups that hold this process, with all their parents."""
    groups = {Path()}
    for line in _words_in(root / "proc/self/cgroup"):
        # A line reads "number:controllers:/path".
        group = Path(line.split(":", 2)[-1].lstrip("/"))
        groups.add(group)
        groups.update(group.parents)
    return groups


def _cpu_quota(mount: Path, group: Path) -> float | None:
    """Return how many CPUs' worth of time a control group may use, or None if it has no limit."""
    words = _words_in(mount / group / "cpu.max")
    if not words:
        # Version 1 of control groups keeps the two numbers in two files.
        folder = mount / "cpu" / group
        words = _words_in(folder / "cpu.cfs_quota_us") + _words_in(folder / "cpu.cfs_period_us")
    if len(words) != 2:
        return None
    quota, period = words
    # A quota of "max" or -1 is no limit.
    return int(quota) / int(period) if quota.isdigit() else None


def _words_in(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:  # This is not Linux, or the group has no such controller.
        return []
