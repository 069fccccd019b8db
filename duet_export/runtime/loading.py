"""From a file to its metadata and a runner. The file decides the backend."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from duet_core.devices import gpu_index
from duet_core.errors import ConfigError, ModelFileError
from duet_core.files import PathLike
from duet_core.imports import naming_extras
from duet_export.runtime.metadata import Metadata
from duet_export.runtime.onnx_cpu import OnnxCpuRunner
from duet_export.runtime.runner import Runner
from duet_export.runtime.threads import available_threads

Kind = Literal["checkpoint", "onnx", "engine"]
ModelSource = PathLike | bytes


def sidecar_path(engine: PathLike) -> Path:
    return Path(f"{os.fspath(engine)}.json")


def _read(path: PathLike) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise ModelFileError(f"cannot read {path}: {error.strerror}") from error


@dataclass(frozen=True)
class ModelFile:
    name: str
    kind: Kind
    content: bytes = field(repr=False)
    sidecar: bytes | None = field(default=None, repr=False)

    @classmethod
    def read(cls, source: ModelSource, sidecar: ModelSource | None = None) -> "ModelFile":
        if isinstance(source, bytes | bytearray | memoryview):
            name, content = "the model", bytes(source)
        elif isinstance(source, str | os.PathLike):
            name, content = os.fspath(source), _read(source)
        else:
            raise ConfigError(f"a model is a path or bytes, got {type(source).__name__}")
        if content.startswith((b"PK", b"\x80")):  # a zip archive, or a bare pickle
            return cls(name, "checkpoint", content)
        is_plan = content[1:4] == b"trt" or Path(name).suffix in (".engine", ".plan", ".trt")
        if sidecar is None and not is_plan:
            return cls(name, "onnx", content)
        if sidecar is None:
            if name == "the model" or not sidecar_path(name).exists():
                raise ModelFileError(
                    f"{name} is an engine, and needs the .json file that was written beside it. "
                    "Keep the two together, or pass that file as metadata="
                )
            sidecar = sidecar_path(name)
        return cls(
            name, "engine", content, sidecar if isinstance(sidecar, bytes) else _read(sidecar)
        )

    def metadata(self) -> Metadata:
        """Needs no GPU, whatever the kind."""
        if self.kind != "engine":
            return self.open("cpu", 1)[1]
        import hashlib

        metadata = Metadata.from_json(self.sidecar or b"", f"the metadata beside {self.name}")
        if (
            not metadata.engine
            or metadata.engine.sha256 != hashlib.sha256(self.content).hexdigest()
        ):
            raise ModelFileError(
                f"{self.name} does not match the metadata beside it: it is truncated, or the two "
                "come from different builds. Rebuild both with duet-export tensorrt"
            )
        return metadata

    def open(self, device: str | None, threads: int | None) -> tuple[Runner, Metadata]:
        """A runner on `device`: by default the CPU, or the first GPU for an engine."""
        device = device or self.default_device
        index = gpu_index(device)
        if threads is not None and not (isinstance(threads, int) and 1 <= threads <= 4096):
            raise ConfigError(f"threads must be a whole number from 1 to 4096, got {threads!r}")
        if self.kind == "checkpoint":
            with naming_extras():
                from duet_export.checkpoints import open_checkpoint
            return open_checkpoint(self, device)
        if self.kind == "engine":
            from duet_export.runtime.engine_runner import EngineRunner

            if index is None:
                raise ConfigError(f"{self.name} is a TensorRT engine, and runs only on a GPU")
            metadata = self.metadata()
            assert metadata.engine is not None
            plan, info = self.content, metadata.engine
            return EngineRunner.load(plan, info, metadata.model, index, self.name), metadata
        if index is None:
            runner = OnnxCpuRunner(self.content, threads or available_threads(), self.name)
            return runner, runner.metadata
        from duet_export.runtime.onnx_cuda import OnnxCudaRunner

        metadata = self.metadata()
        return OnnxCudaRunner(self.content, metadata, index), metadata

    @property
    def default_device(self) -> str:
        return "cuda" if self.kind == "engine" else "cpu"
