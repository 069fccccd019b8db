"""Float32 arrays in a GPU's memory, taken and given through DLPack with no array library."""

import ctypes
import math
import sys
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from duet_core.errors import DataError

FLOAT32_BYTES = 4

# This is DLPack's number for the memory of a CUDA device.
_CUDA = 2

# DLPack describes a type by its code, its bits and its lanes. Code 2 is a floating-point number.
_FLOAT32 = (2, 32, 1)


class _Tensor(ctypes.Structure):
    """The layout of DLTensor in dlpack.h, which is also the start of DLManagedTensor."""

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


def _tensor_in(capsule: object) -> _Tensor:
    return _Tensor.from_address(_capsule_pointer(capsule, b"dltensor"))


def _is_contiguous(tensor: _Tensor, shape: tuple[int, ...]) -> bool:
    # DLPack lets a contiguous array leave out its strides.
    if not tensor.strides:
        return True
    return all(
        size == 1 or tensor.strides[axis] == math.prod(shape[axis + 1 :])
        for axis, size in enumerate(shape)
    )


def _on_gpu_of(array: Any) -> AbstractContextManager[object]:
    """PyTorch shares a tensor only while its GPU is the thread's current one."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(array, torch.Tensor):
        return nullcontext()
    context: AbstractContextManager[object] = torch.cuda.device_of(array)
    return context


def gpu_of(array: Any) -> int | None:
    """Return the index of the GPU that holds `array`, or None for anything on the host."""
    if not hasattr(array, "__dlpack_device__"):
        return None
    kind, index = array.__dlpack_device__()
    return int(index) if kind == _CUDA else None


class _Memory:
    """An object that lives for as long as any view of an allocation does."""


@dataclass(frozen=True)
class DeviceArray:
    """Contiguous float32 at `address`, which stays valid while `owner` lives."""

    address: int
    shape: tuple[int, ...]
    index: int  # This numbers the GPU.
    owner: object

    @classmethod
    def owning(
        cls, address: int, shape: tuple[int, ...], index: int, free: Callable[[], None]
    ) -> "DeviceArray":
        """Wrap an allocation, which is freed when the last view of it goes."""
        memory = _Memory()
        # Nothing is freed as Python exits, since by then the driver may be gone.
        weakref.finalize(memory, free).atexit = False
        return cls(address, shape, index, memory)

    @classmethod
    def borrow(cls, array: Any, stream: int) -> "DeviceArray":
        """View another library's array, whose pending work then comes before `stream`'s."""
        with _on_gpu_of(array):
            capsule = array.__dlpack__(stream=stream)
        tensor = _tensor_in(capsule)
        shape = tuple(tensor.shape[: tensor.ndim])
        is_float32 = (tensor.code, tensor.bits, tensor.lanes) == _FLOAT32
        if not (is_float32 and _is_contiguous(tensor, shape)):
            raise DataError(
                f"a {type(array).__name__} on the GPU must be contiguous float32; convert it there"
            )
        # An empty array may have a null pointer, which ctypes gives as None.
        address = (tensor.data or 0) + tensor.byte_offset
        return cls(address, shape, tensor.device_id, capsule)

    @property
    def window_bytes(self) -> int:
        """The size of one entry along the first axis."""
        return FLOAT32_BYTES * math.prod(self.shape[1:])

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA, self.index

    def __dlpack__(self, **options: Any) -> Any:
        """Share the array. It is finished before anyone sees it, so no stream needs to wait."""
        if options.get("copy") or options.get("dl_device") not in (None, self.__dlpack_device__()):
            raise BufferError("this array can be shared on its own GPU, but not copied")
        # NumPy makes the capsule and its deleter, and never reads the memory behind them.
        is_read_only = False
        layout = {
            "data": (self.address, is_read_only),
            "shape": self.shape,
            "typestr": "<f4",
            "version": 3,  # This is the version of NumPy's array interface.
        }
        described = SimpleNamespace(__array_interface__=layout, owner=self.owner)
        capsule = np.asarray(described).__dlpack__()
        tensor = _tensor_in(capsule)
        tensor.device_type = _CUDA
        tensor.device_id = self.index
        return capsule
