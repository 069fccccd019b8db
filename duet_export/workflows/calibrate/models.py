"""A checkpoint and an ONNX file, each as something whose calibration can be replaced."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

import numpy as np
from msgspec.structs import replace as replace_fields

from duet_core.data.forecast import Forecast
from duet_core.data.tensors import FORECAST, Tensors
from duet_core.errors import ConfigError, ParityError
from duet_core.files import PathLike, write_whole
from duet_core.imports import require_extras
from duet_core.scoring.predictor import Predictor, TensorPredictor
from duet_export.backends.registry import open_model
from duet_export.backends.runner import LoadedModel
from duet_export.backends.sessions import cpu_session
from duet_export.formats.file import ModelFile
from duet_export.formats.metadata import Metadata

with require_extras(onnx="calibrate"):
    from duet_export.graph.outputs import UNCLIPPED
    from duet_export.graph.recalibration import with_calibration
    from duet_export.graph.writer import with_outputs

if TYPE_CHECKING:
    from duet_core.training.checkpoint import Checkpoint


class Recalibrable(Protocol):
    """A model that can take the intervals, calibration and schema of other metadata."""

    def as_learned(self) -> Predictor:
        """Return a predictor of its quantiles before their calibration and any clip."""

    def load(self, metadata: Metadata) -> LoadedModel:
        """Load it with that metadata."""

    def write(self, metadata: Metadata, path: PathLike) -> None:
        """Write it with that metadata."""


def recalibrable(file: ModelFile, threads: int | None) -> Recalibrable:
    """Return a file's model, and refuse one whose calibration is compiled in."""
    if file.kind == "onnx":
        return _OnnxFile(file, threads)
    if file.kind == "checkpoint":
        with require_extras():
            from duet_export.formats.checkpoints import as_checkpoint
        return _Checkpoint(as_checkpoint(file))
    source = "MODEL.onnx" if file.kind == "engine" else "MODEL.pt"
    command = "tensorrt" if file.kind == "engine" else "native"
    new = source.replace("MODEL", "NEW")
    raise ConfigError(
        f"{file.name} is compiled, and cannot be changed. Calibrate what it was built from, and "
        f"build it again: duet-export calibrate {source} DATA -o {new} && "
        f"duet-export {command} {new}"
    )


@dataclass(frozen=True)
class _Checkpoint:
    checkpoint: "Checkpoint"

    def _changed(self, metadata: Metadata) -> "Checkpoint":
        return replace(
            self.checkpoint,
            intervals=metadata.intervals,
            calibration=metadata.calibration,
            schema=metadata.table,
        )

    def as_learned(self) -> Predictor:
        return self.checkpoint.as_learned().predictor()

    def load(self, metadata: Metadata) -> LoadedModel:
        from duet_export.backends.pytorch import eager_model

        return eager_model(self._changed(metadata))

    def write(self, metadata: Metadata, path: PathLike) -> None:
        self._changed(metadata).save(path)


@dataclass(frozen=True)
class _OnnxFile:
    file: ModelFile
    threads: int | None

    def as_learned(self) -> Predictor:
        metadata, config = self.file.metadata, self.file.metadata.model
        content = with_calibration(self.file.content, replace_fields(metadata, calibration=None))
        tensors = {
            name: UNCLIPPED[name] if config.non_negative else name
            for name in metadata.signature.outputs
            if name in UNCLIPPED
        }
        hidden = tensors.values() if config.non_negative else ()
        session = cpu_session(with_outputs(content, hidden))
        tensors = tensors | {FORECAST: FORECAST}

        def run(inputs: Tensors) -> Forecast:
            outputs = dict(zip(tensors, session.run([*tensors.values()], inputs), strict=True))
            return Forecast.from_tensors(outputs, config.quantiles)

        return TensorPredictor(config.lookback, run)

    def load(self, metadata: Metadata) -> LoadedModel:
        return open_model(with_calibration(self.file.content, metadata), threads=self.threads)

    def write(self, metadata: Metadata, path: PathLike) -> None:
        test, config = metadata.self_test, metadata.model
        with open_model(self.file, threads=self.threads) as old, self.load(metadata) as new:
            old.self_test()
            before, after = (one.checked_run(test.inputs()) for one in (old, new))
        if not np.array_equal(before.point, after.point):
            raise ParityError("calibration changed the point forecast, which it never may")
        # The stored point forecasts stay PyTorch's. Only the graph can give the new quantiles.
        is_point = np.less(test.steps, config.horizon)[:, None]
        expected = np.where(is_point, test.expected, after.stacked()[:, test.steps])
        test = replace_fields(test, forecast=expected.astype("<f4").tobytes())
        content = with_calibration(self.file.content, replace_fields(metadata, self_test=test))
        with open_model(content, threads=self.threads) as written:
            written.self_test()
        write_whole(path, content)
