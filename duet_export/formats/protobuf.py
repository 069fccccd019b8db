"""Reading an ONNX file's metadata entries, with neither onnx nor a runtime."""

from collections.abc import Iterator

_METADATA_PROPS, _KEY, _VALUE = 14, 1, 2  # field numbers in onnx.proto
_VARINT, _SIZED = 0, 2  # wire types
_FIXED_SIZES = {1: 8, 5: 4}


def metadata_entries(content: bytes) -> dict[bytes, bytes]:
    """Raises ValueError if `content` is not a whole protobuf message."""
    entries = {}
    for number, payload in _sized_fields(memoryview(content)):
        if number == _METADATA_PROPS:
            entry = dict(_sized_fields(payload))
            entries[bytes(entry.get(_KEY, b""))] = bytes(entry.get(_VALUE, b""))
    return entries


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
