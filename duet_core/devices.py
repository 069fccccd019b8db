"""Device names."""

import re
from typing import TYPE_CHECKING

from duet_core.errors import BackendError, ConfigError

if TYPE_CHECKING:
    import torch


def gpu_index(device: str) -> int | None:
    """The GPU that `device` names, or None for the CPU."""
    match = re.fullmatch(r"cpu|cuda(?::(\d+))?", str(device))
    if match is None:
        raise ConfigError(f"unknown device {device!r}; expected cpu, cuda or cuda:N")
    return None if device == "cpu" else int(match[1] or 0)


def torch_device(device: str) -> "torch.device":
    """`device` for PyTorch, or the reason why it cannot be used."""
    import torch

    index = gpu_index(device)
    if index is None:
        return torch.device("cpu")
    if torch.version.cuda is None:
        raise BackendError(f"cannot use {device}: PyTorch {torch.__version__} is a CPU-only build")
    if index >= (count := torch.cuda.device_count()):
        raise BackendError(f"cannot use {device}: PyTorch sees {count} GPUs; check nvidia-smi")
    return torch.device("cuda", index)
