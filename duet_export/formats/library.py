"""A compiled library's file: the compiler's output, and then its metadata.

The metadata is framed as a custom section of WebAssembly. Other loaders ignore what follows their
own sections, so one layout serves all, and it is read without running any code.
"""

import platform
import sys

from duet_export.formats.metadata import METADATA_KEY, Metadata

SUFFIXES = (".so", ".dylib", ".dll", ".wasm")
MAGIC = (b"\x7fELF", b"\xcf\xfa\xed\xfe", b"MZ\x90", b"MZx", b"\0asm")

_NAME = bytes([len(METADATA_KEY)]) + METADATA_KEY.encode()  # JSON can hold no such first byte
_SIZE_BYTES = 5
_MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}
_SYSTEMS = {"darwin": "macos", "win32": "windows"}


def this_machine() -> str:
    """Return the target that this process can load, such as x86_64-linux."""
    machine = platform.machine().lower()
    return f"{_MACHINES.get(machine, machine)}-{_SYSTEMS.get(sys.platform, sys.platform)}"


def with_metadata(code: bytes, metadata: Metadata) -> bytes:
    """Return the whole file, with its checksum."""

    def after_the_code(json: bytes) -> bytes:
        size = len(_NAME) + len(json)
        groups = [size >> 7 * index & 0x7F for index in range(_SIZE_BYTES)]
        leb128 = bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])
        return b"".join([code, b"\0", leb128, _NAME, json])

    return metadata.to_file(after_the_code)


def split_library(content: bytes) -> tuple[bytes, bytes] | None:
    """Return the compiler's output and the metadata's JSON, or None if there is no metadata."""
    at = content.rfind(_NAME + b"{")
    return None if at < 0 else (content[: at - _SIZE_BYTES - 1], content[at + len(_NAME) :])
