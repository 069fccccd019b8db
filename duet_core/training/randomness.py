"""Borrowing PyTorch's random generators, which the whole process shares."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_CPU = torch.device("cpu")

# Dropout and the layers' first weights can draw only from the shared generators. Threads take
# turns with those, so that runs in several threads give what each would give alone.
_GENERATORS = threading.RLock()


@contextmanager
def seeded(seed: int, device: torch.device = _CPU) -> Iterator[None]:
    """Seed the generators of the CPU and of `device`, and restore them after the block."""
    is_gpu = device.type == "cuda"
    with _GENERATORS, torch.random.fork_rng([device] if is_gpu else []):
        torch.default_generator.manual_seed(seed)  # `torch.manual_seed` would reseed every GPU.
        if is_gpu:
            torch.cuda.default_generators[device.index].manual_seed(seed)
        yield
