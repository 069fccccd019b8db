"""Writing a frame as CSV, Parquet or JSON."""

import io
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from duet_core.data.names import FORMULA_STARTS
from duet_core.errors import ConfigError
from duet_core.files import PathLike

FORMATS = ("csv", "tsv", "parquet", "json")
# The csv module quotes a cell only for the line breaks in its row ending, so this has both. No
# text holds a lone surrogate, which tells the ending from a break inside a cell.
_ROW_END = "\r\n\ud800"


def choose_format(path: PathLike | None, asked: str | None) -> str:
    """Return the format that was asked for, or else the one that the path ends in."""
    form = asked or ("csv" if path is None else Path(path).suffix[1:].lower())
    if form not in FORMATS:
        raise ConfigError(
            f"cannot tell a format from {path}: end it in .{', .'.join(FORMATS)}, or give "
            "predict --format"
        )
    return form


def _as_text(cell: object) -> object:
    """Keep a spreadsheet from running text as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_STARTS) else cell


def encode(frame: pd.DataFrame, form: str) -> bytes:
    """Return a frame as the bytes of a file."""
    buffer = io.BytesIO()
    with frame_writer(buffer, form) as write:
        write(frame)
    return buffer.getvalue()


@contextmanager
def frame_writer(file: BinaryIO, form: str) -> Iterator[Callable[[pd.DataFrame], None]]:
    """Yield a function that appends a frame's rows. It must be called at least once."""
    parquet: Any = None
    is_first = True

    def write(frame: pd.DataFrame) -> None:
        nonlocal parquet, is_first
        if form == "parquet":
            table = pa.Table.from_pandas(frame, preserve_index=False)
            parquet = parquet or closing.enter_context(pq.ParquetWriter(file, table.schema))
            parquet.write_table(table)
        elif form == "json":
            file.write((b"[" if is_first else b", ") + _json_records(frame))
        else:
            file.write(_delimited(frame, "\t" if form == "tsv" else ",", header=is_first))
        is_first = False

    with ExitStack() as closing:
        yield write
    if form == "json":
        file.write(b"]\n")


def _json_records(frame: pd.DataFrame) -> bytes:
    frame = frame.copy()
    for name, column in frame.items():
        if column.dtype == "float32":
            frame[name] = column.to_numpy().astype(str).astype(float)  # 0.1, not 0.10000000149
    records = frame.astype(object).where(frame.notna(), None).to_dict("records")  # JSON has no NaN
    return json.dumps(records, ensure_ascii=False, default=_json_text)[1:-1].encode()


def _json_text(cell: Any) -> str:
    return str(cell.isoformat() if hasattr(cell, "isoformat") else cell)


def _delimited(frame: pd.DataFrame, separator: str, header: bool) -> bytes:
    frame = frame.copy()
    for name, column in frame.items():
        if column.dtype.kind not in "biufMm":
            frame[name] = column.astype(object).map(_as_text)
    frame = frame.rename(columns=_as_text)
    text = frame.to_csv(index=False, header=header, sep=separator, lineterminator=_ROW_END)
    return text.replace(_ROW_END, "\n").encode()
