"""A checkpoint as something to run or export."""

from duet_core import __version__
from duet_core.checkpoint import Checkpoint
from duet_core.files import PathLike
from duet_export.parity.synthetic import make_self_test
from duet_export.runtime.loading import ModelFile
from duet_export.runtime.metadata import Metadata, ScalerValues
from duet_export.runtime.runner import Runner
from duet_export.torch_runners import EagerRunner, FoldedCudaRunner


def as_checkpoint(source: Checkpoint | ModelFile | PathLike) -> Checkpoint:
    if isinstance(source, Checkpoint):
        return source
    file = source if isinstance(source, ModelFile) else ModelFile.read(source)
    return Checkpoint.load(file.content, file.name)


def describe(checkpoint: Checkpoint) -> Metadata:
    return Metadata(
        written_by=__version__,
        model=checkpoint.config,
        table=checkpoint.schema,
        scaler=ScalerValues(checkpoint.scaler.mean.tolist(), checkpoint.scaler.std.tolist()),
        intervals=checkpoint.intervals,
        self_test=make_self_test(checkpoint),
    )


def open_checkpoint(file: ModelFile, device: str) -> tuple[Runner, Metadata]:
    checkpoint = as_checkpoint(file)
    runner = EagerRunner(checkpoint) if device == "cpu" else FoldedCudaRunner(checkpoint, device)
    return runner, describe(checkpoint)
