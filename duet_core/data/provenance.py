"""Where a taught model came from."""

from typing import Literal

from msgspec import Struct


class Teacher(Struct, frozen=True):
    name: str  # a file's, without its folder; or a candidate's description
    weight: float  # its share of the blend
    sha256: str | None = None  # of the file


class Provenance(Struct, frozen=True):
    command: Literal["tune", "compress"]
    teachers: tuple[Teacher, ...]
