"""Writing frames as CSV, TSV, Parquet or JSON, a batch of rows at a time."""

import io
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import pandas as pd
import pyarrow as pa

from duet_core.data.names import FORMULA_STARTS
from duet_core.errors import ConfigError
from duet_core.files import PathLike
from duet_core.messages import option
from duet_core.tables.grid.table import Table
from duet_core.tables.values.time_types import in_type_of

FORMATS = ("csv", "tsv", "parquet", "json")

WriteRows = Callable[[pd.DataFrame], None]

# The csv module quotes a cell only for the line breaks in its row ending, so this has both. No
# text holds a lone surrogate, which tells the ending from a break inside a cell.
_ROW_END = "\r\n\ud800"

_SIGNED_NUMBER = re.compile(r"[-+]\d+(\.\d+)?")


def choose_format(path: PathLike | None, asked: str | None) -> str:
    """Return the format that was asked for, or else the one that the path ends in."""
    form = asked or ("csv" if path is None else Path(path).suffix[1:].lower())
    if form not in FORMATS:
        suffixes = ", ".join(f".{name}" for name in FORMATS)
        raise ConfigError(
            f"cannot tell a format from {path}: end it in {suffixes}, or give predict "
            f"{option('format')}"
        )
    return form


def encode(frame: pd.DataFrame, form: str) -> bytes:
    """Return a frame as the content of a file, in one of the `FORMATS`."""
    buffer = io.BytesIO()
    with frame_writer(buffer, form) as write:
        write(frame)
    return buffer.getvalue()


@contextmanager
def frame_writer(file: BinaryIO, form: str) -> Iterator[WriteRows]:
    """Yield a function that appends a frame's rows to a file. It must be called at least once."""
    if form == "parquet":
        with _parquet_writer(file) as write_parquet:
            yield write_parquet
        return
    is_first = True

    def write(frame: pd.DataFrame) -> None:
        nonlocal is_first
        if form == "json":
            file.write(b"[" if is_first else b",")
            file.write(_json_records(frame))
        else:
            file.write(_delimited(frame, "\t" if form == "tsv" else ",", with_header=is_first))
        is_first = False

    yield write
    if form == "json":
        file.write(b"]\n")


@contextmanager
def _parquet_writer(file: BinaryIO) -> Iterator[WriteRows]:
    # Importing this takes a good part of a small forecast's time, and few outputs need it.
    import pyarrow.parquet as pq

    writer: Any = None

    def write(frame: pd.DataFrame) -> None:
        nonlocal writer
        table = pa.Table.from_pandas(frame, preserve_index=False)
        if writer is None:
            # The file's schema is known only now.
            writer = open_writers.enter_context(pq.ParquetWriter(file, table.schema))
        writer.write_table(table)

    with ExitStack() as open_writers:
        yield write


def _json_records(frame: pd.DataFrame) -> bytes:
    """Return the rows as JSON objects with commas between them, and no brackets around them."""
    frame = frame.copy()
    for name, column in frame.items():
        if column.dtype == "float32":
            # By way of its text, a float32 becomes 0.1 and not 0.10000000149.
            frame[name] = column.to_numpy().astype(str).astype(float)
    # JSON has no NaN, so a gap becomes null.
    records = frame.astype(object).where(frame.notna(), None).to_dict("records")
    return msgspec.json.encode(records, enc_hook=_json_text)[1:-1]


def _json_text(cell: Any) -> str:
    return str(cell.isoformat() if hasattr(cell, "isoformat") else cell)


def _delimited(frame: pd.DataFrame, separator: str, with_header: bool) -> bytes:
    frame = frame.copy()
    for name, column in frame.items():
        is_number_or_time = column.dtype.kind in "biufMm"
        if not is_number_or_time:
            frame[name] = column.astype(object).map(_guarded)
    frame = frame.rename(columns=_guarded)
    text = frame.to_csv(index=False, header=with_header, sep=separator, lineterminator=_ROW_END)
    return text.replace(_ROW_END, "\n").encode()


def _guarded(cell: object) -> object:
    """Put an apostrophe before any text that a spreadsheet would run as a formula."""
    if not isinstance(cell, str) or not cell.startswith(FORMULA_STARTS):
        return cell
    return cell if _SIGNED_NUMBER.fullmatch(cell) else f"'{cell}"


def times_as_given(table: Table, times: "pd.Index[Any]") -> Any:
    """Convert times to the type of the table's time column. Text gives timestamps."""
    if table.time_source is None or not table.typed or table.axis.unit == "row":
        return times
    return in_type_of(table.time_source, times, table.context)
