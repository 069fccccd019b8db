"""Describing the machine that a timing ran on: its hardware, and the packages' versions."""

import importlib.metadata
import os
import platform
import re
import subprocess
from pathlib import Path
from typing import TypedDict

from duet_core.errors import BackendError
from duet_core.version import __version__
from duet_export.backends.gpu.cuda import driver_version, gpu_name, pci_address

# The versions of these packages bear on speed.
_PACKAGES = re.compile(
    r"numpy|torch|openvino|cuda-bindings|onnxruntime(-gpu)?|tensorrt(-rtx)?"
    r"|nvidia-(cuda-runtime|cublas|cudnn)(-cu\d+)?"
)

# These are Linux's names for the vector instructions that our kernels or ONNX Runtime's use.
_VECTOR_FLAGS = {"avx2", "avx512f", "avx512_vnni", "amx_int8", "asimd", "asimddp", "sve"}

# These are nvidia-smi's names for the present and the highest clocks of the cores and the memory.
_CLOCKS = ("clocks.sm", "clocks.max.sm", "clocks.mem", "clocks.max.mem")

# nvidia-smi answers at once unless the driver hangs, and a report must not wait for that.
_NVIDIA_SMI_SECONDS = 10


class Machine(TypedDict):
    """The hardware and the package versions of a benchmark."""

    cpu: str
    cpu_family: str | None
    vector: list[str]
    cores: int | None
    threads: int
    gpu: str | None
    driver: str | None
    driver_cuda: str | None  # This is the newest CUDA that the driver runs.
    system: str
    versions: dict[str, str]


def machine(threads: int, gpu_index: int = 0) -> Machine:
    """Describe this machine, for a timing on so many threads and on this GPU."""
    try:
        gpu = gpu_name(gpu_index)
        driver_cuda = driver_version()
    except BackendError:
        gpu = None
        driver_cuda = None
    cpu_info = _cpu_info()
    # Linux calls the list "flags" on x86, and "Features" on ARM.
    cpu_features = cpu_info.get("flags", cpu_info.get("Features", "")).split()
    return Machine(
        cpu=_cpu_name(cpu_info),
        cpu_family=cpu_info.get("cpu family"),
        vector=sorted(_VECTOR_FLAGS.intersection(cpu_features)),
        cores=os.cpu_count(),
        threads=threads,
        gpu=gpu,
        driver=_driver_release() if gpu else None,
        driver_cuda=driver_cuda,
        system=f"{platform.system()} {platform.machine()}",
        versions=_versions(),
    )


def gpu_clocks(gpu_index: int) -> dict[str, str] | None:
    """Return a GPU's clocks as they are now, such as "1980 MHz", or None if they cannot be read.

    A GPU that is hot, or short of power, runs below its highest clocks.
    """
    try:
        command = [
            "nvidia-smi",
            f"--id={pci_address(gpu_index)}",
            f"--query-gpu={','.join(_CLOCKS)}",
            "--format=csv,noheader",
        ]
        answer = subprocess.check_output(command, text=True, timeout=_NVIDIA_SMI_SECONDS)
    except (BackendError, OSError, subprocess.SubprocessError):
        return None
    return dict(zip(_CLOCKS, answer.strip().split(", "), strict=False))


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "duet-export": __version__}
    for installed in importlib.metadata.distributions():
        package = str(installed.name).lower().replace("_", "-")
        if _PACKAGES.fullmatch(package):
            # Of two installed copies, the first is the one that Python imports.
            versions.setdefault(package, installed.version)
    return versions


def _driver_release() -> str | None:
    """Return the release of NVIDIA's driver, such as 580.65.06."""
    path = Path("/proc/driver/nvidia/version")
    if not path.exists():
        return None
    found = re.search(r"\b\d{3}\.\d+(\.\d+)?", path.read_text())
    return found[0] if found else None


def _cpu_name(cpu_info: dict[str, str]) -> str:
    if "model name" in cpu_info:
        return cpu_info["model name"]
    if "CPU part" in cpu_info:
        # Linux on ARM gives only the numbers of the maker and of the core.
        return f"ARM {cpu_info.get('CPU implementer')} {cpu_info['CPU part']}"
    return platform.processor()


def _cpu_info() -> dict[str, str]:
    """Return what Linux says of the processor. Other systems give nothing."""
    path = Path("/proc/cpuinfo")
    if not path.exists():
        return {}
    fields = {}
    for line in path.read_text().splitlines():
        key, _, value = line.partition(":")
        fields[key.strip()] = value.strip()
    return fields
