"""Delimited text to a frame of strings: finds the delimiter and the header."""

import csv
import io
import itertools
import re
from collections import Counter

import pandas as pd

from duet_core.errors import DataError
from duet_core.tables.numbers import is_missing
from duet_core.tables.options import TableOptions

_DELIMITERS = "\t;|,"  # a comma last: it also stands inside numbers
_SAMPLE_ROWS = 100
_VALUE = re.compile(r"[-+\u2212]?[.,]?\d[\d\s.,:/'+\-eETZ]*")  # a number or a numeric date
Row = tuple[int, list[str]]  # the line on which it starts, and its cells


def read_delimited(content: bytes, options: TableOptions) -> tuple[pd.DataFrame, str]:
    """The cells, indexed by line number, and the delimiter."""
    text = _decode(content, options.encoding)
    delimiter = options.delimiter or _find_delimiter(text)
    rows = _sample(text, delimiter, options.header_row or 1)
    if not rows:
        raise DataError("the table is empty")
    line, names = rows[0] if options.header_row else _find_header(rows)
    width = max(len(cells) for _, cells in rows)

    stream = io.StringIO(text)
    for _ in range(line - 1):
        stream.readline()
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True)
    next(reader)
    first = line + reader.line_num
    try:
        frame = pd.read_csv(
            io.BytesIO(stream.read().encode()),
            sep=delimiter,
            header=None,
            names=range(width + 1),  # a spare column shows up rows that are too long
            dtype="string[pyarrow]",
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except pd.errors.ParserError as error:
        reason = re.sub(r"(?<=line )\d+", lambda n: str(int(n[0]) + first - 1), str(error))
        raise DataError(f"the table is malformed: {reason.rpartition(': ')[2].strip()}") from error
    frame.index = pd.RangeIndex(first, first + len(frame), name="line")

    for column in frame.columns[len(names) :]:
        if (used := frame[column].str.strip() != "").any():
            raise DataError(
                f"line {used.idxmax()} has more cells than the {len(names)} names on line {line}. "
                f"Cells are split at {delimiter!r}: quote any that contain it, or set --delimiter "
                "or --header-row"
            )
    return frame.iloc[:, : len(names)].set_axis(names, axis="columns"), delimiter


def _decode(content: bytes, encoding: str | None) -> str:
    try:
        text = io.TextIOWrapper(io.BytesIO(content), encoding or "utf-8").read()
    except LookupError as error:
        raise DataError(f"unknown encoding {encoding!r}") from error
    except UnicodeError as error:
        raise DataError(
            f"the table is not {encoding or 'UTF-8'} text ({error}). Name its encoding with "
            "--encoding, such as cp1252 or utf-16. Compressed input needs a path that ends in .gz"
        ) from error
    if "\0" in text:
        raise DataError("the table holds NUL bytes. If it is UTF-16, pass --encoding utf-16-le")
    return text.lstrip("\ufeff").rstrip("\x1a")


def _sample(text: str, delimiter: str, first_line: int = 1) -> list[Row]:
    """The first rows that are not blank."""
    lines = itertools.islice(io.StringIO(text[: 2**24]), first_line - 1, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows: list[Row] = []
    line = first_line
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                rows.append((line, [cell.strip() for cell in cells]))
            line = first_line + reader.line_num
            if len(rows) == _SAMPLE_ROWS:
                break
    except csv.Error as error:
        if not rows:
            return []
        raise DataError(f"line {line} is malformed, perhaps by an open quote: {error}") from error
    return rows


def _find_delimiter(text: str) -> str:
    for delimiter in _DELIMITERS[:-1]:
        if delimiter in text[: 2**16]:
            widths = [len(cells) for _, cells in _sample(text, delimiter)]
            if 2 * sum(width > 1 for width in widths) > len(widths):
                return delimiter
    return ","


def _find_header(rows: list[Row]) -> Row:
    """The last row of names above the data. Title rows are narrower, or mostly empty."""

    def filled(cells: list[str]) -> int:
        return sum(map(bool, cells))

    def values(cells: list[str]) -> int:
        return sum(bool(_VALUE.fullmatch(cell)) for cell in cells)

    later = rows[len(rows) // 2 :]
    typical = Counter(filled(cells) for _, cells in later).most_common(1)[0][0]
    # A saved index has no name, so one empty first cell still counts.
    wide = [row for row in rows if filled(row[1]) + (row[1][0] == "") >= typical]
    line, names = wide[0]
    for next_line, cells in wide[1:]:
        # A caption ("Exported,2024-01-31"), or any title over a single column, is as wide as
        # the table. Only words below it can be the names.
        if values(cells) or is_missing(cells[-1]) or not (values(names) or typical == 1):
            break
        line, names = next_line, cells

    numbered = [name for name in names if name] == [str(n) for n in range(filled(names))]
    if values(names) == filled(names) and not numbered:
        raise DataError(
            f"line {line} holds values, not column names. Add a line of names above it or, if "
            f"these are the names, pass --header-row {line}"
        )
    return line, names
