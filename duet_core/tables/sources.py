"""Paths, streams and frames, all to one pandas frame."""

import gzip
import io
import os
import sys
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from duet_core.data.names import tidy
from duet_core.errors import DataError
from duet_core.tables.delimited import read_delimited
from duet_core.tables.options import TableOptions

Source = Any  # a path, "-" for stdin, a binary stream, or a pandas or Polars frame


class Cells(NamedTuple):
    frame: pd.DataFrame  # the index is named "line" or "row", for messages
    delimiter: str | None


def is_polars(source: Source) -> bool:
    return type(source).__module__.startswith("polars.")


def read_cells(source: Source, options: TableOptions) -> Cells:
    if is_polars(source):
        return _from_frame(source.lazy().collect().to_pandas())
    if isinstance(source, pd.DataFrame):
        return _from_frame(source)
    content = _content(source)
    if content.startswith(b"PAR1"):
        try:
            return _from_frame(pd.read_parquet(io.BytesIO(content)))
        except (pa.ArrowException, OSError) as error:
            raise DataError(f"the Parquet file is damaged: {error}") from error
    frame, delimiter = read_delimited(content, options)
    return Cells(frame.set_axis([tidy(name) for name in frame.columns], axis="columns"), delimiter)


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
        raise DataError(
            f"cannot read {source}: {getattr(error, 'strerror', 0) or error}"
        ) from error


def _from_frame(frame: pd.DataFrame) -> Cells:
    if isinstance(frame.columns, pd.MultiIndex):
        raise DataError("the frame has several levels of column names; flatten them to one")
    index = frame.index
    if not any(name in frame.columns for name in index.names):
        # An unnamed index of numbers only counts rows. Any other holds times or ids.
        if any(index.names):
            frame = frame.reset_index()
        elif isinstance(index, pd.TimedeltaIndex):
            frame = frame.reset_index(names="time", allow_duplicates=True)
        elif index.nlevels == 1 and not pd.api.types.is_numeric_dtype(index):
            frame = frame.reset_index(names="", allow_duplicates=True)
    frame = frame.set_axis([tidy(name) for name in frame.columns], axis="columns")
    for position in np.flatnonzero([dtype.kind == "m" for dtype in frame.dtypes]).tolist():
        frame.isetitem(position, frame.iloc[:, position].dt.total_seconds())
    return Cells(frame.set_axis(pd.RangeIndex(1, len(frame) + 1, name="row")), None)
