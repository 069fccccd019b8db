"""A model's file as bytes: its kind and, for an exported one, its metadata."""

import hashlib
import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import msgspec

import duet_core
from duet_core.errors import ConfigError, ModelFileError
from duet_core.files import PYTORCH_MAGIC, PathLike, what_it_is
from duet_core.migrate import predates_checksums
from duet_export.formats import framing
from duet_export.formats.framing import METADATA_KEY, Checksum
from duet_export.formats.metadata import Metadata

Kind = Literal["checkpoint", "onnx", "engine", "library"]

# A plan has this mark after its first byte. TensorRT does not document that, so the usual endings
# of its name count too.
_PLAN_MARK = b"trt"
_ENGINE_SUFFIXES = (".engine", ".plan", ".trt")
_EXPORTED_KINDS = ("an ONNX file", "an engine", "a library")


class InMemory(Protocol):
    """A `Checkpoint` or a `Forecaster`."""

    def save(self, path: PathLike) -> None: ...


class _CheckedMetadata(NamedTuple):
    metadata: Metadata
    edited: bool


def sidecar_path(engine: PathLike) -> Path:
    """Return where an engine's metadata lies. A plan has no room for any."""
    return Path(f"{os.fspath(engine)}.json")


@dataclass(frozen=True)
class ModelFile:
    """The bytes of a checkpoint, an ONNX file, an engine or a compiled library."""

    kind: Kind
    content: bytes = field(repr=False)
    path: str | None = None  # This is None if the model was given as bytes or as an object.
    sidecar: bytes | None = field(default=None, repr=False)  # An engine's metadata is in this JSON.
    trusted: bool = False  # A library is code, and runs only if the user trusts it.
    # The ONNX file of `fit` keeps its checkpoint here, so that other forms can be made from it.
    fitted: bytes | None = field(default=None, repr=False)
    # If `path` holds the authors' weights, `content` is the checkpoint that these flags made of it.
    import_flags: tuple[str, ...] = ()
    # A checkpoint that was in memory already is kept, so that it need not be parsed again.
    loaded: "duet_core.Checkpoint | None" = field(default=None, repr=False, compare=False)

    @classmethod
    def read(
        cls, source: "ModelSource", sidecar: "ModelSource | None" = None, trust: bool = False
    ) -> "ModelFile":
        """Read a path or take bytes or a loaded model, and tell which kind of file that is.

        `sidecar` is an engine's metadata, if that does not lie beside it.
        """
        read_already = getattr(source, "_file", source)  # A Forecaster holds its file.
        if isinstance(read_already, cls):
            return read_already
        content = _content_of(source)
        path = os.fspath(source) if isinstance(source, str | os.PathLike) else None
        suffix = Path(path or "").suffix.lower()

        if content.startswith(PYTORCH_MAGIC):
            loaded: Any = source if _is_checkpoint(source) else None
            return cls("checkpoint", content, path, loaded=loaded)
        if content.startswith(framing.MAGIC) or suffix in framing.SUFFIXES:
            # Only True counts, so that a text such as "false" from a setting cannot run code.
            return cls("library", content, path, trusted=trust is True)
        if sidecar is not None:
            return cls("engine", content, path, _content_of(sidecar))
        if content.startswith(_PLAN_MARK, 1) or suffix in _ENGINE_SUFFIXES:
            return cls("engine", content, path, _sidecar_beside(path))
        return cls("onnx", content, path)

    @property
    def name(self) -> str:
        """What messages and reports call it."""
        return self.path or "the model"

    def __str__(self) -> str:
        return self.name

    @property
    def default_device(self) -> str:
        """The device that the file runs on unless another is named."""
        return "cuda" if self.kind == "engine" else "cpu"

    def checkpoint(self) -> "duet_core.Checkpoint":
        """Load the checkpoint that the file is or keeps, which needs PyTorch."""
        if self.loaded is not None:
            return self.loaded
        if self.kind != "checkpoint" and not self.fitted:
            raise self._not_a_checkpoint()
        return duet_core.Checkpoint.load(self.fitted or self.content, self.name)

    def _not_a_checkpoint(self) -> ModelFileError:
        found = what_it_is(self.content)
        if found is None:
            return ModelFileError(f"{self.name} is empty, damaged or not a checkpoint")
        if found in _EXPORTED_KINDS and (module := self.metadata.module):
            return ModelFileError(
                f"{self.name} was traced from the PyTorch module {module.name}, and this needs a "
                "checkpoint of duet-export's own DUET, whose blocks it writes by hand. The file "
                "itself runs with predict, Forecaster, tensorrt and triton"
            )
        problem = f"{self.name} is {found}, and this needs a checkpoint"
        if found in _EXPORTED_KINDS:
            return ModelFileError(
                f"{problem}. It is exported already: give the .pt file that it came from, which "
                "duet-export train writes"
            )
        return ModelFileError(f"{problem}: the .pt file that duet-export train writes")

    @property
    def metadata(self) -> Metadata:
        """An exported file's metadata. A checkpoint's comes from `describe`, in `reference/`."""
        return self._checked.metadata

    @property
    def edited(self) -> bool:
        """Whether another tool rewrote the file, so that its checksum vouches for nothing."""
        return self._checked.edited

    @cached_property
    def _checked(self) -> _CheckedMetadata:
        if self.kind == "library":
            return _CheckedMetadata(self._library_metadata(), edited=False)
        if self.sidecar is None:
            return _check_json(self._embedded_json(), self.content, self.name)
        checked = _check_json(self.sidecar, self.sidecar, f"the metadata beside {self.name}")
        self._check_plan(checked.metadata)
        return checked

    def _library_metadata(self) -> Metadata:
        """Refuse a library that changed at all, since even its self-test would run its code."""
        if parts := framing.split_library(self.content):
            _, json = parts
            metadata = Metadata.from_json(json, self.name)
            verdict = framing.judge(self.content, metadata.checksum or Checksum())
            if metadata.library and verdict == "whole":
                return metadata
        raise ModelFileError(
            f"{self.name} is damaged, was stripped or changed, or is no library of duet-export's. "
            "Copy it again, or build it again with duet-export native"
        )

    def _check_plan(self, metadata: Metadata) -> None:
        digest = hashlib.sha256(self.content).hexdigest()
        if metadata.engine is None or metadata.engine.sha256 != digest:
            raise ModelFileError(
                f"{self.name} does not match the metadata beside it: it is truncated, or the two "
                "come from different builds. Rebuild both with duet-export tensorrt"
            )

    def _embedded_json(self) -> bytes:
        """Return the metadata inside an ONNX file."""
        if not self.content:
            raise ModelFileError(f"{self.name} is empty")
        try:
            entries = framing.metadata_entries(self.content)
        except ValueError as error:
            found = what_it_is(self.content)
            guess = "truncated, damaged, or" if found in (None, "an ONNX file") else f"{found},"
            raise ModelFileError(
                f"{self.name} is {guess} not a checkpoint, ONNX file or engine"
            ) from error
        if METADATA_KEY.encode() not in entries:
            raise ModelFileError(
                f"{self.name} has no '{METADATA_KEY}' metadata. A tool that rewrote it, such as a "
                "graph optimiser, may have dropped that: use the original file, or copy the key "
                f"'{METADATA_KEY}' of its metadata_props into this one. Otherwise it is cut off, "
                "or was not written by duet-export"
            )
        return entries[METADATA_KEY.encode()]


ModelSource = PathLike | bytes | InMemory | ModelFile


def as_checkpoint(source: ModelSource) -> "duet_core.Checkpoint":
    """Return the checkpoint that a source is or keeps. One that is loaded is returned as it is."""
    if isinstance(source, duet_core.Checkpoint):
        return source
    return ModelFile.read(source).checkpoint()


def _check_json(json: bytes, covered: bytes, name: str) -> _CheckedMetadata:
    """Parse metadata, and hold the bytes that its checksum covers to that checksum."""
    metadata = Metadata.from_json(json, name)
    verdict = framing.judge(covered, metadata.checksum or Checksum())
    if verdict == "damaged":
        raise ModelFileError(
            f"{name} is damaged: it does not match its checksum. Copy or export it again"
        )
    edited = verdict == "edited" and not predates_checksums(msgspec.json.decode(json))
    return _CheckedMetadata(metadata, edited)


def _is_checkpoint(source: object) -> bool:
    """Know a `Checkpoint` by its members, since importing its class would import PyTorch."""
    return hasattr(source, "weights") and hasattr(source, "to_bytes")


def _content_of(source: Any) -> bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if _is_checkpoint(source):
        return bytes(source.to_bytes())
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(
            f"a model is a path, bytes, a Checkpoint or a Forecaster, got {type(source).__name__}"
        )
    try:
        return Path(source).read_bytes()
    except OSError as error:
        raise ModelFileError(f"cannot read {source}: {error.strerror}") from error


def _sidecar_beside(engine: str | None) -> bytes:
    if engine is None or not sidecar_path(engine).exists():
        raise ModelFileError(
            f"{engine or 'the model'} is an engine, and needs the .json file that was written "
            "beside it. Keep the two together, or give that file to Forecaster.load as metadata="
        )
    return _content_of(sidecar_path(engine))
