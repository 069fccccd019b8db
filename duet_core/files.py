"""Files are written whole or not at all."""

import filecmp
import operator
import os
import re
import shlex
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import reduce
from itertools import count
from pathlib import Path
from typing import BinaryIO

from duet_core.errors import ConfigError, OutputError
from duet_core.extras import require_extras
from duet_core.logs import log

PathLike = str | os.PathLike[str]
PICTURES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
_KINDS = {  # how each kind of output begins, in every release
    "checkpoint": rb"PK.{,1000}duet-export checkpoint",
    "ONNX file": rb"\x08.*\n\x0bduet_export\x12",
    "library": rb'(?![\x08{]|PK).*\x0bduet_export\{"',
    "C file": rb"/\* A DUET forecaster, compiled by duet-export",
    "engine": rb".trt",
    "engine's metadata": rb'\{\s*"format_version"',
    "picture": rb"\xff\xd8.{12}\0n\0n|.*Matplotlib",  # a JPEG's only mark is our 110 dots an inch
    "benchmark": rb'\{\s*"machine"',
}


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


def check_writable(
    path: PathLike, *inputs: object, kind: str | None = None, force: bool = False
) -> None:
    """Fail now, before long work, if `path` cannot be written or is one of the `inputs`.

    Without `force`, an output of some `kind` may replace only a file of that kind.
    """
    target = Path(path).resolve()
    if any(_is_same_file(one, target) for one in inputs):
        raise OutputError(f"{path} is also an input; choose another output with -o")
    if target.exists() and not target.is_file():
        raise OutputError(f"cannot write {path}: it exists and is not a regular file")
    if target.exists() and not os.access(target, os.W_OK):
        raise OutputError(f"cannot write {path}: it is read-only")
    probe = _temporary_beside(target)
    with reporting_output(path):
        if kind and not force and holds_something(path) and not is_of_kind(path, kind):
            raise of_another_kind(path, kind)
        try:
            probe.touch()
        finally:  # also if a signal lands in between
            probe.unlink(missing_ok=True)


def check_plot(path: PathLike, *inputs: object, force: bool = False) -> None:
    """Fail now if a picture cannot be drawn, or cannot be written to `path`."""
    if Path(path).suffix.lower() not in PICTURES:
        raise ConfigError(f"a plot's name must end in one of {', '.join(PICTURES)}; got {path}")
    with require_extras():
        import matplotlib  # noqa: F401
    check_writable(path, *inputs, kind="picture", force=force)


def holds_something(path: PathLike) -> bool:
    return Path(path).is_file() and Path(path).stat().st_size > 0


def is_of_kind(path: PathLike, kind: str) -> bool:
    content = Path(path).read_bytes() if holds_something(path) else b""
    return bool(re.match(_KINDS[kind], content, re.DOTALL))


def of_another_kind(path: PathLike, kind: str) -> OutputError:
    advice = "Choose another output, or replace it with --force"
    return OutputError(f"{path} exists, and is no {kind} of duet-export's. {advice}")


def permissions(*sources: object) -> int:
    """Return the most that a file made from these may allow. Only a path has any to pass on."""
    paths = [one for one in sources if isinstance(one, str | os.PathLike) and Path(one).exists()]
    return reduce(operator.and_, (Path(one).stat().st_mode for one in paths), 0o666) | 0o600


def before_refit(output: PathLike) -> Path:
    path = Path(output)
    return path.with_name(f"{path.stem}.before-refit{path.suffix}")


@contextmanager
def claiming(path: PathLike, *inputs: object, kind: str, force: bool) -> Iterator[None]:
    """Check that `path` can be written, and refuse any other run that wants it meanwhile."""
    from filelock import FileLock, Timeout  # an install for arrays alone lacks it

    check_writable(path, *inputs, kind=kind, force=force)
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
def keeping_previous(path: PathLike, is_superseded: Callable[[Path], bool]) -> Iterator[None]:
    """Keep a copy of the file at `path` until a run has ended, and has superseded it."""
    target = Path(path)
    if not target.exists():
        yield
        return
    names = (f"{target.stem}.previous{f'-{n}' * (n > 1)}{target.suffix}" for n in count(1))
    copy = next(one for one in map(target.with_name, names) if not one.exists())
    write_whole(copy, target.read_bytes(), permissions(target))
    log.info("until this run ends, the earlier %s is kept as %s", path, copy)
    try:
        yield
    except BaseException:
        if target.exists() and filecmp.cmp(target, copy, shallow=False):
            copy.unlink()
        else:
            log.warning("this run did not end, so the earlier %s stays as %s", path, copy)
        raise
    if is_superseded(copy):
        copy.unlink(missing_ok=True)
    else:
        log.info("the earlier %s was a model of other channels, and stays as %s", path, copy)


@contextmanager
def writing(path: PathLike, allowed: int = 0o777) -> Iterator[BinaryIO]:
    """Yield a file to stream into. It replaces `path` only if the block succeeds."""
    from boltons.fileutils import atomic_save  # an install for arrays alone lacks it

    check_writable(path)
    target = Path(path).resolve()  # through a link, not over it
    temporary = _temporary_beside(target)
    try:
        with reporting_output(path), atomic_save(str(target), part_file=temporary.name) as file:
            temporary.chmod(temporary.stat().st_mode & allowed)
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


def write_whole(path: PathLike, content: bytes | memoryview, allowed: int = 0o777) -> None:
    with writing(path, allowed) as file:
        file.write(content)


def command_line(words: list[str]) -> str:
    """Quote a command, with its paths, for this system's shell."""
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
