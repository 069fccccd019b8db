"""Files are written whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from duet_core.errors import OutputError

PathLike = str | os.PathLike[str]


def _temporary_beside(path: Path) -> Path:
    return path.with_name(f".{path.name[:100]}.{os.urandom(4).hex()}.tmp")


@contextmanager
def reporting_output(path: PathLike) -> Iterator[None]:
    """Report an operating-system error as a failure to write `path`."""
    try:
        yield
    except OutputError:
        raise
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror or error}") from error


def check_writable(path: PathLike, *inputs: object) -> None:
    """Fail now, before long work, if `path` cannot be written or is one of the `inputs`."""
    target = Path(path).resolve()
    if any(isinstance(one, str | os.PathLike) and Path(one).resolve() == target for one in inputs):
        raise OutputError(f"{path} is also an input; choose another output with -o")
    if target.exists() and not target.is_file():
        raise OutputError(f"cannot write {path}: it exists and is not a regular file")
    if target.exists() and not os.access(target, os.W_OK):
        raise OutputError(f"cannot write {path}: it is read-only")
    probe = _temporary_beside(target)
    with reporting_output(path):
        try:
            probe.touch()
        finally:  # also if a signal lands in between
            probe.unlink(missing_ok=True)


@contextmanager
def _replacing(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path to fill; it replaces `path` only if the block succeeds."""
    check_writable(path)
    target = Path(path).resolve()  # through a link, not over it
    temporary = _temporary_beside(target)
    try:
        yield temporary
        with reporting_output(path):
            if target.exists():
                shutil.copymode(target, temporary)
            temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def _new_file(temporary: Path, path: PathLike) -> Iterator[BinaryIO]:
    with reporting_output(path), temporary.open("xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def writing(path: PathLike) -> Iterator[BinaryIO]:
    """Yield a file to stream into. It replaces `path` only if the block succeeds."""
    with _replacing(path) as temporary, _new_file(temporary, path) as file:
        yield file


@contextmanager
def staged(path: PathLike, content: bytes | memoryview) -> Iterator[Path]:
    """Yield a temporary file with `content`; it replaces `path` only if the block succeeds."""
    with _replacing(path) as temporary:
        with _new_file(temporary, path) as file:
            file.write(content)
        yield temporary


def write_whole(path: PathLike, content: bytes | memoryview) -> None:
    """Write a file whole, or leave the old one untouched."""
    with writing(path) as file:
        file.write(content)
