"""Running PyTorch on a named device."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch

from duet_core.config import ModelConfig
from duet_core.devices import WORTH_A_THREAD, gpu_index
from duet_core.errors import BackendError


def torch_device(device: str) -> torch.device:
    """Return PyTorch's device of this name, or raise the reason why it cannot be used."""
    index = gpu_index(device)
    if index is None:
        return torch.device("cpu")
    if torch.version.cuda is None:
        raise BackendError(f"cannot use {device}: PyTorch {torch.__version__} is a CPU-only build")
    count = torch.cuda.device_count()
    if index >= count:
        raise BackendError(f"cannot use {device}: PyTorch sees {count} GPUs; check nvidia-smi")
    return torch.device("cuda", index)


def suited_threads(config: ModelConfig) -> AbstractContextManager[None]:
    """Give a small model one thread. More gain nothing, and crawl beside any other work."""
    if torch.get_num_threads() > 1 and config.parameters * config.channels < WORTH_A_THREAD:
        return _one_thread()
    return nullcontext()


@contextmanager
def _one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def full_precision(like: torch.Tensor) -> AbstractContextManager[object]:
    """Turn off any mixed precision on this tensor's device.

    Where none is on, the context is an empty one, so that a trace has nothing to record.
    """
    kind = like.device.type
    is_mixed = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if is_mixed else nullcontext()


# These count the threads that are inside `without_tf32`, and hold what puts the setting back.
_TF32_LOCK = threading.Lock()
_tf32_users = 0
_tf32_restorer = ExitStack()


@contextmanager
def without_tf32() -> Iterator[None]:
    """Turn TF32 off, whatever the host program has chosen, since it can flip the model's decisions.

    The setting is process-wide, so it comes back only when the last of any overlapping uses ends.
    """
    global _tf32_users
    with _TF32_LOCK:
        if torch.backends.cuda.matmul.fp32_precision == "tf32":
            _turn_tf32_off(_tf32_restorer)
        _tf32_users += 1
    try:
        yield
    finally:
        with _TF32_LOCK:
            _tf32_users -= 1
            if not _tf32_users:
                _tf32_restorer.close()


def _turn_tf32_off(restorer: ExitStack) -> None:
    """Use the API that the host used, since PyTorch has two, and refuses to read a mix of them."""
    for matmul in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):  # type: ignore[attr-defined]
        restorer.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
    try:
        restorer.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    except RuntimeError:  # The host used the newer API.
        torch.backends.cuda.matmul.fp32_precision = "ieee"
    else:
        torch.set_float32_matmul_precision("highest")
