"""Where the metadata lies in an ONNX file and in a library, and the checksum that ends it."""

import platform
import sys
import zlib
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from duet_export.formats import protobuf

# The metadata has this key in an ONNX file, and this section name in a library.
METADATA_KEY = "duet_export"

# These tensors inside a graph hold the model's decisions: the experts' gates and the channel mask.
GATES = "gates"
MASK = "mask"

# A compiled library is known by its name's ending, or by its first bytes.
SUFFIXES = (".so", ".dylib", ".dll", ".wasm")
MAGIC = (
    b"\x7fELF",  # Linux
    b"\xcf\xfa\xed\xfe",  # macOS
    b"MZ\x90",  # Windows, from Microsoft's linker
    b"MZx",  # Windows, from LLVM's
    b"\0asm",  # WebAssembly
)

# A file ends in the checksum's digits, and in what closes their string and the two JSON objects.
_BLANK_DIGITS = "00000000"
_CLOSING = b'"}}'
_BLANK_ENDING = _BLANK_DIGITS.encode() + _CLOSING

# These are field numbers in onnx.proto.
_MODEL_GRAPH = 7
_MODEL_METADATA_PROPS = 14
_GRAPH_OUTPUT = 12
_OUTPUT_NAME = 1
_ENTRY_KEY = 1
_ENTRY_VALUE = 2

# A custom section of WebAssembly is a zero byte, its size, its name, and then its content.
_CUSTOM_SECTION_ID = b"\0"
# The size always takes five bytes, so that the section's start can be found from its name.
_SECTION_SIZE_BYTES = 5
# The name starts with its length. That is a control character, which the JSON cannot hold.
_SECTION_NAME = bytes([len(METADATA_KEY)]) + METADATA_KEY.encode()

# Python's names for processors and systems differ from the compilers' in these cases.
_COMPILERS_PROCESSOR = {"amd64": "x86_64", "arm64": "aarch64"}
_COMPILERS_SYSTEM = {"darwin": "macos", "win32": "windows"}
_SUFFIX_OF_SYSTEM = {"wasm": ".wasm", "macos": ".dylib", "windows": ".dll"}


class Checksum(Struct, frozen=True):
    """The length of a whole file in bytes, and the CRC-32 of all that comes before its digits."""

    length: int = 0
    crc32: str = _BLANK_DIGITS


def _before_digits(content: bytes) -> memoryview:
    return memoryview(content)[: -len(_BLANK_ENDING)]


def _crc32(content: bytes) -> str:
    return f"{zlib.crc32(_before_digits(content)):08x}"


def sealed(content: bytes) -> bytes:
    """Fill in the digits of a file that ends in a blank checksum."""
    assert content.endswith(_BLANK_ENDING)
    return b"".join([_before_digits(content), _crc32(content).encode(), _CLOSING])


def judge(content: bytes, checksum: Checksum) -> Literal["whole", "edited", "damaged"]:
    """Tell damage, which keeps a file's length, from an edit, which almost never does."""
    if len(content) != checksum.length:
        return "edited"
    return "whole" if _crc32(content) == checksum.crc32 else "damaged"


def metadata_entries(content: bytes) -> dict[bytes, bytes]:
    """Return an ONNX file's `metadata_props`. Raise ValueError if it is no whole ONNX file."""
    entries = {}
    for number, payload in protobuf.sized_fields(memoryview(content)):
        if number == _MODEL_METADATA_PROPS:
            entry = dict(protobuf.sized_fields(payload))
            key = bytes(entry.get(_ENTRY_KEY, b""))
            entries[key] = bytes(entry.get(_ENTRY_VALUE, b""))
    return entries


def with_outputs(content: bytes, tensors: Iterable[str]) -> bytes:
    """Return an ONNX file that also gives these inner tensors as outputs."""
    # Protocol Buffers merges messages that are joined, so each output is appended as a tiny model.
    parts = [content]
    for tensor in tensors:
        output = protobuf.sized_field(_OUTPUT_NAME, tensor.encode())
        graph = protobuf.sized_field(_GRAPH_OUTPUT, output)
        parts.append(protobuf.sized_field(_MODEL_GRAPH, graph))
    return b"".join(parts)


def suffix_for(target: str) -> str:
    """Return how a library's name ends on a target, such as x86_64-linux or wasm."""
    system = target.rpartition("-")[2]
    return _SUFFIX_OF_SYSTEM.get(system, ".so")


def this_machine() -> str:
    """Return the target that this process can load, such as x86_64-linux."""
    machine = platform.machine().lower()
    processor = _COMPILERS_PROCESSOR.get(machine, machine)
    system = _COMPILERS_SYSTEM.get(sys.platform, sys.platform)
    return f"{processor}-{system}"


def framed(code: bytes, json: bytes) -> bytes:
    """Return a library's code, followed by its metadata as a custom section of WebAssembly.

    Other loaders ignore what follows their own sections, so one layout serves all.
    """
    size = protobuf.varint(len(_SECTION_NAME) + len(json), least_bytes=_SECTION_SIZE_BYTES)
    return b"".join([code, _CUSTOM_SECTION_ID, size, _SECTION_NAME, json])


def split_library(content: bytes) -> tuple[bytes, bytes] | None:
    """Return the compiler's output and the metadata's JSON, or None if there is no metadata."""
    name_start = content.rfind(_SECTION_NAME + b"{")
    if name_start < 0:
        return None
    section_start = name_start - _SECTION_SIZE_BYTES - len(_CUSTOM_SECTION_ID)
    json_start = name_start + len(_SECTION_NAME)
    return content[:section_start], content[json_start:]
