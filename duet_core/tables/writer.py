"""Writing forecasts: as CSV, Parquet or JSON, and with times of the type that they came in."""

import datetime
import io
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from duet_core.data.names import FORMULA_STARTS
from duet_core.errors import ConfigError
from duet_core.files import PathLike
from duet_core.tables.columns.timecolumn import as_integers
from duet_core.tables.grid.table import Table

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
    is_formula = isinstance(cell, str) and cell.startswith(FORMULA_STARTS)
    return f"'{cell}" if is_formula and not re.fullmatch(r"[-+]\d+(\.\d+)?", str(cell)) else cell


def encode(frame: pd.DataFrame, form: str) -> bytes:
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
            file.write((b"[" if is_first else b",") + _json_records(frame))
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
    return msgspec.json.encode(records, enc_hook=_json_text)[1:-1]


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


def times_as_given(table: Table, times: "pd.Index[Any]") -> Any:
    """Convert times to the type of the table's time column. Text gives timestamps."""
    source = table.time_source
    if source is None or not table.typed or table.axis.unit == "row":
        return times
    given = source.values
    if not isinstance(times, pd.DatetimeIndex):
        if source.kind == "m":
            return pd.to_timedelta(times, "s").astype(given.dtype)
        return _if_lossless(times, given.dtype) if source.is_numeric else times
    if source.kind in "iu" and (numbers := as_integers(times, source)) is not None:
        return _if_lossless(numbers, given.dtype)
    if table.context.given.timezone is None and times.tz is not None and source.kind == "M":
        zone = getattr(given.dtype, "tz", None)  # the model's own zone is for its calendar alone
        if isinstance(given.dtype, pd.DatetimeTZDtype | np.dtype):
            times = times.tz_convert(zone) if zone else times.tz_localize(None)
    if isinstance(given.dtype, pd.PeriodDtype):
        return times.tz_localize(None).to_period(given.dtype.freq)  # type: ignore[arg-type]
    if _holds_days(given):
        whole_days = times.tz is None and (times == times.normalize()).all()
        if not whole_days:  # the hour was in another column
            return times
        if isinstance(given.dtype, np.dtype):
            return times.date if given.dtype == object else times.values.astype(given.dtype)
    if source.kind != "M":
        return times
    if isinstance(given.dtype, pd.ArrowDtype):
        return times if table.context.given.timezone else times.astype(given.dtype)
    unit = getattr(given.dtype, "unit", None) or np.datetime_data(given.dtype)[0]
    return times if unit == times.unit else _in_unit(times, unit)


def _holds_days(given: Any) -> bool:
    return given.dtype == np.dtype("datetime64[D]") or type(given[0]) is datetime.date


def _in_unit(times: pd.DatetimeIndex, unit: Any) -> pd.DatetimeIndex:
    try:
        converted = times.as_unit(unit)
    except ValueError:  # past what nanoseconds reach
        return times
    is_finer = unit == "ns"
    return converted if is_finer or converted.as_unit("us").equals(times) else times


def _if_lossless(numbers: "pd.Index[Any]", dtype: Any) -> Any:
    """The steps ahead can pass a narrow integer's range."""
    converted = numbers.to_numpy().astype(getattr(dtype, "numpy_dtype", dtype))
    return numbers.astype(dtype) if np.allclose(converted, numbers, rtol=1e-7) else numbers
