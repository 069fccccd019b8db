"""Writing files without losing any.

Every writer follows these rules:

- A file is written whole or not at all, and never over one of the run's inputs.
- A file of another kind is replaced only with `force`.
- A model of other channels is never destroyed. It stays beside the new one, as `NAME.previous`.
- So does a table, unless it is just as we wrote it, or `force` is given.
"""

import filecmp
import hashlib
import itertools
import json
import os
import re
import shlex
import subprocess
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from duet_core.errors import ConfigError, OutputError
from duet_core.extras import require_extras
from duet_core.logs import log
from duet_core.messages import option, with_article

PathLike = str | os.PathLike[str]

PICTURES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")

# A PyTorch file is a zip archive or, from before PyTorch 1.6, a bare pickle.
PYTORCH_MAGIC = (b"PK", b"\x80")

# Our checkpoints name their format in these words, which the DUET authors' files lack.
CHECKPOINT_MARK = b"duet-export checkpoint"

# These patterns match the first bytes of each kind of output, as every release has written it.
_PATTERN_OF_KIND = {
    "checkpoint": rb"PK.{,1000}" + CHECKPOINT_MARK,
    "ONNX file": rb"\x08.*\n\x0bduet_export\x12",
    "library": rb'(?![\x08{]|PK).*\x0bduet_export\{"',
    "C file": rb"/\* A DUET forecaster, compiled by duet-export",
    "engine": rb".trt",
    "engine's metadata": rb'\{\s*"format_version"',
    # Matplotlib signs its pictures, except a JPEG. That is known by our 110 dots an inch.
    "picture": rb"\xff\xd8.{12}\0n\0n|.*Matplotlib",
    "benchmark": rb'\{\s*"machine"',
}

# Every kind of model holds its channels' names as plain JSON, so no library is needed to find them.
_JSON_TEXT = rb'"(?:[^"\\]|\\.)*+"'
_CHANNEL_NAMES = re.compile(rb'"channels":\s*(\[(?:\s*' + _JSON_TEXT + rb"\s*,?)++\])")

# A hidden helper file repeats this much of its file's name, to stay within a name's 255 bytes.
_NAME_CHARACTERS_REPEATED = 100

# This many bytes are enough to tell text from a binary file.
_BYTES_SAMPLED = 1024

_ANY_PERMISSION = 0o777
_READ_AND_WRITE_FOR_ALL = 0o666
_READ_AND_WRITE_FOR_OWNER = 0o600


def holds_something(path: PathLike) -> bool:
    """Tell whether `path` is a regular file that is not empty."""
    return Path(path).is_file() and Path(path).stat().st_size > 0


def _content_of(path: PathLike) -> bytes:
    return Path(path).read_bytes() if holds_something(path) else b""


def is_of_kind(path: PathLike, kind: str) -> bool:
    """Tell whether `path` holds an output of ours of this kind, such as "checkpoint"."""
    return bool(re.match(_PATTERN_OF_KIND[kind], _content_of(path), re.DOTALL))


def what_it_is(content: bytes) -> str | None:
    """Name the kind of a file for a message, as in "an ONNX file". None means unknown."""
    for kind, pattern in _PATTERN_OF_KIND.items():
        if re.match(pattern, content, re.DOTALL):
            return with_article(kind)
    if content.startswith(b"PAR1"):
        return "a Parquet table"
    sample = content[:_BYTES_SAMPLED]
    has_control_bytes = re.search(rb"[\x00-\x08\x0e-\x1f]", sample)
    if sample and not has_control_bytes:
        return "a text file"
    return None


def channels_of(contents: Iterable[bytes]) -> list[str] | None:
    """Return the names of a model's channels, from the first of its files that lists them."""
    for content in contents:
        if found := _CHANNEL_NAMES.search(content):
            with suppress(ValueError):  # A damaged file names no channels.
                return list(json.loads(found[1]))
    return None


def path_of(source: object) -> Path | None:
    """Return where an input lies on the disk. A frame or bytes lie nowhere, and give None."""
    if isinstance(source, str | os.PathLike):
        return Path(source)
    # A file that has been read already remembers its path.
    remembered = vars(source).get("path") if hasattr(source, "__dict__") else None
    return Path(remembered) if isinstance(remembered, str) else None


def permissions(*sources: object) -> int:
    """Return the most that a file made from these may allow. Only a path has any to pass on."""
    allowed = _READ_AND_WRITE_FOR_ALL
    for path in map(path_of, sources):
        if path is not None and path.exists():
            allowed &= path.stat().st_mode
    return allowed | _READ_AND_WRITE_FOR_OWNER


def before_refit(output: PathLike) -> Path:
    """Return where a run keeps its model from before it learned the newest rows."""
    path = Path(output)
    return path.with_name(f"{path.stem}.before-refit{path.suffix}")


def command_line(words: list[str]) -> str:
    """Quote a command, with its paths, for this system's shell."""
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


@contextmanager
def reporting_output(path: PathLike) -> Iterator[None]:
    """Report an operating-system error as a failure to write `path`."""
    try:
        yield
    except OutputError:
        raise
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror or error}") from error


def of_another_kind(path: PathLike, kind: str) -> OutputError:
    """Return the error for an output that would replace something else than a `kind`."""
    return OutputError(
        f"{path} exists, and is no {kind} of duet-export's. Choose another output, or replace it "
        f"with {option('force', True)}"
    )


def _is_same_file(source: object, target: Path) -> bool:
    path = path_of(source)
    if path is None:
        return False
    if path.exists() and target.exists():
        # Names are not compared here, since some file systems ignore their case.
        return target.samefile(path)
    return path.resolve() == target


def _hidden_beside(path: Path, ending: str) -> Path:
    return path.with_name(f".{path.name[:_NAME_CHARACTERS_REPEATED]}.{ending}")


def _temporary_beside(path: Path) -> Path:
    return _hidden_beside(path, f"{os.urandom(4).hex()}.tmp")


def check_writable(
    path: PathLike, *inputs: object, kind: str | None = None, force: bool = False
) -> None:
    """Fail now, before long work, if `path` cannot be written or is one of the `inputs`.

    Without `force`, an output of some `kind` may replace only a file of that kind.
    """
    target = Path(path).resolve()
    if any(_is_same_file(source, target) for source in inputs):
        raise OutputError(f"{path} is also an input; choose another output")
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
        finally:  # The probe goes even if a signal arrives just after it was made.
            probe.unlink(missing_ok=True)


def check_plot(path: PathLike, *inputs: object, force: bool = False) -> None:
    """Fail now if a picture cannot be drawn, or cannot be written to `path`."""
    if Path(path).suffix.lower() not in PICTURES:
        raise ConfigError(f"a plot's name must end in one of {', '.join(PICTURES)}; got {path}")
    with require_extras():
        import matplotlib  # noqa: F401
    check_writable(path, *inputs, kind="picture", force=force)


@contextmanager
def claiming(path: PathLike, *inputs: object, kind: str, force: bool) -> Iterator[None]:
    """Check that `path` can be written, and refuse any other run that wants it meanwhile."""
    from filelock import FileLock, Timeout  # An install for arrays alone lacks this package.

    check_writable(path, *inputs, kind=kind, force=force)
    marker = _hidden_beside(Path(path).resolve(), "lock")
    lock = FileLock(marker, timeout=0)
    with reporting_output(path):
        try:
            lock.acquire()
        except Timeout as error:
            raise OutputError(
                f"another run is writing {path}; wait for it, or choose another output"
            ) from error
    try:
        yield
    finally:
        # Windows refuses to delete a locked file, and deletes it on release instead.
        with suppress(OSError):
            marker.unlink()
        lock.release()


@contextmanager
def writing(path: PathLike, allowed: int = _ANY_PERMISSION) -> Iterator[BinaryIO]:
    """Yield a file to stream into. It replaces `path` only if the block succeeds.

    The file has none of the permission bits that `allowed` lacks.
    """
    from boltons.fileutils import atomic_save  # An install for arrays alone lacks this package.

    check_writable(path)
    target = Path(path).resolve()  # A link stays, and the file that it points to is replaced.
    temporary = _temporary_beside(target)
    try:
        with reporting_output(path), atomic_save(str(target), part_file=temporary.name) as file:
            temporary.chmod(temporary.stat().st_mode & allowed)
            yield file
    finally:  # `atomic_save` leaves its temporary file behind if the last flush fails.
        temporary.unlink(missing_ok=True)


@contextmanager
def staged(path: PathLike, content: bytes, allowed: int = _ANY_PERMISSION) -> Iterator[None]:
    """Put `content` on the disk now. It replaces `path` only if the block succeeds too."""
    with writing(path, allowed) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
        yield


def write_whole(
    path: PathLike, content: bytes | memoryview, allowed: int = _ANY_PERMISSION
) -> None:
    """Replace `path` with `content`, whole or not at all. Models go through `write_model`."""
    with writing(path, allowed) as file:
        file.write(content)


@contextmanager
def writing_table(
    path: PathLike, allowed: int = _ANY_PERMISSION, *, force: bool
) -> Iterator[BinaryIO]:
    """Yield a file as `writing` does. An earlier table stays, unless it is just as we wrote it.

    Nothing in a forecast's cells tells it from a user's own table, so its checksum lies beside it.
    """
    with writing(path, allowed) as file:
        yield file
        if not force and holds_something(path) and not is_as_written(path):
            copy = _copy_as_previous([Path(path)])
            if copy is not None:
                log.warning("the earlier %s may hold your own data, and stays as %s", path, copy)
    write_whole(_checksum_file(path), _checksum(path), permissions(path))


def is_as_written(path: PathLike) -> bool:
    """Tell whether `writing_table` wrote the file at `path`, and nothing has changed it since."""
    with reporting_output(path):
        return holds_something(path) and _content_of(_checksum_file(path)) == _checksum(path)


def _checksum_file(path: PathLike) -> Path:
    return _hidden_beside(Path(path).resolve(), "sha256")


def _checksum(path: PathLike) -> bytes:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode()


def write_model(
    path: PathLike,
    content: bytes,
    allowed: int = _ANY_PERMISSION,
    beside: Mapping[Path, bytes] | None = None,
) -> None:
    """Write a model of any kind. An earlier one of other channels stays, as `NAME.previous`.

    `beside` holds the files that belong to the model, such as an engine's metadata or a library's
    header. All are on the disk before any replaces a file, and earlier ones are kept together.
    """
    contents = {Path(path): content, **(beside or {})}
    with ExitStack() as stack:
        for target, new_content in contents.items():
            stack.enter_context(staged(target, new_content, allowed))
        earlier_channels = channels_of(map(_content_of, contents))
        if earlier_channels not in (None, channels_of(contents.values())):
            copy = _copy_as_previous([target for target in contents if target.exists()])
            if copy is not None:
                _note_kept(path, copy)


@contextmanager
def keeping_previous(path: PathLike) -> Iterator[None]:
    """Keep a copy of the model at `path` while a long run writes there again and again.

    The copy goes once the run has ended, unless it is a model of other channels.
    """
    target = Path(path)
    copy = _copy_as_previous([target]) if target.exists() else None
    if copy is None:
        yield
        return
    log.info("until this run ends, the earlier %s is kept as %s", path, copy)
    try:
        yield
    except BaseException:
        if _are_equal(target, copy):
            copy.unlink()
        else:
            log.warning("this run did not end, so the earlier %s stays as %s", path, copy)
        raise
    if channels_of([_content_of(copy)]) in (None, channels_of([_content_of(target)])):
        copy.unlink(missing_ok=True)
    else:
        _note_kept(path, copy)


def _note_kept(path: PathLike, copy: Path) -> None:
    log.warning("the earlier %s was a model of other channels, and stays as %s", path, copy)


def _are_equal(first: Path, second: Path) -> bool:
    return first.is_file() and second.is_file() and filecmp.cmp(first, second, shallow=False)


def _copy_as_previous(paths: list[Path]) -> Path | None:
    """Copy a table, or a model's files, to the first free `previous` names. Return the first.

    None means that such copies are there already, so none was made.
    """
    for number in itertools.count(1):
        tag = "previous" if number == 1 else f"previous-{number}"
        copies = {path: _tagged(path, paths[0].stem, tag) for path in paths}
        if all(_are_equal(path, copy) for path, copy in copies.items()):
            return None
        if not any(copy.exists() for copy in copies.values()):
            break
    for path, copy in copies.items():
        write_whole(copy, path.read_bytes(), permissions(path))
    return copies[paths[0]]


def _tagged(path: Path, model_stem: str, tag: str) -> Path:
    """Put a tag after the model's stem: `m.engine.json` becomes `m.previous.engine.json`."""
    stem = model_stem if path.name.startswith(f"{model_stem}.") else path.stem
    return path.with_name(f"{stem}.{tag}{path.name.removeprefix(stem)}")
