"""A checkpoint, however it was given. Needs PyTorch."""

from duet_core.files import PathLike
from duet_core.training.checkpoint import Checkpoint
from duet_export.formats.file import ModelFile


def as_checkpoint(source: Checkpoint | ModelFile | PathLike) -> Checkpoint:
    """Return the checkpoint at a path or in a file's bytes."""
    if isinstance(source, Checkpoint):
        return source
    file = source if isinstance(source, ModelFile) else ModelFile.read(source)
    return Checkpoint.load(file.content, file.name)
