"""The hardware and versions behind a measurement."""

import importlib.metadata
import os
import platform
from pathlib import Path

from duet_core.errors import BackendError
from duet_core.version import __version__
from duet_export.backends.cuda import gpu_name
from duet_export.formats.reports import Report

_PACKAGES = (
    "numpy",
    "torch",
    "onnxruntime",
    "onnxruntime-gpu",
    "tensorrt",
    "tensorrt-rtx",
    "openvino",
)

_VECTOR_FLAGS = {"avx2", "avx512f", "avx512_vnni", "amx_int8"}


class Machine(Report, frozen=True):
    cpu: str
    cpu_family: str | None
    vector: list[str]
    cores: int | None
    threads: int
    gpu: str | None
    system: str
    versions: dict[str, str]


def machine(threads: int) -> Machine:
    cpu = _cpu_info()
    try:
        gpu = gpu_name(0)
    except BackendError:
        gpu = None
    versions = {"python": platform.python_version(), "duet-export": __version__}
    for package in _PACKAGES:
        for installed in importlib.metadata.distributions(name=package):
            versions.setdefault(package, installed.version)
    return Machine(
        cpu=cpu.get("model name", platform.processor()),
        cpu_family=cpu.get("cpu family"),
        vector=sorted(_VECTOR_FLAGS.intersection(cpu.get("flags", "").split())),
        cores=os.cpu_count(),
        threads=threads,
        gpu=gpu,
        system=f"{platform.system()} {platform.machine()}",
        versions=versions,
    )


def _cpu_info() -> dict[str, str]:
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    pairs = (line.partition(":") for line in lines)
    return {key.strip(): value.strip() for key, _, value in pairs}
