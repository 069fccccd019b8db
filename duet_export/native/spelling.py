"""Spelling Python's values in C."""

import math
import re
from collections.abc import Iterable

# A long string is cut into pieces of this many bytes, so that its lines stay readable.
_BYTES_PER_LINE = 80

# This finds a byte that is not printable ASCII. It also finds a quote, which would end a string, a
# backslash, which would start an escape, and a question mark, two of which would start a trigraph.
_NEEDS_AN_ESCAPE = re.compile(rb'[^ -~]|["\\?]')


def string(text: str) -> str:
    """Spell any text as a string of UTF-8. A user's name can never become code."""
    content = text.encode()
    lines = [
        _NEEDS_AN_ESCAPE.sub(_escaped, content[start : start + _BYTES_PER_LINE]).decode()
        for start in range(0, len(content), _BYTES_PER_LINE)
    ]
    return "\n    ".join(f'"{line}"' for line in lines or [""])


def _escaped(found: re.Match[bytes]) -> bytes:
    return octal_escape(ord(found[0])).encode()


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
