"""The little of Protocol Buffers that reading an ONNX file's metadata takes.

An application that only forecasts arrays has no `onnx` package, so this stands in for it.
"""

from collections.abc import Iterator

# A field starts with a tag: its number, followed by three bits for how its value is laid out.
_WIRE_TYPE_BITS = 3
_VARINT = 0
_SIZED = 2
_BYTES_OF_FIXED_TYPE = {1: 8, 5: 4}

# A varint has seven bits in each byte, lowest first. The eighth says that another byte follows.
_VARINT_BITS = 7
_VARINT_MASK = 0x7F
_CONTINUES = 0x80
_MAX_VARINT_BYTES = 10  # That is enough for 64 bits.


def sized_fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Yield the number and the bytes of each string and nested message at the top level.

    Raises ValueError if `message` is not a whole message.
    """
    position = 0
    while position < len(message):
        tag, position = _read_varint(message, position)
        number, wire_type = divmod(tag, 1 << _WIRE_TYPE_BITS)
        if wire_type == _VARINT:
            _, position = _read_varint(message, position)
        elif wire_type == _SIZED:
            size, position = _read_varint(message, position)
            yield number, message[position : position + size]
            position += size
        elif wire_type in _BYTES_OF_FIXED_TYPE:
            position += _BYTES_OF_FIXED_TYPE[wire_type]
        else:
            raise ValueError(f"unknown wire type {wire_type}")
    if position > len(message):
        raise ValueError("the last field is cut short")


def sized_field(number: int, payload: bytes) -> bytes:
    """Encode a string or a nested message as the field of this number."""
    tag = number << _WIRE_TYPE_BITS | _SIZED
    return varint(tag) + varint(len(payload)) + payload


def varint(value: int, least_bytes: int = 1) -> bytes:
    """Encode a whole number. WebAssembly calls the same encoding LEB128."""
    encoded = bytearray()
    while value > _VARINT_MASK or len(encoded) + 1 < least_bytes:
        encoded.append(value & _VARINT_MASK | _CONTINUES)
        value >>= _VARINT_BITS
    encoded.append(value)
    return bytes(encoded)


def _read_varint(message: memoryview, position: int) -> tuple[int, int]:
    """Return the number at `position`, and the position after it."""
    value = 0
    for index, byte in enumerate(message[position : position + _MAX_VARINT_BYTES]):
        value |= (byte & _VARINT_MASK) << (_VARINT_BITS * index)
        if not byte & _CONTINUES:
            return value, position + index + 1
    raise ValueError("a number is cut short")
