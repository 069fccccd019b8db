"""Python's values as C's literals."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from duet_core.data.arrays import Floats

STRIP = 16  # floats, as in model.h
_LINE_BYTES = 24


def padded(count: int) -> int:
    return -(-count // STRIP) * STRIP


def _padded_rows(matrix: Floats) -> Floats:
    return np.pad(matrix, [(0, 0), (0, padded(matrix.shape[1]) - matrix.shape[1])])


def text(value: str) -> str:
    """Spell any text as a string. Whatever could end it, or start a trigraph, is escaped."""
    spelled = [
        chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}"
        for byte in value.encode()
    ]
    lines = ("".join(spelled[at : at + 80]) for at in range(0, max(len(spelled), 1), 80))
    return "\n    ".join(f'"{line}"' for line in lines)


def array(declaration: str, items: Iterable[object]) -> str:
    """Define a constant array. An empty one gets a zero, since C has no empty arrays."""
    return f"static {declaration}[] = {braced(items)};"


def braced(items: Iterable[object]) -> str:
    """Spell the initialiser of an array or a struct."""
    return f"{{{', '.join(map(str, items)) or '0'}}}"


class Blob:
    """Collects arrays into one aligned constant, and names the place of each."""

    def __init__(self) -> None:
        self._parts: list[bytes] = []
        self._size = 0

    def floats(self, values: ArrayLike) -> str:
        """Store float32 values, padded with zeros to whole strips, and return their address."""
        return f"blob.floats + {self._add(np.asarray(values, '<f4')) // 4}"

    def doubles(self, values: ArrayLike) -> str:
        return f"blob.doubles + {self._add(np.asarray(values, '<f8')) // 8}"

    def rows(self, matrix: Floats) -> str:
        """Store a matrix, with each row padded to whole strips."""
        return self.floats(_padded_rows(np.atleast_2d(matrix)))

    def dense(self, weight: Floats, bias: Floats | None = None, steps: Floats | None = None) -> str:
        """Store a dense layer strip by strip, and return its `Dense` struct.

        A `weight` of fp16 or int8 counts in each output's `steps`.
        """
        (inputs, outputs), packed = weight.shape, 4 // weight.itemsize if steps is not None else 1
        whole = np.pad(_padded_rows(weight), [(0, -inputs % packed), (0, 0)])
        strips = whole.reshape(-1, packed, padded(outputs) // STRIP, STRIP).transpose(2, 0, 3, 1)
        words = strips if steps is None else np.ascontiguousarray(strips).view("<f4")
        places = map(self.floats, (words, np.zeros(outputs) if bias is None else bias))
        scales = (
            "NULL" if steps is None else self.rows(np.stack([steps, weight.sum(0, np.float32)]))
        )
        return braced([*places, inputs, outputs, scales])

    def _add(self, values: Any) -> int:
        start, size = self._size, 4 * padded(max(values.nbytes // 4, 1))
        self._parts.append(values.tobytes().ljust(size, b"\0"))
        self._size += size
        return start

    @property
    def content(self) -> bytes:
        return b"".join(self._parts)

    def definition(self, linked: str | None) -> str:
        """Define the constant by its bytes, or as the file blob.bin under a `linked` name."""
        size = self._size + -self._size % _LINE_BYTES
        members = f"_Alignas(64) char bytes[{size + 1}]; float floats[{size // 4}];"
        union = f"const union {{ {members} double doubles[{size // 8}]; }} blob"
        if linked:
            lines = f'.pushsection .rodata\n.balign 64\n{linked}: .incbin "blob.bin"\n.popsection'
            return f"__asm__({text(lines)});\nINTERNAL extern {union} __asm__({text(linked)});"
        escapes = np.array([f"\\{byte:03o}" for byte in range(256)], "S4")
        content = np.frombuffer(self.content.ljust(size, b"\0"), np.uint8)
        strings = b'"\n"'.join(escapes[content].view(f"S{4 * _LINE_BYTES}").tolist()).decode()
        return f'static {union} = {{\n"{strings}"}};'
