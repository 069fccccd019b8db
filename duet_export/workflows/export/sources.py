"""The pipeline's first step: a checkpoint or an ONNX file, to folded weights and their gate."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, get_args

import numpy as np
from msgspec.structs import replace

from duet_core.data.windows import Windows
from duet_core.errors import ConfigError, check_number
from duet_core.files import PathLike
from duet_core.imports import require_extras
from duet_core.table_options import TableOptions
from duet_core.tables import Source
from duet_export.backends.registry import open_model
from duet_export.formats.file import ModelFile
from duet_export.formats.metadata import Limits, Metadata, Precision, Target
from duet_export.graph.folding import fold
from duet_export.graph.weights import Folded
from duet_export.graph.writer import read_weights
from duet_export.parity.agreement import AgreementGate
from duet_export.parity.gate import Gate, note_if_floorless
from duet_export.runtime.bounds import as_levels, check_levels
from duet_export.workflows.real_windows import read_windows

if TYPE_CHECKING:
    from duet_core.training.checkpoint import Checkpoint


@dataclass(frozen=True, kw_only=True)
class GraphOptions:
    """The flags that shape a graph and its gate."""

    target: Target
    precision: Precision | None = None  # None is the source's own
    threshold: float | None = None
    level: float | Sequence[float] | None = None
    data: Source | None = None
    table: TableOptions | None = None
    max_mse_increase: float | None = None
    max_rms: float | None = None

    def __post_init__(self) -> None:
        if self.precision not in (None, *get_args(Precision)):
            raise ConfigError(
                f"precision must be one of {get_args(Precision)}, got {self.precision!r}"
            )
        if self.target not in get_args(Target):
            raise ConfigError(f"--for must be one of {get_args(Target)}, got {self.target!r}")
        check_number("--max-mse-increase", self.max_mse_increase)
        check_number("--max-rms", self.max_rms)
        if not all(0 < value < np.inf for value in self.given_limits.values()):
            raise ConfigError("--max-mse-increase and --max-rms must be above 0")

    @property
    def given_limits(self) -> dict[str, float]:
        """The limits for low precision that the user set."""
        limits = {"max_mse_increase": self.max_mse_increase, "max_rms": self.max_rms}
        return {name: float(value) for name, value in limits.items() if value is not None}

    def limits(self) -> Limits | None:
        """Return the limits of a low precision, or None for fp32."""
        if self.precision in ("fp16", "int8"):
            return Limits(**self.given_limits)
        if self.given_limits:
            raise ConfigError(
                "--max-mse-increase and --max-rms are for fp16 and int8; fp32 is fixed"
            )
        return None

    def with_levels(self, metadata: Metadata) -> Metadata:
        """Return the metadata with the levels whose bounds the graph should give."""
        levels = sorted(set(as_levels(self.level)))
        if not levels:
            return metadata
        check_levels(metadata, levels)
        return replace(metadata, levels=tuple(map(float, levels)))

    def real_windows(self, metadata: Metadata) -> Windows | None:
        """Return the windows of --data, if it was given."""
        if self.data is None:
            return None
        scored = self.precision in ("fp16", "int8")
        return read_windows(self.data, self.table, metadata, with_future=scored)


@dataclass(frozen=True)
class ExportSource:
    """What a graph is written from, and what it is then tested against."""

    weights: Folded | bytes  # or, for an fp16 or int8 file, the finished graph
    metadata: Metadata
    real: Windows | None
    gate: Gate  # holds a graph of the source's own precision to the source


def open_source(model: "Checkpoint | PathLike", options: GraphOptions) -> ExportSource:
    """Open a checkpoint or an ONNX file for export."""
    file = ModelFile.read(model) if isinstance(model, str | os.PathLike) else None
    if file is not None and file.kind != "checkpoint":
        return _from_onnx(file, options)
    return checkpoint_source(file or model, options)


def checkpoint_source(
    model: "Checkpoint | ModelFile | PathLike", options: GraphOptions
) -> ExportSource:
    """Fold a checkpoint, and set up its gate."""
    with require_extras():
        from duet_export.formats.checkpoints import as_checkpoint
        from duet_export.parity.exact import ExactGate
        from duet_export.reference.describe import describe
    checkpoint = as_checkpoint(model).at_threshold(options.threshold)
    metadata = options.with_levels(describe(checkpoint))
    real = options.real_windows(metadata) or checkpoint.validation
    return ExportSource(fold(checkpoint), metadata, real, ExactGate(checkpoint, real))


def _from_onnx(file: ModelFile, options: GraphOptions) -> ExportSource:
    """The ONNX file passed its own gate, so it is what an engine is compared with."""
    if file.kind == "engine":
        raise ConfigError(f"{file.name} is an engine already; build from a checkpoint or ONNX file")
    if file.kind == "library":
        raise ConfigError(
            f"{file.name} is a compiled library; build from a checkpoint or ONNX file"
        )
    if options.threshold is not None:
        raise ConfigError("an ONNX file's threshold is fixed; build from the checkpoint instead")
    metadata = options.with_levels(file.metadata)
    if metadata.distances == "float64" and metadata.distance_floor is None:
        raise ConfigError(
            f"{file.name} needs float64 for its mask, which TensorRT does not have. Build from "
            "the checkpoint"
        )
    if metadata.precision != "fp32":
        _check_buildable_as_it_is(file, options)
    note_if_floorless(file.name, metadata)
    real = options.real_windows(metadata)
    weights = read_weights(file.content) if metadata.precision == "fp32" else file.content
    return ExportSource(weights, metadata, real, AgreementGate(open_model(file), real))


def _check_buildable_as_it_is(file: ModelFile, options: GraphOptions) -> None:
    metadata = file.metadata
    suits_tensorrt = metadata.precision == "fp16" or metadata.target == "tensorrt"
    unchanged = options.precision in (None, metadata.precision) and not options.given_limits
    unchanged = unchanged and options.with_levels(metadata).levels == metadata.levels
    if not (suits_tensorrt and metadata.distances == "direct" and unchanged):
        raise ConfigError(
            f"{file.name} is fixed as {metadata.precision} for {metadata.target}. Build from the "
            "checkpoint or an fp32 ONNX file, or export it again with --for tensorrt"
        )
