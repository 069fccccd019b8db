"""A model's file as bytes: its kind and, for an exported one, its metadata."""

import hashlib
import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Protocol

import duet_core
from duet_core.errors import ConfigError, ModelFileError
from duet_core.files import PathLike, what_it_is
from duet_export.formats import framing
from duet_export.formats.framing import MAGIC, METADATA_KEY, SUFFIXES, Checksum
from duet_export.formats.metadata import Metadata

Kind = Literal["checkpoint", "onnx", "engine", "library"]

# A PyTorch file is a zip archive or, from before PyTorch 1.6, a bare pickle.
PYTORCH_MAGIC = (b"PK", b"\x80")

# Our checkpoints name their format in these words, which the authors' files lack.
CHECKPOINT_MARK = b"duet-export checkpoint"


class InMemory(Protocol):
    """A `Checkpoint` or a `Forecaster`."""

    def save(self, path: PathLike) -> None: ...


def sidecar_path(engine: PathLike) -> Path:
    return Path(f"{os.fspath(engine)}.json")


@dataclass(frozen=True)
class ModelFile:
    """The bytes of a checkpoint, an ONNX file, an engine or a compiled library."""

    kind: Kind
    content: bytes = field(repr=False)
    path: str | None = None  # None if it was given as bytes
    sidecar: bytes | None = field(default=None, repr=False)  # an engine's JSON file
    trusted: bool = False  # a library is code, and runs only if it is
    fitted: bytes | None = field(default=None, repr=False)  # the checkpoint behind `fit`'s file
    # If `path` holds the authors' weights, `content` is the checkpoint that these flags made of it.
    import_flags: tuple[str, ...] = ()
    # A checkpoint that was in memory already is kept, so that it need not be parsed again.
    loaded: "duet_core.Checkpoint | None" = field(default=None, repr=False, compare=False)

    @classmethod
    def read(
        cls,
        source: "ModelSource",
        sidecar: "ModelSource | None" = None,
        trust: bool = False,
    ) -> "ModelFile":
        """Read a path or take bytes or a loaded model, and tell which kind of file that is."""
        if isinstance(own := getattr(source, "_file", source), cls):
            return own
        content = _read(source)
        path = os.fspath(source) if isinstance(source, str | os.PathLike) else None
        if content.startswith(PYTORCH_MAGIC):
            loaded: Any = source if hasattr(source, "weights") else None
            return cls("checkpoint", content, path, loaded=loaded)
        if content.startswith(MAGIC) or Path(path or "").suffix.lower() in SUFFIXES:
            return cls("library", content, path, trusted=trust is True)
        is_plan = content[1:4] == b"trt" or Path(path or "").suffix in (".engine", ".plan", ".trt")
        if sidecar is None and not is_plan:
            return cls("onnx", content, path)
        if sidecar is None and path is not None and sidecar_path(path).exists():
            sidecar = sidecar_path(path)
        if sidecar is None:
            raise ModelFileError(
                f"{path or 'the model'} is an engine, and needs the .json file that was written "
                "beside it. Keep the two together, or pass that file to Forecaster.load as "
                "metadata="
            )
        return cls("engine", content, path, _read(sidecar))

    @property
    def name(self) -> str:
        """What messages call it."""
        return self.path or "the model"

    def __str__(self) -> str:
        return self.name

    @property
    def default_device(self) -> str:
        """The device that the file runs on unless another is named."""
        return "cuda" if self.kind == "engine" else "cpu"

    def checkpoint(self) -> "duet_core.Checkpoint":
        """Load the checkpoint that it is, which needs PyTorch."""
        if self.loaded is not None:
            return self.loaded
        if self.kind != "checkpoint" and not self.fitted:
            raise self._not_a_checkpoint()
        return duet_core.Checkpoint.load(self.fitted or self.content, self.name)

    def _not_a_checkpoint(self) -> ModelFileError:
        found = what_it_is(self.content)
        if found is None:
            return ModelFileError(f"{self.name} is empty, damaged or not a checkpoint")
        problem = f"{self.name} is {found}, and this needs a checkpoint"
        if found in ("an ONNX file", "an engine", "a library"):
            return ModelFileError(
                f"{problem}. It is exported already: give the .pt file that it came from, which "
                "duet-export train writes"
            )
        return ModelFileError(f"{problem}: the .pt file that duet-export train writes")

    @property
    def metadata(self) -> Metadata:
        """An exported file's metadata. A checkpoint's comes from `reference.describe`."""
        return self._checked[0]

    @property
    def edited(self) -> bool:
        """Whether another tool rewrote it, so that its checksum vouches for nothing."""
        return self._checked[1]

    @cached_property
    def _checked(self) -> tuple[Metadata, bool]:
        if self.kind == "library":
            return self._library_metadata(), False
        if self.sidecar is None:
            name, covered, json = self.name, self.content, self._embedded_json()
        else:
            name, covered, json = f"the metadata beside {self.name}", self.sidecar, self.sidecar
        metadata = Metadata.from_json(json, name)
        if self.sidecar is not None:
            self._check_plan(metadata)
        verdict = framing.judge(covered, metadata.checksum or Checksum())
        if verdict == "damaged":
            raise ModelFileError(
                f"{name} is damaged: it does not match its checksum. Copy or export it again"
            )
        # The first release wrote neither a checksum nor a floor.
        return metadata, verdict == "edited" and bool(metadata.checksum or metadata.distance_floor)

    def _library_metadata(self) -> Metadata:
        """Any change refuses a library, since its self-test could not run without running it."""
        if parts := framing.split_library(self.content):
            metadata = Metadata.from_json(parts[1], self.name)
            checksum = metadata.checksum
            if metadata.library and checksum and framing.judge(self.content, checksum) == "whole":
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


def _read(source: Any) -> bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if hasattr(source, "weights") and hasattr(source, "to_bytes"):
        return bytes(source.to_bytes())
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(
            f"a model is a path, bytes, a Checkpoint or a Forecaster, got {type(source).__name__}"
        )
    try:
        return Path(source).read_bytes()
    except OSError as error:
        raise ModelFileError(f"cannot read {source}: {error.strerror}") from error


def as_checkpoint(source: ModelSource) -> "duet_core.Checkpoint":
    """Return the checkpoint that a source is or holds. One that is loaded is returned as it is."""
    if isinstance(source, duet_core.Checkpoint):
        return source
    return ModelFile.read(source).checkpoint()
