"""Files are written whole or not at all."""

import filecmp
import logging
import os
import shlex
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO

from duet_core.errors import OutputError

log = logging.getLogger(__name__)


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


def _is_same_file(one: object, target: Path) -> bool:
    if not isinstance(one, str | os.PathLike):
        return False
    # By identity where both exist, since some file systems ignore case.
    both_exist = target.exists() and Path(one).exists()
    return target.samefile(one) if both_exist else Path(one).resolve() == target


def check_writable(path: PathLike, *inputs: object) -> None:
    """Fail now, before long work, if `path` cannot be written or is one of the `inputs`."""
    target = Path(path).resolve()
    if any(_is_same_file(one, target) for one in inputs):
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
def claiming(path: PathLike, *inputs: object) -> Iterator[None]:
    """Check that `path` can be written, and refuse any other run that wants it meanwhile."""
    from filelock import FileLock, Timeout  # an install for arrays alone lacks it

    check_writable(path, *inputs)
    target = Path(path).resolve()
    marker = target.with_name(f".{target.name[:100]}.lock")
    lock = FileLock(marker, timeout=0)
    with reporting_output(path):
        try:
            lock.acquire()
        except Timeout as error:
            raise OutputError(
                f"another run is writing {path}; wait for it, or choose another output with -o"
            ) from error
    try:
        yield
    finally:
        with suppress(OSError):  # Windows deletes it on release
            marker.unlink()
        lock.release()


@contextmanager
def keeping_previous(path: PathLike) -> Iterator[None]:
    """Keep a copy of the file at `path` while a run writes over it, and after a run that fails."""
    target = Path(path)
    if not target.exists():
        yield
        return
    names = (f"{target.stem}.previous{f'-{n}' * (n > 1)}{target.suffix}" for n in count(1))
    copy = next(one for one in map(target.with_name, names) if not one.exists())
    write_whole(copy, target.read_bytes())
    log.info("until this run ends, the earlier %s is kept as %s", path, copy)
    try:
        yield
    except BaseException:
        if target.exists() and filecmp.cmp(target, copy, shallow=False):
            copy.unlink()
        else:
            log.warning("this run did not end, so the earlier %s stays as %s", path, copy)
        raise
    copy.unlink(missing_ok=True)


@contextmanager
def writing(path: PathLike) -> Iterator[BinaryIO]:
    """Yield a file to stream into. It replaces `path` only if the block succeeds."""
    from boltons.fileutils import atomic_save  # an install for arrays alone lacks it

    check_writable(path)
    target = Path(path).resolve()  # through a link, not over it
    temporary = _temporary_beside(target)
    try:
        with reporting_output(path), atomic_save(str(target), part_file=temporary.name) as file:
            yield file
    finally:  # which it leaves if the last flush fails
        temporary.unlink(missing_ok=True)


@contextmanager
def staged(path: PathLike, content: bytes) -> Iterator[None]:
    """Put `content` on the disk. It replaces `path` only if the block succeeds too."""
    with writing(path) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
        yield


def write_whole(path: PathLike, content: bytes | memoryview) -> None:
    with writing(path) as file:
        file.write(content)


def command_line(words: list[str]) -> str:
    """Quote a command, with its paths, for this system's shell."""
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
