"""Paths, streams, workbooks and frames, all to columns."""

import csv
import gzip
import io
import os
import sys
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from duet_core.data.names import clean_name, locate, match_key
from duet_core.errors import ConfigError, DataError
from duet_core.extras import require_extras
from duet_core.messages import listing
from duet_core.tables.context import ReadContext
from duet_core.tables.files.delimited import decode, read_delimited
from duet_core.tables.values.cells import Cells, Column

Source = Any  # a path, "-" for stdin, a binary stream, or a pandas or Polars frame


def is_polars(source: Source) -> bool:
    """Tell whether this is a Polars frame, without importing Polars."""
    return type(source).__module__.startswith("polars.")


def read_cells(source: Source, context: ReadContext) -> Cells:
    options = context.options
    source = source.to_frame() if type(source).__name__ == "Series" else source
    if is_polars(source):
        if not hasattr(source, "collect_schema"):
            raise DataError("a Polars frame needs Polars 1.0 or newer")
        frame = source.collect() if hasattr(source, "collect") else source
        return _cells(frame.columns, frame.get_columns(), frame.height)
    if isinstance(source, pd.DataFrame):
        return _from_pandas(source)
    if isinstance(source, str | os.PathLike) and source not in ("", "-") and Path(source).is_dir():
        return _from_parquet(source, f"{source} is a folder, and not one of Parquet files")
    content = _content(source)
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):  # xlsx and ods; xls
        return read_delimited(sheet_as_csv(content, context), ",", context)
    if options.sheet is not None:
        raise ConfigError("--sheet names a sheet of a workbook, and this table is not one")
    if content.startswith(b"PAR1"):
        return _from_parquet(io.BytesIO(content), "the Parquet file is damaged")
    return read_delimited(decode(content, options.encoding), options.delimiter, context)


def rereadable(source: Source) -> Callable[[], Source]:
    """Return a function that gives the source afresh, even if it is a stream."""
    if isinstance(source, io.BufferedIOBase) or (isinstance(source, str) and source == "-"):
        return partial(io.BytesIO, _content(source))
    return lambda: source


def _content(source: Source) -> bytes:
    if isinstance(source, io.BufferedIOBase):
        return source.read()
    if not isinstance(source, str | os.PathLike):
        raise DataError(f"expected a path or a pandas or Polars frame, got {type(source).__name__}")
    if source == "-" and sys.stdin is None:
        raise DataError("cannot read the table from stdin, which is closed")
    try:
        content = sys.stdin.buffer.read() if source == "-" else Path(source).read_bytes()
        return gzip.decompress(content) if Path(source).suffix == ".gz" else content
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise DataError(f"cannot read {source}: {reason}") from error


def _from_parquet(source: Any, failure: str) -> Cells:
    try:
        return _from_pandas(pd.read_parquet(source))
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"{failure}: {error}") from error


def _from_pandas(frame: pd.DataFrame) -> Cells:
    if isinstance(frame.columns, pd.MultiIndex):
        raise DataError("the frame has several levels of column names; flatten them to one")
    pairs = [*_index_as_columns(frame), *frame.items()]
    return _cells([name for name, _ in pairs], [values for _, values in pairs], len(frame))


def _index_as_columns(frame: pd.DataFrame) -> list[tuple[Any, Any]]:
    """An unnamed index of numbers only counts rows. Any other holds times or ids."""
    index = frame.index
    if any(index.names):
        if any(name in frame.columns for name in index.names):
            return []
        names = [name or f"level_{level}" for level, name in enumerate(index.names)]
        return [(name, index.get_level_values(level)) for level, name in enumerate(names)]
    if index.nlevels > 1 or index.dtype.kind in "biuf":
        return []
    return [("time" if index.dtype.kind == "m" else "", index)]


def _cells(names: list[Any], columns: list[Any], rows: int) -> Cells:
    lines = pd.RangeIndex(1, rows + 1, name="row")
    named = zip(names, columns, strict=True)
    return Cells([Column(clean_name(name), values, lines) for name, values in named], lines)


def sheet_as_csv(content: bytes, context: ReadContext) -> str:
    with require_extras():
        import python_calamine as calamine
    try:
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(content))
        name = _choose_sheet(book, context)
        rows = book.get_sheet_by_name(name).to_python(skip_empty_area=False)
    except calamine.CalamineError as error:
        raise DataError(
            f"the table is a damaged workbook, or an archive that must be unpacked ({error})"
        ) from error
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_plain, row) for row in rows)
    return text.getvalue()


def _choose_sheet(book: Any, context: ReadContext) -> str:
    names: list[str] = book.sheet_names
    if context.given.sheet is not None:
        return names[locate([context.given.sheet], names, "sheet")[0]]
    for name in names:
        if context.remembered.sheet and match_key(name) == match_key(context.remembered.sheet):
            return name
    filled = [name for name in names if book.get_sheet_by_name(name).height]
    if len(filled) > 1:
        raise DataError(f"the workbook has the sheets {listing(filled)}; choose one with --sheet")
    return (filled or names)[0]


def _plain(cell: object) -> object:
    """A workbook holds every number as a float, ids and years too."""
    return int(cell) if isinstance(cell, float) and cell.is_integer() else cell
