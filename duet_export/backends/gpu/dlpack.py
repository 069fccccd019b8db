"""Float32 arrays in a GPU's memory, taken and given through DLPack with no array library."""

import ctypes
import math
import sys
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from duet_core.errors import DataError

_CUDA = 2  # DLPack's number for the device type
_FLOAT32 = (2, 32, 1)  # code, bits, lanes


class _Tensor(ctypes.Structure):
    """DLTensor, which is also the start of DLManagedTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _inside(capsule: object) -> _Tensor:
    return _Tensor.from_address(_capsule_pointer(capsule, b"dltensor"))


def gpu_of(array: Any) -> int | None:
    """The GPU that holds `array`, or None for anything on the host."""
    if not hasattr(array, "__dlpack_device__"):
        return None
    kind, index = array.__dlpack_device__()
    return int(index) if kind == _CUDA else None


class _Memory:
    """Lives for as long as any view of an allocation does."""


@dataclass(frozen=True)
class DeviceArray:
    """Contiguous float32 at `address`, which stays valid while `owner` lives."""

    address: int
    shape: tuple[int, ...]
    index: int
    owner: object

    @classmethod
    def owning(
        cls, address: int, shape: tuple[int, ...], index: int, free: Callable[[], None]
    ) -> "DeviceArray":
        """Wrap an allocation, which is freed when the last view of it goes."""
        memory = _Memory()
        weakref.finalize(memory, free).atexit = False  # by then the driver may be gone
        return cls(address, shape, index, memory)

    @classmethod
    def borrow(cls, array: Any, stream: int) -> "DeviceArray":
        """A view of another library's array, whose pending work then comes before `stream`'s."""
        # PyTorch shares a tensor only while its GPU is the thread's current one.
        torch = sys.modules.get("torch")
        is_tensor = torch is not None and isinstance(array, torch.Tensor)
        with torch.cuda.device_of(array) if torch and is_tensor else nullcontext():
            capsule = array.__dlpack__(stream=stream)
        tensor = _inside(capsule)
        shape = tuple(tensor.shape[: tensor.ndim])
        packed = not tensor.strides or all(
            size == 1 or tensor.strides[axis] == math.prod(shape[axis + 1 :])
            for axis, size in enumerate(shape)
        )
        if (tensor.code, tensor.bits, tensor.lanes) != _FLOAT32 or not packed:
            raise DataError(
                f"a {type(array).__name__} on the GPU must be contiguous float32; convert it there"
            )
        return cls((tensor.data or 0) + tensor.byte_offset, shape, tensor.device_id, capsule)

    @property
    def window_bytes(self) -> int:
        return 4 * math.prod(self.shape[1:])

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA, self.index

    def __dlpack__(self, **options: Any) -> Any:
        """The array is finished before anyone sees it, so no stream needs to wait."""
        if options.get("copy") or options.get("dl_device") not in (None, self.__dlpack_device__()):
            raise BufferError("this array can be shared on its own GPU, but not copied")
        # NumPy makes the capsule and its deleter, and never reads the memory behind them.
        layout = {"data": (self.address, False), "shape": self.shape, "typestr": "<f4"}
        described = SimpleNamespace(__array_interface__=layout | {"version": 3}, owner=self.owner)
        capsule = np.asarray(described).__dlpack__()
        tensor = _inside(capsule)
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        return capsule
