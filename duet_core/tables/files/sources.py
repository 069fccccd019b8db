"""Telling what kind of source a table is, and handing it to the reader of that kind."""

import gzip
import io
import os
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from duet_core.errors import ConfigError, DataError
from duet_core.messages import option
from duet_core.tables.context import ReadContext
from duet_core.tables.files.delimited import decode, read_delimited
from duet_core.tables.files.frames import from_pandas, from_polars
from duet_core.tables.files.workbooks import is_workbook, sheet_as_csv
from duet_core.tables.values.cells import Cells

# A source is a path, "-" for stdin, a binary stream, or a pandas or Polars frame.
Source = Any

_STDIN = "-"
_PARQUET_SIGNATURE = b"PAR1"


def is_polars(source: Source) -> bool:
    """Tell whether this is a Polars frame, without importing Polars."""
    return type(source).__module__.startswith("polars.")


def read_cells(source: Source, context: ReadContext) -> Cells:
    """Read any source into named columns. A file's kind is told by its content.

    Raises `DataError` if the source cannot be read, or holds no table.
    """
    if type(source).__name__ == "Series":
        source = source.to_frame()
    if isinstance(source, pd.DataFrame):
        return from_pandas(source)
    if is_polars(source):
        return from_polars(source)
    if _is_folder(source):
        return _from_parquet(source, f"{source} is a folder, and not one of Parquet files")

    content = _read_bytes(source)
    if is_workbook(content):
        return read_delimited(sheet_as_csv(content, context), ",", context)
    if context.given.sheet is not None:
        raise ConfigError(
            f"{option('sheet')} names a sheet of a workbook, and this table is not one"
        )
    if content.startswith(_PARQUET_SIGNATURE):
        return _from_parquet(io.BytesIO(content), "the Parquet file is damaged")
    text = decode(content, context.options.encoding)
    # A large file should not be held twice while it is parsed.
    del content
    return read_delimited(text, context.options.delimiter, context)


def rereadable(source: Source) -> Callable[[], Source]:
    """Return a function that gives the source afresh, even if it is a stream."""
    is_stdin = isinstance(source, str) and source == _STDIN
    if is_stdin or isinstance(source, io.BufferedIOBase):
        content = _read_bytes(source)
        return lambda: io.BytesIO(content)
    return lambda: source


def _is_folder(source: Source) -> bool:
    # An empty path would stand for the current folder.
    is_path = isinstance(source, str | os.PathLike) and source not in ("", _STDIN)
    return is_path and Path(source).is_dir()


def _read_bytes(source: Source) -> bytes:
    if isinstance(source, io.BufferedIOBase):
        return source.read()
    if not isinstance(source, str | os.PathLike):
        raise DataError(f"expected a path or a pandas or Polars frame, got {type(source).__name__}")
    if source == _STDIN and sys.stdin is None:
        raise DataError("cannot read the table from stdin, which is closed")
    try:
        content = sys.stdin.buffer.read() if source == _STDIN else Path(source).read_bytes()
        return gzip.decompress(content) if Path(source).suffix == ".gz" else content
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise DataError(f"cannot read {source}: {reason}") from error


def _from_parquet(source: Any, failure: str) -> Cells:
    try:
        return from_pandas(pd.read_parquet(source))
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"{failure}: {error}") from error
