"""The hardware and versions behind a measurement."""

import importlib.metadata
import os
import platform
import re
from pathlib import Path

from duet_core.errors import BackendError
from duet_core.reports import Report
from duet_core.version import __version__
from duet_export.backends.gpu.cuda import driver_version, gpu_name

_PACKAGES = (
    "numpy",
    "torch",
    "onnxruntime",
    "onnxruntime-gpu",
    "tensorrt",
    "tensorrt-rtx",
    "openvino",
    "cuda-bindings",
    "nvidia-cuda-runtime",
    "nvidia-cuda-runtime-cu12",
    "nvidia-cublas",
    "nvidia-cublas-cu12",
    "nvidia-cudnn-cu12",
    "nvidia-cudnn-cu13",
)

_VECTOR_FLAGS = {"avx2", "avx512f", "avx512_vnni", "amx_int8", "asimd", "asimddp", "sve"}


class Machine(Report, frozen=True):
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
    """Describe this machine, and its GPU if it has one."""
    cpu = _cpu_info()
    gpu: str | None
    driver_cuda: str | None
    try:
        gpu, driver_cuda = gpu_name(gpu_index), driver_version()
    except BackendError:
        gpu = driver_cuda = None
    versions = {"python": platform.python_version(), "duet-export": __version__}
    for package in _PACKAGES:
        for installed in importlib.metadata.distributions(name=package):
            versions.setdefault(package, installed.version)
    return Machine(
        cpu=cpu.get("model name") or _arm_name(cpu) or platform.processor(),
        cpu_family=cpu.get("cpu family"),
        vector=sorted(
            _VECTOR_FLAGS.intersection(cpu.get("flags", cpu.get("Features", "")).split())
        ),
        cores=os.cpu_count(),
        threads=threads,
        gpu=gpu,
        driver=_driver_release() if gpu else None,
        driver_cuda=driver_cuda,
        system=f"{platform.system()} {platform.machine()}",
        versions=versions,
    )


def _arm_name(cpu: dict[str, str]) -> str | None:
    """Linux on ARM gives only the maker's and the core's numbers."""
    return f"ARM {cpu.get('CPU implementer')} {cpu['CPU part']}" if "CPU part" in cpu else None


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
