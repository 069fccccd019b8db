"""The blob: all of a model's large constants in one aligned array, laid out as the C reads them."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from duet_core.data.arrays import Floats
from duet_export.native.spelling import braced, octal_escape, string

# The widest vector, of AVX-512, holds this many floats. Every row is padded to whole strips.
STRIP = 16
WORD_BYTES = 4
STRIP_BYTES = STRIP * WORD_BYTES

# The assembler includes the blob from a file of this name, if it is not spelled out in the source.
BLOB_FILE = "blob.bin"

# Spelled out at four characters each, this many bytes fill a line of about 100 columns.
_BYTES_PER_LINE = 24


def padded(count: int) -> int:
    """Round a count of floats up to whole strips, as PADDED does in C."""
    return math.ceil(count / STRIP) * STRIP


def padded_rows(matrix: NDArray[Any]) -> NDArray[Any]:
    """Pad each row of a matrix with zeros, to whole strips."""
    columns = matrix.shape[1]
    return np.pad(matrix, [(0, 0), (0, padded(columns) - columns)])


class DenseLayer(NamedTuple):
    """A dense layer in float32, or in fp16 or int8 with a scale for each output."""

    weight: NDArray[Any]  # [inputs, outputs]
    bias: Floats | None = None  # [outputs]
    scales: Floats | None = None  # [outputs]


class Blob:
    """Collects arrays. Each method stores one, and returns the C expression that refers to it."""

    def __init__(self) -> None:
        self._parts: list[bytes] = []
        self._size = 0

    def floats(self, values: ArrayLike) -> str:
        """Store float32 values."""
        return self._store("floats", np.asarray(values, "<f4"))

    def doubles(self, values: ArrayLike) -> str:
        """Store float64 values."""
        return self._store("doubles", np.asarray(values, "<f8"))

    def ints(self, values: ArrayLike) -> str:
        """Store int32 values."""
        return self._store("ints", np.asarray(values, "<i4"))

    def rows(self, matrix: Floats) -> str:
        """Store a float32 matrix, with each row padded to whole strips."""
        return self.floats(padded_rows(np.atleast_2d(matrix)))

    def dense(self, layer: DenseLayer) -> str:
        """Store a layer as the struct `Dense` of model.h describes it."""
        inputs, outputs = layer.weight.shape
        bias = np.zeros(outputs) if layer.bias is None else layer.bias
        if layer.scales is None:
            weight = layer.weight.astype("<f4")
            scales = "NULL"
            weight_sums = "NULL"
        else:
            weight = layer.weight
            scales = self.floats(layer.scales)
            weight_sums = self.floats(weight.sum(axis=0, dtype=np.float32))
        words = self.floats(_in_strips(weight))
        per_word = WORD_BYTES // weight.itemsize
        return braced([words, self.floats(bias), inputs, outputs, per_word, scales, weight_sums])

    def _store(self, member: str, values: NDArray[Any]) -> str:
        """Append values, with zeros up to the end of a strip, so that the next array is aligned."""
        index = self._size // values.itemsize
        strips = max(math.ceil(values.nbytes / STRIP_BYTES), 1)
        self._parts.append(values.tobytes().ljust(strips * STRIP_BYTES, b"\0"))
        self._size += strips * STRIP_BYTES
        return f"blob.{member} + {index}"

    @property
    def content(self) -> bytes:
        """All that has been stored."""
        return b"".join(self._parts)

    def definition_from_file(self, symbol: str) -> str:
        """Define `blob` in C as the content of BLOB_FILE. This needs an assembler for ELF."""
        assembly = [
            ".pushsection .rodata",
            f".balign {STRIP_BYTES}",
            f'{symbol}: .incbin "{BLOB_FILE}"',
            ".popsection",
        ]
        inclusion = string("\n".join(assembly))
        declaration = f"INTERNAL extern {_declaration(self._size)} __asm__({string(symbol)});"
        return f"__asm__({inclusion});\n{declaration}"

    def definition_as_text(self) -> str:
        """Define `blob` in C by a string, which compiles far faster than a list of numbers."""
        size = math.ceil(self._size / _BYTES_PER_LINE) * _BYTES_PER_LINE
        content = np.frombuffer(self.content.ljust(size, b"\0"), np.uint8)
        # NumPy looks up each byte's escape and joins them into lines, since there may be millions.
        escapes = np.array([octal_escape(byte) for byte in range(256)], "S")
        lines = escapes[content].view(f"S{escapes.itemsize * _BYTES_PER_LINE}")
        text = b'"\n"'.join(lines.tolist()).decode()
        return f'static {_declaration(size)} = {{\n"{text}"}};'


def _declaration(size: int) -> str:
    """Declare `blob`, whose bytes can be read as any of three types, of 4, 8 and 4 bytes each."""
    return (
        "const union {\n"
        f"    _Alignas({STRIP_BYTES}) char bytes[{size + 1}]; /* A string ends in one more. */\n"
        f"    float floats[{size // 4}];\n"
        f"    double doubles[{size // 8}];\n"
        f"    int ints[{size // 4}];\n"
        "} blob"
    )


def _in_strips(weight: NDArray[Any]) -> NDArray[Any]:
    """Arrange `[inputs, outputs]` as 32-bit words, `[strip of outputs, word of inputs, STRIP]`."""
    per_word = WORD_BYTES // weight.itemsize
    missing_inputs = -len(weight) % per_word
    whole = np.pad(padded_rows(weight), [(0, missing_inputs), (0, 0)])
    words = len(whole) // per_word
    by_word = whole.reshape(words, per_word, -1, STRIP)  # [word, input in it, strip, output in it]
    by_strip = by_word.transpose(2, 0, 3, 1)  # [strip, word, output in it, input in the word]
    return np.ascontiguousarray(by_strip).view("<f4")
