"""The record of which teachers a distilled model came from."""

from typing import Literal

from msgspec import Struct


class Teacher(Struct, frozen=True):
    """One of the models that a student was distilled from."""

    name: str  # a file's, without its folder; or a candidate's description
    weight: float  # its share of the blend
    sha256: str | None = None  # of the file
    revision: str | None = None  # of a pretrained model: its commit, or its weights' SHA-256


class Provenance(Struct, frozen=True):
    """The command that made a student, and its teachers. Files keep it under the key `origin`."""

    command: Literal["tune", "compress"]
    teachers: tuple[Teacher, ...]
