"""Where the metadata lies in an ONNX file and in a library, and the checksum that ends it."""

import platform
import sys
import zlib
from collections.abc import Iterable, Iterator
from typing import Literal

from msgspec import Struct

METADATA_KEY = "duet_export"
GATES, MASK = "gates", "mask"  # the names of the tensors that hold a model's decisions

_DIGITS = 8
_CLOSING = b'"}}'  # of the digits, the checksum and the metadata
_GRAPH, _OUTPUT, _METADATA_PROPS, _KEY, _VALUE = 7, 12, 14, 1, 2  # field numbers in onnx.proto
_VARINT, _SIZED = 0, 2  # wire types
_FIXED_SIZES = {1: 8, 5: 4}
SUFFIXES = (".so", ".dylib", ".dll", ".wasm")
MAGIC = (b"\x7fELF", b"\xcf\xfa\xed\xfe", b"MZ\x90", b"MZx", b"\0asm")

_NAME = bytes([len(METADATA_KEY)]) + METADATA_KEY.encode()  # JSON can hold no such first byte
_SIZE_BYTES = 5
_MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}
_SYSTEMS = {"darwin": "macos", "win32": "windows"}


class Checksum(Struct, frozen=True):
    """The length and the CRC-32 of a file."""

    length: int = 0  # of the whole file, in bytes
    crc32: str = "0" * _DIGITS


def _digest(content: bytes) -> str:
    return f"{zlib.crc32(memoryview(content)[: -_DIGITS - len(_CLOSING)]):08x}"


def sealed(content: bytes) -> bytes:
    """`content`, which ends in a blank checksum, with the digits filled in."""
    blank = Checksum().crc32.encode() + _CLOSING
    assert content.endswith(blank)
    return b"".join([memoryview(content)[: -len(blank)], _digest(content).encode(), _CLOSING])


def judge(content: bytes, checksum: Checksum) -> Literal["whole", "edited", "damaged"]:
    """Tell damage, which keeps a file's length, from an edit, which all but never does."""
    if len(content) != checksum.length:
        return "edited"
    return "whole" if _digest(content) == checksum.crc32 else "damaged"


def metadata_entries(content: bytes) -> dict[bytes, bytes]:
    """Raises ValueError if `content` is not a whole protobuf message."""
    entries = {}
    for number, payload in _sized_fields(memoryview(content)):
        if number == _METADATA_PROPS:
            entry = dict(_sized_fields(payload))
            entries[bytes(entry.get(_KEY, b""))] = bytes(entry.get(_VALUE, b""))
    return entries


def with_outputs(content: bytes, tensors: Iterable[str]) -> bytes:
    """Return an ONNX file that also gives these tensors. Protobuf messages merge when joined."""

    def sized(number: int, payload: bytes) -> bytes:
        return bytes([number << 3 | _SIZED, len(payload)]) + payload  # of under 128 bytes

    return content + b"".join(
        sized(_GRAPH, sized(_OUTPUT, sized(_KEY, one.encode()))) for one in tensors
    )


def _sized_fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """The strings and nested messages at the top level of `message`, by field number."""
    position = 0
    while position < len(message):
        tag, position = _varint(message, position)
        number, wire_type = divmod(tag, 8)
        if wire_type == _VARINT:
            _, position = _varint(message, position)
        elif wire_type == _SIZED:
            size, position = _varint(message, position)
            yield number, message[position : position + size]
            position += size
        elif wire_type in _FIXED_SIZES:
            position += _FIXED_SIZES[wire_type]
        else:
            raise ValueError(f"unknown wire type {wire_type}")
    if position > len(message):
        raise ValueError("the last field is cut short")


def _varint(message: memoryview, position: int) -> tuple[int, int]:
    """The number at `position`, and the position after it."""
    value = 0
    for index, byte in enumerate(message[position : position + 10]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, position + index + 1
    raise ValueError("a number is cut short")


def suffix_for(target: str) -> str:
    system = target.rpartition("-")[2]
    return {"wasm": ".wasm", "macos": ".dylib", "windows": ".dll"}.get(system, ".so")


def this_machine() -> str:
    """Return the target that this process can load, such as x86_64-linux."""
    machine = platform.machine().lower()
    return f"{_MACHINES.get(machine, machine)}-{_SYSTEMS.get(sys.platform, sys.platform)}"


def framed(code: bytes, json: bytes) -> bytes:
    """Return a library's code, followed by its metadata as a custom section of WebAssembly.

    Other loaders ignore what follows their own sections, so one layout serves all.
    """
    size = len(_NAME) + len(json)
    groups = [size >> 7 * index & 0x7F for index in range(_SIZE_BYTES)]
    leb128 = bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])
    return b"".join([code, b"\0", leb128, _NAME, json])


def split_library(content: bytes) -> tuple[bytes, bytes] | None:
    """Return the compiler's output and the metadata's JSON, or None if there is no metadata."""
    at = content.rfind(_NAME + b"{")
    return None if at < 0 else (content[: at - _SIZE_BYTES - 1], content[at + len(_NAME) :])
