"""Running PyTorch on a named device."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from duet_core.devices import gpu_index
from duet_core.errors import BackendError


def torch_device(device: str) -> torch.device:
    """`device` for PyTorch, or the reason why it cannot be used."""
    index = gpu_index(device)
    if index is None:
        return torch.device("cpu")
    if torch.version.cuda is None:
        raise BackendError(f"cannot use {device}: PyTorch {torch.__version__} is a CPU-only build")
    if index >= (count := torch.cuda.device_count()):
        raise BackendError(f"cannot use {device}: PyTorch sees {count} GPUs; check nvidia-smi")
    return torch.device("cuda", index)


@contextmanager
def without_tf32() -> Iterator[None]:
    """TF32 can flip routing and mask decisions, whatever the host program has chosen."""
    matmul = torch.backends.cuda.matmul
    if matmul.fp32_precision != "tf32":
        yield
        return
    matmul.fp32_precision = "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = "tf32"
