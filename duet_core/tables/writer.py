"""Writing a frame as CSV, Parquet or JSON."""

import io
import json
from pathlib import Path

import pandas as pd

from duet_core.data.names import FORMULA_STARTS
from duet_core.errors import ConfigError
from duet_core.files import PathLike

FORMATS = ("csv", "tsv", "parquet", "json")
# The csv module quotes a cell only for the line breaks in its row ending, so this has both. No
# text holds a lone surrogate, which tells the ending from a break inside a cell.
_ROW_END = "\r\n\ud800"


def choose_format(path: PathLike | None, asked: str | None) -> str:
    form = asked or ("csv" if path is None else Path(path).suffix[1:].lower())
    if form not in FORMATS:
        raise ConfigError(f"cannot tell a format from {path}; pass --format {'|'.join(FORMATS)}")
    return form


def _as_text(cell: object) -> object:
    """Keep a spreadsheet from running text as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_STARTS) else cell


def encode(frame: pd.DataFrame, form: str) -> bytes:
    if form == "parquet":
        buffer = io.BytesIO()
        frame.to_parquet(buffer, index=False)
        return buffer.getvalue()
    frame = frame.copy()
    for name, column in frame.items():
        is_time = pd.api.types.is_datetime64_any_dtype(column)
        if form == "json" and is_time:
            frame[name] = column.map(pd.Timestamp.isoformat)
        elif form == "json" and column.dtype == "float32":
            frame[name] = column.astype(str).astype(float)  # 0.1, not 0.10000000149
        elif form != "json" and not (is_time or pd.api.types.is_numeric_dtype(column)):
            frame[name] = column.map(_as_text)
    if form == "json":
        cells = frame.astype(object).where(frame.notna(), None)  # JSON has no NaN
        return json.dumps(cells.to_dict("records"), ensure_ascii=False).encode() + b"\n"
    frame = frame.rename(columns=_as_text)
    separator = "\t" if form == "tsv" else ","
    text = frame.to_csv(index=False, sep=separator, lineterminator=_ROW_END)
    return text.replace(_ROW_END, "\n").encode()
