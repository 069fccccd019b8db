"""Python's values as C's literals."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

STRIP = 16  # floats, as in model.h
_LINE_BYTES = 24


def padded(count: int) -> int:
    """Round a count of floats up to whole strips."""
    return -(-count // STRIP) * STRIP


def number(value: float) -> str:
    """Spell a flag, a whole number or a double."""
    return repr(value) if isinstance(value, float) else str(int(value))


def text(value: str) -> str:
    """Spell any text as a string. Whatever could end it, or start a trigraph, is escaped."""
    spelled = [
        chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}"
        for byte in value.encode()
    ]
    lines = ("".join(spelled[at : at + 80]) for at in range(0, max(len(spelled), 1), 80))
    return "\n    ".join(f'"{line}"' for line in lines)


def array(declaration: str, items: Iterable[str]) -> str:
    """Define a constant array. An empty one gets a zero, since C has no empty arrays."""
    return f"static {declaration}[] = {{{', '.join(items) or '0'}}};"


def initialiser(value: Any, indent: str = "") -> str:
    """Spell nested mappings as structs, and lists as arrays. A member that is None is left out."""
    if isinstance(value, Mapping):
        members = [(f".{name} = ", one) for name, one in value.items() if one is not None]
    elif isinstance(value, list):
        members = [("", one) for one in value]
    else:
        return str(value)
    inner = indent + "    "
    lines = "".join(f"{inner}{name}{initialiser(one, inner)},\n" for name, one in members)
    return f"{{\n{lines}{indent}}}"


class Blob:
    """Collects arrays into one aligned constant, and names the place of each."""

    def __init__(self) -> None:
        self._parts: list[bytes] = []
        self._size = 0

    def floats(self, values: ArrayLike) -> str:
        """Store float32 values, padded with zeros to whole strips, and return their address."""
        return f"blob.floats + {self._add(np.asarray(values, '<f4')) // 4}"

    def doubles(self, values: ArrayLike) -> str:
        """Store float64 values likewise."""
        return f"blob.doubles + {self._add(np.asarray(values, '<f8')) // 8}"

    def _add(self, values: Any) -> int:
        start, size = self._size, 4 * padded(max(values.nbytes // 4, 1))
        self._parts.append(values.tobytes().ljust(size, b"\0"))
        self._size += size
        return start

    def definition(self) -> str:
        """Define the constant by its bytes, which compilers read far faster than numbers."""
        content = b"".join(self._parts)
        content += bytes(-len(content) % _LINE_BYTES)
        escapes = np.array([f"\\{byte:03o}" for byte in range(256)], "S4")
        lines = escapes[np.frombuffer(content, np.uint8)].view(f"S{4 * _LINE_BYTES}")
        strings = b'"\n"'.join(lines.tolist()).decode()
        size = len(content)
        return (
            f"static const union {{\n    _Alignas(64) char bytes[{size + 1}];\n"
            f"    float floats[{size // 4}];\n    double doubles[{size // 8}];\n"
            f'}} blob = {{\n"{strings}"}};'
        )
