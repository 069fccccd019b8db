"""Spelling Python's values in C."""

import math
from collections.abc import Iterable

# A long string is cut into pieces of this many bytes, so that its lines stay readable.
_BYTES_PER_LINE = 80

# A quote would end a string, a backslash would start an escape, and two question marks a trigraph.
_UNSAFE_IN_STRINGS = b'"\\?'


def string(text: str) -> str:
    """Spell any text as a string of UTF-8. A user's name can never become code."""
    characters = [_character(byte) for byte in text.encode()]
    lines = [
        "".join(characters[start : start + _BYTES_PER_LINE])
        for start in range(0, len(characters), _BYTES_PER_LINE)
    ]
    return "\n    ".join(f'"{line}"' for line in lines or [""])


def _character(byte: int) -> str:
    is_printable_ascii = ord(" ") <= byte <= ord("~")
    if is_printable_ascii and byte not in _UNSAFE_IN_STRINGS:
        return chr(byte)
    return octal_escape(byte)


def octal_escape(byte: int) -> str:
    """Spell a byte within a string. With all three digits, no later digit can join it."""
    return f"\\{byte:03o}"


def braced(items: Iterable[object]) -> str:
    """Spell the initialiser of an array or a struct. C has no empty one, so that gets a zero."""
    listed = ", ".join(str(item) for item in items)
    return "{" + (listed or "0") + "}"


def number(value: float) -> str:
    """Spell a flag as 0 or 1, a whole number as an int, and any other number as a float."""
    if value == math.inf:
        return "INFINITY"
    if isinstance(value, float):
        return f"{float(value)!r}f"
    return str(int(value))
