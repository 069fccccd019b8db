"""The checksum that ends an ONNX file or an engine's JSON, and covers all that is before it."""

import zlib
from typing import Literal

from msgspec import Struct

_DIGITS = 8
_CLOSING = b'"}}'  # of the digits, the checksum and the metadata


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
